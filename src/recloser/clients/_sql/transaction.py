"""A transaction's statements and its end, on a connection from the pool."""

from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from typing import Any

from sqlalchemy import exc

from ..._core.errors import CallTimeoutError
from ..._core.gate import Gate
from ..._core.permit import Permit
from .._intercept import Method
from . import names
from .checkout import take_checkout
from .cutting import cut_after
from .operation import SqlOperation, is_inside_operation
from .sqlite import restore_lock_wait, shorten_lock_wait
from .statements import count_timeout, kind_of, patience_for, tell_request

_KEY = "recloser.transaction"


class _State(Enum):
    OPEN = auto()
    SPOILT = auto()  # a statement of it timed out
    LOST = auto()  # its connection was cut while it was being cleaned up


class _Statement(SqlOperation):
    def __init__(
        self, gate: Gate, name: str, dialect: Any, connection: Any, send: Callable[[], Any]
    ) -> None:
        super().__init__(gate, name, dialect, send)
        self._connection, self._checkout = connection, take_checkout(connection)

    def run(self) -> Any:
        if self._checkout is not None:
            self._checkout.charge(self.deadline)
        if self.dialect.name == "sqlite":
            shorten_lock_wait(self._connection, self.deadline.seconds)
        self.watch(self._connection.dbapi_connection)
        return super().run()

    def admit(self) -> Permit:
        if permit := self._claim():
            return self.gate.admit_statement(permit, self.name, refusable=self.refusable)
        return super().admit()

    async def admit_async(self) -> Permit:
        if permit := self._claim():
            return await self.gate.admit_statement_async(
                permit, self.name, refusable=self.refusable
            )
        return await super().admit_async()

    def _claim(self) -> Permit | None:
        permit = self._checkout.claim() if self._checkout else None
        if permit is None:
            self._checkout = None
        return permit


class Transactions:
    """Stands in front of the methods with which an engine's dialect talks to its driver."""

    def __init__(self, gate: Gate, dialect: Any) -> None:
        self._gate, self._dialect = gate, dialect

    def execute(self, unguarded: Method, cursor: Any, sql: str, *rest: Any, **named: Any) -> Any:
        work = partial(unguarded, cursor, sql, *rest, **named)
        context: Any = named.get("context", rest[-1] if rest else None)
        owner = getattr(context, "root_connection", None)
        if owner is None or is_inside_operation(self._dialect):
            return work()
        connection, kind = owner.connection, kind_of(sql)
        if kind in ("commit", "rollback"):  # as a program writes them that has turned on autocommit
            end = self._roll_back if kind == "rollback" else self._commit
            return end(connection, work)
        if connection.info.get(_KEY) is _State.SPOILT and kind == "undo":
            return None  # which may be gone. An error here would hide the timeout
        opens = not owner._is_autocommit_isolation() or kind == "begin"
        statement = names.read(sql)

        def send() -> Any:
            if opens:
                connection.info.setdefault(_KEY, _State.OPEN)
            tell_request(statement, owner.in_transaction if opens else bool)
            return work()

        result = self.statement(connection, statement.name, send, kind)
        streams = context.execution_options.get("stream_results")
        if streams and self._dialect.supports_server_side_cursors and context.cursor is cursor:
            context.cursor = _ServerCursor(self, connection, cursor)
        return result

    def statement(
        self, connection: Any, name: str, send: Callable[[], Any], kind: str | None = None
    ) -> Any:
        if (state := connection.info.get(_KEY)) is _State.SPOILT:
            raise _must_roll_back()
        self.raise_if_lost(connection)
        statement = _Statement(self._gate, name, self._dialect, connection, send)
        statement.refusable = state is None and kind != "release"
        statement.patience = patience_for(kind)
        try:
            return statement.perform()
        except CallTimeoutError:
            if _KEY in connection.info:
                connection.info[_KEY] = _State.SPOILT
            raise

    def commit(self, unguarded: Method, connection: Any) -> None:
        self._commit(connection, partial(unguarded, connection))

    def rollback(self, unguarded: Method, connection: Any) -> None:
        self._roll_back(connection, partial(unguarded, connection))

    def take_phase(self, unguarded: Method, owner: Any, *args: Any, **named: Any) -> None:
        """Each is as a COMMIT. A transaction that is left prepared keeps its locks for good."""
        owner.connection.info.setdefault(_KEY, _State.OPEN)
        self._commit(owner.connection, partial(unguarded, owner, *args, **named))

    def rollback_twophase(
        self, unguarded: Method, owner: Any, xid: Any, is_prepared: bool = True, **named: Any
    ) -> None:
        if is_prepared:
            self.take_phase(unguarded, owner, xid, True, **named)
        else:
            unguarded(owner, xid, False, **named)

    def _commit(self, connection: Any, work: Callable[[], Any]) -> Any:
        if is_inside_operation(self._dialect):
            return work()
        if connection.info.get(_KEY) is _State.SPOILT:
            self._dialect.do_rollback(connection)  # SQLAlchemy will not, once a commit has failed
            raise _must_roll_back()
        self.raise_if_lost(connection)
        if self._end(connection) is None:
            return work()  # the driver has nothing to send
        commit = SqlOperation(self._gate, "COMMIT", self._dialect, work)
        commit.refusable = commit.interruptible = False  # the caller must learn if it took effect
        return commit.perform()

    def _roll_back(self, connection: Any, work: Callable[[], Any]) -> None:
        if is_inside_operation(self._dialect):
            work()
        elif connection.info.get(_KEY) is not _State.LOST:
            self._end(connection)
            self.clean_up(connection, work)

    def raise_if_lost(self, connection: Any) -> None:
        """A clean-up's timeout is raised only once something needs the connection that it cut."""
        if connection.info.get(_KEY) is _State.LOST:
            raise SqlOperation.uncounted_timeout(self._gate)

    def _end(self, connection: Any) -> _State | None:
        if (checkout := take_checkout(connection)) is not None:
            checkout.drop()
        restore_lock_wait(connection)
        state: _State | None = connection.info.pop(_KEY, None)
        return state

    def clean_up(self, connection: Any, work: Callable[[], Any]) -> None:
        """Do it in time, or else hang up, which has the same effect and so is no error.

        It is no call unless it times out, since the driver often has nothing to send.
        """
        limit = None if self._dialect.name == "sqlite" else self._gate.settings.call_timeout
        if (cutoff := cut_after(limit, self._dialect, connection.dbapi_connection)) is None:
            work()
            return
        try:
            work()
        except Exception:
            if cutoff.cancel():
                raise
        finally:
            if not cutoff.cancel():
                connection.info[_KEY] = _State.LOST
                connection.invalidate(soft=True)
                count_timeout(self._gate, names.CLEAN_UP, cutoff.late_by)


class _ServerCursor:
    """Each batch of rows that it fetches is a statement of the transaction."""

    def __init__(self, transactions: Transactions, connection: Any, cursor: Any) -> None:
        self._transactions, self._connection, self._cursor = transactions, connection, cursor

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._cursor, name)
        return partial(self._fetch, found) if name.startswith("fetch") else found

    def _fetch(self, fetch: Method, *args: Any) -> Any:
        try:
            return self._transactions.statement(self._connection, "FETCH", partial(fetch, *args))
        except CallTimeoutError:
            with suppress(Exception):  # SQLAlchemy leaves a lost connection's cursor open
                self._cursor.close()
            raise

    def close(self) -> None:
        if self._connection.is_valid:
            self._transactions.clean_up(self._connection, self._cursor.close)
        with suppress(Exception):  # one whose close was cut is open still
            self._cursor.close()


def _must_roll_back() -> Exception:
    return exc.PendingRollbackError(
        "a statement of this transaction ran out of its breaker's call_timeout; roll it back"
    )
