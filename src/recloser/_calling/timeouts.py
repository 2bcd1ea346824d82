"""`call_timeout` for an async call: cancelling it."""

import math
import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any, Self

from .._breaker import Call, Gate
from .._errors.errors import CallTimeoutError
from .._runtime import event_loops, real_time
from .._runtime.timed_work import TimedWork
from .shared_timer import RealTimer, SharedTimer
from .watchdog import Watchdog

# For each `call_timeout`, this holds the timer of the latest loop to use it.
_timers: dict[float, SharedTimer] = {}


class Deadline:
    """Cancels the async code inside it after `seconds`, and raises the call's timeout.

    Attributes:
        late_by: How many seconds after the deadline its timer went off.
    """

    late_by = 0.0
    _expired = False
    _timer: SharedTimer | None = None
    _scope: Any = None
    _work: TimedWork | None = None

    def __init__(
        self,
        gate: Gate,
        call: Call,
        seconds: float | None,
        error: type[CallTimeoutError] = CallTimeoutError,
        on_expiry: Callable[[float], object] | None = None,
    ) -> None:
        self._gate, self._call = gate, call
        self._seconds = seconds
        self._error, self._on_expiry = error, on_expiry

    def __enter__(self) -> Self:
        if (seconds := self._seconds) is None:
            return self
        self._work = TimedWork(self._gate, seconds, is_async=True)
        self._work.begin()
        if (task := event_loops.asyncio_task()) is None:
            self._scope = sys.modules["trio"].move_on_after(seconds).__enter__()
            # A scope does not tell when it was cancelled, and its code may take long to notice.
            self._due, self._watchdog = self._scope.deadline, Watchdog(seconds, self._wake_trio)
            return self
        timer, loop = _timers.get(seconds), task.get_loop()
        if real_time.is_monotonic_replaced():
            timer = RealTimer(loop, seconds)
        elif timer is None or timer.loop is not loop:
            timer = SharedTimer(loop, seconds)
            if seconds == self._call.settings.call_timeout:
                _timers[seconds] = timer
        self._task, self._cancelling, self._timer = task, task.cancelling(), timer
        timer.add(self)
        return self

    async def _wake_trio(self) -> None:
        self._note_trios_lateness()

    def _note_trios_lateness(self) -> None:
        self.late_by = self.late_by or sys.modules["trio"].current_time() - self._due

    def expire(self, late_by: float) -> None:
        self._expired, self.late_by = True, late_by
        if self._on_expiry:
            self._on_expiry(late_by)
        self._task.cancel()
        # Some code outlasts its cancellation, as anyio does until a thread ends. Count it anyway.
        if not self._call.was_held_up(late_by):
            self._gate.watch_overrun(self._call)

    def lift(self) -> None:
        """Let the code run on for as long as it takes."""
        if self._work is not None and real_time.now() < self._work.due:
            self._work.lift()
        if (timer := self._timer) is not None:
            timer.pending.pop(self, None)
            if not timer.pending and timer is not _timers.get(timer.seconds):
                timer.stop()
        elif self._scope is not None:
            self._scope.deadline = math.inf
            self._watchdog.call_off()

    def _ended_in_time(self) -> None:
        self.lift()
        if self._work is not None:
            self._work.lift()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._work is not None:
            self._work.leave()
        if self._scope is not None:
            self._watchdog.call_off()
            ours = self._scope.__exit__(kind, error, traceback)
            if not self._scope.cancel_called:
                return self._ended_in_time()
            self._note_trios_lateness()
        elif self._expired:
            only_ours = self._task.uncancel() <= self._cancelling
            ours = only_ours and isinstance(error, sys.modules["asyncio"].CancelledError)
        else:
            return self._ended_in_time()
        timeout = self._call.timed_out(self._error, self.late_by)
        # The caller's own cancellation, and an exit, outrank the timeout.
        if ours or error is None or isinstance(error, Exception):
            raise timeout from error
