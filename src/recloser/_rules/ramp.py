"""Letting traffic back gradually to a dependency that fell over when it all came back."""

import math
from dataclasses import dataclass
from typing import NamedTuple

# A trip is a relapse if it comes within `AT_ONCE` seconds of closing. It is also one if it comes
# within about the previous outage's length, and lasts at least `BLIP` seconds.
AT_ONCE = BLIP = 1.0
LEAST_WATCH, MOST_WATCH = 5.0, 30.0
# Each further relapse starts from half the share, and takes twice as long.
FIRST_SHARE, FIRST_LENGTH, MOST_RELAPSES = 0.1, 8.0, 5
TRICKLE = 1.0  # This many calls a second pass, however small the share.
MOST_SAVED = 3.0


class Ramp(NamedTuple):
    """The latest recovery."""

    relapses: int = 0
    began: float = -math.inf
    closed_at: float = -math.inf
    watch: float = 0.0  # A trip within this many seconds of the ramp's end may be a relapse.

    @property
    def ends(self) -> float:
        return self.began + (FIRST_LENGTH * 2.0 ** (self.relapses - 1) if self.relapses else 0)

    def share(self, now: float) -> float:
        """The share of calls to let through."""
        if now >= self.ends or not self.relapses:
            return 1.0
        to_go = (self.ends - now) / (self.ends - self.began)
        return float((FIRST_SHARE / 2 ** (self.relapses - 1)) ** to_go)

    def after_outage(self, tripped_at: float, now: float) -> "Ramp":
        outage = now - tripped_at
        watch = min(max(outage, LEAST_WATCH), MOST_WATCH)
        is_soon = tripped_at < self.ends + self.watch
        if tripped_at - self.closed_at < AT_ONCE or (is_soon and outage >= BLIP):
            return Ramp(min(self.relapses + 1, MOST_RELAPSES), now, now, watch)
        return self._replace(closed_at=now) if now < self.ends else Ramp(0, now, now, watch)


@dataclass(slots=True)
class Pacer:
    """Spreads a share of the calls evenly."""

    at: float = -math.inf
    saved: float = 0.0

    def lets_through(self, now: float, share: float) -> bool:
        self.saved = min(MOST_SAVED, self.saved + share + (now - self.at) * TRICKLE)
        self.at = now
        if self.saved < 1:
            return False
        self.saved -= 1
        return True
