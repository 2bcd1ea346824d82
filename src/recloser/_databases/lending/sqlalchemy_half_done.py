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

# The transactions and savepoints that must not be committed.
_half_done: "weakref.WeakSet[Any]" = weakref.WeakSet()
# The outermost transactions of connections that were cut.
_cut: "weakref.WeakSet[Any]" = weakref.WeakSet()


def savepoints(owner: Any) -> Iterator[Any]:
    """Yield the savepoints that a session or a connection has open, innermost first."""
    savepoint = owner.get_nested_transaction()
    while savepoint is not None:
        if isinstance(savepoint, SessionTransaction):
            yield savepoint
            savepoint = savepoint._previous_nested_transaction
        else:
            if savepoint.is_active:
                yield savepoint
            savepoint = savepoint._previous_nested


def forbid_commit(owner: Any, enclosing: list[Any]) -> None:
    """Mark the innermost of these savepoints that is still open, or else the whole transaction."""
    still_open = (each for each in savepoints(owner) if each in enclosing)
    if (transaction := next(still_open, owner.get_transaction())) is not None:
        _half_done.add(transaction)


def cut(connection: Any) -> None:
    with suppress(AttributeError, TypeError):  # Another thread may have just found it broken.
        _cut.add(outermost := connection.get_transaction())
        # SQLite's connection lives on, and would commit what comes after.
        _half_done.add(outermost)
        drivers.cut(connection._dbapi_connection.dbapi_connection)


def _includes_half_done(transaction: Any) -> bool:
    """Whether it is half done, or its commit would include a savepoint that is."""
    if transaction in _half_done:
        return True
    if isinstance(transaction, SessionTransaction):
        return False  # A session commits its savepoints one by one.
    for savepoint in savepoints(transaction.connection):
        if savepoint is transaction:
            break
        if savepoint in _half_done:
            return True
    return False


def _unless_half_done(commit: Method) -> Method:
    @wraps(commit)
    def checked(transaction: Any, *args: Any, **kwargs: Any) -> Any:
        if _half_done and _includes_half_done(transaction):
            raise exc.PendingRollbackError(
                "a call that was part of this transaction ran out of its breaker's call_timeout; "
                "roll back before you commit"
            )
        return commit(transaction, *args, **kwargs)

    return checked


def _in_time(roll_back: Method) -> Method:
    """Cut a rollback that hangs. That undoes the work too, and an error would hide the timeout."""

    @wraps(roll_back)
    def bounded(connection: Any, *savepoint: str) -> None:
        outermost = connection.get_transaction() if _half_done else None
        if outermost is None or not _includes_half_done(outermost):
            roll_back(connection, *savepoint)
            return
        if savepoint:
            _forget_savepoints_inside(connection, *savepoint)
        if connection.dialect.is_async or connection.dialect.name == "sqlite":
            if not (savepoint and outermost in _cut):  # After a cut the savepoint may be gone.
                roll_back(connection, *savepoint)
            return
        alarm = Alarm(drivers.ROLLBACK_WAIT, lambda: cut(connection))
        try:
            roll_back(connection, *savepoint)
        except Exception:
            if outermost not in _cut:
                raise
        finally:
            alarm.cancel()
            if outermost in _cut and not connection.closed:
                connection.invalidate()

    return bounded


def _forget_savepoints_inside(connection: Any, name: str) -> None:
    """The server drops inner savepoints too, but the abandoned call will never close them."""
    names = [each._savepoint for each in savepoints(connection)]
    if name in names:
        while (inner := connection.get_nested_transaction())._savepoint != name:
            inner.is_active = False
            inner._deactivate_from_connection()


def _keep_the_pool(context: Any) -> None:
    """SQLAlchemy takes one lost connection for a restart, and would reopen all the others."""
    outermost = context.connection and context.connection.get_transaction()
    if outermost in _cut or any(loan.revoked for loan in open_loans()):
        context.invalidate_pool_on_disconnect = False


for _kind in (SessionTransaction, Transaction):
    _kind.commit = _unless_half_done(_kind.commit)  # type: ignore[method-assign]
for _name in ("_rollback_impl", "_rollback_to_savepoint_impl"):
    setattr(Connection, _name, _in_time(getattr(Connection, _name)))
event.listen(Engine, "handle_error", _keep_the_pool)
