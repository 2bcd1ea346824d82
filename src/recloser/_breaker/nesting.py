"""How a call finds the calls and the request that it runs inside."""

from contextvars import ContextVar
from typing import Any


class Enclosure:
    """Something in progress that the calls made inside it need to know about.

    A call stays in its context after it has ended, where it is passed over. That is cheaper than
    taking it out, and right for the tasks that it started too.

    Attributes:
        outer: What it runs inside in turn.
        in_call: Whether it is a guarded call, or inside one.
        saw_rejection: Whether a breaker rejected a call inside it.
        saw_timeout: Whether a call inside it ran out of `call_timeout`.
    """

    outer: "Enclosure | None"
    done: bool
    in_call = True
    saw_rejection = saw_timeout = False

    @property
    def call(self) -> "Enclosure":
        """The call that it stands for."""
        return self

    def enter(self) -> None:
        innermost.set(self)

    def leave(self) -> None:
        """For one that goes on, while the code that follows is no part of it."""
        if self in enclosures():
            innermost.set(self.outer)


innermost: ContextVar[Any] = ContextVar("recloser_innermost", default=None)


def enclosures() -> list[Enclosure]:
    """What the current code runs inside, innermost first. Those that have ended are unlinked."""
    found: list[Enclosure] = []
    enclosure = innermost.get()
    while enclosure is not None:
        if not enclosure.done:
            if found:
                found[-1].outer = enclosure
            found.append(enclosure)
        enclosure = enclosure.outer
    if found:
        found[-1].outer = None
    return found


class Work(Enclosure):
    """A helper thread's part in a call, which may go on after the call has timed out."""

    def __init__(self, call: Enclosure) -> None:
        self.outer, self.done, self._call = call, False, call

    @property
    def call(self) -> Enclosure:
        return self._call


def mark_rejection() -> None:
    for enclosure in enclosures():
        enclosure.saw_rejection = True
