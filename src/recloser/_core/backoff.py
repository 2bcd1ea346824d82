"""When a failed call is worth another attempt."""

import random
from dataclasses import dataclass

from . import checks
from .checks import Duration

# A first attempt earns a share of a retry. Time earns a few too, so that a quiet app can retry.
EARNED_PER_CALL = 0.17
EARNED_PER_SECOND = 0.2
MOST_SAVED = 10.0


@dataclass(frozen=True, slots=True, init=False)
class Retry:
    """Repeat a failed call, with exponential backoff and jitter.

    Args:
        attempts: The most attempts in all, the first included.
        backoff: The first wait, in seconds. It doubles each time, and jitter takes up to half off.
        max_wait: The longest wait, in seconds. A longer `Retry-After` ends the attempts.
    """

    attempts: int
    backoff: float
    max_wait: float

    def __init__(
        self, attempts: int = 3, *, backoff: Duration = 0.1, max_wait: Duration = 5.0
    ) -> None:
        object.__setattr__(self, "attempts", checks.count("attempts", attempts))
        object.__setattr__(self, "backoff", checks.duration("backoff", backoff))
        object.__setattr__(self, "max_wait", checks.duration("max_wait", max_wait))
        if self.backoff > self.max_wait:
            raise ValueError(f"backoff ({backoff}) must not be longer than max_wait ({max_wait})")


def wait_before_retry(retry: Retry, made: int, retry_after: float | None) -> float | None:
    """Seconds to wait after `made` failed attempts, or None to give up."""
    asked = retry_after or 0.0
    if made >= retry.attempts or asked > retry.max_wait:
        return None
    backoff = min(retry.max_wait, retry.backoff * 2.0 ** min(made - 1, 64))
    return max(asked, backoff * random.uniform(0.5, 1.0))


@dataclass(slots=True)
class Budget:
    """Keeps retries a small share of calls, so that they cannot swamp a struggling dependency."""

    at: float
    saved: float = MOST_SAVED

    def earn(self, now: float) -> None:
        earned = EARNED_PER_CALL + (now - self.at) * EARNED_PER_SECOND
        self.saved, self.at = min(MOST_SAVED, self.saved + earned), now

    def spend(self) -> bool:
        if self.saved < 1:
            return False
        self.saved -= 1
        return True
