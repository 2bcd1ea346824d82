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


class _Spoilt(NamedTuple):
    connection: Any  # the driver's
    in_atomic_block: bool
    is_cut: bool


_spoilt: "weakref.WeakKeyDictionary[Any, _Spoilt]" = weakref.WeakKeyDictionary()
_spoilt_outside_atomic: "weakref.WeakSet[Any]" = weakref.WeakSet()


def spoil(database: Any, *, is_cut: bool) -> None:
    database.needs_rollback = True
    if not database.in_atomic_block:  # where nothing else would look at that flag
        _spoilt_outside_atomic.add(database)
        if is_cut:
            _close_drivers(database)
    elif is_cut:
        return close(database)  # or the end of `atomic()` would connect again
    if database.connection is not None and database.vendor != "sqlite":
        _spoilt[database] = _Spoilt(database.connection, database.in_atomic_block, is_cut)


def close(database: Any) -> None:
    """For one that was cut. The driver's goes first, so that no pool tries to roll it back."""
    _close_drivers(database)
    with suppress(Error):
        database.close()


def _close_drivers(database: Any) -> None:
    if database.vendor != "sqlite":
        with suppress(Exception):
            database.connection.close()


def _unless_broken(commit: Method) -> Method:
    @wraps(commit)
    def checked(database: Any) -> None:
        if database in _spoilt_outside_atomic:
            database.validate_no_broken_transaction()
        commit(database)

    return checked


def _take_mark(database: Any) -> _Spoilt | None:
    mark = _spoilt.pop(database, None) if _spoilt else None
    return mark if mark and mark.connection is database.connection else None


def _in_time(roll_back: Method) -> Method:
    """`atomic()` keeps the error of a rollback that was cut from hiding the timeout."""

    @wraps(roll_back)
    def bounded(database: Any, *args: Any, **kwargs: Any) -> None:
        if (mark := _take_mark(database)) is None:
            roll_back(database, *args, **kwargs)
        elif mark.is_cut:  # the abandoned call may still hold the driver's lock
            _spoilt[database] = mark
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


def _after_cut(database: Any, mark: _Spoilt) -> None:
    database.errors_occurred = True
    # With autocommit turned off by hand it has to stay: a new connection would turn it back on.
    if mark.in_atomic_block:
        close(database)
        database.closed_in_transaction = True  # or the end of `atomic()` would connect again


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
