"""When a failed call is worth another attempt."""

import random
from dataclasses import dataclass

from .._settings.settings import Retry

# A first attempt earns a share of a retry. Time earns a few too, so that a quiet app can retry.
EARNED_PER_CALL = 0.17
EARNED_PER_SECOND = 0.2
MOST_SAVED = 10.0


def wait_before_retry(retry: Retry, made: int, retry_after: float | None) -> float | None:
    """Seconds to wait after `made` failed attempts, or None to give up."""
    asked = retry_after or 0.0
    if made >= retry.attempts or asked > retry.max_wait:
        return None
    backoff = min(retry.max_wait, retry.backoff * 2.0 ** min(made - 1, 64))
    return max(asked, backoff * random.uniform(0.5, 1.0))


@dataclass(slots=True)
class RetryBudget:
    """Keeps retries a small share of calls, so that they cannot swamp a struggling dependency.

    Attributes:
        at: When a retry was last asked for.
        calls: How many first attempts have ended since then.
        saved: How many retries were left then.
    """

    at: float
    calls: int = 0
    saved: float = MOST_SAVED

    def spend(self, now: float) -> bool:
        """Take one retry, if there is one to take."""
        earned = self.calls * EARNED_PER_CALL + (now - self.at) * EARNED_PER_SECOND
        self.saved = min(MOST_SAVED, self.saved + earned)
        self.at = now
        self.calls = 0
        if self.saved < 1:
            return False
        self.saved -= 1
        self.calls = -1  # The retry will be counted as a call too, but it must earn nothing.
        return True
