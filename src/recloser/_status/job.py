"""Building one answer, which may take too long to do on an event loop."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

from .._runtime import event_loops

T = TypeVar("T")

LOOK_AGAIN = 0.01


class Job(Generic[T]):
    """Work that an adapter can block for or await. Afterwards it has a `result`.

    Args:
        turn: The running job holds this lock, so that many requests need only one thread.
    """

    result: T

    def __init__(self, work: Callable[[], T], turn: threading.Lock, *, is_long: bool) -> None:
        self._work, self._turn, self._is_long = work, turn, is_long

    def block(self) -> None:
        self.result = self._work()

    async def sleep(self) -> None:
        while not self._turn.acquire(blocking=False):  # Polling works on both asyncio and trio.
            await event_loops.sleep(LOOK_AGAIN)
        try:
            if self._is_long:
                await self._on_own_thread()
            else:
                self.block()
        finally:
            self._turn.release()

    async def _on_own_thread(self) -> None:
        """Use a new thread, because in an incident all of the loop's may be stuck in calls."""
        thread = ThreadPoolExecutor(1, "recloser-status")
        running = thread.submit(self._work)
        thread.shutdown(wait=False)
        while not running.done():
            await event_loops.sleep(LOOK_AGAIN)
        self.result = running.result()
