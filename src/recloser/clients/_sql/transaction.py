"""The rules for a guarded connection and its transaction, for SQLAlchemy and Django alike.

- Only a transaction's first statement may be refused. Work that has begun is finished.
- A statement is cut at its deadline.
- A COMMIT is never refused or cut, because its caller must learn whether it took effect.
- A rollback or other clean-up is done in time, or else the connection is cut, to the same effect.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from ..._breaker import Gate, serving_request
from ..._databases import statements
from ..._databases.sqlite import LockWait
from ..._runtime.timed_work import note_change
from .._cuttable_call import ConnectedCall, CuttableCall, Send
from .._errors import blend


@dataclass(slots=True)
class ConnectionState:
    """What a guard remembers about one connection between statements.

    Attributes:
        has_begun: Whether a statement of the present transaction has been admitted.
        has_written: Whether one of those statements may have changed something.
        must_roll_back: Whether a statement of the present transaction has timed out. Django's guard
            leaves this to Django, which has `needs_rollback` for it.
        cut_by: The gate at whose deadline the connection was cut and lost, if it was.
        connected_call: The call that got the connection, if no statement has been sent since.
    """

    has_begun: bool = False
    has_written: bool = False
    must_roll_back: bool = False
    cut_by: Gate | None = None
    connected_call: ConnectedCall | None = None
    lock_wait: LockWait = field(default_factory=LockWait)

    def take_connected_call(self) -> ConnectedCall | None:
        call, self.connected_call = self.connected_call, None
        return call

    def end_transaction(self) -> None:
        self.has_begun = self.has_written = self.must_roll_back = False
        if (call := self.take_connected_call()) is not None:
            call.drop()


class TransactionGuard(ABC):
    """Stands between a library and its driver. Each `send` is what the library would have done."""

    call_class: ClassVar[type[CuttableCall]]
    state: ConnectionState
    is_sqlite: bool

    # What each library supplies

    @property
    @abstractmethod
    def connection(self) -> Any:
        """The driver's connection, or None if there is none."""

    @abstractmethod
    def gate(self) -> Gate | None:
        """Return the gate for what is sent next, or None if that is to go unguarded."""

    @abstractmethod
    def new_call(self, gate: Gate, name: str, send: Send) -> CuttableCall: ...

    @abstractmethod
    def perform(self, call: CuttableCall) -> Any:
        """Make the call. If it times out, see that its transaction cannot be committed."""

    @abstractmethod
    def after_cut(self, gate: Gate) -> None:
        """Keep the library from using the connection again, now that it has been cut."""

    @property
    def is_lost(self) -> bool:
        return self.state.cut_by is not None

    def raise_if_unusable(self) -> None:
        """Raise a timeout for whatever needs a connection that an earlier timeout has cut."""
        if self.state.cut_by is not None and self.is_lost:
            raise self.call_class.uncounted_timeout(self.state.cut_by)

    # Statements

    def send_statement(
        self, sql: object, send: Send, *, autocommit: bool, in_transaction: Callable[[], bool]
    ) -> Any:
        """Send any statement. `in_transaction` may be asked until the end of the request."""
        kind = statements.kind_of(sql)
        # A program that has turned autocommit on may write these two as statements.
        if kind == "commit":
            return self.commit(send)
        if kind == "rollback":
            return self.roll_back(send)
        statement = statements.read(sql)

        def send_admitted() -> Any:
            self.state.has_begun |= kind == "begin" or not autocommit
            self.state.has_written |= self.state.has_begun and statement.writes
            if statement.writes and not self.state.has_begun:
                note_change()  # In autocommit it takes effect at once.
            # A request that writes or holds a transaction changes things, whatever its method.
            if request := serving_request():
                if statement.writes:
                    request.note_write()
                if self.state.has_begun and in_transaction():
                    request.hold_transaction(in_transaction)
            return send()

        refusable = not self.state.has_begun and kind != "release"
        blocks_for = math.inf if kind == "lock" else 0.0
        return self._call(statement.name, send_admitted, refusable=refusable, blocks_for=blocks_for)

    def fetch(self, send: Send) -> Any:
        """Fetch a batch of rows from the server. It is the rest of a statement that has begun."""
        return self._call(statements.FETCH, send, refusable=False)

    def _call(self, name: str, send: Send, *, refusable: bool, blocks_for: float = 0.0) -> Any:
        self.raise_if_unusable()
        if (gate := self.gate()) is None:
            return send()
        call = self.new_call(gate, name, send)
        call.refusable, call.blocks_for = refusable, blocks_for
        self.limit_lock_wait(gate.settings.call_timeout)
        call.continue_from(self.state.take_connected_call())
        return self.perform(call)

    def limit_lock_wait(self, seconds: float | None) -> None:
        if self.is_sqlite and self.connection is not None:
            self.state.lock_wait.limit(self.connection, seconds)

    # The end of a transaction

    def commit(self, send: Send) -> Any:
        gate = self.gate() if self.state.has_begun else None  # Else the driver sends nothing.
        has_written = self.state.has_written
        self.state.end_transaction()
        self.limit_lock_wait(None)
        self.raise_if_unusable()
        if gate is None:
            return send()
        call = self.new_call(gate, "COMMIT", send)
        call.refusable = call.interruptible = False
        call.changes_things = has_written
        return call.perform()

    def roll_back(self, send: Send) -> Any:
        self.state.end_transaction()
        return self.clean_up(send)

    def clean_up(self, send: Send) -> Any:
        """It counts only if it times out, since the driver often has nothing to send."""
        gate = self.gate()
        if gate is None or self.is_sqlite or self.connection is None:
            return send()
        return self.send_unadmitted(self.new_call(gate, statements.CLEAN_UP, send))

    def send_unadmitted(self, call: CuttableCall, *, raise_timeout: bool = False) -> Any:
        """Send within `call_timeout`, and tell the breaker of nothing but a timeout."""
        gate, seconds = call.gate, call.gate.settings.call_timeout
        with call.using_connection():
            timer = None if seconds is None else call.cut_after(seconds, self.connection)
            try:
                return call.send()
            finally:
                if timer is not None and not timer.cancel():
                    self.after_cut(gate)
                    counted = gate.admit(call.name, by_route=False, refusable=False)
                    error = counted.timed_out(late_by=timer.late_by)
                    if raise_timeout:
                        raise blend(error, call.errors.timeout)
