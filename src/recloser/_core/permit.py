"""The right to make one call. It is settled once, in the generation that admitted it."""

import math
import weakref
from collections.abc import Callable
from typing import Protocol

from .errors import CallTimeoutError
from .nesting import Enclosure, enclosures
from .outcomes import FAILURE, IGNORED, SUCCESS, Outcome, judge_error, judge_result
from .pool import PooledCall
from .replication import Wait
from .retry_after import retry_after_of
from .settings import Settings

Clock = Callable[[], float]

OVERRUN = 0.1  # seconds past its deadline within which a timeout is expected to be settled


class Issuer(Protocol):
    """What a permit needs of its gate."""

    name: str
    key: str | None
    clock: Clock
    settings: Settings

    def settle(self, permit: "Permit", outcome: Outcome, error: BaseException | None) -> None: ...

    def heard(self, now: float) -> None: ...


class Permit(Enclosure):
    """One call. Whoever holds it must settle it; settling it again does nothing.

    A signal handler can raise inside any function, `settle` too. So a holder that is left by an
    exception also sets `done`, which takes no call, and the gate then frees the call's place.

    Attributes:
        outcome: What a decision counted it as. A late call has one before it is done.
        weighed: Whether its outcome may change the state.
        wait: What it must wait for before it is admitted.
        pooled: Its hold on a thread that serves requests.
        fills_pool: Whether it was one of the late calls for which others were refused.
        is_trial: Whether it has been let through a silence.
        lease: Its slot, if it is a probe.
        parent: The call through the same gate that this one is part of.
        failed_parent: One that has been counted as a failure already, so that this counts apart.
        held_successes: Those of such calls inside it, which have yet to be weighed.
        late_after: The age at which it is a failure, if that is not `slow_call`.
        attempt: Its number among the attempts at one call.
        retries: Whether its holder repeats it on failure, so that the calls inside need not.
        inside_retry: Whether it is one of those calls.
        expired: Whether it ran out of `call_timeout`.
        failed: Whether its holder settled it as a failure, whatever had been counted by then.
        hint: The `Retry-After` of that failure.
    """

    holder: object = None
    generation = -1
    outcome: Outcome | None = None
    weighed = True
    retries = False
    wait: Wait | PooledCall | None = None
    pooled: PooledCall | None = None
    lease: str | None = None
    parent: "Permit | None" = None
    failed_parent: "Permit | None" = None
    held_successes = 0
    late_after: float | None = None
    answered_at: float | None = None
    _asked_at = _was_due = math.inf
    _excused = 0.0
    attempt = 1
    inside_retry = failed = expired = patient = fills_pool = is_trial = timeout_like = was_late = (
        False
    )
    hint: float | None = None
    error_class: str | None = None

    def __init__(self, gate: Issuer, refusable: bool) -> None:
        self.gate, self.settings, self.refusable = gate, gate.settings, refusable
        self.started, self.outer, self.done = gate.clock(), None, False

    @property
    def due(self) -> float:
        """When it becomes late, or became so."""
        if self.outcome or self.patient:
            return math.inf
        waits_since = self.started + self._excused if self.answered_at is None else self._asked_at
        allowed = self.settings.slow_call or self.late_after or math.inf
        return min(self._was_due, waits_since + allowed)

    @property
    def is_waiting(self) -> bool:
        """Whether the dependency owes it an answer."""
        return self.answered_at is None and not (self.patient or self.done)

    def tie_to(self, holder: object) -> None:
        """Settle it as ignored if `holder` is collected first."""
        self.holder = weakref.ref(holder, self.dropped)

    def dropped(self, _holder: object) -> None:
        self.settle(IGNORED)

    def returned(self, result: object) -> None:
        if self.settings.fail_if is None:
            self.gate.settle(self, SUCCESS, None)
        else:
            self.settle(judge_result(self.settings, result), result)

    def raised(self, error: BaseException) -> None:
        if not self.done:
            self.settle(judge_error(self.settings, error), error)

    def settle(self, outcome: Outcome, cause: object = None) -> None:
        """End the call. `cause` is the error or the response behind a failure."""
        if outcome is FAILURE and not self.done:
            self.failed, self.hint = True, retry_after_of(cause)
            self.timeout_like = isinstance(cause, TimeoutError)
        self.gate.settle(self, outcome, cause if isinstance(cause, BaseException) else None)

    def timed_out(self, kind: type[CallTimeoutError] = CallTimeoutError) -> CallTimeoutError:
        """Settle as a failure whatever `fail_on` says, and give the error for the caller."""
        gate = self.gate
        error = kind(gate.name, self.settings.call_timeout, key=gate.key)
        for enclosure in enclosures():
            enclosure.saw_timeout = True
        self.expired = True
        self.settle(FAILURE, error)
        return error

    def be_patient(self) -> None:
        """Mark a call that is meant to block. It is never late."""
        self.patient = True
        if self.pooled is not None:
            self.pooled.withdraw()

    def answered(self) -> None:
        """Stop its clock: the dependency has answered, and the rest goes at the reader's pace."""
        gate = self.gate
        now = gate.clock()
        if (due := self.due) <= now:
            self._was_due = due
        self._asked_at = math.inf
        if self.answered_at is None:
            self.answered_at = now
            self.free_thread(answered=True)
        gate.heard(now)

    def excuse(self, seconds: float) -> None:
        """Leave so much of its time out of `slow_call`, as a wait for its client's own pool."""
        self._excused = seconds

    def asked_again(self) -> None:
        """Start its clock anew, for the next item of a stream."""
        self._asked_at = self.gate.clock()

    def free_thread(self, *, answered: bool) -> None:
        """Say that no thread of a pool is waiting for it any longer."""
        if (pooled := self.pooled) is not None and pooled.end(answered=answered):
            self.fills_pool = True

    def duration(self, now: float) -> float:
        return (now if self.answered_at is None else self.answered_at) - self.started

    def time_left(self) -> float | None:
        """What remains of `call_timeout`."""
        limit = self.settings.call_timeout
        return None if limit is None else max(0.0, self.started + limit - self.gate.clock())
