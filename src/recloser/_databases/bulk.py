"""PostgreSQL's COPY and psycopg's `stream`, split into parts that a guard can send one at a time.

Django passes these methods of a cursor straight to the driver, around `execute`. Some keep the
connection busy while the program's own code runs, so they cannot be guarded as one piece.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Protocol

METHODS = ("copy", "stream", "copy_expert", "copy_from", "copy_to")

Send = Callable[[], Any]

_NO_MORE = object()


class BulkGuard(Protocol):
    """Guards one COPY or stream. Each method calls its `send`, or raises.

    psycopg2's methods are sent `whole`. psycopg's `begin`, `transfer` each row, and then `end` or
    `abort`. A stream always finishes with `abort`, which does nothing once it has run out.
    """

    def whole(self, send: Send) -> Any: ...
    def begin(self, send: Send) -> Any: ...
    def transfer(self, send: Send) -> Any: ...
    def end(self, send: Send) -> Any: ...
    def abort(self, send: Send) -> Any: ...


def call_in_parts(
    name: str, guard: BulkGuard, method: Callable[..., Any], /, *args: Any, **more: Any
) -> Any:
    """Call one of `METHODS`, with each of its parts going through the guard."""
    start = partial(method, *args, **more)
    if name == "copy":
        return _copy(guard, start)
    return _stream(guard, start) if name == "stream" else guard.whole(start)


@contextmanager
def _copy(guard: BulkGuard, start: Send) -> Iterator["_Copy"]:
    block = start()
    try:
        yield _Copy(guard.begin(block.__enter__), guard)
        guard.end(partial(block.__exit__, None, None, None))
    except BaseException as error:
        with suppress(Exception):  # It must not replace the first error.
            guard.abort(partial(block.__exit__, type(error), error, error.__traceback__))
        raise


def _stream(guard: BulkGuard, start: Send) -> Iterator[Any]:
    rows = start()
    pull = partial(next, rows, _NO_MORE)
    try:
        row = guard.begin(pull)
        while row is not _NO_MORE:
            yield row
            row = guard.transfer(pull)
    finally:
        with suppress(Exception):
            guard.abort(rows.close)


class _Copy:
    """Stands in for psycopg's `Copy`."""

    def __init__(self, copy: Any, guard: BulkGuard) -> None:
        self._copy, self._guard = copy, guard

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._copy, name)
        return (
            partial(self._transfer, found)
            if name.startswith(("read", "write")) and callable(found)
            else found
        )

    def _transfer(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._guard.transfer(partial(method, *args, **kwargs))

    def __iter__(self) -> Iterator[Any]:
        while data := self.read():
            yield data

    def rows(self) -> Iterator[Any]:
        while (row := self.read_row()) is not None:
            yield row
