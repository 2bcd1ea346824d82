"""A short wait, after which a call that has not been sent asks again."""

from collections.abc import Callable

from .._runtime import event_loops

SHORTEST, LONGEST = 0.001, 0.01  # seconds. They begin short, since most calls end soon


class Pause:
    answered = False  # unlike a `Wait` for the store, it brings no answer

    def __init__(self, waited: float, sleep: Callable[[float], object]) -> None:
        self._seconds, self._sleep = min(LONGEST, SHORTEST + waited / 4), sleep

    def block(self) -> None:
        self._sleep(self._seconds)

    async def sleep(self) -> None:
        await event_loops.sleep(self._seconds)
