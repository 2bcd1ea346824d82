"""The code that runs under a `call_timeout`, which may run on after its caller has left."""

import math
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Protocol

from . import event_loops, real_time


class Breaker(Protocol):
    name: str
    key: str | None


class TimedWork:
    """The work of one call. It is in its context from `begin`, and in any copy made of that.

    Args:
        is_cancelled: Whether it is async, so that it is stopped by cancelling its task.

    Attributes:
        due: When its time runs out, by `real_time`. It is infinity once it has ended in time.
        has_changed_things: Whether it has sent something that is unsafe to repeat.
    """

    has_changed_things = False

    def __init__(self, breaker: Breaker, seconds: float, *, is_cancelled: bool) -> None:
        self.breaker, self.seconds, self._is_cancelled = breaker, seconds, is_cancelled
        self.due = real_time.now() + seconds

    def begin(self) -> None:
        self.outer = innermost_work.get()
        innermost_work.set(self)

    def leave(self) -> None:
        """The code that follows in this context is the caller's."""
        if innermost_work.get() is self:
            innermost_work.set(self.outer)

    def lift(self) -> None:
        """It has ended in time. A task or a thread that it started has no deadline from now on."""
        self.due = math.inf

    def is_late(self) -> bool:
        """Whether its time has run out, and the current code is still a part of it.

        A cancellation stops all async code that it was waiting for. Any that goes on is cleaning
        up, or was meant to outlive it.
        """
        if real_time.now() < self.due:
            return False
        return not (self._is_cancelled and event_loops.on_event_loop())


innermost_work: ContextVar[TimedWork | None] = ContextVar("recloser_timed_work", default=None)


def all_work() -> Iterator[TimedWork]:
    """The timed calls that the current code is a part of, innermost first."""
    work = innermost_work.get()
    while work is not None:
        yield work
        work = work.outer


def note_change() -> None:
    """Something that is unsafe to repeat is being sent, so the rest of this work must go too."""
    for work in all_work():
        work.has_changed_things = True


def abandoned_work() -> TimedWork | None:
    """The timed call, if any, whose time has run out before it had changed anything."""
    return next((x for x in all_work() if x.is_late() and not x.has_changed_things), None)


def is_finishing_work() -> bool:
    """Whether time has run out for the current code, but it had begun to change things by then."""
    late = [work for work in all_work() if work.is_late()]
    return bool(late) and all(work.has_changed_things for work in late)
