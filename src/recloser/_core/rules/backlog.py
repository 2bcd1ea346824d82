"""The rate at which calls want a late dependency, when a full pool hides those that queue."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from .traffic import Traffic

LUCK = 2.0  # standard deviations. A spell's calls are few, and it began because they bunched
UNCOUNTED = math.inf  # the length of a queue, if all that is known is that there is one


class Rates(NamedTuple):
    """Calls a second, in a spell of trouble.

    Attributes:
        likely: The rate from before it, unless its calls have come more slowly, or plainly faster.
        least: By its own calls alone, with those that are likely to be in the queue.
    """

    likely: float
    least: float


@dataclass(slots=True)
class Backlog:
    """The queue for threads, in one spell of a dependency's trouble.

    Callers may surge or slow down with a dependency, so the rate from before is only a guess.

    Attributes:
        began: When the spell was first looked at.
        since: When the oldest call then running was sent.
        calls_then: The traffic's `calls` at `since`.
        front: When the first request in the queue came. Every call from before has been seen.
        length: The requests of all kinds that were in the queue at `looked_at`.
    """

    began: float = -math.inf
    since: float = 0.0
    calls_then: float = 0.0
    front: float = 0.0
    looked_at: float = 0.0
    length: float = 0.0

    def look(self, now: float, length: float) -> None:
        """Those in the queue are taken to have come at even intervals, and to leave in order."""
        if not length:
            self.front = now
        elif length < self.length:
            self.front += (self.looked_at - self.front) * (1 - length / self.length)
        self.looked_at, self.length = now, length

    def rates(self, traffic: Traffic, over: float = 0.0) -> Rates:
        """`over` is the fewest seconds that make a rate."""
        lately, before = traffic.after(self.since, self.calls_then), traffic.rate(self.front)
        likely = lately.likely_rate(self.front, before)
        if self.length == UNCOUNTED:  # `front` stands still, so calls would seem to come faster
            likely = min(likely, before)
            lately.calls = max(lately.calls, likely * lately.span(self.looked_at))
        else:
            waited = max(0.0, self.looked_at - self.front)  # another worker may have looked later
            lately.calls += min(self.length, likely * waited)
        return Rates(likely, lately.least_rate(self.looked_at, over, LUCK))
