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
SPARE_PROBES = 2  # that may go while earlier ones, whose slots have expired, are still running
WRITTEN_OFF_AFTER = 60.0  # seconds past its slot, when a probe no longer counts as running
MOST_IGNORED = 3
OUT_OF_DATE_AFTER = 600.0
UNUSED_TURN = 10.0  # seconds with no probe, after which the answers to spared calls close it
# So many probes may fail at once before the waits grow: a pool may hold as many dead connections.
CHEAP_PROBES = 24


class State(StrEnum):
    """Whether calls go through: all of them, none, or only probes."""

    CLOSED = "closed"
    OPEN = "open"
    HALF_OPEN = "half_open"


CLOSED, OPEN, HALF_OPEN = State


class Override(NamedTuple):
    """An operator's word, which stands in front of the circuit's own state."""

    state: State
    until: float | None
    reason: str | None

    def shifted(self, by: float) -> "Override":
        return self if self.until is None else self._replace(until=self.until + by)


class Change(NamedTuple):
    """`probes` is how many have failed in a row, which this one change stands for."""

    at: float
    state: State
    cause: Cause
    probes: int = 0


class Sample(NamedTuple):
    """How some calls ended.

    Attributes:
        calls: How many. With 0, it is a probe from before the last change, and only ends its lease.
        retry_after: The dependency's own `Retry-After`.
        lease: The slot of the probe that this was.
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
    # Goes up with every change. A call's outcome counts only in the generation that admitted it.
    generation: int = 0
    override: Override | None = None
    tripped_by: Cause | None = None
    tripped_at: float = 0.0
    error: str | None = None  # the class of the failure that last opened it
    operation: str | None = None  # the one that failed last while it was closed, and so tripped it
    is_only_throttled: bool = False  # whether the run, and each probe since, was that one's 429
    outage_began: float = 0.0  # or the last sign of life since
    probe_at: float = 0.0
    probes_passed: int = 0
    probes_ignored: int = 0
    leases: dict[str, float] = field(default_factory=dict)  # the expiry of each probe's slot
    evidence: Evidence = field(default_factory=Evidence)
    ramp: Ramp = field(default_factory=Ramp)
    changes: tuple[Change, ...] = ()

    @property
    def shown(self) -> State:
        return self.override.state if self.override else self.state

    def shown_at(self, now: float) -> State:
        """What `shown` would be, nearly, with no need to advance it."""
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

    def is_running(self, state: State) -> bool:
        """Whether the circuit is in this state of its own accord."""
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
        """Of the calls, how many a closed circuit lets through."""
        return self.ramp.share(now) if self.is_running(CLOSED) else 1.0

    def lapse(self, now: float, settings: Settings) -> bool:
        """Close rather than refuse a call on evidence that is out of date. Says whether it did."""
        is_old = self.is_running(HALF_OPEN) and now - self.since > OUT_OF_DATE_AFTER
        if not is_old or "half_open_calls" in settings.given or not self.blocked_for(now, settings):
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
        """Weigh a sample, and say whether it had any bearing."""
        if sample.is_spared and self.state is not CLOSED:
            self._spared_call_answered(sample.at)
            return True
        if sample.lease is not None:
            self.leases.pop(sample.lease, None)
            if self.is_running(HALF_OPEN) and sample.calls:
                self._probed(sample, settings)
                return True
            if sample.outcome is IGNORED or not self.is_running(CLOSED):
                return True
        if sample.outcome is IGNORED or not self.is_running(CLOSED):
            return False
        if sample.outcome is SUCCESS:
            self.evidence.succeeded(sample.at, sample.calls, settings)
        else:
            self._blame(sample)
            self.evidence.failed(sample.at, settings, is_overtaken=sample.is_overtaken)
        if cause := self.evidence.verdict(settings):
            self.tripped_by, self.tripped_at, self.outage_began = cause, sample.at, sample.at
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
        is_unused = self.is_running(HALF_OPEN) and not self._running_probes(now)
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
        now, retry_after, self.error = sample.at, sample.retry_after, sample.error or self.error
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
        if cause.reason is Reason.PROBE_FAILED:  # or one outage's probes would be all the history
            earlier = earlier[:-1] if earlier and earlier[-1].state is HALF_OPEN else earlier
            probes = 1 + (earlier[-1].probes if earlier else 0)
            earlier = earlier[:-1] if probes > 1 else earlier
        self.changes = (*earlier, Change(now, self.shown, cause, probes))[-CHANGES_KEPT:]
