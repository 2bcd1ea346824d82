"""The right to make one call. It is settled once, in the generation that admitted it."""

from typing import TYPE_CHECKING, cast

from .errors import CallTimeoutError
from .nesting import Enclosure, enclosures
from .outcomes import FAILURE, SUCCESS, Outcome, judge_error, judge_result
from .replication import Wait
from .retry_after import retry_after_of
from .settings import Settings

if TYPE_CHECKING:
    from .gate import Gate
    from .keeper import Keeper

BATCH = 512


class Permit(Enclosure):
    """One admitted call. Whoever holds it must settle it; settling it again does nothing.

    Attributes:
        outcome: What it was counted as. A late call has one before it is done.
        weighed: Whether its outcome may change the state.
        lease: Its slot, if it is a probe.
        claim: The store's answer about that slot, while that is awaited.
        parent: The call through the same gate that this one is part of.
        lane: The lane that admitted it, if it went without marking its context.
        retries: Whether its holder repeats it on failure, so that the calls inside need not.
        failed: Whether its holder settled it as a failure, whatever had been counted by then.
        hint: The `Retry-After` of that failure.
    """

    gate: "Gate"
    outcome: Outcome | None = None
    weighed = True
    lease: str | None = None
    claim: Wait | None = None
    parent: "Permit | None" = None
    lane: "Lane | None" = None
    answered_at: float | None = None
    retries = False
    failed = False
    hint: float | None = None

    def __init__(self, gate: "Gate", generation: int, started: float) -> None:
        self.gate = gate
        self.settings: Settings = gate.settings
        self.generation = generation
        self.started = started

    def join(self, kin: "Permit | None") -> bool:
        """Become part of the call around it, if that has yet to be counted."""
        if kin and kin.outcome is None and kin.generation == self.generation:
            self.parent, self.weighed = kin, kin.weighed
        return self.parent is not None

    def returned(self, result: object) -> None:
        if self.settings.fail_if is None:
            self.gate.settle(self, SUCCESS, None)
        else:
            self.settle(judge_result(self.settings, result), result)

    def raised(self, error: BaseException) -> None:
        if not self.done:
            self.settle(judge_error(self.settings, error), error)

    def settle(self, outcome: Outcome, witness: object = None) -> None:
        """End the call. `witness` is the error or the response behind a failure."""
        if self.done:
            return
        if outcome is FAILURE:
            self.failed, self.hint = True, retry_after_of(witness)
        self.gate.settle(self, outcome, witness if isinstance(witness, BaseException) else None)

    def timed_out(self, kind: type[CallTimeoutError] = CallTimeoutError) -> CallTimeoutError:
        """Settle as a failure whatever `fail_on` says, and give the error for the caller."""
        error = kind(self.gate.name, self.settings.call_timeout, key=self.gate.key)
        for enclosure in enclosures():
            enclosure.saw_timeout = True
        if not self.done:
            self.failed = True
            self.gate.settle(self, FAILURE, error, timeout=True)
        return error

    def answered(self) -> None:
        """Stop its clock: the dependency has answered, and the rest goes at the reader's pace."""
        self.gate.stop_clock(self)

    def duration(self, now: float) -> float:
        return (now if self.answered_at is None else self.answered_at) - self.started

    def time_left(self) -> float | None:
        """What remains of `call_timeout`."""
        limit = self.settings.call_timeout
        return None if limit is None else max(0.0, self.started + limit - self.gate.clock())


class Lane:
    """The permit that healthy calls share while nothing changes.

    A success on it takes no lock and makes no object: its duration joins a list, which the gate
    counts before it next decides anything. Every other ending gets a permit of its own.
    """

    __slots__ = ("durations", "expires", "failures", "gate", "generation", "latest")

    def __init__(self, gate: "Keeper", generation: int, failures: int, now: float) -> None:
        self.gate = cast("Gate", gate)
        self.durations = gate.durations
        self.generation = generation
        self.failures = failures
        self.expires = self.latest = now

    def succeeded(self, started: float, now: float) -> None:
        if now < self.expires and len(self.durations) < BATCH:
            self.latest = now
            self.durations.append(now - started)
        else:
            self.permit(started).settle(SUCCESS)

    def permit(self, started: float) -> Permit:
        permit = Permit(self.gate, self.generation, started)
        permit.lane = self
        return permit
