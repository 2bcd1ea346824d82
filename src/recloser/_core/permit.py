"""The right to make one call. It is settled once, in the generation that admitted it."""

import math
import weakref
from collections.abc import Callable
from typing import Protocol

from .errors import CallTimeoutError
from .events import Listener
from .nesting import Enclosure, enclosures
from .outcomes import FAILURE, IGNORED, SUCCESS, Outcome, judge_error, judge_result
from .replication import Wait
from .retry_after import retry_after_of
from .settings import Settings

Clock = Callable[[], float]


class Issuer(Protocol):
    """What a permit needs of its gate."""

    name: str
    key: str | None
    clock: Clock

    def settle(self, permit: "Permit", outcome: Outcome, error: BaseException | None) -> None: ...


class Terms:
    """What the calls that a gate admits share, until its state or its settings change.

    Attributes:
        until: Before this time, neither a new call nor its success needs a decision.
        plain_until: The same, if no setting or listener needs anything more of such a call.
        refuses_until: Before this time, every call is refused.
        listeners: Who hears of each success.
    """

    __slots__ = (
        "gate", "generation", "listeners", "plain_until", "refuses_until", "settings", "until",
    )  # fmt: skip

    def __init__(self, gate: Issuer, settings: Settings, generation: int) -> None:
        self.gate, self.settings, self.generation = gate, settings, generation
        self.expire()
        self.listeners: tuple[Listener, ...] = ()

    def expire(self) -> None:
        self.until = self.plain_until = self.refuses_until = -math.inf


class Permit(Enclosure):
    """One call. Whoever holds it must settle it; settling it again does nothing.

    A signal handler can raise inside any function, `settle` too. So a holder that is left by an
    exception also sets `done`, which takes no call, and the gate then frees the call's place.

    Attributes:
        outcome: What a decision counted it as. A late call has one before it is done.
        weighed: Whether its outcome may change the state.
        wait: What it must wait for before it is admitted.
        lease: Its slot, if it is a probe.
        parent: The call through the same gate that this one is part of.
        late_after: The age at which it is a failure, if that is not `slow_call`.
        attempt: Its number among the attempts at one call.
        retries: Whether its holder repeats it on failure, so that the calls inside need not.
        inside_retry: Whether it is one of those calls.
        expired: Whether it ran out of `call_timeout`.
        failed: Whether its holder settled it as a failure, whatever had been counted by then.
        hint: The `Retry-After` of that failure.
    """

    __slots__ = ("__dict__", "done", "holder", "outer", "retries", "started", "terms")

    terms: Terms
    started: float
    holder: object
    retries: bool
    outcome: Outcome | None = None
    weighed = refusable = True
    wait: Wait | None = None
    lease: str | None = None
    parent: "Permit | None" = None
    late_after: float | None = None
    answered_at: float | None = None
    attempt = 1
    inside_retry = failed = expired = patient = False
    hint: float | None = None

    @property
    def settings(self) -> Settings:
        return self.terms.settings

    @property
    def due(self) -> float:
        """When it becomes late, or became so."""
        due = self.started + (self.settings.slow_call or self.late_after or math.inf)
        answered_in_time = self.answered_at is not None and self.answered_at < due
        return math.inf if answered_in_time or self.outcome or self.patient else due

    def set_apart(self) -> None:
        """Have its end decided in full."""
        self.terms = Terms(self.terms.gate, self.settings, self.terms.generation)

    def tie_to(self, holder: object) -> None:
        """Settle it as ignored if `holder` is collected first."""
        self.holder = weakref.ref(holder, self._dropped)

    def _dropped(self, _holder: object) -> None:
        self.settle(IGNORED)

    def returned(self, result: object) -> None:
        terms = self.terms
        if terms.settings.fail_if is None:
            terms.gate.settle(self, SUCCESS, None)
        else:
            self.settle(judge_result(terms.settings, result), result)

    def raised(self, error: BaseException) -> None:
        if not self.done:
            self.settle(judge_error(self.settings, error), error)

    def settle(self, outcome: Outcome, cause: object = None) -> None:
        """End the call. `cause` is the error or the response behind a failure."""
        if outcome is FAILURE and not self.done:
            self.failed, self.hint = True, retry_after_of(cause)
        self.terms.gate.settle(self, outcome, cause if isinstance(cause, BaseException) else None)

    def timed_out(self, kind: type[CallTimeoutError] = CallTimeoutError) -> CallTimeoutError:
        """Settle as a failure whatever `fail_on` says, and give the error for the caller."""
        gate = self.terms.gate
        error = kind(gate.name, self.settings.call_timeout, key=gate.key)
        for enclosure in enclosures():
            enclosure.saw_timeout = True
        self.expired = True
        self.settle(FAILURE, error)
        return error

    def be_patient(self) -> None:
        """Mark a call that is meant to block. It is never late."""
        self.patient = True

    def answered(self) -> None:
        """Stop its clock: the dependency has answered, and the rest goes at the reader's pace."""
        self.answered_at = self.terms.gate.clock()

    def duration(self, now: float) -> float:
        return (now if self.answered_at is None else self.answered_at) - self.started

    def time_left(self) -> float | None:
        """What remains of `call_timeout`."""
        limit = self.settings.call_timeout
        return None if limit is None else max(0.0, self.started + limit - self.terms.gate.clock())
