"""Telling one host's trouble from everyone's.

A host with a broken route or resolver fails every call, and so trips the shared circuit. A worker
of another server that was busy and healthy holds that trip off for a moment, and overturns it if
its calls go on succeeding. The workers that were failing then stay open by themselves.
So do workers whose server has tripped it again after a recovery that they had no part in.
"""

import math
from dataclasses import dataclass

from .._core.rules.causes import Cause, Reason
from .._core.rules.circuit import CLOSED, Circuit
from .journal import SKEW
from .record import Record

# Busy and healthy: this many successes in a row, with no pause longer than this.
STREAK, PAUSE = 5, 0.5
GRACE = 0.15
OVERTURNED = Cause(Reason.OVERTURNED)


@dataclass(slots=True)
class Witness:
    """How this worker's own latest calls ended. Times are on its own clock."""

    failures: int = 0
    successes: int = 0
    busy_since: float = math.inf
    last_success: float = -math.inf
    opened_at: float = math.inf  # when its circuit first opened, since its last success

    def succeeded(self, at: float, calls: int) -> None:
        if at - self.last_success > PAUSE:
            self.successes, self.busy_since = 0, math.inf
        self.failures, self.successes, self.last_success = 0, self.successes + calls, at
        self.opened_at = math.inf
        if self.successes >= STREAK:
            self.busy_since = min(self.busy_since, at)

    def failed(self) -> None:
        self.failures, self.successes, self.busy_since = self.failures + 1, 0, math.inf

    def doubts(self, record: Record, own: Circuit, server: str, lead: float) -> bool:
        """Whether the record was tripped by other servers, while this worker was healthy."""
        shared = record.circuit
        return (
            shared.state is not CLOSED
            and shared.override is None
            and own.is_running(CLOSED)
            and self.busy_since < shared.outage_began - lead < self.last_success + PAUSE
            and record.failing.get(server, -math.inf) < shared.evidence.run_began
        )

    def has_succeeded_since(self, shared: Circuit, lead: float) -> bool:
        return self.last_success > shared.outage_began - lead + SKEW

    def is_still_hearing(self, shared: Circuit, lead: float, now: float) -> bool:
        """Whether a trip that it doubts must wait: for its next call, or to be overturned."""
        return now < shared.outage_began - lead + GRACE or self.has_succeeded_since(shared, lead)

    def stands_alone(self, shared: Circuit, own: Circuit, server_failed_at: float) -> bool:
        """Whether to stay open though the shared circuit closes. All times are on its own clock."""
        if any(
            change.cause.by_operator and change.at > self.opened_at for change in shared.changes
        ):
            self.opened_at = math.inf
            return False
        if own.state is CLOSED or own.override:
            return False
        self.opened_at = min(self.opened_at, own.outage_began)
        overturned = any(change.cause == OVERTURNED for change in shared.changes[-1:])
        relapsed = server_failed_at > self.opened_at + PAUSE
        return self.failures > 0 and shared.since > own.outage_began and (overturned or relapsed)
