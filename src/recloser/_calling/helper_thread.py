"""`call_timeout` for a blocking call: running it on a thread that can be left behind."""

import contextvars
import math
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Generic, TypeVar

from .._breaker import Call, Gate
from .._breaker.nesting import HelpersWork
from .._databases.lending import follow_libraries
from .._databases.lending.loan import Loan
from .._errors.errors import CallTimeoutError
from .._runtime import event_loops, real_time, stacks
from .._runtime.caller_thread import CallerThread, Task
from .._runtime.log import tracebacks
from .._runtime.timed_work import TimedWork
from . import asgiref_locals

T = TypeVar("T")

MOST_ABANDONED = 64
MOST_ABANDONED_IN_FAMILY = 512
# A call that committed after its deadline has this many more seconds to return.
AFTER_COMMIT = 0.25


class _HelperThread(Generic[T]):
    """A blocking call on a thread of its own, so that no queue eats its time."""

    _began = _abandoned = False
    _get_frames: Callable[[], list[FrameType]]

    def __init__(
        self,
        gate: Gate,
        call: Call,
        work: Callable[[], T],
        discard: Callable[[T], object] | None,
    ) -> None:
        self._gate = gate
        self._call = call
        self._task = Task(work)
        self._discard = discard
        self._caller = CallerThread()
        self._timed_work = TimedWork(gate, call.settings.call_timeout, is_async=False)
        self._loan = Loan(caller=self._caller)
        task = event_loops.asyncio_task()
        self._loop = task and task.get_loop()

    def run(self, context: contextvars.Context, error: type[CallTimeoutError]) -> T:
        """Start the call, wait for it until its deadline, and then leave it."""
        call, task, caller = self._call, self._task, self._caller
        stuck_at, late_by = None, 0.0
        try:
            self._start(context)
            due = real_time.now() + call.settings.call_timeout
            if not caller.wait(lambda: task.done, call.settings.call_timeout):
                late_by = real_time.now() - due
                self._wait_for_commit(error, late_by)
        finally:
            with caller.changed:
                self._abandoned = not task.done
                self._timed_work.due = -math.inf if self._abandoned else math.inf
                if self._abandoned and self._began:
                    stuck_at = stacks.as_traceback(self._get_frames())
                    self._gate.abandon(call)
                    caller.leave()
                    self._loan.revoke()
            self._loan.give_back()
            if self._abandoned:
                asgiref_locals.give_up_caches()
        if self._abandoned:
            raise call.timed_out(error, late_by).with_traceback(stuck_at)
        return task.outcome()

    def _start(self, context: contextvars.Context) -> None:
        if may_risk_a_thread(self._gate):
            # A daemon, so that a call that hangs for good does not keep the process alive.
            thread = threading.Thread(None, self._run, "recloser-call", (context,), daemon=True)
            try:
                return thread.start()
            except RuntimeError:
                tracebacks.exception(
                    "Could not start a thread for a call through %r", self._gate.name
                )
        raise self._gate.revoke(self._call)

    def _wait_for_commit(self, error: type[CallTimeoutError], late_by: float) -> None:
        """Wait for a commit in progress, or the caller could get a timeout for committed work."""
        with self._caller.changed:
            if not self._loan.is_committing:
                return
            self._gate.abandon(self._call)
        # Count the timeout now, so that the circuit can open for other callers.
        self._call.timed_out(error, late_by)
        self._caller.wait(lambda: not self._loan.is_committing)
        self._caller.wait(lambda: self._task.done, AFTER_COMMIT)

    def _run(self, context: contextvars.Context) -> None:
        task, caller = self._task, self._caller
        with caller.changed:
            if self._abandoned:
                return
            self._get_frames = stacks.follow_this_thread()
            self._began, caller.helper = True, threading.get_ident()
        # The context must be exited before the caller wakes, since the caller may enter it next.
        context.run(self._work)
        with caller.changed:
            task.done = True
            self._gate.reclaim(self._call)
            caller.changed.notify_all()
        if self._abandoned and self._discard and task.error is None:
            try:
                self._discard(task.result)
            except Exception:
                tracebacks.exception(
                    "Could not clean up after a late call through %r", self._gate.name
                )

    def _work(self) -> None:
        if self._loop:  # The function may need the loop in order to make an awaitable.
            sys.modules["asyncio"].set_event_loop(self._loop)
        (work := HelpersWork(self._call)).enter()
        self._timed_work.begin()
        try:
            asgiref_locals.move_here()
            with self._loan:
                self._task.run()
        finally:
            work.done = True
            self._timed_work.leave()


def run_blocking(
    gate: Gate,
    call: Call,
    work: Callable[[], T],
    discard: Callable[[T], object] | None = None,
    *,
    context: contextvars.Context | None = None,
    error: type[CallTimeoutError] = CallTimeoutError,
) -> T:
    """Do `work` inside the call, and within its `call_timeout`. Only a timeout settles it.

    Args:
        discard: Takes the result of a call that ends after its caller has left.
        context: Where a helper thread runs, if not in a new copy of the caller's context.
        error: The kind of error for a timeout.
    """
    if call.settings.call_timeout is None:
        call.enter()
        try:
            return work()
        finally:
            call.leave()
    follow_libraries()
    helper = _HelperThread(gate, call, work, discard)
    result = helper.run(context or contextvars.copy_context(), error)
    if context is not None:  # The caller may continue in this context.
        context.run(asgiref_locals.move_here)
    return result


def may_risk_a_thread(gate: Gate) -> bool:
    """Whether there is room for one more thread that may have to be left behind."""
    own = gate.in_flight.abandoned
    all_keys = (gate.family or gate).in_flight.abandoned
    if len(all_keys) < MOST_ABANDONED_IN_FAMILY:
        return len(own) < MOST_ABANDONED
    # From here on a key gets one thread, so that the keys that hang cannot shut out the others.
    hung = {call.gate.key for call in all_keys.copy()}
    has_answered = gate.update(lambda _now: gate.circuits.own.evidence.last_success > -math.inf)
    return gate.key not in hung and len(hung) < MOST_ABANDONED_IN_FAMILY * (1 + has_answered)
