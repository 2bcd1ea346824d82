"""Lending SQLAlchemy's sessions and connections, and so Flask-SQLAlchemy's."""

import weakref
from contextlib import ExitStack, suppress
from contextvars import copy_context
from functools import partial
from operator import attrgetter, methodcaller
from typing import Any

from sqlalchemy import exc
from sqlalchemy.engine import Connection, CursorResult, Engine, RootTransaction, Transaction
from sqlalchemy.engine.cursor import BufferedRowCursorFetchStrategy, CursorFetchStrategy
from sqlalchemy.event.attr import _CompoundListener, _EmptyListener
from sqlalchemy.orm import InstanceState, Session, SessionTransaction
from sqlalchemy.orm.session import SessionTransactionState
from sqlalchemy.sql.elements import SavepointClause
from sqlalchemy.util import ScopedRegistry, ThreadLocalRegistry

from .. import drivers
from . import sqlalchemy_half_done as half_done
from .hooks import Method, close_stream, connect, hook, hook_uses, pausing_uses, using_or_wait
from .loan import Borrowed, Use, helpers_loan, open_loans, using


class _SessionOrConnection(Borrowed):
    """What a session and a connection have in common.

    Attributes:
        savepoints: The savepoints that enclose all of the call's work.
    """

    error = exc.ResourceClosedError

    def __init__(self, resource: Any, *, made_by_call: bool) -> None:
        super().__init__(resource, made_by_call=made_by_call)
        self.savepoints = list(half_done.savepoints(resource))
        self._with_block = resource._trans_context_manager

    def take_back(self) -> None:
        # The `with` blocks that the call has entered will never end.
        self.resource._trans_context_manager = self._with_block

    def forbid_commit(self) -> None:
        # The call can still leave a savepoint of its own, but no longer roll back to it.
        half_done.forbid_commit(self.resource, [] if self.made_by_call else self.savepoints)


class _Connection(_SessionOrConnection):
    _has_sent_statement = False

    def note_statement(self, statement: object) -> None:
        """A session sends the SAVEPOINT that its caller asked for only when it is next used."""
        if not (self._has_sent_statement or isinstance(statement, SavepointClause)):
            self._has_sent_statement, self.savepoints = (
                True,
                list(half_done.savepoints(self.resource)),
            )

    def note_result(self, result: Any) -> None:
        self.streams += _is_stream(result)
        if _is_sqlite_result(result) and result.cursor is not None:
            self.cursors.add(result.cursor)

    def prepare_cut(self) -> None:
        if (pooled := self.resource._dbapi_connection) is not None:
            drivers.note_socket(pooled.dbapi_connection)

    def cut(self) -> None:
        connection = self.resource
        # Outside a transaction it may be back in its pool, and in another request's hands.
        if connection.in_transaction() and not connection.dialect.is_async:
            self.is_cut = True
            half_done.cut(connection)

    def after_cut(self) -> None:
        if self.resource.dialect.name != "sqlite" and not self.resource.closed:
            self.resource.invalidate()

    def take_back(self) -> None:
        super().take_back()
        if self.is_cut:
            self.after_cut()
        if not self._has_sent_statement:
            self.savepoints = list(half_done.savepoints(self.resource))
        if self.reached_database:
            self.forbid_commit()


class _Session(_SessionOrConnection):
    """A session, whose pending changes are part of its transaction too.

    Attributes:
        edits: For each attribute that the call has set, whether its caller had a change pending.
        committed: The transaction whose `after_commit` listeners the call is running, if any.
    """

    committed: Any = None

    def __init__(self, resource: Any, *, made_by_call: bool) -> None:
        super().__init__(resource, made_by_call=made_by_call)
        self._new, self._deleted = resource.new, resource.deleted
        self.edits: weakref.WeakKeyDictionary[Any, dict[str, bool]] = weakref.WeakKeyDictionary()

    def take_back(self) -> None:
        super().take_back()
        if self.committed is not None:
            self._finish_commit()
        elif self.reached_database or not self._undo_pending():
            self.forbid_commit()
        elif not self.was_in_transaction and (begun := self.resource.get_transaction()):
            begun.close()

    def _finish_commit(self) -> None:
        """Do what `SessionTransaction.commit` does after its listeners, since the call will not."""
        transaction = self.committed
        if transaction is self.resource.get_transaction():  # Else an inner call's loan has done it.
            transaction._remove_snapshot()
            with transaction._expect_state(SessionTransactionState.CLOSED):
                transaction.close()

    def _undo_pending(self) -> bool:
        """Drop the changes that the call never flushed. False if they are mixed with others."""
        session = self.resource
        for added in session.new - self._new:
            if added in session:  # It may have been expunged with its parent.
                session.expunge(added)
        session.add_all(session.deleted - self._deleted)
        for state, attributes in list(self.edits.items()):
            if state.pending or any(attributes.values()):
                return False
            if state.persistent:
                session.expire(state.obj(), list(attributes))
        return not (self._new - session.new or self._deleted - session.deleted)


def _made(
    kind: type[Borrowed], method: Method, resource: Any, /, *args: Any, **kwargs: Any
) -> None:
    method(resource, *args, **kwargs)
    for loan in open_loans():
        loan.borrow(kind, resource, made=True)


def _edit(method: Method, state: Any, values: Any, attribute: Any, *args: Any, **more: Any) -> None:
    if attribute is None or (session := state.session) is None:
        return method(state, values, attribute, *args, **more)  # type: ignore[no-any-return]
    with using(_Session, session, Use.CHANGE) as borrowed:
        for each in borrowed:
            was_changed = attribute.key in state.committed_state
            each.edits.setdefault(state, {}).setdefault(attribute.key, was_changed)
        method(state, values, attribute, *args, **more)


def _tell_listeners(method: Method, listeners: Any, /, *args: Any, **kwargs: Any) -> None:
    """Listeners that follow a COMMIT are the program's own code, and no part of the commit."""
    tell = partial(method, listeners, *args, **kwargs)
    if listeners.name in ("after_commit", "after_transaction_end") and _has_committed(args[0]):
        _after_commit(args[0], tell, is_finished=listeners.name != "after_commit")
    else:
        tell()


def _has_committed(session: Any) -> bool:
    loans = open_loans()
    return bool(loans) and all(loan.has_committed_only(session) for loan in loans)


def _after_commit(session: Any, tell: Method, *, is_finished: bool) -> None:
    borrowed = [loan.borrow(_Session, session) for loan in open_loans()]
    for each in borrowed:
        each.committed = None if is_finished else session.get_transaction()
    with ExitStack() as afterwards, pausing_uses():
        try:
            tell()
        finally:
            # This is refused if the caller has left meanwhile, and has the session again.
            afterwards.enter_context(using_or_wait(_Session, session, Use.CHANGE))
            for each in borrowed:
                each.committed = None


def _execute(method: Method, connection: Any, /, *args: Any, **kwargs: Any) -> Any:
    with using(_Connection, connection, Use.STATEMENT) as borrowed:
        for each in borrowed:
            each.note_statement(args[0] if args else None)
        result = method(connection, *args, **kwargs)
        for each in borrowed:
            each.note_result(result)
        return result


def _is_stream(result: object) -> bool:
    return bool(getattr(getattr(result, "context", None), "_is_server_side", False))


def _is_sqlite_result(result: object) -> bool:
    """Whether this is a result whose rows SQLite works out as they are read."""
    dialect = result.dialect if isinstance(result, CursorResult) else None
    return dialect is not None and dialect.name == "sqlite" and not dialect.is_async


def _fetch(method: Method, strategy: Any, result: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not (_is_stream(result) or _is_sqlite_result(result)):  # The driver has all of the rows.
        return method(strategy, result, *args, **kwargs)
    with using(_Connection, result.connection, Use.STATEMENT) as borrowed:
        for each in borrowed:
            each.note_statement(None)
            each.note_result(result)  # It may be the caller that opened it.
        return method(strategy, result, *args, **kwargs)


def _close_result(method: Method, result: Any, /, *args: Any, **kwargs: Any) -> Any:
    close = partial(method, result, *args, **kwargs)
    is_live = _is_stream(result) or _is_sqlite_result(result)
    return close_stream(_Connection, result.connection, close) if is_live else close()


def _check_out(method: Method, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    checking_out = partial(method, engine, *args, **kwargs)
    if engine.dialect.is_async or engine.dialect.name == "sqlite":  # These cannot change thread.
        return checking_out()
    return connect(_Connection, checking_out, methodcaller("close"))


def _in_callers_scope(method: Method, registry: Any, *args: Any) -> Any:
    """A scoped session may be kept by thread, so have the caller's thread look it up."""
    loan = helpers_loan()
    if loan is None or loan.caller is None or _HAS[type(registry) is ThreadLocalRegistry](registry):
        return method(registry, *args)
    context = copy_context()

    def look_up() -> Any:
        found = context.run(getattr(registry, method.__name__), *args)
        with suppress(Exception):  # The caller may be in no scope at all.
            if isinstance(found, Session) and registry.has() and registry() is found:
                loan.borrow(_Session, found).made_by_call = False
        return found

    return loan.caller.ask(look_up, _Session.refusal)


_HAS = ScopedRegistry.has, ThreadLocalRegistry.has
_SESSION_METHODS = """
    add add_all begin begin_nested bulk_insert_mappings bulk_save_objects bulk_update_mappings close
    commit connection delete delete_all execute expire expire_all expunge expunge_all flush get
    invalidate merge merge_all prepare refresh reset rollback scalar scalars
"""

hook(Session, "__init__", partial(_made, _Session))
hook(InstanceState, "_modified_event", _edit)
hook_uses(Session, _Session, {Use.CHANGE: _SESSION_METHODS})
hook_uses(
    SessionTransaction,
    _Session,
    {Use.CHANGE: "__enter__ __exit__ commit rollback close"},
    find=attrgetter("session"),
)
for _listeners in (_CompoundListener, _EmptyListener):
    hook(_listeners, "__call__", _tell_listeners)
hook(Connection, "__init__", partial(_made, _Connection))
hook(Connection, "execute exec_driver_sql scalar", _execute)
hook(BufferedRowCursorFetchStrategy, "_buffer_rows fetchmany fetchall", _fetch)
hook(CursorFetchStrategy, "fetchone fetchmany fetchall", _fetch)
hook(CursorResult, "_soft_close", _close_result)
hook_uses(Connection, _Connection, {Use.CHANGE: "begin begin_nested close invalidate"})
hook_uses(
    Transaction,
    _Connection,
    {Use.CHANGE: "__enter__ __exit__", Use.ROLLBACK: "rollback close"},
    find=attrgetter("connection"),
)
hook(Engine, "raw_connection", _check_out)
hook_uses(RootTransaction, _Connection, {Use.COMMIT: "commit"}, find=attrgetter("connection"))
for _registry in (ScopedRegistry, ThreadLocalRegistry):
    hook(_registry, "__call__ has set clear", _in_callers_scope)
