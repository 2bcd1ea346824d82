"""The rate at which calls want a dependency."""

import math
from dataclasses import dataclass

RATE_MEMORY = 30.0  # seconds
SHORTEST_PAUSE, INSTANT = 0.25, 0.001
BURST = 0.25  # seconds, within which calls may have come together and so show no rate
LUCK = 1.5  # standard deviations
LONG_FORGOTTEN = 20  # times `RATE_MEMORY`


@dataclass(slots=True)
class Traffic:
    """The calls that want a dependency, sent or not. Older ones weigh less."""

    since: float
    latest: float
    calls: float = 0.0

    def has_paused(self, now: float) -> bool:
        """Whether it has been quiet for longer than happens at the rate that there was."""
        gap = now - self.latest
        return gap > SHORTEST_PAUSE and gap * self.calls > 10 * self.span(self.latest)

    def arrived(self, now: float) -> None:
        kept = math.exp((self.latest - now) / RATE_MEMORY) if now > self.latest else 1.0
        self.calls, self.latest = self.calls * kept + 1, now

    def least_rate(self, now: float, over: float = 0.0, luck: float = LUCK) -> float:
        """Calls a second over at least so many seconds, less what luck may have added."""
        span = max(self.span(now), min(over, RATE_MEMORY))
        return max(0.0, self.calls - luck * math.sqrt(self.calls)) / span

    def rate(self, now: float) -> float:
        return self.calls / self.span(now)

    def likely_rate(self, now: float, expected: float) -> float:
        """The expected rate, unless these calls are too few for that, or too many for luck."""
        calls, span = max(1.0, self.calls), self.span(now, least=INSTANT)
        least = (calls - LUCK * math.sqrt(calls)) / max(span, BURST)
        return max(least, min(calls / span, expected))

    def calls_at(self, then: float, calls_since: float) -> float:
        """What `calls` was at a time since which there have been so many."""
        memories = min((self.latest - then) / RATE_MEMORY, LONG_FORGOTTEN)
        return max(0.0, self.calls - calls_since) * math.exp(memories)

    def after(self, then: float, calls_then: float) -> "Traffic":
        """The part of it that came after a time at which `calls` was `calls_then`."""
        calls = self.calls - calls_then * math.exp(min(0.0, then - self.latest) / RATE_MEMORY)
        return Traffic(then, self.latest, max(0.0, calls))

    def span(self, now: float, least: float = 1.0) -> float:
        """The seconds that it covers, weighted as its calls are."""
        return max(least, -RATE_MEMORY * math.expm1(min(0.0, self.since - now) / RATE_MEMORY))
