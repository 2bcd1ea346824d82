"""Cursors whose statements go through their connection's guard."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any, Protocol

from ..._core.transactions import bulk

ROWS_AT_ONCE = 100


class Guard(Protocol):
    def execute(self, sql: object, send: Callable[[], Any]) -> Any: ...
    def fetch(self, send: Callable[[], Any]) -> Any: ...
    def wait(self, send: Callable[[], Any]) -> Any: ...
    def clean_up(self, send: Callable[[], Any]) -> Any: ...


def guarded(cursor: Any, guard: Guard) -> Any:
    """`execute_wrapper` would miss `callproc`, and the fetches of `QuerySet.iterator()`."""
    is_on_server = bool(getattr(cursor.cursor, "name", None))
    cursor.__class__ = (_server_cursor if is_on_server else _cursor)(cursor.__class__)
    cursor._recloser = guard
    return cursor


class _Turns:
    """The start is a statement, and so is the end of a COPY. Rows count only if they fail."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard

    def whole(self, send: bulk.Send) -> Any:
        return self._guard.execute(None, send)

    begin = whole

    def carry_on(self, send: bulk.Send) -> Any:
        return self._guard.wait(send)

    def end(self, send: bulk.Send) -> Any:
        return self._guard.fetch(send)

    def give_up(self, send: bulk.Send) -> Any:
        return self._guard.clean_up(send)


@cache
def _cursor(base: Any) -> Any:
    class GuardedCursor(base):  # type: ignore[misc]
        def execute(self, sql: object, *args: Any, **kwargs: Any) -> Any:
            return self._recloser.execute(sql, partial(super().execute, sql, *args, **kwargs))

        def executemany(self, sql: object, *args: Any, **kwargs: Any) -> Any:
            return self._recloser.execute(sql, partial(super().executemany, sql, *args, **kwargs))

        def callproc(self, *args: Any, **kwargs: Any) -> Any:
            return self._recloser.execute(None, partial(super().callproc, *args, **kwargs))

    def find_bulk_method(name: str, cursor: Any) -> Any:
        """As a property, so that a driver's cursor that lacks the method still does."""
        parent: Any = super(GuardedCursor, cursor)
        found = getattr(parent, name, None) or parent.__getattr__(name)
        return partial(bulk.in_turns, name, _Turns(cursor._recloser), found)

    for name in bulk.METHODS:
        setattr(GuardedCursor, name, property(partial(find_bulk_method, name)))
    return GuardedCursor


@cache
def _server_cursor(base: Any) -> Any:
    class GuardedServerCursor(_cursor(base)):  # type: ignore[misc]
        def __getattr__(self, name: str) -> Any:
            found = super().__getattr__(name)
            return partial(self._fetch, found) if name.startswith("fetch") else found

        def __iter__(self) -> Iterator[Any]:
            while rows := self.fetchmany(getattr(self.cursor, "itersize", ROWS_AT_ONCE)):
                yield from rows

        def _fetch(self, fetch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return self._recloser.fetch(partial(fetch, *args, **kwargs))

        def close(self) -> None:
            # Django closes it as an error leaves, which another must not replace.
            lost = self.db.Database.OperationalError, self.db.Database.InterfaceError
            close = super().__getattr__("close")
            try:
                self._recloser.clean_up(close)
            except lost:
                with suppress(*lost):  # one whose close was cut is open still
                    close()

    return GuardedServerCursor
