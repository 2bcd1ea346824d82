"""Telling one worker's trouble from everyone's.

A host with a broken route or resolver fails every call, and so trips the shared circuit. A worker
whose own calls have all been succeeding holds that trip off for a moment, and overturns it if
they go on succeeding. The workers that were failing then stay open by themselves.
"""

import math
from dataclasses import dataclass

from .._core.circuit import CLOSED, Circuit
from .journal import SKEW

STREAK = 3
LATELY = 1.0
GRACE = 0.15
OVERTURNED = "another worker's calls still succeed"


@dataclass(slots=True)
class Witness:
    """How this worker's own latest calls ended. Times are on its own clock."""

    failures: int = 0
    successes: int = 0
    first_success: float = -math.inf
    last_success: float = -math.inf

    def succeeded(self, at: float, calls: int) -> None:
        if not self.successes:
            self.first_success = at
        self.failures, self.successes, self.last_success = 0, self.successes + calls, at

    def failed(self) -> None:
        self.failures, self.successes = self.failures + 1, 0

    def doubts(self, shared: Circuit, own: Circuit, lead: float) -> bool:
        """Whether it was busy and healthy when the shared circuit tripped, and still is closed."""
        tripped_at = shared.outage_began - lead
        return (
            shared.state is not CLOSED
            and shared.override is None
            and own.is_running(CLOSED)
            and self.first_success < tripped_at < self.last_success + LATELY
            and self.successes > 0
        )

    def overturns(self, shared: Circuit, own: Circuit, lead: float) -> bool:
        return (
            self.doubts(shared, own, lead)
            and self.successes >= STREAK
            and self.last_success > shared.outage_began - lead + SKEW
        )

    def holds_off(self, shared: Circuit, own: Circuit, lead: float, now: float) -> bool:
        in_grace = now < shared.outage_began - lead + GRACE
        return self.overturns(shared, own, lead) or (in_grace and self.doubts(shared, own, lead))

    def stands_alone(self, shared: Circuit, own: Circuit) -> bool:
        """Whether its trip was overturned while its calls fail. Both are on its own clock."""
        overturned = any(change.cause == OVERTURNED for change in shared.changes[-1:])
        tripped = own.state is not CLOSED and own.override is None
        return overturned and tripped and self.failures > 0 and shared.since > own.outage_began
