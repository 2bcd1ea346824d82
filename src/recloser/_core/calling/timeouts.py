"""`call_timeout` for an async call: cancelling it."""

import math
import sys
from types import TracebackType
from typing import Any, Self

from .. import event_loops
from ..errors import CallTimeoutError
from ..permit import Permit
from .shared_timer import SharedTimer


class Deadline:
    """Cancels the async code inside it after `seconds`, and raises the permit's timeout."""

    _expired = False
    _alarm: SharedTimer | None = None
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
        if (task := event_loops.asyncio_task()) is None:
            self._scope = sys.modules["trio"].move_on_after(seconds).__enter__()
            return self
        alarm, loop = self._permit.gate.alarm, task.get_loop()
        if alarm is None or alarm.loop is not loop or alarm.seconds != seconds:
            alarm = SharedTimer(loop, seconds)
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
