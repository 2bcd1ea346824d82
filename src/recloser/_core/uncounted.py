"""The calls that ended with no lock taken, until their gate next decides something."""

import itertools
import math
import sys

from .stats import BOUNDS, Counts

# A call in the first bucket of latency would feel any more than `+=`, which the GIL makes safe.
QUICK = BOUNDS[0] if getattr(sys, "_is_gil_enabled", lambda: True)() else -math.inf
MOST_DURATIONS = 512


class Uncounted:
    """Any thread may add to it at any time.

    Attributes:
        quick: The number of successes that took no longer than `QUICK`.
        seconds: What those took together.
        durations: Of the other successes.
        latest: When the last success was, if there is any.
        refusals: Ticks for a call that an open circuit refused.
    """

    __slots__ = ("_taken", "durations", "latest", "quick", "refusals", "seconds")

    def __init__(self) -> None:
        self.quick, self.seconds = 0, 0.0
        self.refusals, self._taken = itertools.count(), 0
        self.durations: list[float] = []
        self.latest: float | None = None

    def take(self) -> tuple[Counts, list[float], int]:
        """The successes, the durations of those that were not quick, and the refusals."""
        quick, seconds = self.quick, self.seconds
        self.quick, self.seconds, self.latest = 0, 0.0, None
        successes = Counts({"success": quick}, {0: quick}, max(0.0, seconds)) if quick else Counts()
        if durations := self.durations[:]:
            del self.durations[: len(durations)]
            successes.count("success", len(durations))
            successes.time(durations)
        ticks = next(self.refusals)  # the only way to read it, which ticks it too
        refused, self._taken = ticks - self._taken, ticks + 1
        return successes, durations, refused
