"""The making of one answer, which may take too long for an event loop to wait."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

from .._runtime import event_loops

T = TypeVar("T")

LOOK_AGAIN = 0.01


class Job(Generic[T]):
    """An adapter waits for it as for a `Wait`, and then it has a `result`.

    Args:
        turn: Held by the job that is running, so that a crowd needs one thread at most.
    """

    result: T

    def __init__(self, work: Callable[[], T], turn: threading.Lock, *, is_long: bool) -> None:
        self._work, self._turn, self._is_long = work, turn, is_long

    def block(self) -> None:
        self.result = self._work()

    async def sleep(self) -> None:
        while not self._turn.acquire(blocking=False):  # polling suits any loop
            await event_loops.sleep(LOOK_AGAIN)
        try:
            if self._is_long:
                await self._on_own_thread()
            else:
                self.block()
        finally:
            self._turn.release()

    async def _on_own_thread(self) -> None:
        """Not on one of the loop's, which in an incident may all be waiting for a dependency."""
        thread = ThreadPoolExecutor(1, "recloser-status")
        running = thread.submit(self._work)
        thread.shutdown(wait=False)
        while not running.done():
            await event_loops.sleep(LOOK_AGAIN)
        self.result = running.result()
