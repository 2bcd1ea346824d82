"""How a call finds the calls and the request that it runs inside."""

from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from .pool import PoolThread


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

    if not TYPE_CHECKING:
        __slots__ = ()  # an object is quicker to free if all its slots are in one class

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


class Request(Enclosure):
    """A request that is being served. What follows in this context is inside it.

    Attributes:
        answered: Whether its response has begun, so that the work that is left keeps no visitor.
    """

    __slots__ = ("__dict__", "_token", "done", "in_call", "outer")

    @property
    def answered(self) -> bool:
        return False

    def pool_thread(self, blocks: bool) -> PoolThread | None:
        """The thread of a pool that a call made now will hold. An async call does not block."""
        return None

    def __init__(self) -> None:
        self.outer, self.done, self.in_call = None, False, False
        outer = innermost.get()
        if outer is not None and (outer.outer or not outer.done) and (around := enclosures()):
            self.outer, self.in_call = around[0], around[0].in_call
        self._token = innermost.set(self)

    def end(self) -> None:
        self.done = True
        try:  # noqa: SIM105 (`suppress` would cost a request 3%)
            innermost.reset(self._token)
        except ValueError:  # its coroutine is being collected unfinished, in some other context
            pass


def serving_request(call: Enclosure) -> Request | None:
    """The request that is waiting for this call, if there is one."""
    outer = call.outer
    while outer is not None and not isinstance(outer, Request):
        outer = outer.outer
    return None if outer is None or outer.done or outer.answered else outer


def mark_rejection() -> None:
    for enclosure in enclosures():
        enclosure.saw_rejection = True
