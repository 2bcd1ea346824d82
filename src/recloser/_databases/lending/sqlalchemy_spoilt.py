"""SQLAlchemy's transactions that an abandoned call has left half done.

They cannot be committed, and their rollback cannot hang. That holds outside any call, so these
wrappers are always in force.
"""

import weakref
from collections.abc import Iterator
from contextlib import suppress
from functools import wraps
from typing import Any

from sqlalchemy import event, exc
from sqlalchemy.engine import Connection, Engine, Transaction
from sqlalchemy.orm import SessionTransaction

from ..._runtime.alarm import Alarm
from .. import drivers
from .hooks import Method
from .loan import open_loans

_spoilt: "weakref.WeakSet[Any]" = weakref.WeakSet()
_cut: "weakref.WeakSet[Any]" = weakref.WeakSet()  # the outermost, of connections that were cut


def savepoints(owner: Any) -> Iterator[Any]:
    """Those that a session or a connection has open, innermost first."""
    savepoint = owner.get_nested_transaction()
    while savepoint is not None:
        if isinstance(savepoint, SessionTransaction):
            yield savepoint
            savepoint = savepoint._previous_nested_transaction
        else:
            if savepoint.is_active:
                yield savepoint
            savepoint = savepoint._previous_nested


def spoil(owner: Any, around: list[Any]) -> None:
    """Mark the innermost of these savepoints that is still open, or else the whole transaction."""
    still_open = (each for each in savepoints(owner) if each in around)
    if (transaction := next(still_open, owner.get_transaction())) is not None:
        _spoilt.add(transaction)


def cut(connection: Any) -> None:
    with suppress(AttributeError, TypeError):  # another thread has just found it broken
        _cut.add(whole := connection.get_transaction())
        _spoilt.add(whole)  # SQLite's connection lives on, and would commit what comes after
        drivers.cut(connection._dbapi_connection.dbapi_connection)


def _holds_spoilt(transaction: Any) -> bool:
    """Whether it is spoilt, or a savepoint is that its commit would take with it."""
    if transaction in _spoilt:
        return True
    if isinstance(transaction, SessionTransaction):
        return False  # it commits its savepoints one by one
    for savepoint in savepoints(transaction.connection):
        if savepoint is transaction:
            break
        if savepoint in _spoilt:
            return True
    return False


def _unless_spoilt(commit: Method) -> Method:
    @wraps(commit)
    def checked(transaction: Any, *args: Any, **kwargs: Any) -> Any:
        if _spoilt and _holds_spoilt(transaction):
            raise exc.PendingRollbackError(
                "a call that was part of this transaction ran out of its breaker's call_timeout; "
                "roll back before you commit"
            )
        return commit(transaction, *args, **kwargs)

    return checked


def _in_time(roll_back: Method) -> Method:
    """To hang up undoes the work too, so it is no error: one would hide the timeout."""

    @wraps(roll_back)
    def bounded(connection: Any, *savepoint: str) -> None:
        whole = connection.get_transaction() if _spoilt else None
        if whole is None or not _holds_spoilt(whole):
            roll_back(connection, *savepoint)
            return
        if savepoint:
            _forget_savepoints_inside(connection, *savepoint)
        if connection.dialect.is_async or connection.dialect.name == "sqlite":
            if not (savepoint and whole in _cut):  # else the savepoint may be gone
                roll_back(connection, *savepoint)
            return
        alarm = Alarm(drivers.ROLLBACK_WAIT, lambda: cut(connection))
        try:
            roll_back(connection, *savepoint)
        except Exception:
            if whole not in _cut:
                raise
        finally:
            alarm.cancel()
            if whole in _cut and not connection.closed:
                connection.invalidate()

    return bounded


def _forget_savepoints_inside(connection: Any, name: str) -> None:
    """The server drops them with the one around them. The abandoned call never will."""
    names = [each._savepoint for each in savepoints(connection)]
    if name in names:
        while (inner := connection.get_nested_transaction())._savepoint != name:
            inner.is_active = False
            inner._deactivate_from_connection()


def _keep_the_pool(context: Any) -> None:
    """SQLAlchemy takes one lost connection for a restart, and would reopen all the others."""
    whole = context.connection and context.connection.get_transaction()
    if whole in _cut or any(loan.revoked for loan in open_loans()):
        context.invalidate_pool_on_disconnect = False


for _kind in (SessionTransaction, Transaction):
    _kind.commit = _unless_spoilt(_kind.commit)  # type: ignore[method-assign]
for _name in ("_rollback_impl", "_rollback_to_savepoint_impl"):
    setattr(Connection, _name, _in_time(getattr(Connection, _name)))
event.listen(Engine, "handle_error", _keep_the_pool)
