"""The right to make one call. It is settled once, in the generation that admitted it."""

import math
import weakref
from collections.abc import Callable
from typing import Protocol

from .._errors.errors import CallTimeoutError
from .._errors.failures import Failure, failure_in
from .._errors.outcomes import FAILURE, IGNORED, SUCCESS, Outcome, judge_error, judge_result
from .._errors.spans import annotate_span
from .._rules.crowding import Seat
from .._rules.operations import Operation
from .._settings.settings import Settings
from .._threads.pool import PoolThread
from .nesting import Scope, open_scopes
from .pause import Pause
from .replication import Wait
from .request import Request

Clock = Callable[[], float]

OVERRUN = 0.1  # seconds past its deadline within which a timeout is expected to be settled


class Issuer(Protocol):
    """What a call needs of its gate."""

    name: str
    key: str | None
    clock: Clock
    settings: Settings

    def settle(self, call: "Call", outcome: Outcome, error: BaseException | None) -> None: ...

    def heard(self, now: float) -> None: ...


class Call(Scope):
    """One call. Whoever holds it must settle it; settling it again does nothing.

    A signal handler can raise inside any function, `settle` too. So a holder that is left by an
    exception also sets `done`, which takes no call, and the gate then frees the call's place.

    Attributes:
        name: The name of its operation.
        refusable: False for the rest of something that has begun, such as a transaction.
        blocks: Whether it keeps its thread, as an async call does not.
        request: The request that is waiting for it.
        number: Its place in the order in which its gate's calls were sent.
        outcome: What a decision counted it as. A late call has one before it is done.
        affects_state: Whether its outcome may change the state.
        wait: What it must wait for before it is admitted.
        thread: The thread of a server's pool that it runs on.
        seat: Its entry in that pool's table, while it holds the thread.
        wanted_thread_at: When it first had to wait for that, on the pool's clock.
        is_paced: Whether a gradual return or a silence has let it through as one of a few.
        is_spared: Whether it goes because its operation still works, while others are refused.
        lease: Its slot, if it is a probe.
        parent: The call through the same gate that this one is part of.
        failed_parent: One that has been counted as a failure already, so that this counts apart.
        held_successes: Those of such calls inside it, which have yet to be affects_state.
        connected_in: For a database call, the seconds that it took to get its connection.
        late_after: The age at which it is a failure, if that is not `slow_call`.
        attempt: Its number among the attempts at one call.
        retries: Whether its holder repeats it on failure, so that the calls inside need not.
        inside_retry: Whether it is one of those calls.
        expired: Whether it ran out of `call_timeout`.
        failure: What its holder settled it with, whatever had been counted by then.
    """

    operation: Operation
    holder: object = None
    request: Request | None = None
    generation = number = -1
    outcome: Outcome | None = None
    affects_state = True
    wait: Wait | Pause | None = None
    thread: PoolThread | None = None
    seat: Seat | None = None
    wanted_thread_at: float | None = None
    is_paced = is_spared = False
    lease: str | None = None
    thread_id: int | None = None
    parent: "Call | None" = None
    failed_parent: "Call | None" = None
    held_successes = 0
    connected_in = 0.0
    late_after: float | None = None
    answered_at: float | None = None
    _asked_at = _was_due = math.inf
    _excused = 0.0
    _timer_late_by: float | None = None
    attempt = 1
    retries = inside_retry = expired = is_long_poll = was_late = False
    failure: Failure | None = None

    def __init__(self, gate: Issuer, name: str, refusable: bool, blocks: bool) -> None:
        self.gate, self.settings, self.name = gate, gate.settings, name
        self.refusable, self.blocks = refusable, blocks
        self.started = self.arrived = gate.clock()
        self.outer, self.done = None, False

    @property
    def due(self) -> float:
        """When it becomes late, or became so."""
        if self.outcome or self.is_long_poll:
            return math.inf
        waits_since = self.started + self._excused if self.answered_at is None else self._asked_at
        allowed = self.settings.slow_call or self.late_after or math.inf
        return min(self._was_due, waits_since + allowed)

    @property
    def is_waiting(self) -> bool:
        """Whether the dependency owes it an answer."""
        return self.answered_at is None and not (self.is_long_poll or self.done)

    @property
    def must_go(self) -> bool:
        """Whether self-tuned rules must let it go, as the rest of a request that changes things.

        That is weaker than not being `refusable`, which outranks settings and overrides too.
        """
        if not self.refusable:
            return True
        return self.request is not None and self.request.must_be_finished_by(self.gate)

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
            self.failure = failure_in(cause)
        self.gate.settle(self, outcome, cause if isinstance(cause, BaseException) else None)

    def timed_out(self, kind: type[CallTimeoutError] = CallTimeoutError) -> CallTimeoutError:
        """Settle as a failure whatever `fail_on` says, and give the error for the caller."""
        gate = self.gate
        error = kind(gate.name, self.settings.call_timeout, key=gate.key)
        for scope in open_scopes():
            scope.saw_timeout = True
        was_told, self.expired = self.expired, True
        self.settle(FAILURE, error)
        if not was_told:
            annotate_span(error)
        return error

    def timer_rang(self, late_by: float) -> None:
        """Say how long after its deadline the call's timer went off. The first word counts."""
        if self._timer_late_by is None:
            self._timer_late_by = late_by

    @property
    def was_held_up(self) -> bool:
        """Whether its timer was so late that this process must have stalled, answer or no."""
        if self._timer_late_by is None:
            return False
        return self._timer_late_by > max(OVERRUN, (self.settings.call_timeout or 0) / 10)

    def mark_long_poll(self) -> None:
        """Mark a call that is meant to block. It is never late."""
        self.is_long_poll = True
        self.free_thread()

    def answered(self) -> None:
        """Stop its clock: the dependency has answered, and the rest goes at the reader's pace."""
        now = self.gate.clock()
        if (due := self.due) <= now:
            self._was_due = due
        self._asked_at = math.inf
        if self.answered_at is None:
            self.answered_at = now
            self.tell_request(SUCCESS)
            self.free_thread()
        self.gate.heard(now)

    def tell_request(self, outcome: Outcome) -> None:
        """An answer commits the breaker to the rest of the request, and a failure releases it."""
        if (request := self.request) is None or outcome is IGNORED:
            return
        if outcome is FAILURE:
            request.answered_by -= {self.gate}
            return
        if self.gate not in request.answered_by:
            request.answered_by |= {self.gate}
        if self.thread and self.seat and request.changes_things:
            self.thread.reserve(self.seat)

    def excuse(self, seconds: float) -> None:
        """Leave so much of its time out of `slow_call`, as a wait for its client's own pool."""
        self._excused = seconds

    def asked_again(self) -> None:
        """Start its clock anew, for the next item of a stream."""
        self._asked_at = self.gate.clock()

    def free_thread(self) -> None:
        """Say that no thread of a pool is waiting for it any longer."""
        seat, self.seat = self.seat, None
        if seat is not None and self.thread is not None:
            self.thread.release(seat)

    def duration(self, now: float) -> float:
        return (now if self.answered_at is None else self.answered_at) - self.started
