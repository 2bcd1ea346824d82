"""`call_timeout` for a blocking call: running it on a thread that can be left behind."""

import contextvars
import sys
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from .. import event_loops
from ..caller_thread import CallerThread, Task
from ..errors import BulkheadFullError, CallTimeoutError
from ..events import log
from ..permit import Permit
from ..transactions import follow_libraries
from ..transactions.loan import Loan

T = TypeVar("T")

MOST_ABANDONED = 64
MOST_ABANDONED_IN_FAMILY = 512
AFTER_COMMIT = 0.25  # seconds in which a call that committed past its deadline may still return


class _HelperThread(Generic[T]):
    """A blocking call on a thread of its own, so that no queue eats its time."""

    def __init__(
        self, permit: Permit, work: Callable[[], T], discard: Callable[[T], object] | None
    ) -> None:
        self.permit, self.task, self.discard = permit, Task(work), discard
        self.caller = CallerThread()
        self.loan = Loan(timed=True, caller=self.caller)
        task = event_loops.asyncio_task()
        self._loop = task and task.get_loop()

    def run(self, context: contextvars.Context) -> None:
        permit, gate, task = self.permit, self.permit.gate, self.task
        context.run(self._work)  # and leave it before the caller wakes, who may go on in it
        with self.caller.changed:
            task.done = True
            self.caller.changed.notify_all()
        if gate.reclaim(permit) and self.discard and task.error is None:
            try:
                self.discard(task.result)
            except Exception:
                log.exception("Could not clean up after a late call through %r", gate.name)

    def _work(self) -> None:
        self.caller.helper = threading.get_ident()
        if self._loop:  # for a function that only makes an awaitable
            sys.modules["asyncio"].set_event_loop(self._loop)
        self.permit.enter()
        with self.loan:
            self.task.run()

    def result(self, error: type[CallTimeoutError]) -> T:
        """Wait for the call until its deadline, and then leave it."""
        permit, task, caller, loan = self.permit, self.task, self.caller, self.loan
        try:
            if not caller.wait(lambda: task.done, permit.settings.call_timeout):
                self._see_commit_through(error)
        finally:
            with caller.changed:
                if abandoned := not task.done:
                    permit.gate.abandon(permit)
                    caller.leave()
                    loan.revoke()
            loan.give_back()
        if abandoned:
            raise permit.timed_out(error)
        return task.outcome()

    def _see_commit_through(self, error: type[CallTimeoutError]) -> None:
        """The caller is better told the truth late than told of a timeout that was committed."""
        if self.loan.is_committing:
            self.permit.timed_out(error)  # now, so that the circuit can open for the others
            self.caller.wait(lambda: not self.loan.is_committing)
            self.caller.wait(lambda: self.task.done, AFTER_COMMIT)


def run_blocking(
    permit: Permit,
    work: Callable[[], T],
    *,
    discard: Callable[[T], object] | None = None,
    context: contextvars.Context | None = None,
    error: type[CallTimeoutError] = CallTimeoutError,
) -> T:
    """Do `work` inside the permit, and within its `call_timeout`. Only a timeout settles it.

    Args:
        discard: Takes the result of a call that ends after its caller has left.
        context: Where a helper thread runs, if not in a new copy of the caller's context.
        error: The kind of error for a timeout.
    """
    if permit.settings.call_timeout is None:
        permit.enter()
        try:
            return work()
        finally:
            permit.leave()
    follow_libraries()
    helper = _HelperThread(permit, work, discard)
    _start(helper, context or contextvars.copy_context())
    return helper.result(error)


def _start(helper: _HelperThread[T], context: contextvars.Context) -> None:
    gate = helper.permit.gate
    in_family = len(gate.head.abandoned) if gate.head else 0
    if len(gate.abandoned) < MOST_ABANDONED and in_family < MOST_ABANDONED_IN_FAMILY:
        # A daemon, so that a call that hangs for good does not keep the process alive.
        thread = threading.Thread(
            target=helper.run, args=(context,), name="recloser-call", daemon=True
        )
        try:
            return thread.start()
        except RuntimeError:
            log.exception("Could not start a thread for a call through %r", gate.name)
    raise gate.revoke(helper.permit, BulkheadFullError(gate.name, key=gate.key))
