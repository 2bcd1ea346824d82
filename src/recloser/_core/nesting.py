"""How a call finds the probe, route or request that it runs inside."""

from contextvars import ContextVar
from typing import Any


class Enclosure:
    """Something in progress that the calls made inside it need to know about.

    Attributes:
        gate: The gate that admitted it, if any did.
        outer: What it runs inside in turn.
        done: Whether it has ended. Tasks that it started may still have it in their context.
        saw_rejection: Whether a breaker rejected a call inside it.
        saw_timeout: Whether a call inside it ran out of `call_timeout`.
    """

    gate: Any = None
    outer: "Enclosure | None" = None
    done = False
    saw_rejection = False
    saw_timeout = False

    def enter(self) -> None:
        innermost.set(self)

    def leave(self) -> None:
        # Not a token: a coroutine that is collected unfinished leaves in some other context.
        if innermost.get() is self:
            innermost.set(self.outer)


innermost: ContextVar[Enclosure | None] = ContextVar("recloser_innermost", default=None)


def enclosures() -> list[Enclosure]:
    """What the current code runs inside, innermost first."""
    found = []
    enclosure = innermost.get()
    while enclosure is not None:
        if not enclosure.done:
            found.append(enclosure)
        enclosure = enclosure.outer
    return found
