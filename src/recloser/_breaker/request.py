"""A request that is being served, as the calls made for it see it."""

from collections.abc import Callable
from typing import Any
from weakref import WeakMethod

from .._runtime import names
from .._threads.pool import PoolThread
from .nesting import Scope, innermost, open_scopes

SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE"})


class Request(Scope):
    """A request being served. Code that runs in this context belongs to it, until `end`.

    Args:
        source: The framework's own object for the request.

    Attributes:
        may_change_things: False once `changes_things` has found no reason, until there is one.
        answered_by: The breakers that have answered one of its calls, and failed none since.
        let_through_by: The breakers that have let it through during a gradual return.
    """

    may_change_things = True
    _has_written = False
    _page: str | None = None
    answered_by: frozenset[object] = frozenset()
    let_through_by: frozenset[object] = frozenset()
    _transactions: tuple["WeakMethod[Callable[[], bool]]", ...] = ()
    _route: str | None = None

    def __init__(self, method: str = "GET", path: str = "/", source: Any = None) -> None:
        self._method, self._path, self._source = method, path, source
        self.outer = None
        self.done = self.in_call = False
        outer = innermost.get()
        if outer is not None and (outer.outer or not outer.done) and (around := open_scopes()):
            self.outer, self.in_call = around[0], around[0].in_call
        self._token = innermost.set(self)

    def end(self) -> None:
        # A call can outlive it, and must not keep the framework's request alive.
        self.done, self._source = True, None
        try:  # noqa: SIM105 (`suppress` would cost a request 3%)
            innermost.reset(self._token)
        except ValueError:  # The coroutine is being garbage collected in another context.
            pass

    def serving_request(self) -> "Request | None":
        return None if self.done else self

    def pool_thread(self, blocks: bool) -> PoolThread | None:
        """The thread of a pool that a call made now will hold. An async call does not block."""
        return None

    @staticmethod
    def pattern_of(source: Any) -> str | None:
        """The pattern that the framework has matched the path to, if it has yet."""
        return None

    def page(self) -> str:
        """Its method and folded path, which are known even to calls that come before routing."""
        if self._page is None:
            self._page = names.of_request(self._method, self._path)
        return self._page

    def with_route(self, operation: str) -> str:
        """The name of an operation that is told apart by the route that it is called from.

        The route is the framework's pattern if there is one, so that slugs do not multiply names.
        Otherwise it is `page`.
        """
        if self._route is None and (pattern := self.pattern_of(self._source)):
            self._route = f"{names.of_method(self._method)} {pattern}"
        return f"{operation} in {self._route or self.page()}"

    def changes_things(self) -> bool:
        if self._method not in SAFE_METHODS or self._has_written:
            return True
        self.may_change_things = bool(self._transactions)
        return any(map(_is_open, self._transactions))

    def hold_transaction(self, is_open: Callable[[], bool]) -> None:
        """Count as changing things while `is_open` is true. The method is held weakly."""
        if (transaction := WeakMethod(is_open)) not in self._transactions:
            self._transactions = (*filter(_is_open, self._transactions), transaction)
            self.may_change_things = True

    def note_write(self) -> None:
        self._has_written = self.may_change_things = True


def _is_open(transaction: "WeakMethod[Callable[[], bool]]") -> bool:
    return (is_open := transaction()) is not None and is_open()


def serving_request() -> Request | None:
    """The request that is waiting for the current code, if there is one."""
    scope = innermost.get()
    return None if scope is None else scope.serving_request()
