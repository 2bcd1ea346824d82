"""A transaction's statements and its end, on a connection from the pool."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from sqlalchemy import exc

from ..._breaker import Gate
from ..._errors.errors import CallTimeoutError
from ..._runtime.hooks import Method
from . import names
from .cutting import cut_after
from .notes import State, notes_on
from .operation import SqlOperation
from .statements import blocking_time_of, count_timeout, kind_of, tell_request


class _Statement(SqlOperation):
    def __init__(
        self, gate: Gate, name: str, dialect: Any, connection: Any, send: Callable[[], Any]
    ) -> None:
        super().__init__(gate, name, dialect, send)
        self._connection, self._notes = connection, notes_on(connection)
        checkout = self._notes.take_checkout()
        self.connected = checkout.claim() if checkout else None
        self._checkout = checkout if self.connected else None

    def run(self) -> Any:
        if self._checkout is not None:
            self._checkout.charge(self.deadline)
        if self.dialect.name == "sqlite":
            self._notes.lock_wait.limit(self._connection, self.deadline.seconds)
        self.watch(self._connection.dbapi_connection)
        return super().run()


class Transaction:
    """What a guarded engine does on one of its pool's connections. Each `work` calls the driver."""

    def __init__(self, gate: Gate, dialect: Any, connection: Any) -> None:
        self._gate, self._dialect, self._connection = gate, dialect, connection
        self._notes = notes_on(connection)

    def execute(self, cursor: Any, sql: str, work: Callable[[], Any], context: Any) -> Any:
        owner, kind = context.root_connection, kind_of(sql)
        if kind in ("commit", "rollback"):  # as a program writes them that has turned on autocommit
            end = self.roll_back if kind == "rollback" else self.commit
            return end(work)
        if self._notes.state is State.SPOILT and kind == "undo":
            return None  # which may be gone. An error here would hide the timeout
        opens = not owner._is_autocommit_isolation() or kind == "begin"
        statement = names.read(sql)

        def send() -> Any:
            if opens:
                self._open()
            tell_request(statement, owner.in_transaction if opens else bool)
            return work()

        result = self.statement(statement.name, send, kind)
        streams = context.execution_options.get("stream_results")
        if streams and self._dialect.supports_server_side_cursors and context.cursor is cursor:
            context.cursor = _ServerCursor(self, self._connection, cursor)
        return result

    def statement(self, name: str, send: Callable[[], Any], kind: str | None = None) -> Any:
        if (state := self._notes.state) is State.SPOILT:
            raise _must_roll_back()
        self.raise_if_lost()
        statement = _Statement(self._gate, name, self._dialect, self._connection, send)
        statement.refusable = state is None and kind != "release"
        statement.blocks_for = blocking_time_of(kind)
        try:
            return statement.perform()
        except CallTimeoutError:
            if self._notes.state is not None:
                self._notes.state = State.SPOILT
            raise

    def take_phase(self, work: Callable[[], Any]) -> None:
        """Each is as a COMMIT. A transaction that is left prepared keeps its locks for good."""
        self._open()
        self.commit(work)

    def commit(self, work: Callable[[], Any]) -> Any:
        if self._notes.state is State.SPOILT:
            self._dialect.do_rollback(self._connection)  # SQLAlchemy will not, once a commit fails
            raise _must_roll_back()
        self.raise_if_lost()
        if self._end() is None:
            return work()  # the driver has nothing to send
        commit = SqlOperation(self._gate, "COMMIT", self._dialect, work)
        commit.refusable = commit.interruptible = False  # the caller must learn if it took effect
        return commit.perform()

    def roll_back(self, work: Callable[[], Any]) -> None:
        if self._notes.state is not State.LOST:
            self._end()
            self.clean_up(work)

    def raise_if_lost(self) -> None:
        """A clean-up's timeout is raised only once something needs the connection that it cut."""
        if self._notes.state is State.LOST:
            raise SqlOperation.uncounted_timeout(self._gate)

    def _open(self) -> None:
        self._notes.state = self._notes.state or State.OPEN

    def _end(self) -> State | None:
        notes = self._notes
        if (checkout := notes.take_checkout()) is not None:
            checkout.drop()
        notes.lock_wait.limit(self._connection, None)
        state, notes.state = notes.state, None
        return state

    def clean_up(self, work: Callable[[], Any]) -> None:
        """Do it in time, or else hang up, which has the same effect and so is no error.

        It is no call unless it times out, since the driver often has nothing to send.
        """
        limit = None if self._dialect.name == "sqlite" else self._gate.settings.call_timeout
        if (cutoff := cut_after(limit, self._dialect, self._connection.dbapi_connection)) is None:
            work()
            return
        try:
            work()
        except Exception:
            if cutoff.cancel():
                raise
        finally:
            if not cutoff.cancel():
                self._notes.state = State.LOST
                self._connection.invalidate(soft=True)
                count_timeout(self._gate, names.CLEAN_UP, cutoff.late_by)


class _ServerCursor:
    """Each batch of rows that it fetches is a statement of the transaction."""

    def __init__(self, transaction: Transaction, connection: Any, cursor: Any) -> None:
        self._transaction, self._connection, self._cursor = transaction, connection, cursor

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._cursor, name)
        return partial(self._fetch, found) if name.startswith("fetch") else found

    def _fetch(self, fetch: Method, *args: Any) -> Any:
        try:
            return self._transaction.statement("FETCH", partial(fetch, *args))
        except CallTimeoutError:
            with suppress(Exception):  # SQLAlchemy leaves a lost connection's cursor open
                self._cursor.close()
            raise

    def close(self) -> None:
        if self._connection.is_valid:
            self._transaction.clean_up(self._cursor.close)
        with suppress(Exception):  # one whose close was cut is open still
            self._cursor.close()


def _must_roll_back() -> Exception:
    return exc.PendingRollbackError(
        "a statement of this transaction ran out of its breaker's call_timeout; roll it back"
    )
