"""What a shop's visitors saw of an outage."""

import math
from dataclasses import dataclass

from harness.traffic import Visit, between, has_gaps, percentile

from .stage import PRODUCT

# Recovery must hold for this long, so that one lucky probe does not pass for it.
SETTLED_SECONDS = 2.0
PROMPT_SECONDS = 1.0


def is_served(visit: Visit) -> bool:
    return visit.status == 200


def is_whole(visit: Visit) -> bool:
    """Served, and with its recommendations if it is a product page."""
    return is_served(visit) and (visit.stream.path != PRODUCT or b"also like" in visit.body)


def latency(visits: list[Visit], share: float) -> str:
    seconds = percentile(visits, share)
    if math.isinf(seconds):
        return f"over {visits[0].stream.patience:g} s"
    return f"{seconds * 1000:,.0f} ms"


def recovery(visits: list[Visit], mended: float) -> float | None:
    """Seconds from the mending until every page was whole and prompt, or None if not yet."""
    since = between(visits, mended)
    bad = [visit.due for visit in since if not is_whole(visit) or visit.seconds > PROMPT_SECONDS]
    last_bad = max(bad, default=mended)
    later = [v.due for v in since if v.due > last_bad and v.stream.path == PRODUCT]
    if has_gaps(visits) or not later or max(later) - min(later) < SETTLED_SECONDS:
        return None
    return min(later) - mended


@dataclass(frozen=True)
class Outage:
    """Every visit of a run, and when the service was `broken` and `mended`."""

    visits: list[Visit]
    broken: float
    mended: float
    calls_while_broken: int

    def during(self, path: str | None = None) -> list[Visit]:
        visits = between(self.visits, self.broken, self.mended)
        return [visit for visit in visits if path in (None, visit.stream.path)]

    def served(self, path: str | None = None) -> str:
        visits = self.during(path)
        served = sum(map(is_served, visits))
        return f"{served * 100 // len(visits)}% ({served} of {len(visits)})"

    def time_to_recover(self) -> str:
        seconds = recovery(self.visits, self.mended)
        return "not seen" if seconds is None else f"{seconds:.1f} s"
