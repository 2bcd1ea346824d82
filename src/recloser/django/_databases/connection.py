"""The transaction guard, applied to one of `django.db.connections`."""

import weakref
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

from django.db import Error, OperationalError

from ..._breaker import Gate
from ..._databases import drivers, statements
from ..._databases.lending.django import in_use
from ..._databases.lending.loan import is_abandoned
from ..._databases.sqlite import LockWait
from ..._errors.outcomes import IGNORED, Outcome
from ..._rules.operations import CONNECTING
from ..._runtime.hooks import Method
from ...clients._cuttable_call import ConnectedCall, CuttableCall, CutTimer, Send, running_call_on
from ...clients._errors import Errors
from ...clients._sql.transaction import ConnectionState, TransactionGuard
from .. import _settings
from .opening import open_in_time


class DjangoCall(CuttableCall):
    errors = Errors(OperationalError, OperationalError, faults=(Error,))

    def cut_after(self, seconds: float, connection: Any) -> CutTimer:
        return drivers.cut_after(seconds, connection)

    def using_connection(self) -> AbstractContextManager[object]:
        return in_use(self.owner)

    def run(self) -> Any:
        self.connection = self.owner.connection  # An earlier attempt may have changed it.
        return super().run()

    def is_fault(self, error: BaseException) -> bool:
        # Django does not translate the driver's errors from COPY.
        return isinstance(error, self.owner.Database.Error) or super().is_fault(error)

    def judge_error(self, error: BaseException) -> Outcome:
        # To be cut at the deadline of an enclosing call is like being cancelled.
        return IGNORED if is_abandoned() else super().judge_error(error)


class _ConnectingCall(DjangoCall):
    """Connecting, or a health check. Its result is a call for the next statement to finish."""

    def conclude(self, result: Any) -> ConnectedCall:
        return ConnectedCall(self)


class ConnectionGuard(TransactionGuard):
    """Stands in front of the methods with which a `DatabaseWrapper` talks to its driver."""

    call_class = DjangoCall
    _cut_connection: Any = None  # The driver's connection that was cut last.
    _schema_editors = 0  # How many schema editors' `with` blocks are open.

    def __init__(self, database: Any) -> None:
        self._weak_database = weakref.ref(database)
        self.state, self.is_sqlite = ConnectionState(), database.vendor == "sqlite"

    @property
    def _database(self) -> Any:
        """It is held weakly, because the table of guards would otherwise keep it for good."""
        return self._weak_database()

    @property
    def connection(self) -> Any:
        return self._database.connection

    def gate(self) -> Gate | None:
        database = self._database
        if self._schema_editors or running_call_on(database) or is_abandoned():
            return None
        if self.is_lost:
            return None  # Whatever is sent fails at once, which says nothing new.
        return _settings.database_gate(database.alias)

    def new_call(self, gate: Gate, name: str, send: Send) -> DjangoCall:
        return DjangoCall(gate, name, self._database, send)

    def perform(self, call: CuttableCall) -> Any:
        try:
            return call.perform()
        finally:
            if call.was_cut and not is_abandoned():
                self.after_cut(call.gate)

    # A connection that was cut. Django keeps it until the end of the transaction.

    @property
    def is_lost(self) -> bool:
        return self._cut_connection is not None and self.connection is self._cut_connection

    def after_cut(self, gate: Gate) -> None:
        database = self._database
        if self.is_sqlite:  # It was only interrupted, but that may have rolled everything back.
            database.needs_rollback |= self.state.has_begun and not database.autocommit
        elif database.connection is not None:
            self.state.cut_by, self._cut_connection = gate, database.connection
            database.errors_occurred = True
            with suppress(Exception):
                database.connection.close()
            self._drop_if_lost()

    def _drop_if_lost(self) -> None:
        """Let Django connect again, unless that would hide a transaction or change autocommit."""
        database = self._database
        has_default_autocommit = database.autocommit == database.settings_dict["AUTOCOMMIT"]
        if self.is_lost and has_default_autocommit and not self.state.has_begun:
            with suppress(Error):
                database.close()

    def create_cursor(self, unguarded: Method, *args: Any, **kwargs: Any) -> Any:
        self.raise_if_unusable()
        return unguarded(*args, **kwargs)

    def set_autocommit(self, unguarded: Method, autocommit: bool, *args: Any, **named: Any) -> Any:
        """`atomic()` ends with this. If it lost its connection, it must not wait for another."""
        database = self._database
        is_gone = database.connection is None or self.is_lost
        if is_gone and autocommit and database.settings_dict["AUTOCOMMIT"]:
            database.validate_no_atomic_block()
            database.autocommit = True
            return self._drop_if_lost()
        return unguarded(autocommit, *args, **named)

    def close(self, unguarded: Method) -> Any:
        self.state.end_transaction()
        if not self.is_lost:
            return unguarded()
        with suppress(Error):  # MySQL's drivers object, because the cut has closed it once.
            return unguarded()

    # Connecting

    def connect(self, unguarded: Method) -> Any:
        self.state.has_begun, self.state.lock_wait = False, LockWait()
        if (gate := self.gate()) is None:
            return unguarded()
        send = partial(self._connect_or_close, unguarded)
        call = _ConnectingCall(gate, CONNECTING, self._database, send)
        call.repeatable = True
        return self._get_ready(call)

    def _connect_or_close(self, unguarded: Method) -> None:
        database = self._database
        try:
            with database.wrap_database_errors:
                unguarded()
        except Error:
            with suppress(Error):
                database.close()  # It may be half set up.
            raise

    def get_new_connection(self, unguarded: Method, parameters: Any) -> Any:
        if (call := running_call_on(self._database)) is None:
            return unguarded(parameters)
        connection = open_in_time(self._database, call.deadline, partial(unguarded, parameters))
        call.watch(connection)
        return connection

    def check_health(self, unguarded: Method) -> Any:
        database = self._database
        is_due = database.health_check_enabled and not database.health_check_done
        if not is_due or database.connection is None or (gate := self.gate()) is None:
            return unguarded()
        call = _ConnectingCall(gate, CONNECTING, database, unguarded)
        call.refusable = not self.state.has_begun
        return self._get_ready(call)

    def _get_ready(self, call: _ConnectingCall) -> None:
        call.continue_from(self.state.take_connected_call())
        self.state.connected_call = self.perform(call)

    # Statements

    def execute(self, sql: object, send: Send) -> Any:
        if statements.kind_of(sql) == "rollback_to_savepoint":
            return self.clean_up(send)  # `atomic()` sends it as an error leaves the block.
        # A `TestCase` wraps each test in a transaction, which the code under test must not notice.
        blocks = self._database.atomic_blocks
        if in_test_case_block := bool(blocks) and blocks[-1]._from_testcase:
            self.state.has_begun = False
        autocommit = self._database.autocommit or in_test_case_block
        return self.send_statement(sql, send, autocommit=autocommit, in_transaction=self._has_begun)

    def _has_begun(self) -> bool:
        return self.state.has_begun

    def transfer_row(self, send: Send) -> Any:
        """Send or receive one row of a COPY or a stream. It counts only if it fails."""
        if (gate := self.gate()) is None:
            return send()
        call = self.new_call(gate, statements.FETCH, send)
        try:
            return self.send_unadmitted(call, raise_timeout=True)
        except self._database.Database.Error as error:
            call.count_unadmitted(error)
            raise

    def commit(self, send: Send) -> Any:
        try:
            return super().commit(send)
        finally:
            self._drop_if_lost()

    def roll_back(self, send: Send) -> Any:
        try:
            return super().roll_back(send)
        finally:
            self._drop_if_lost()

    # Migrations are not guarded, since to build an index takes as long as it takes.

    def begin_migration(self, unguarded: Method) -> Any:
        self.limit_lock_wait(None)
        self._schema_editors += 1
        try:
            return unguarded()
        except BaseException:
            self._schema_editors -= 1
            raise

    def end_migration(self, unguarded: Method, *exc_info: object) -> Any:
        try:
            return unguarded(*exc_info)
        finally:
            self._schema_editors -= 1
