"""The calls that are running through one gate."""

import math

from .._settings.settings import Settings
from .call import Call


class InFlight:
    """A call is added under the gate's lock. An interrupted one may be removed without it.

    Attributes:
        placed: Those that take a place in the bulkhead.
        unplaced: Those inside another, and those that only shadow mode let through.
        abandoned: Those whose caller has left, while their thread runs on. They keep a place.
        next_late: No call becomes late before this time, not even one that has yet to begin.
    """

    __slots__ = ("abandoned", "next_late", "placed", "unplaced")

    def __init__(self) -> None:
        self.placed: set[Call] = set()
        self.unplaced: set[Call] = set()
        self.abandoned: set[Call] = set()
        self.next_late = -math.inf

    def __len__(self) -> int:
        return len(self.placed) + len(self.abandoned)

    def give_place(self, call: Call, places: float | None) -> bool:
        """Give a call a place, if there is one. A place that a lost call holds will do."""
        if places is not None and len(self) >= places:
            self.drop_lost()
            if len(self) >= places:
                return False
        self.placed.add(call)
        return True

    def streams(self) -> list[Call]:
        """The calls that have been answered, and go on."""
        return [
            each for each in self.placed.copy() if each.answered_at is not None or each.is_long_poll
        ]

    def remove(self, call: Call) -> None:
        self.placed.discard(call)
        self.unplaced.discard(call)

    def drop_lost(self) -> None:
        """Free the places of calls that were interrupted before they could be settled."""
        for call in self.placed | self.unplaced:
            if call.done:
                self.remove(call)

    def take_late(self, now: float, settings: Settings) -> list[tuple[float, Call]]:
        """The calls that have become late, each with its time, in order."""
        if now < self.next_late:
            return []
        self.drop_lost()
        dues = [(call.due, call) for call in self.placed | self.unplaced]
        newcomers = now + (settings.slow_call or settings.call_timeout or math.inf)
        self.next_late = min([newcomers, *(due for due, _ in dues if due > now)])
        return sorted((pair for pair in dues if pair[0] <= now), key=lambda pair: pair[0])

    def clear(self) -> None:
        for calls in (self.placed, self.unplaced, self.abandoned):
            calls.clear()
