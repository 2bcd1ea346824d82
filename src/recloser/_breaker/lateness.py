"""When a call that has a limit on its time becomes late, and so counts as a failure."""

import math


class Lateness:
    """Most calls have none, because nothing limits their time or a timeout ends them.

    Four kinds have one: a call under `slow_call`, a probe, a call that `call_timeout` cannot
    interrupt, and a call that has run on past its deadline.

    Attributes:
        allowed: For how many seconds the call may wait for an answer.
        at: When it becomes late, or became so. It is infinity while it is not waiting.
    """

    __slots__ = ("allowed", "at")

    def __init__(self, now: float, allowed: float) -> None:
        self.allowed, self.at = allowed, now + allowed

    def wait_from(self, began: float) -> None:
        """Its wait for an answer counts from this time."""
        self.at = began + self.allowed

    def answered(self, now: float) -> None:
        """An item of a stream has come. If that was too late, the call stays late."""
        if now < self.at:
            self.at = math.inf

    def asked_again(self, now: float) -> None:
        """The reader of a stream is waiting for its next item."""
        self.at = min(self.at, now + self.allowed)
