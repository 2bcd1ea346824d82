"""How long the first request in a server's queue has waited."""

from .crowding import BRIEF


class QueueWait:
    """Servers tell only how long their queue is, so the wait is worked out from marks.

    A mark holds a time, and what the count of served requests will be once everything queued at
    that time is served. Until the count gets there, the first request has waited at least since the
    mark.
    """

    __slots__ = ("marks",)

    def __init__(self) -> None:
        self.marks: list[tuple[float, float]] = []

    def measure(self, now: float, length: int, served: float) -> float | None:
        """The seconds, or None if there is no queue. Several threads may ask at once."""
        if not length:
            self.marks = []
            return None
        marks = [(at, last) for at, last in self.marks if last > served]
        if not marks or (now - marks[-1][0] > BRIEF and served + length > marks[-1][1]):
            marks.append((now, served + length))
        self.marks = marks
        return now - marks[0][0]
