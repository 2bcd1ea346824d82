"""The transaction guard, applied to a connection from a SQLAlchemy pool."""

from contextlib import suppress
from functools import partial
from typing import Any

from sqlalchemy import exc
from sqlalchemy.util import await_only, greenlet_spawn

from ..._breaker import Gate
from ..._databases.statements import kind_of
from ..._errors.errors import CallTimeoutError
from ..._errors.known_errors import meaning_of
from ..._errors.outcomes import Outcome
from ..._runtime.hooks import Method, Table
from .._cuttable_call import CuttableCall, CutTimer, Send
from .._errors import Errors
from . import cutting
from .transaction import ConnectionState, TransactionGuard

# A connection's `info` belongs to the program, so its state is kept here, with the driver's
# connection that it describes. A pool may put another connection in that one's place.
_states: Table[tuple[Any, ConnectionState]] = Table()


def state_of(pooled: Any) -> ConnectionState:
    """The key is the pool's record, which outlasts a checkout that is left to be collected."""
    record = pooled._connection_record or pooled  # A detached connection has no record.
    found = _states.get(record)
    if found is None or found[0] is not pooled.dbapi_connection:
        found = _states[record] = pooled.dbapi_connection, ConnectionState()
    return found[1]


class DatabaseUnavailable(exc.OperationalError):
    """What our errors also are. It has the attributes that SQLAlchemy's constructor would set."""

    connection_invalidated = hide_parameters = False
    detail = ()  # type: ignore[assignment]

    def add_detail(self, msg: str) -> None:
        """Our message needs none. A session adds one to an error from an autoflush."""


class EngineCall(CuttableCall):
    """`send` is blocking code. With an async driver it runs in a greenlet, as SQLAlchemy's does."""

    errors = Errors(DatabaseUnavailable, DatabaseUnavailable, faults=(exc.DBAPIError, OSError))

    def __init__(self, gate: Gate, name: str, dialect: Any, send: Send) -> None:
        super().__init__(gate, name, dialect, send)
        self.cancellable = not cutting.can_cut(dialect)

    def cut_after(self, seconds: float, connection: Any) -> CutTimer | None:
        return cutting.cut_after(seconds, self.owner, connection)

    def perform(self) -> Any:
        return await_only(self.call_async()) if self.owner.is_async else self.call()

    async def run_async(self) -> Any:
        return await greenlet_spawn(self.run)

    def is_fault(self, error: BaseException) -> bool:
        return meaning_of(error) is not None or super().is_fault(error)

    def judge_error(self, error: BaseException) -> Outcome:
        """Judge the error that SQLAlchemy is about to make of it, which `fail_on` may name."""
        driver_error = self.owner.loaded_dbapi.Error
        if isinstance(error, Exception) and isinstance(error, driver_error):
            wrapped = exc.DBAPIError.instance(None, None, error, driver_error, dialect=self.owner)
            wrapped.__cause__ = error
            return super().judge_error(wrapped)
        return super().judge_error(error)


class PooledConnectionGuard(TransactionGuard):
    """One is made for each use, since to keep one would keep its connection from the pool."""

    call_class = EngineCall

    def __init__(self, gate: Gate, dialect: Any, pooled: Any) -> None:
        self._gate, self._dialect, self.pooled = gate, dialect, pooled
        self.state, self.is_sqlite = state_of(pooled), dialect.name == "sqlite"

    @property
    def connection(self) -> Any:
        return self.pooled.dbapi_connection

    def gate(self) -> Gate:
        return self._gate

    def new_call(self, gate: Gate, name: str, send: Send) -> EngineCall:
        call = EngineCall(gate, name, self._dialect, send)
        call.connection = self.connection
        return call

    def perform(self, call: CuttableCall) -> Any:
        """If the connection was cut, SQLAlchemy drops it when it handles the timeout."""
        try:
            return call.perform()
        except CallTimeoutError:
            self.state.must_roll_back = self.state.has_begun
            raise

    def after_cut(self, gate: Gate) -> None:
        self.state.cut_by, self.state.must_roll_back = gate, False
        self.pooled.invalidate(soft=True)

    def raise_if_unusable(self) -> None:
        super().raise_if_unusable()
        if self.state.must_roll_back:
            raise _pending_rollback_error()

    def execute(self, cursor: Any, sql: str, send: Send, context: Any) -> Any:
        if self.state.must_roll_back and kind_of(sql) == "rollback_to_savepoint":
            return None  # The savepoint may be gone, and an error here would hide the timeout.
        owner = context.root_connection
        autocommit = owner._is_autocommit_isolation()
        result = self.send_statement(
            sql, send, autocommit=autocommit, in_transaction=owner.in_transaction
        )
        streams = context.execution_options.get("stream_results")
        if streams and self._dialect.supports_server_side_cursors and context.cursor is cursor:
            context.cursor = _ServerCursor(self, cursor)
        return result

    def commit(self, send: Send) -> Any:
        if self.state.must_roll_back:
            self._dialect.do_rollback(self.pooled)  # SQLAlchemy will not, once a commit has failed.
            raise _pending_rollback_error()
        return super().commit(send)

    def send_commit_phase(self, send: Send) -> None:
        """Treat each phase as a COMMIT, since a transaction left prepared keeps its locks."""
        self.state.has_begun = True
        self.commit(send)

    def roll_back(self, send: Send) -> None:
        if not self.is_lost:
            self.limit_lock_wait(None)  # The connection may be on its way back to the pool.
            super().roll_back(send)

    def clean_up(self, send: Send) -> None:
        """A cut is no error here. Its timeout is raised once something needs the connection."""
        try:
            super().clean_up(send)
        except Exception:
            if not self.is_lost:
                raise


class _ServerCursor:
    """Stands in for a server-side cursor, so that each batch of rows is fetched in time."""

    def __init__(self, guard: PooledConnectionGuard, cursor: Any) -> None:
        self._guard, self._cursor = guard, cursor

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._cursor, name)
        return partial(self._fetch, found) if name.startswith("fetch") else found

    def _fetch(self, fetch: Method, *args: Any) -> Any:
        try:
            return self._guard.fetch(partial(fetch, *args))
        except CallTimeoutError:
            with suppress(Exception):  # SQLAlchemy leaves a lost connection's cursor open.
                self._cursor.close()
            raise

    def close(self) -> None:
        if self._guard.pooled.is_valid:
            self._guard.clean_up(self._cursor.close)
        with suppress(Exception):  # If the first close was cut, the cursor is still open.
            self._cursor.close()


def _pending_rollback_error() -> Exception:
    return exc.PendingRollbackError(
        "a statement of this transaction ran out of its breaker's call_timeout; roll it back"
    )
