"""The state machine. It has no lock, clock or I/O: every method is told the time."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from .._errors.outcomes import FAILURE, IGNORED, SUCCESS, Outcome
from .._settings.settings import Settings
from .causes import Cause, Reason
from .ramp import Ramp
from .trip import LONGEST_WAIT, SHORTEST_WAIT, Evidence, open_wait

CHANGES_KEPT = 20
# This many extra probes may go while earlier ones are still running past their slots.
SPARE_PROBES = 2
# A probe stops counting as running this many seconds after its slot expires.
WRITTEN_OFF_AFTER = 60.0
MOST_IGNORED = 3
OUT_OF_DATE_AFTER = 600.0
# After this many seconds half-open with no probe, a spared call's answer closes the circuit.
UNUSED_TURN = 10.0
# This many probes may fail instantly before the waits grow, since a pool may hold that many dead
# connections.
CHEAP_PROBES = 24


class State(StrEnum):
    """Whether calls go through: all of them, none, or only probes."""

    CLOSED = "closed"
    OPEN = "open"
    HALF_OPEN = "half_open"


CLOSED, OPEN, HALF_OPEN = State


class Override(NamedTuple):
    """A state that an operator has forced. It hides the circuit's own state while it lasts."""

    state: State
    until: float | None
    reason: str | None

    def shifted(self, by: float) -> "Override":
        return self if self.until is None else self._replace(until=self.until + by)


class Change(NamedTuple):
    """A change of state. Failed probes in a row are one change, and `probes` counts them."""

    at: float
    state: State
    cause: Cause
    probes: int = 0


class Sample(NamedTuple):
    """How some calls ended.

    Attributes:
        calls: How many calls. 0 marks a probe from before the last change, which only frees its
            slot.
        retry_after: The dependency's own `Retry-After`.
        lease: If the call was a probe, the id of its slot.
        error: The name of a failure's class.
        operation: The name of the operation that failed.
        is_throttled: Whether the failure was a 429.
        is_overtaken: Whether a call that was sent after the one that failed has been answered.
        is_cheap: Whether it failed at once, and the circuit tunes itself.
        is_spared: Whether it is the success of a call that was spared.
    """

    at: float
    outcome: Outcome
    calls: int = 1
    retry_after: float | None = None
    lease: str | None = None
    error: str | None = None
    operation: str | None = None
    is_throttled: bool = False
    is_overtaken: bool = False
    is_cheap: bool = False
    is_spared: bool = False


@dataclass(slots=True)
class Circuit:
    since: float
    state: State = CLOSED
    # This rises with every change. An outcome counts only in the generation that admitted its call.
    generation: int = 0
    override: Override | None = None
    tripped_by: Cause | None = None
    tripped_at: float = 0.0
    error: str | None = None  # This is the class of the error that last opened the circuit.
    # This operation was the last to fail while the circuit was closed.
    operation: str | None = None
    # True if every failure in the run, and every failed probe since, was a 429 from `operation`.
    is_only_throttled: bool = False
    outage_began: float = 0.0  # A probe that succeeds moves this forward.
    probe_at: float = 0.0
    probes_passed: int = 0
    probes_ignored: int = 0
    # These are the times when probes' slots expire.
    leases: dict[str, float] = field(default_factory=dict)
    evidence: Evidence = field(default_factory=Evidence)
    ramp: Ramp = field(default_factory=Ramp)
    changes: tuple[Change, ...] = ()

    @property
    def shown(self) -> State:
        return self.override.state if self.override else self.state

    def shown_at(self, now: float) -> State:
        """Estimate what `shown` would be at `now`, without changing the circuit."""
        due = self.next_change
        if due is None or now < due:
            return self.shown
        return HALF_OPEN if self.state is OPEN and now >= self.probe_at else self.state

    @property
    def next_change(self) -> float | None:
        """When time alone will change the state."""
        if self.override:
            return self.override.until
        return self.probe_at if self.state is OPEN else None

    @property
    def why(self) -> tuple[str | None, str | None]:
        """Why it refuses calls, and the class of the error that last opened it."""
        if self.override:
            return str(Cause(Reason.FORCED_OPEN)), None
        cause = Cause(Reason.RAMP) if self.state is CLOSED else self.tripped_by
        return cause and str(cause), self.error

    def is_unforced(self, state: State) -> bool:
        """Whether the circuit is in this state with no override."""
        return self.state is state and self.override is None

    def advance(self, now: float) -> None:
        while (due := self.next_change) is not None and now >= due:
            if self.override:
                self.restore(None, due)
            else:
                self._enter(HALF_OPEN, due, Cause(Reason.WAIT_OVER))

    def blocked_for(self, now: float, settings: Settings) -> float | None:
        """Seconds until a call may go, or None if one may go now."""
        if (state := self.shown) is OPEN:
            return LONGEST_WAIT if (due := self.next_change) is None else due - now
        if state is HALF_OPEN:
            held = [expiry - now for expiry in self.leases.values() if expiry > now]
            if len(held) >= settings.half_open_calls:
                return min(*held, SHORTEST_WAIT)
            if len(self._running_probes(now)) >= settings.half_open_calls + SPARE_PROBES:
                return SHORTEST_WAIT
        return None

    def share(self, now: float) -> float:
        """The share of calls that a closed circuit lets through."""
        return self.ramp.share(now) if self.is_unforced(CLOSED) else 1.0

    def lapse(self, now: float, settings: Settings) -> bool:
        """Close rather than refuse a call on evidence that is out of date. Says whether it did."""
        is_old = self.is_unforced(HALF_OPEN) and now - self.since > OUT_OF_DATE_AFTER
        may_lapse = is_old and "half_open_calls" not in settings.given
        if not (may_lapse and self.blocked_for(now, settings)):
            return False
        self.ramp = Ramp()
        self.close(now, Cause(Reason.OUT_OF_DATE))
        return True

    def _running_probes(self, now: float) -> dict[str, float]:
        return {
            lease: ends for lease, ends in self.leases.items() if now < ends + WRITTEN_OFF_AFTER
        }

    def lease_length(self, now: float, settings: Settings) -> float:
        return settings.call_timeout or open_wait(settings, now - self.outage_began)

    def lend(self, lease: str, now: float, seconds: float) -> None:
        """Give a probe its slot. The slot expires, but a probe that outlives it still counts."""
        self.leases = self._running_probes(now) | {lease: now + seconds}

    def take(self, sample: Sample, settings: Settings) -> bool:
        """Apply a sample, and return whether it was relevant in the current state."""
        if sample.is_spared and self.state is not CLOSED:
            self._spared_call_answered(sample.at)
            return True
        if sample.lease is not None:
            self.leases.pop(sample.lease, None)
            if self.is_unforced(HALF_OPEN) and sample.calls:
                self._probed(sample, settings)
                return True
            if sample.outcome is IGNORED or not self.is_unforced(CLOSED):
                return True
        if sample.outcome is IGNORED or not self.is_unforced(CLOSED):
            return False
        if sample.outcome is SUCCESS:
            self.evidence.succeeded(sample.at, sample.calls, settings)
        else:
            self._blame(sample)
            self.evidence.failed(sample.at, settings, is_overtaken=sample.is_overtaken)
        if cause := self.evidence.verdict(settings):
            self.tripped_by = cause
            self.tripped_at = sample.at
            self.outage_began = sample.at
            self._open(sample, cause, settings)
        return True

    def _blame(self, failure: Sample) -> None:
        is_first = self.state is CLOSED and not self.evidence.run
        is_like_the_rest = self.is_only_throttled and failure.operation == self.operation
        self.is_only_throttled = failure.is_throttled and (is_first or is_like_the_rest)
        if self.state is CLOSED:
            self.operation = failure.operation

    def _spared_call_answered(self, now: float) -> None:
        self.evidence.heard_of_success(now)
        is_unused = self.is_unforced(HALF_OPEN) and not self._running_probes(now)
        if is_unused and now - self.since >= UNUSED_TURN:
            self.close(now, Cause(Reason.OTHERS_ANSWER))

    def _probed(self, sample: Sample, settings: Settings) -> None:
        if sample.outcome is FAILURE:
            self._blame(sample)
            self._open(sample, Cause(Reason.PROBE_FAILED), settings)
        elif sample.outcome is SUCCESS:
            # A sign of life: if the next probe is unlucky, the wait starts short again.
            self.outage_began = sample.at
            self.evidence.heard_of_success(sample.at)
            self.probes_passed, self.probes_ignored = self.probes_passed + 1, 0
            if (passed := self.probes_passed) >= settings.success_threshold:
                reason = Reason.PROBES_PASSED if passed > 1 else Reason.PROBE_PASSED
                self._recover(sample.at, Cause(reason, (passed,)), settings)
        else:
            self.probes_ignored += 1
            if self.probes_ignored >= MOST_IGNORED:
                self._recover(sample.at, Cause(Reason.PROBES_IGNORED, (MOST_IGNORED,)), settings)

    def _recover(self, now: float, cause: Cause, settings: Settings) -> None:
        if settings.open_timeout is None:
            self.ramp = self.ramp.after_outage(self.tripped_at, now)
        self.close(now, cause)

    def close(self, now: float, cause: Cause) -> None:
        self.evidence.start_afresh()
        self._enter(CLOSED, now, cause)

    def force(self, override: Override | None, now: float) -> None:
        """Put an override in force, or with None lift it and close."""
        self.override = override
        if override:
            reason = Reason.FORCED_OPEN if override.state is OPEN else Reason.FORCED_CLOSED
            self._enter(self.state, now, Cause(reason))
        else:
            self.evidence, self.ramp = Evidence(), Ramp()
            self.close(now, Cause(Reason.RESET))

    def restore(self, override: Override | None, now: float) -> None:
        """End an override, and go back to what was underneath it."""
        self.override = override
        waited = self.state is OPEN and now >= self.probe_at
        self._enter(HALF_OPEN if waited else self.state, now, Cause(Reason.OVERRIDE_ENDED))

    def _open(self, sample: Sample, cause: Cause, settings: Settings) -> None:
        now = sample.at
        retry_after = sample.retry_after
        self.error = sample.error or self.error
        self._enter(OPEN, now, cause)
        if sample.is_cheap and 0 < self.changes[-1].probes <= CHEAP_PROBES:
            outage, least = 0.0, self.evidence.wait_after_cheap_probe()
        else:
            outage, least = now - self.outage_began, self.evidence.first_wait(now)
        self.probe_at = now + open_wait(settings, outage, least, retry_after)

    def _enter(self, state: State, now: float, cause: Cause) -> None:
        self.state, self.since = state, now
        self.generation += 1
        self.probes_passed = self.probes_ignored = 0
        # Probes that are still running lose their slots.
        running = {} if state is CLOSED else self._running_probes(now)
        self.leases = {lease: min(ends, now) for lease, ends in running.items()}
        earlier, probes = self.changes, 0
        # Merge failed probes into one change, or a single outage would fill the history.
        if cause.reason is Reason.PROBE_FAILED:
            earlier = earlier[:-1] if earlier and earlier[-1].state is HALF_OPEN else earlier
            probes = 1 + (earlier[-1].probes if earlier else 0)
            earlier = earlier[:-1] if probes > 1 else earlier
        self.changes = (*earlier, Change(now, self.shown, cause, probes))[-CHANGES_KEPT:]
