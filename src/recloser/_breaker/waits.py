"""What a call may have to wait for before it is admitted. Either kind can block or be awaited."""

import time
from collections.abc import Callable

from .._runtime import event_loops
from .._runtime.wakeup import Wakeup

# Pauses begin short, because most of the calls that they wait for end soon. These are seconds.
SHORTEST_PAUSE, LONGEST_PAUSE = 0.001, 0.01


class Pause:
    """A short sleep, after which a call that has not been sent asks again.

    Args:
        waited: For how many seconds the call has waited so far.
    """

    def __init__(self, waited: float, sleep: Callable[[float], object]) -> None:
        self._seconds, self._sleep = min(LONGEST_PAUSE, SHORTEST_PAUSE + waited / 4), sleep

    def block(self) -> None:
        self._sleep(self._seconds)

    async def sleep(self) -> None:
        await event_loops.sleep(self._seconds)


class StoreWait:
    """A wait for some answers from the thread that talks to the store.

    Args:
        timeout: The seconds from now after which nobody waits any longer.
        blocks_event_loop: Whether a blocking call waits even if it is made on an event loop.
    """

    def __init__(
        self, timeout: float, answers: int = 1, *, blocks_event_loop: bool = False
    ) -> None:
        self._until, self._blocks_event_loop = time.monotonic() + timeout, blocks_event_loop
        self._to_come, self._wakeup = answers, Wakeup()

    @property
    def answered(self) -> bool:
        return self._to_come <= 0

    @property
    def overdue(self) -> bool:
        return not self.answered and time.monotonic() >= self._until

    def answer(self, answers: int = 1) -> None:
        self._to_come -= answers
        if self.answered:
            self._wakeup.set()

    def block(self) -> None:
        waits = not self.answered and (self._blocks_event_loop or not event_loops.on_event_loop())
        if waits and self._wakeup.take(self._until - time.monotonic()):
            self._wakeup.set()  # Another thread may be waiting too.

    async def sleep(self) -> None:
        # Polling suits any loop, and the wait is rare and a few milliseconds long.
        while not (self.answered or self.overdue):
            await event_loops.sleep(0.001)
