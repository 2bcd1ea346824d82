"""How a call finds the calls and the request that it runs inside."""

from contextvars import ContextVar
from typing import Any


class Scope:
    """Something in progress that the calls made inside it need to know about.

    A call stays in its context after it has ended, where it is passed over. That is cheaper than
    taking it out, and right for the tasks that it started too.

    Attributes:
        outer: What it runs inside in turn.
        in_call: Whether it is a guarded call, or inside one.
        saw_rejection: Whether a breaker rejected a call inside it.
        saw_timeout: Whether a call inside it ran out of `call_timeout`.
    """

    outer: "Scope | None"
    done: bool
    in_call = True
    saw_rejection = saw_timeout = False

    @property
    def call(self) -> "Scope":
        """The call that it stands for."""
        return self

    def enter(self) -> None:
        innermost.set(self)

    def leave(self) -> None:
        """For one that goes on, while the code that follows is no part of it."""
        if self in open_scopes():
            innermost.set(self.outer)


innermost: ContextVar[Any] = ContextVar("recloser_innermost", default=None)


def open_scopes() -> list[Scope]:
    """What the current code runs inside, innermost first. Those that have ended are unlinked."""
    found: list[Scope] = []
    scope = innermost.get()
    while scope is not None:
        if not scope.done:
            if found:
                found[-1].outer = scope
            found.append(scope)
        scope = scope.outer
    if found:
        found[-1].outer = None
    return found


class Work(Scope):
    """A helper thread's part in a call, which may go on after the call has timed out."""

    def __init__(self, call: Scope) -> None:
        self.outer, self.done, self._owner = call, False, call

    @property
    def call(self) -> Scope:
        return self._owner


def mark_rejection() -> None:
    for scope in open_scopes():
        scope.saw_rejection = True
