"""One call through a breaker, from its admission to its end."""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from .._errors.errors import CallTimeoutError
from .._errors.failures import Failure, failure_in
from .._errors.outcomes import FAILURE, IGNORED, SUCCESS, Outcome, judge_error, judge_result
from .._errors.spans import annotate_span
from .._rules.operations import Operation
from .._settings.settings import Settings
from .._threads.pool import PoolThread
from .lateness import Lateness
from .nesting import Scope, innermost, open_scopes
from .request import Request

Clock = Callable[[], float]

OVERRUN = 0.1  # A timeout is expected to be settled within this many seconds of its deadline.


@dataclass(frozen=True, slots=True)
class Standing:
    """What a call's result means to the circuit. It is decided when the call is admitted.

    Attributes:
        generation: The circuit's at that time. After a change of state, the result is out of date.
        affects_state: Whether the result may open or close the circuit.
        lease: If the call is a probe, the name of the slot that lets it be one.
        is_spared: Whether it goes because its operation still works, while others are refused.
        is_part_of_parent: Whether it counts as part of the call that it is made inside.
    """

    generation: int
    affects_state: bool = True
    lease: str | None = None
    is_spared: bool = False
    is_part_of_parent: bool = False


_UNDECIDED = Standing(generation=-1)


class CallsGate(Protocol):
    """What a call needs of the gate that admitted it."""

    name: str
    key: str | None
    clock: Clock
    settings: Settings

    def settle(self, call: "Call", outcome: Outcome, error: BaseException | None) -> None: ...

    def note_stream_item(self, now: float) -> None: ...


class Call(Scope):
    """Whoever holds it must settle it, by `returned`, `raised`, `timed_out` or `settle`.

    Settling it again does nothing. A signal handler can raise inside any function, `settle` too.
    So a holder that is left by an exception also sets `done`, which takes no function call, and the
    gate later frees the call's place.

    Attributes:
        refusable: False for the rest of something that has begun, such as a transaction.
        blocks: True for a blocking call, which keeps its thread while it waits.
        request: The request that is waiting for it.
        parent: The call through the same gate that it is made inside.
        thread: The thread of a server's pool that it runs on.
        number: A call that is sent later through the same gate has a higher one.
        is_paced: Whether it has been chosen as one of the few calls that a rule lets through.
        started: When it was sent, or until then, when it asked to be admitted.
        prompt_until: A success before this time is counted later, with others. See `Tally`.
        connected_in: For a database call, the seconds that it took to get its connection.
        answered_at: When a stream had its first answer. The rest goes at its reader's pace.
        is_long_poll: Whether it is meant to block, so that its wait is no sign of trouble.
        tied_to: A weak reference to the stream whose collection ends it. See `tie_to`.
        outcome: What the gate has counted it as. A late call has one before it is done.
        failure: What its holder said went wrong, whatever the gate counted it as.
        failed_in_client: Whether that failure is a guarded client's, and not a function's.
        has_timed_out: Whether it ran out of `call_timeout`.
    """

    operation: Operation
    refusable: bool
    number: int
    prompt_until = -math.inf
    connected_in = 0.0
    answered_at: float | None = None
    failure: Failure | None = None
    is_paced = is_long_poll = failed_in_client = has_timed_out = False
    tied_to: object = None

    def __init__(self, gate: CallsGate, interruptible: bool, blocks: bool) -> None:
        self.gate = gate
        self.blocks, self._interruptible = blocks, interruptible
        self.done = False
        self.outcome: Outcome | None = None
        self.parent: Call | None = None
        self.thread: PoolThread | None = None
        self.standing = _UNDECIDED
        self.started = self._arrived_at = gate.clock()
        self.go_by(gate.settings)

        outer = innermost.get()
        if outer is not None and outer.done:
            outer = outer.outer
        if outer is not None and outer.in_call:
            outer = self._find_parent()
        self.outer = outer
        self.request: Request | None = None if outer is None else outer.serving_request()

    def go_by(self, settings: Settings) -> None:
        """Take these settings. Once it has been sent, it keeps those that it has."""
        self.settings = settings
        late_after = settings.slow_call or (None if self._interruptible else settings.call_timeout)
        self.lateness = None if late_after is None else Lateness(self.started, late_after)

    def _find_parent(self) -> Scope | None:
        """Set `parent`, and give the innermost scope that is still open."""
        scopes = open_scopes()
        calls = (scope.call for scope in scopes)
        own = (call for call in calls if isinstance(call, Call) and call.gate is self.gate)
        self.parent = next(own, None)
        return scopes[0] if scopes else None

    # What the rules ask

    @property
    def is_probe(self) -> bool:
        return self.standing.lease is not None

    @property
    def is_waiting(self) -> bool:
        """Whether the dependency owes it an answer."""
        return self.answered_at is None and not (self.is_long_poll or self.done)

    @property
    def is_timed(self) -> bool:
        """Whether its time is compared with what its operation usually takes, and adds to that."""
        return not (self.is_long_poll or self.standing.is_part_of_parent)

    def duration(self, now: float) -> float:
        """The seconds until its first answer, or until now if there has been none."""
        return (now if self.answered_at is None else self.answered_at) - self.started

    def since_arrival(self, now: float) -> float:
        """The seconds since it first asked to be admitted."""
        return now - self._arrived_at

    def time_until_late(self) -> float:
        """For a call that cannot be interrupted, what is left of `call_timeout`, or infinity."""
        timeout, lateness = self.settings.call_timeout, self.lateness
        if timeout is None or lateness is None:
            return math.inf
        waiting_since = lateness.at - lateness.allowed
        return float(waiting_since + timeout - self.gate.clock())

    def must_go(self) -> bool:
        """Whether the self-tuned rules must let it go.

        They must if it is not `refusable`, or if its request changes things and has already had an
        answer from this breaker. One that is not `refusable` also passes `max_concurrency` and
        any open circuit.
        """
        if not self.refusable:
            return True
        request = self.request
        return request is not None and self.gate in request.answered_by and request.changes_things()

    # Ending

    def returned(self, result: object) -> None:
        if self.settings.fail_if is None:
            self.gate.settle(self, SUCCESS, None)
        else:
            self.settle(judge_result(self.settings, result), result)

    def raised(self, error: BaseException) -> None:
        if not self.done:
            self.settle(judge_error(self.settings, error), error)

    def settle(
        self, outcome: Outcome, cause: object = None, failed_in_client: bool = False
    ) -> None:
        """End the call. `cause` is the error or the response behind a failure."""
        if outcome is FAILURE and not self.done:
            self.failure, self.failed_in_client = failure_in(cause), failed_in_client
        self.gate.settle(self, outcome, cause if isinstance(cause, BaseException) else None)

    def timed_out(
        self, kind: type[CallTimeoutError] = CallTimeoutError, late_by: float = 0.0
    ) -> CallTimeoutError:
        """Settle it as a failure whatever `fail_on` says, and give the error for the caller.

        Args:
            late_by: How many seconds after the deadline its timer went off.
        """
        gate = self.gate
        error = kind(gate.name, self.settings.call_timeout, key=gate.key)
        for scope in open_scopes():
            scope.saw_timeout = True
        is_first_timeout = not self.has_timed_out
        self.has_timed_out = True
        if not self.done:
            self.failure = failure_in(error)
        gate.settle(self, IGNORED if self.was_held_up(late_by) else FAILURE, error)
        if is_first_timeout:
            annotate_span(error)
        return error

    def was_held_up(self, late_by: float) -> bool:
        """Whether a timer that was this late shows that our own process stalled."""
        return late_by > max(OVERRUN, (self.settings.call_timeout or 0) / 10)

    def tie_to(self, holder: object) -> None:
        """Settle it as ignored if `holder` is collected first."""
        self.tied_to = weakref.ref(holder, self._dropped)

    def _dropped(self, _holder: object) -> None:
        self.settle(IGNORED)

    # Streams and other calls that go on

    def answered(self) -> None:
        """Say that the dependency has answered, and the rest goes at the reader's pace."""
        now = self.gate.clock()
        if self.lateness is not None:
            self.lateness.answered(now)
        if self.answered_at is None:
            self.answered_at, self.prompt_until = now, -math.inf
            self.note_answer()
        self.gate.note_stream_item(now)

    def asked_again(self) -> None:
        """Say that the reader of a stream is waiting for its next item."""
        if self.lateness is not None:
            self.lateness.asked_again(self.gate.clock())

    def mark_long_poll(self) -> None:
        """Say that it is meant to block. It is then never late."""
        self.is_long_poll, self.lateness, self.prompt_until = True, None, -math.inf
        self.free_thread()

    def excuse(self, seconds: float) -> None:
        """Leave this much of its wait for a first answer out of `slow_call`."""
        if self.lateness is not None and self.answered_at is None:
            self.lateness.wait_from(self.started + seconds)

    def start_clock_at(self, now: float) -> None:
        """Say that it is being sent only now. What it has waited is no part of its time."""
        started = now - self.connected_in
        self.prompt_until += started - self.started
        if self.lateness is not None:
            self.lateness.at += started - self.started
        self.started = started

    def free_thread(self) -> None:
        """Say that no thread of a pool is waiting for it any longer."""
        if self.thread is not None:
            self.thread.release(self)

    def note_answer(self) -> None:
        """Tell its request that this breaker has answered, and free or reserve the thread.

        If the request changes things, its later calls must go, and the thread is reserved for them.
        """
        request, thread = self.request, self.thread
        if request is None:
            return
        if self.gate not in request.answered_by:
            request.answered_by |= {self.gate}
        if thread is None:
            return
        if request.may_change_things and request.changes_things():
            thread.reserve(self, request)
            if request.done:  # It ended before this call did, perhaps only just now.
                thread.end_reservation(request)
        thread.release(self)

    def note_failure_in_request(self) -> None:
        """This breaker may now refuse the request's later calls."""
        if self.request is not None:
            self.request.answered_by -= {self.gate}
