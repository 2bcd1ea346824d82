"""Running async work after a delay, in a separate task, unless it is called off first."""

import contextvars
from collections.abc import Awaitable, Callable
from typing import Any

from .._runtime import event_loops


class Watchdog:
    """Unlike a task group, it leaves the current task's exceptions and cancellation as they are.

    Attributes:
        call_off: Cancels the watchdog, unless its work has begun.
    """

    call_off: Callable[[], object]
    _ended: Any = None
    _error: Exception | None = None

    def __init__(self, seconds: float, work: Callable[[], Awaitable[None]]) -> None:
        self._work, self._library = work, event_loops.library()
        if self._library.__name__ == "trio":
            scope, context = self._library.CancelScope(), contextvars.copy_context()
            self._library.lowlevel.spawn_system_task(self._sleep, scope, seconds, context=context)
            self.call_off = scope.cancel
        else:
            self.call_off = self._library.get_running_loop().call_later(seconds, self._wake).cancel

    async def wait(self) -> None:
        """Wait for the work if it has begun, and raise any error from it."""
        if self._ended is not None:
            await self._ended.wait()
        if self._error is not None:
            raise self._error

    async def _sleep(self, scope: Any, seconds: float) -> None:
        with scope:
            await self._library.sleep(seconds)
        if not scope.cancel_called:
            self._ended = self._library.Event()
            await self._run()

    def _wake(self) -> None:
        self._ended = self._library.Event()
        self._task = self._library.create_task(self._run())

    async def _run(self) -> None:
        try:
            await self._work()
        except Exception as error:
            self._error = error
        finally:
            self._ended.set()
