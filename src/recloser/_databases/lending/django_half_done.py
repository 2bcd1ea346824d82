"""Django's transactions that an abandoned call has left half done.

They cannot be committed, and their rollback cannot hang. That holds outside any call, so these
wrappers are always in force.
"""

import weakref
from contextlib import suppress
from functools import wraps
from typing import Any, NamedTuple

from django.db import Error, OperationalError
from django.db.backends.base.base import BaseDatabaseWrapper

from .. import drivers
from .hooks import Method


class _Mark(NamedTuple):
    connection: Any  # The driver's connection.
    in_atomic_block: bool
    is_cut: bool


_half_done: "weakref.WeakKeyDictionary[Any, _Mark]" = weakref.WeakKeyDictionary()
_half_done_outside_atomic: "weakref.WeakSet[Any]" = weakref.WeakSet()


def forbid_commit(database: Any, *, is_cut: bool) -> None:
    database.needs_rollback = True
    if not database.in_atomic_block:  # Django's own `commit` does not look at that flag.
        _half_done_outside_atomic.add(database)
        if is_cut:
            _close_driver_connection(database)
    elif is_cut:
        return close(database)  # Else the end of `atomic()` would reconnect.
    if database.connection is not None and database.vendor != "sqlite":
        _half_done[database] = _Mark(database.connection, database.in_atomic_block, is_cut)


def close(database: Any) -> None:
    """Close a connection that was cut. The driver's goes first, so that no pool rolls it back."""
    _close_driver_connection(database)
    with suppress(Error):
        database.close()


def _close_driver_connection(database: Any) -> None:
    if database.vendor != "sqlite":
        with suppress(Exception):
            database.connection.close()


def _unless_broken(commit: Method) -> Method:
    @wraps(commit)
    def checked(database: Any) -> None:
        if database in _half_done_outside_atomic:
            database.validate_no_broken_transaction()
        commit(database)

    return checked


def _take_mark(database: Any) -> _Mark | None:
    mark = _half_done.pop(database, None) if _half_done else None
    return mark if mark and mark.connection is database.connection else None


def _in_time(roll_back: Method) -> Method:
    """Cut a rollback that hangs. `atomic()` keeps its error from hiding the timeout."""

    @wraps(roll_back)
    def bounded(database: Any, *args: Any, **kwargs: Any) -> None:
        if (mark := _take_mark(database)) is None:
            roll_back(database, *args, **kwargs)
        elif mark.is_cut:  # The abandoned call may still hold the driver's lock.
            _half_done[database] = mark
            database.errors_occurred = True
            raise OperationalError("the connection was cut at a breaker's call_timeout")
        else:
            alarm = drivers.cut_after(drivers.ROLLBACK_WAIT, mark.connection)
            try:
                roll_back(database, *args, **kwargs)
            finally:
                if not alarm.cancel():
                    _after_cut(database, mark)

    return bounded


def _after_cut(database: Any, mark: _Mark) -> None:
    database.errors_occurred = True
    # If autocommit was turned off by hand, keep the dead connection: a new one would turn it on.
    if mark.in_atomic_block:
        close(database)
        database.closed_in_transaction = True  # Else the end of `atomic()` would reconnect.


def _without_rollback(method: Method) -> Method:
    """A pool would roll the transaction back as the connection returns, with no time limit."""

    @wraps(method)
    def closing(database: Any) -> None:
        if _take_mark(database):
            close(database)
        else:
            method(database)

    return closing


for _name in ("rollback", "savepoint_rollback"):
    setattr(BaseDatabaseWrapper, _name, _in_time(getattr(BaseDatabaseWrapper, _name)))
BaseDatabaseWrapper.close = _without_rollback(BaseDatabaseWrapper.close)
BaseDatabaseWrapper.commit = _unless_broken(BaseDatabaseWrapper.commit)
