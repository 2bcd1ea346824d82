"""The rate at which calls want a late dependency, when a full pool hides those that queue."""

import math
from dataclasses import dataclass

from .traffic import Traffic

LONGEST_QUEUE = 2.5  # seconds for which other requests may wait while the rate is in doubt
LUCK = 0.5  # standard deviations by which unseen calls may outnumber an estimate
# A queue that has not emptied in so many calls and seconds is growing, whatever the rate seems.
ENDLESS_CALLS, ENDLESS_SECONDS = 40, 10.0


@dataclass(slots=True)
class Backlog:
    """What is known of the queue for threads, in one spell of a dependency's trouble.

    Callers may surge or slow down with a dependency, so the rate from before is only a guess.

    Attributes:
        began: When the spell was first looked at.
        since: When the oldest call then running was sent.
        calls_then: The traffic's `calls` at `since`.
        empty_at: When it was last seen that no request was queueing.
        last_then: The number of the dependency's last call at `empty_at`.
        rate: At which calls are taken to have come since, seen or not.
    """

    began: float = -math.inf
    since: float = -math.inf
    calls_then: float = 0.0
    empty_at: float = -math.inf
    last_then: float = 0.0
    rate: float = 0.0

    def was_empty(self, at: float, last: float, traffic: Traffic) -> None:
        self.empty_at, self.last_then = at, last
        self.rate = traffic.after(self.since, self.calls_then).likely_rate(at, traffic.rate(at))

    def rates(self, now: float, traffic: Traffic, over: float) -> tuple[float, float]:
        """The least rate by the calls from before, and by those that the spell has seen."""
        lately = traffic.after(self.since, self.calls_then)
        return min(traffic.least_rate(now, over), self.rate), lately.least_rate(now, over)

    def has_lasted(self, now: float) -> bool:
        return now - self.empty_at >= LONGEST_QUEUE

    def is_too_long(self, then: float, last: float) -> bool:
        """Whether its first request will have waited `LONGEST_QUEUE`, if calls keep to `rate`."""
        sent = max(0.0, last - self.last_then)
        return self.rate * (then - LONGEST_QUEUE - self.empty_at) >= sent - LUCK * math.sqrt(sent)

    def is_endless(self, now: float, last: float) -> bool:
        return last - self.last_then >= ENDLESS_CALLS and now - self.empty_at >= ENDLESS_SECONDS
