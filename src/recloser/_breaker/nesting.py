"""How a call finds the calls and the request that it runs inside."""

from contextvars import ContextVar
from typing import Any


class Scope:
    """A call or a request in progress, which the calls that are made inside it need to know about.

    A call stays in its context after it has ended, and is then passed over. That is cheaper than
    taking it out, and is also right for any tasks that it started.

    Attributes:
        outer: The scope that this one is inside.
        done: Whether it has ended.
        in_call: Whether it is a guarded call, or is inside one.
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

    def serving_request(self) -> Any:
        """The `Request` that is waiting for what runs inside this scope, if there is one."""
        return None if self.outer is None else self.outer.serving_request()

    def enter(self) -> None:
        """The code that follows is inside it."""
        innermost.set(self)

    def leave(self) -> None:
        """It goes on, but the code that follows is no part of it."""
        if innermost.get() is self or self in open_scopes():
            innermost.set(self.outer)


innermost: ContextVar[Any] = ContextVar("recloser_innermost", default=None)


def open_scopes() -> list[Scope]:
    """What the current code runs inside, innermost first. Scopes that have ended are unlinked."""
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


class HelpersWork(Scope):
    """A helper thread's part in a call, which may go on after the call has timed out."""

    def __init__(self, call: Scope) -> None:
        self.outer, self.done, self._call = call, False, call

    @property
    def call(self) -> Scope:
        return self._call


def mark_rejection(scope: Scope | None) -> None:
    """Tell this scope, and those around it, that a call inside them was rejected."""
    while scope is not None:
        scope.saw_rejection = True
        scope = scope.outer
