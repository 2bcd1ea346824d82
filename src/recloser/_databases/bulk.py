"""PostgreSQL's COPY and psycopg's `stream`, as turns that a guard can take one at a time.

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


class Turns(Protocol):
    """What guards one exchange. Each method does its `send`, or raises."""

    def whole(self, send: Send) -> Any: ...
    def begin(self, send: Send) -> Any: ...
    def carry_on(self, send: Send) -> Any: ...
    def end(self, send: Send) -> Any: ...
    def give_up(self, send: Send) -> Any: ...


def in_turns(
    name: str, turns: Turns, method: Callable[..., Any], /, *args: Any, **more: Any
) -> Any:
    """Call one of `METHODS`."""
    start = partial(method, *args, **more)
    if name == "copy":
        return _copy(turns, start)
    return _stream(turns, start) if name == "stream" else turns.whole(start)


@contextmanager
def _copy(turns: Turns, start: Send) -> Iterator["_Copy"]:
    block = start()
    try:
        yield _Copy(turns.begin(block.__enter__), turns)
        turns.end(partial(block.__exit__, None, None, None))
    except BaseException as error:
        with suppress(Exception):  # which must not replace the first error
            turns.give_up(partial(block.__exit__, type(error), error, error.__traceback__))
        raise


def _stream(turns: Turns, start: Send) -> Iterator[Any]:
    rows = start()
    pull = partial(next, rows, _NO_MORE)
    try:
        row = turns.begin(pull)
        while row is not _NO_MORE:
            yield row
            row = turns.carry_on(pull)
    finally:
        with suppress(Exception):
            turns.give_up(rows.close)


class _Copy:
    """Stands in for psycopg's `Copy`."""

    def __init__(self, copy: Any, turns: Turns) -> None:
        self._copy, self._turns = copy, turns

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._copy, name)
        return (
            partial(self._turn, found)
            if name.startswith(("read", "write")) and callable(found)
            else found
        )

    def _turn(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._turns.carry_on(partial(method, *args, **kwargs))

    def __iter__(self) -> Iterator[Any]:
        while data := self.read():
            yield data

    def rows(self) -> Iterator[Any]:
        while (row := self.read_row()) is not None:
            yield row
