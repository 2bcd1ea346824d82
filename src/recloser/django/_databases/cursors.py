"""Cursors whose statements go through their connection's guard."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from ..._databases import bulk
from ..._runtime.hooks import Method
from .connection import ConnectionGuard

ROWS_AT_ONCE = 100


class _BulkGuard:
    """The start and the end of a COPY count as calls. A row counts only if it fails."""

    def __init__(self, guard: ConnectionGuard) -> None:
        self._guard = guard

    def whole(self, send: bulk.Send) -> Any:
        return self._guard.execute(None, send)

    begin = whole

    def transfer(self, send: bulk.Send) -> Any:
        return self._guard.transfer_row(send)

    def end(self, send: bulk.Send) -> Any:
        return self._guard.fetch(send)

    def abort(self, send: bulk.Send) -> Any:
        return self._guard.clean_up(send)


def execute(
    unguarded: Method,
    _cursor: object,
    guard: ConnectionGuard,
    /,
    sql: object,
    *args: Any,
    **kwargs: Any,
) -> Any:
    return guard.execute(sql, partial(unguarded, sql, *args, **kwargs))


def call_procedure(
    unguarded: Method, _cursor: object, guard: ConnectionGuard, /, *args: Any, **kwargs: Any
) -> Any:
    return guard.execute(None, partial(unguarded, *args, **kwargs))


def call_in_parts(
    name: str,
    unguarded: Method,
    _cursor: object,
    guard: ConnectionGuard,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    return bulk.call_in_parts(name, _BulkGuard(guard), unguarded, *args, **kwargs)


def find(unguarded: Method, cursor: Any, guard: ConnectionGuard, name: str) -> Any:
    """Guard the methods that Django's cursor passes on to the driver's cursor."""
    found = unguarded(name)
    if name in bulk.METHODS:
        return partial(call_in_parts, name, found, cursor, guard)
    if name.startswith("fetch") and _is_on_server(cursor):
        return lambda *args, **kwargs: guard.fetch(partial(found, *args, **kwargs))
    if name == "close" and _is_on_server(cursor):
        return partial(_close, found, cursor, guard)
    return found


def iterate(unguarded: Method, cursor: Any, _guard: ConnectionGuard) -> Any:
    return _in_batches(cursor) if _is_on_server(cursor) else unguarded()


def _is_on_server(cursor: Any) -> bool:
    return bool(getattr(cursor.cursor, "name", None))


def _in_batches(cursor: Any) -> Iterator[Any]:
    while rows := cursor.fetchmany(getattr(cursor.cursor, "itersize", ROWS_AT_ONCE)):
        yield from rows


def _close(close: Method, cursor: Any, guard: ConnectionGuard) -> None:
    """Django closes a cursor while an error is being raised, which ours must not replace."""
    lost = cursor.db.Database.OperationalError, cursor.db.Database.InterfaceError
    try:
        guard.clean_up(close)
    except lost:
        with suppress(*lost):  # If the first close was cut, the cursor is still open.
            close()
