"""Noticing that a dependency has stopped answering, and trying it now and then."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from .operations import Timing

QUIET = 4.0  # A silence takes at least this many seconds with no answer.
SOONEST = 0.5  # No call is overdue before this age, in seconds.
# A silence needs `SEVERAL` waiting requests. It needs `MANY` if the dependency has lately left some
# calls hanging while it answered others, since a few could then hang by chance.
SEVERAL, MANY = 4, 15
PATCHY_FOR = 60.0
# This many calls are refused before the first trial, the second, and each later one.
REFUSALS = (3, 15, 25)
LEAST_APART, MOST_APART = 1.0, 30.0  # These bound the seconds between trials.


def overdue_after(timing: Timing) -> float:
    """The age at which a call is far past what its operation takes."""
    return max(SOONEST, 2 * timing.longest)


class Unanswered(NamedTuple):
    """A request's first call since the dependency last answered."""

    overdue_at: float
    sent: float
    operation: str


@dataclass(slots=True)
class Silence:
    """A period in which the dependency answers nothing. Any answer ends it.

    Attributes:
        began: When the silence began, or infinity if there is none.
        operations: The operations of the calls that were waiting when it began.
        patchy_at: When a call last hung while others were answered.
    """

    began: float = math.inf
    operations: frozenset[str] = frozenset()
    patchy_at: float = -math.inf
    tried_at: float = 0.0
    trials: int = 0
    refused: int = 0

    def __bool__(self) -> bool:
        return self.began < math.inf

    def look(self, now: float, calls: list[Unanswered]) -> float:
        """Begin a silence if enough calls are overdue, and return when to check again."""
        needed = MANY if now - self.patchy_at < PATCHY_FOR else SEVERAL
        soonest = sorted(calls)[:needed]
        if len(soonest) < needed:
            return now + SOONEST
        due = max(min(call.sent for call in soonest) + QUIET, soonest[-1].overdue_at)
        if now >= due:
            self.began = now
            self.tried_at = now
            self.trials = 0
            self.refused = 0
            self.operations = frozenset(call.operation for call in calls)
        return min(due, now + SOONEST)

    def lets_through(self, now: float) -> bool:
        apart = now - self.tried_at
        is_turn = self.refused >= REFUSALS[min(self.trials, len(REFUSALS) - 1)]
        if apart < MOST_APART and not (is_turn and apart >= LEAST_APART):
            self.refused += 1
            return False
        self.tried_at = now
        self.trials += 1
        self.refused = 0
        return True

    def follow(self, now: float, heard_at: float) -> None:
        """End the silence at an answer, or when the last trial is too old to prove anything."""
        if heard_at >= self.began or now - self.tried_at > 2 * MOST_APART:
            self.end()

    def end(self) -> None:
        self.began = math.inf
