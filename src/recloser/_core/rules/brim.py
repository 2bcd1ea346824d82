"""The pause before a pool's last thread: a hang can fill a small pool before any call is late."""

from .crowding import HICCUP, SHARE, Calls
from .latency import LATE, Latency

# Pauses that hold up other requests may take this share of one thread's time, and so many seconds
# in one go. A pool that needs more is too busy for them, and makes none for a while.
PAUSING_SHARE, MOST_AT_ONCE, BREAK = 1 / 3, 2.0, 30.0


def pauses(held: int, waited: float, own: Calls, rate: float, latency: Latency) -> bool:
    """Whether a call should wait for one of the `held` calls to end.

    It should if it would be trouble that none did, unless everyday traffic needs the thread.
    """
    if not own.ages or waited >= HICCUP:
        return False
    is_spare = rate * latency.mean < held * SHARE - 0.15
    is_suspect = own.ages[-1] > latency.late_after / LATE
    return (is_spare or is_suspect) and own.are_too_late(latency, HICCUP - waited)


def can_afford(now: float, paid_until: float) -> bool:
    return paid_until - now <= MOST_AT_ONCE / PAUSING_SHARE


def paid_until_after(pause: float, now: float, paid_until: float) -> float:
    """When the pool will have made up for its pauses, once it has made this one too."""
    paid_until = max(now, paid_until) + pause / PAUSING_SHARE
    return paid_until if can_afford(now, paid_until) else paid_until + BREAK
