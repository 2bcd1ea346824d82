"""The calls that are running through one gate."""

import math

from ..._settings.settings import Settings
from ..call import Call


class InFlight:
    """A call is added under the gate's lock. One that was interrupted may be removed without it.

    Attributes:
        placed: The calls that count towards `max_concurrency`, silence and queueing.
        unplaced: Those that do not: calls inside another, and calls that a breaker in shadow
            would have refused.
        abandoned: Those whose caller has left while their thread runs on. They keep their place.
        next_late: No call becomes late before this time, not even one that has yet to begin.
    """

    __slots__ = ("abandoned", "next_late", "placed", "unplaced")

    def __init__(self) -> None:
        self.placed: set[Call] = set()
        self.unplaced: set[Call] = set()
        self.abandoned: set[Call] = set()
        self.next_late = -math.inf

    def __bool__(self) -> bool:
        return bool(self.placed or self.unplaced or self.abandoned)

    def running(self) -> list[Call]:
        """The calls that have not ended, apart from those inside another that is in flight.

        It needs no lock.
        """
        calls = {call for call in self.placed.copy() | self.unplaced.copy() if not call.done}
        parents = calls | self.abandoned.copy()
        return [call for call in calls if call.parent not in parents]

    def has_room(self, places: int) -> bool:
        """Whether one of these places is free, or is held by a call that was never settled."""
        if len(self.placed) + len(self.abandoned) < places:
            return True
        self._drop_unsettled()
        return len(self.placed) + len(self.abandoned) < places

    def remove(self, call: Call) -> None:
        self.placed.discard(call)
        self.unplaced.discard(call)

    def _drop_unsettled(self) -> None:
        """Free the places of calls that were interrupted before they could be settled."""
        for call in self.placed | self.unplaced:
            if call.done:
                self.remove(call)

    def look_for_late_calls_soon(self) -> None:
        """Call this when a call's time has been shortened."""
        self.next_late = -math.inf

    def find_late(self, now: float, settings: Settings) -> list[Call]:
        """The calls that have become late and have yet to be counted, earliest first."""
        if now < self.next_late:
            return []
        self._drop_unsettled()
        uncounted = (call for call in self.placed | self.unplaced if call.outcome is None)
        times = {call: call.lateness.at for call in uncounted if call.lateness}
        for_newcomers = now + (settings.slow_call or settings.call_timeout or math.inf)
        self.next_late = min([for_newcomers, *(at for at in times.values() if at > now)])
        return sorted((call for call, at in times.items() if at <= now), key=times.__getitem__)

    def clear(self) -> None:
        for calls in (self.placed, self.unplaced, self.abandoned):
            calls.clear()
