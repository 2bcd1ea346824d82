"""`call_timeout`: cancelling an async call, and leaving a blocking one behind."""

import contextvars
import math
import sys
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Any, Generic, Self, TypeVar

from . import loops
from .alarm import Alarm
from .errors import BulkheadFullError, CallTimeoutError
from .events import log
from .permit import Permit

T = TypeVar("T")

MOST_ABANDONED = 64
MOST_ABANDONED_IN_FAMILY = 512


class Deadline:
    """Cancels the async code inside it after `seconds`, and raises the permit's timeout."""

    _expired = False
    _alarm: Alarm | None = None
    _scope: Any = None

    def __init__(
        self,
        permit: Permit,
        seconds: float | None,
        error: type[CallTimeoutError] = CallTimeoutError,
    ) -> None:
        self._permit = permit
        self._seconds = seconds
        self._error = error

    def __enter__(self) -> Self:
        if (seconds := self._seconds) is None:
            return self
        if (task := loops.asyncio_task()) is None:
            self._scope = sys.modules["trio"].move_on_after(seconds).__enter__()
            return self
        alarm, loop = self._permit.gate.alarm, task.get_loop()
        if alarm is None or alarm.loop is not loop or alarm.seconds != seconds:
            alarm = Alarm(loop, seconds)
            if seconds == self._permit.settings.call_timeout:
                self._permit.gate.alarm = alarm
        self._task, self._cancelling, self._alarm = task, task.cancelling(), alarm
        alarm.add(self)
        return self

    def expire(self) -> None:
        self._expired = True
        self._task.cancel()
        # Some code outlasts its cancellation, as anyio does until a thread ends. Count it anyway.
        self._permit.gate.watch_overrun(self._permit)

    def lift(self) -> None:
        """Let the code run on for as long as it takes."""
        if (alarm := self._alarm) is not None:
            alarm.pending.pop(self, None)
            if alarm is not self._permit.gate.alarm and not alarm.pending:
                alarm.stop()
        elif self._scope is not None:
            self._scope.deadline = math.inf

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._scope is not None:
            ours = self._scope.__exit__(kind, error, traceback)
            if not self._scope.cancel_called:
                return
        elif self._expired:
            only_ours = self._task.uncancel() <= self._cancelling
            ours = only_ours and isinstance(error, sys.modules["asyncio"].CancelledError)
        else:
            return self.lift()
        timeout = self._permit.timed_out(self._error)
        # The caller's own cancellation, and an exit, outrank the timeout.
        if ours or error is None or isinstance(error, Exception):
            raise timeout from error


class _Errand(Generic[T]):
    """A blocking call on a thread of its own, so that no queue eats its time."""

    result: T

    def __init__(
        self, permit: Permit, work: Callable[[], T], discard: Callable[[T], object] | None
    ) -> None:
        self.permit, self.work, self.discard = permit, work, discard
        self.error: BaseException | None = None
        self.ended = threading.Event()
        self.is_over = False

    def run(self) -> None:
        permit, gate = self.permit, self.permit.gate
        permit.enter()
        try:
            self.result = self.work()
        except BaseException as error:
            self.error = error
        with gate.section:
            self.is_over = True
            abandoned = gate.reclaim(permit)
        self.ended.set()
        if abandoned and self.discard and self.error is None:
            try:
                self.discard(self.result)
            except Exception:
                log.exception("Could not clean up after a late call through %r", gate.name)

    def abandon(self) -> bool:
        """Leave the call to run on, unless it has just ended."""
        with self.permit.gate.section:
            if not self.is_over:
                self.permit.gate.abandon(self.permit)
            return not self.is_over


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
    errand = _Errand(permit, work, discard)
    _start(errand, context or contextvars.copy_context())
    try:
        errand.ended.wait(permit.settings.call_timeout)
    finally:
        abandoned = errand.abandon()
    if abandoned:
        raise permit.timed_out(error)
    if errand.error is not None:
        try:
            raise errand.error
        finally:
            errand.error = None  # its traceback leads back to the errand
    return errand.result


def _start(errand: _Errand[T], context: contextvars.Context) -> None:
    gate = errand.permit.gate
    in_family = len(gate.head.abandoned) if gate.head else 0
    if len(gate.abandoned) < MOST_ABANDONED and in_family < MOST_ABANDONED_IN_FAMILY:
        # A daemon, so that a call that hangs for good does not keep the process alive.
        thread = threading.Thread(
            target=context.run, args=(errand.run,), name="recloser-call", daemon=True
        )
        try:
            return thread.start()
        except RuntimeError:
            log.exception("Could not start a thread for a call through %r", gate.name)
    raise gate.revoke(errand.permit, BulkheadFullError(gate.name, key=gate.key))
