"""Tracks code that runs under a `call_timeout`, which may continue after its caller has left."""

import math
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Protocol

from . import event_loops, real_time


class Breaker(Protocol):
    name: str
    key: str | None


class TimedWork:
    """The work of one timed call. `begin` records it in the context, and so in later copies too.

    Args:
        is_async: Whether the work is async, in which case the timeout cancels its task.

    Attributes:
        due: When its time runs out, by `real_time`. It is infinity once the deadline is lifted.
        has_changed_things: Whether it has sent something that is unsafe to repeat.
    """

    has_changed_things = False

    def __init__(self, breaker: Breaker, seconds: float, *, is_async: bool) -> None:
        self.breaker, self.seconds, self._is_async = breaker, seconds, is_async
        self.due = real_time.now() + seconds

    def begin(self) -> None:
        self.outer = innermost_work.get()
        innermost_work.set(self)

    def leave(self) -> None:
        """Stop treating the code that follows in this context as part of this work."""
        if innermost_work.get() is self:
            innermost_work.set(self.outer)

    def lift(self) -> None:
        """Remove the deadline, including for any task or thread that the work started."""
        self.due = math.inf

    def is_late(self) -> bool:
        """Whether its time has run out, and the current code is still a part of it.

        Cancellation stops all the async code that the work was awaiting. Async code that still
        runs is either cleaning up or was meant to outlive the call, so it is not late.
        """
        if real_time.now() < self.due:
            return False
        return not (self._is_async and event_loops.on_event_loop())


innermost_work: ContextVar[TimedWork | None] = ContextVar("recloser_timed_work", default=None)


def all_work() -> Iterator[TimedWork]:
    """Yield the timed calls that the current code is a part of, innermost first."""
    work = innermost_work.get()
    while work is not None:
        yield work
        work = work.outer


def note_change() -> None:
    """Record that a change is being sent, so that the rest of the work is allowed to finish."""
    for work in all_work():
        work.has_changed_things = True


def abandoned_work() -> TimedWork | None:
    """Return the timed call, if any, whose time ran out before it had changed anything."""
    return next((x for x in all_work() if x.is_late() and not x.has_changed_things), None)


def is_finishing_work() -> bool:
    """Whether time has run out for the current code, but it had begun to change things by then."""
    late = [work for work in all_work() if work.is_late()]
    return bool(late) and all(work.has_changed_things for work in late)
