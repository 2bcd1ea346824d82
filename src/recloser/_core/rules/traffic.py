"""The rate at which calls want a dependency."""

import math
from dataclasses import dataclass

RATE_MEMORY = 30.0  # seconds
SHORTEST_PAUSE = 0.25


@dataclass(slots=True)
class Traffic:
    """The calls that want a dependency, sent or not. Older ones weigh less."""

    since: float
    latest: float
    calls: float = 0.0

    def has_paused(self, now: float) -> bool:
        """Whether it has been quiet for longer than happens at the rate that there was."""
        gap = now - self.latest
        return gap > SHORTEST_PAUSE and gap * self.calls > 10 * self._span(self.latest)

    def arrived(self, now: float) -> None:
        kept = math.exp((self.latest - now) / RATE_MEMORY) if now > self.latest else 1.0
        self.calls, self.latest = self.calls * kept + 1, now

    def least_rate(self, now: float, over: float = 0.0) -> float:
        """Calls a second over at least so many seconds, less what luck may have added."""
        span = max(self._span(now), min(over, RATE_MEMORY))
        return max(0.0, self.calls - 1.5 * math.sqrt(self.calls)) / span

    def rate(self, now: float) -> float:
        return self.calls / self._span(now)

    def after(self, then: float, calls_then: float) -> "Traffic":
        """The part of it that came after a time at which `calls` was `calls_then`."""
        calls = self.calls - calls_then * math.exp((then - self.latest) / RATE_MEMORY)
        return Traffic(then, self.latest, max(0.0, calls))

    def _span(self, now: float) -> float:
        return max(1.0, -RATE_MEMORY * math.expm1(min(0.0, self.since - now) / RATE_MEMORY))
