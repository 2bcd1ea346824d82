"""How long a call has taken, and when it becomes late."""

import math


class Stopwatch:
    """Times one call, on its breaker's clock. A call that is late counts as a failure.

    Attributes:
        allowed: For how many seconds the call may wait for an answer before it is late.
        arrived: When the call asked to be admitted.
        started: When it was admitted.
        answered_at: When a stream had its first answer. The rest goes at its reader's pace.
        is_long_poll: Whether the call is meant to block. It is then never late.
        connected_in: The seconds that a database call took to get its connection.
        excused: The seconds that do not make it late, such as a wait for its client's own pool.
    """

    answered_at: float | None = None
    is_long_poll = False
    connected_in = excused = 0.0
    _asked_again_at = _became_late_at = math.inf

    def __init__(self, now: float, allowed: float) -> None:
        self.arrived = self.started = now
        self.allowed = allowed

    def duration(self, now: float) -> float:
        """The seconds until the first answer, or until now if there has been none."""
        return (now if self.answered_at is None else self.answered_at) - self.started

    def late_at(self) -> float:
        """When the call becomes late, or became so. It is infinity if that cannot happen."""
        if self.is_long_poll:
            return math.inf
        if self.answered_at is None:
            return self.started + self.excused + self.allowed
        return min(self._became_late_at, self._asked_again_at + self.allowed)

    def answered(self, now: float) -> None:
        """Stop, because an item of a stream has come. If that was too late, the call stays late."""
        if (late_at := self.late_at()) <= now:
            self._became_late_at = late_at
        self._asked_again_at = math.inf
        if self.answered_at is None:
            self.answered_at = now

    def asked_again(self, now: float) -> None:
        """Start again, for the next item of a stream."""
        self._asked_again_at = now
