"""Telling whether an attempt at a call was part of a transaction that is larger than the call.

Such an attempt must not be repeated, or its work would be in that transaction twice. A few hooks
report each session and connection that an attempt uses, just before it does. They only watch.

The libraries' events will not do. Django has none for queries or transactions, and SQLAlchemy has
none for setting an attribute or for `Session.delete`.
"""

import sys
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any

from .._runtime.hooks import Method, hook
from .._runtime.log import tracebacks
from .private_names import RELEASES

InTransaction = Callable[[Any], bool]


class TransactionWatch:
    """Follows one attempt's sessions and connections, from when it is made until `stop`."""

    _joined_a_transaction = False

    def __init__(self) -> None:
        self._used: weakref.WeakKeyDictionary[Any, InTransaction] = weakref.WeakKeyDictionary()
        self._outer = _current.get()
        _current.set(self)

    def stop(self) -> None:
        if _current.get() is self:
            _current.set(self._outer)

    def note_use(self, owner: object, in_transaction: InTransaction) -> None:
        """The attempt is about to use a session or connection, and so is any attempt around it."""
        watch: TransactionWatch | None = self
        while watch is not None and owner is not None:
            if owner not in watch._used:
                watch._used[owner] = in_transaction
                if in_transaction(owner):
                    watch._joined_a_transaction = True
            watch = watch._outer

    def was_in_larger_transaction(self) -> bool:
        """Whether the attempt used a transaction that began before it, or has left one open."""
        # `keyrefs` makes a copy, which a thread that the attempt left behind cannot change.
        owners = (reference() for reference in self._used.keyrefs())
        left_open = (self._used[owner](owner) for owner in owners if owner is not None)
        return self._joined_a_transaction or any(left_open)


_current: ContextVar[TransactionWatch | None] = ContextVar("recloser_attempt", default=None)


def watch_attempt() -> TransactionWatch | None:
    """Start to watch the current code. Return None if the program uses neither library."""
    is_hooked = False
    if "sqlalchemy.engine" in sys.modules:
        is_hooked = _install_once(_hook_sqlalchemy)
    if "django.db.transaction" in sys.modules:
        is_hooked = _install_once(_hook_django) or is_hooked
    return TransactionWatch() if is_hooked else None


@cache
def _install_once(install: Callable[[], None]) -> bool:
    """To raise would fail every retried call, though most have nothing to do with a database."""
    try:
        install()
    except (RuntimeError, ImportError) as error:
        tracebacks.error("Retried calls cannot tell whether they are in a transaction: %s", error)
        return False
    return True


def _report(
    library: str, kind: type, names: str, find_owner: Method, in_transaction: InTransaction
) -> None:
    """Have these methods report the session or connection that `find_owner(self, *args)` gives."""

    def report(unguarded: Method, target: Any, watch: Any, /, *args: Any, **kwargs: Any) -> Any:
        watch.note_use(find_owner(target, *args), in_transaction)
        return unguarded(*args, **kwargs)

    for name in names.split():
        hook(kind, name, report, lambda _target: _current.get(), RELEASES[library])


def _hook_sqlalchemy() -> None:
    from sqlalchemy.engine import Connection, RootTransaction, Transaction
    from sqlalchemy.engine.cursor import BufferedRowCursorFetchStrategy
    from sqlalchemy.orm import InstanceState, Session, SessionTransaction

    def report(kind: type, names: str, find_owner: Method) -> None:
        _report("sqlalchemy", kind, names, find_owner, lambda owner: owner.in_transaction())

    # A session calls `_autobegin_t` to begin, add, delete or flush, and `close` ends a transaction.
    report(Session, "_autobegin_t", lambda session, *_: session)
    report(SessionTransaction, "close", lambda transaction, *_: transaction.session)
    report(InstanceState, "_modified_event", lambda state, *_: state.session)
    report(RootTransaction, "__init__", lambda _transaction, connection: connection)
    report(Connection, "_execute_context _rollback_impl", lambda connection, *_: connection)
    report(Transaction, "commit", lambda transaction: transaction.connection)
    report(
        BufferedRowCursorFetchStrategy,  # It reads from a server-side cursor.
        "fetchone fetchmany fetchall",
        lambda _strategy, result, *_: result.connection,
    )


def _hook_django() -> None:
    from django.db.backends.base.base import BaseDatabaseWrapper
    from django.db.backends.utils import CursorDebugWrapper, CursorWrapper

    def report(kind: type, names: str, find_owner: Method) -> None:
        _report("django", kind, names, find_owner, is_in_django_transaction)

    def database_of(cursor: Any, *_: object) -> Any:
        return vars(cursor).get("db")  # If it had none, `cursor.db` would lead back to the hook.

    # `atomic()` begins with `set_autocommit`. A new connection has autocommit off for a moment, so
    # it has to be seen before that.
    names = "connect set_autocommit commit rollback on_commit"
    report(BaseDatabaseWrapper, names, lambda database, *_: database)
    # COPY and fetches go through `__getattr__`, or with `DEBUG` through `debug_sql`.
    report(CursorWrapper, "execute executemany callproc __getattr__", database_of)
    report(CursorDebugWrapper, "debug_sql", database_of)


def is_in_django_transaction(database: Any) -> bool:
    return database.in_atomic_block or not (database.connection is None or database.autocommit)
