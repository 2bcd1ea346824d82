"""One of `django.db.connections`, with its transaction: what is admitted, and what only counted."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from django.db import Error

from ..._breaker import Gate
from ..._databases.lending.django import in_use
from ..._errors.errors import CallTimeoutError
from ..._rules.operations import CONNECTING
from ..._runtime.alarm import Alarm
from ..._runtime.hooks import Method
from ...clients._errors import blend
from ...clients._sql import names
from ...clients._sql.sqlite import LockWait
from ...clients._sql.statements import (
    BegunCall,
    blocking_time_of,
    count_timeout,
    kind_of,
    tell_request,
)
from .. import _settings
from .._timed_view import is_abandoned
from .opening import open_in_time
from .operation import DatabaseOperation, Preparation, cut_after, running

Send = Callable[[], Any]
Op = TypeVar("Op", bound=DatabaseOperation)


class GuardedConnection:
    """Stands in front of the methods with which a `DatabaseWrapper` talks to its driver."""

    _has_begun = False  # whether a statement has been admitted for the present transaction
    _prepared: BegunCall | None = None
    _lost: Any = None  # the driver's connection that was cut last
    _lost_to: Gate  # whose deadline that was
    _migrations = 0  # how many schema editors' `with` blocks it is inside

    def __init__(self, database: Any) -> None:
        self._weak_database, self._lock_wait = weakref.ref(database), LockWait()

    @property
    def _database(self) -> Any:
        """It is held weakly, because the table of guards would otherwise keep it for good."""
        return self._weak_database()

    def _gate(self) -> Gate | None:
        """None if what comes next is no call of its own."""
        database, around = self._database, running.get()
        if self._migrations or (around and around.database is database) or is_abandoned():
            return None
        if database.connection is not None and database.connection is self._lost:
            return None  # it fails at once, which is nothing new
        return _settings.database_gate(database.alias)

    def _operation(self, kind: type[Op], gate: Gate, name: str, send: Send) -> Op:
        prepared, self._prepared = self._prepared, None
        return kind(gate, name, self._database, send, prepared)

    def _perform(self, operation: DatabaseOperation) -> Any:
        try:
            return operation.call()
        finally:
            if operation.was_cut and not is_abandoned():
                self._after_cut(operation.gate)

    def _after_cut(self, gate: Gate) -> None:
        database, self._lost_to = self._database, gate
        if database.vendor == "sqlite":  # only interrupted, but that may have rolled all back
            database.needs_rollback |= self._has_begun and not database.autocommit
        elif database.connection is not None:
            self._lost, database.errors_occurred = database.connection, True
            with suppress(Exception):
                database.connection.close()
            self._drop_if_lost()

    def unless_lost(self, send: Method, *args: Any, **kwargs: Any) -> Any:
        """The rest of a transaction that was cut is a timeout, whatever the driver calls it."""
        if self._lost is None or self._database.connection is not self._lost:
            return send(*args, **kwargs)
        raise DatabaseOperation.uncounted_timeout(self._lost_to)

    def _drop_if_lost(self) -> None:
        """Not in a transaction, nor in a mode of commit that a new connection would not have."""
        database = self._database
        is_usual = database.autocommit == database.settings_dict["AUTOCOMMIT"]
        if database.connection is self._lost and is_usual and not self._has_begun:
            with suppress(Error):
                database.close()

    # Connecting

    def connect(self, unguarded: Method) -> Any:
        self._has_begun, self._lock_wait = False, LockWait()
        if (gate := self._gate()) is None:
            return unguarded()
        send = partial(self._connect_whole, unguarded)
        connecting = self._operation(Preparation, gate, CONNECTING, send)
        connecting.repeatable = True
        return self._prepare(connecting)

    def _connect_whole(self, unguarded: Method) -> None:
        database = self._database
        try:
            with database.wrap_database_errors:
                unguarded()
        except Error:
            with suppress(Error):
                database.close()  # it may be half set up
            raise

    def open(self, unguarded: Method, parameters: Any) -> Any:
        database, connecting = self._database, running.get()
        if connecting is None or connecting.database is not database:
            return unguarded(parameters)
        connection = open_in_time(database, connecting.deadline, partial(unguarded, parameters))
        connecting.watch(connection)
        return connection

    def check_health(self, unguarded: Method) -> Any:
        database = self._database
        is_due = database.health_check_enabled and not database.health_check_done
        if not is_due or database.connection is None or (gate := self._gate()) is None:
            return unguarded()
        check = self._operation(Preparation, gate, CONNECTING, unguarded)
        check.refusable = not self._has_begun
        return self._prepare(check)

    def _prepare(self, preparation: Preparation) -> None:
        self._prepared = self._perform(preparation)

    def set_autocommit(self, unguarded: Method, autocommit: bool, *args: Any, **named: Any) -> Any:
        """`atomic()` ends with this. If it lost its connection, it must not wait for another."""
        database = self._database
        is_gone = database.connection is None or database.connection is self._lost
        if is_gone and autocommit and database.settings_dict["AUTOCOMMIT"]:
            database.validate_no_atomic_block()
            database.autocommit = True
            return self._drop_if_lost()
        return unguarded(autocommit, *args, **named)

    def close(self, unguarded: Method) -> Any:
        self._end()
        if self._database.connection is not self._lost:
            return unguarded()
        with suppress(Error):  # MySQL's drivers object, because the cut has closed it once
            return unguarded()

    # Statements

    def execute(self, sql: object, send: Send) -> Any:
        kind = kind_of(sql)
        if kind in ("commit", "rollback"):  # as a program writes them that does without `atomic()`
            return (self.commit if kind == "commit" else self.roll_back)(send)
        if kind == "undo":
            return self.clean_up(send)
        # A `TestCase` wraps each test in a transaction, which the code under test is not to feel.
        blocks = self._database.atomic_blocks
        if is_test_level := bool(blocks) and blocks[-1]._from_testcase:
            self._has_begun = False
        begins = kind == "begin" or not (self._database.autocommit or is_test_level)
        read = names.read(sql)

        def admitted() -> Any:
            self._has_begun |= begins
            tell_request(read, self._is_in_transaction)
            return send()

        if (gate := self._gate()) is None:
            return self.unless_lost(admitted)
        statement = self._operation(DatabaseOperation, gate, read.name, admitted)
        statement.refusable = not self._has_begun and kind != "release"
        statement.blocks_for = blocking_time_of(kind)
        self._limit_lock_wait(gate.settings.call_timeout)
        return self._perform(statement)

    def _is_in_transaction(self) -> bool:
        return self._has_begun

    def fetch(self, send: Send) -> Any:
        if (gate := self._gate()) is None:
            return self.unless_lost(send)
        fetching = self._operation(DatabaseOperation, gate, "FETCH", send)
        fetching.refusable = False
        return self._perform(fetching)

    def wait(self, send: Send) -> Any:
        """For one of a statement's many rows. It is no call unless it fails or times out."""
        if (gate := self._gate()) is None:
            return send()
        with in_use(self._database):
            alarm = cut_after(gate.settings.call_timeout, self._database.connection)
            try:
                return send()
            except self._database.Database.Error as error:
                if alarm is None or alarm.cancel():
                    self._operation(DatabaseOperation, gate, "FETCH", send).count_apart(error)
                raise
            finally:
                if alarm is not None and not alarm.cancel():
                    raise blend(
                        self._timed_out(gate, "FETCH", alarm), DatabaseOperation.errors.timeout
                    )

    def _timed_out(self, gate: Gate, operation: str, alarm: Alarm) -> CallTimeoutError:
        error = count_timeout(gate, operation, alarm.late_by)
        self._after_cut(gate)
        return error

    def _limit_lock_wait(self, seconds: float | None) -> None:
        database = self._database
        if database.vendor == "sqlite" and database.connection is not None:
            self._lock_wait.limit(database.connection, seconds)

    # Migrations. To build an index takes as long as it takes.

    def begin_migration(self, unguarded: Method) -> Any:
        self._limit_lock_wait(None)
        self._migrations += 1
        try:
            return unguarded()
        except BaseException:
            self._migrations -= 1
            raise

    def end_migration(self, unguarded: Method, *ending: object) -> Any:
        try:
            return unguarded(*ending)
        finally:
            self._migrations -= 1

    # The end of a transaction

    def commit(self, send: Send) -> Any:
        gate = self._gate() if self._has_begun else None  # else the driver has nothing to send
        self._end()
        self._limit_lock_wait(None)
        if gate is None:
            return self._then_drop_if_lost(partial(self.unless_lost, send))
        commit = self._operation(DatabaseOperation, gate, "COMMIT", send)
        commit.refusable = commit.interruptible = False  # the caller must learn if it took effect
        return commit.call()

    def roll_back(self, send: Send) -> Any:
        self._end()
        return self._then_drop_if_lost(partial(self.clean_up, send))

    def _then_drop_if_lost(self, send: Send) -> Any:
        try:
            return send()
        finally:
            self._drop_if_lost()

    def _end(self) -> None:
        prepared, self._prepared, self._has_begun = self._prepared, None, False
        if prepared is not None:
            prepared.drop()

    def clean_up(self, send: Send) -> Any:
        """Do it in time, or else hang up. It is no call unless it times out."""
        database, gate = self._database, self._gate()
        if gate is None or database.connection is None or database.vendor == "sqlite":
            return send()
        with in_use(database):
            alarm = cut_after(gate.settings.call_timeout, database.connection)
            try:
                return send()
            finally:
                if alarm is not None and not alarm.cancel():
                    self._timed_out(gate, names.CLEAN_UP, alarm)
