"""A call to a database or a mail server, which a timeout ends by cutting its connection."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any, Protocol

from .._breaker import Call, Gate, open_scopes
from .._errors.outcomes import IGNORED
from .._runtime.alarm import Alarm
from .._runtime.context_variables import SetWithin
from ._call import ClientCall

STATEMENT_WAIT = 0.1  # A call that has connected waits this many seconds for a statement.

Send = Callable[[], Any]

running: ContextVar["CuttableCall | None"] = ContextVar("recloser_database_call", default=None)


class CutTimer(Protocol):
    """Cuts a connection at a deadline. `late_by` is how many seconds late it did so."""

    late_by: float

    def cancel(self) -> bool:
        """Stop the timer. Return False if it has already cut the connection."""


class CuttableCall(ClientCall, ABC):
    """Runs on its caller's thread. At the deadline a timer cuts the connection that it waits on.

    Attributes:
        owner: The library's object for the server, such as SQLAlchemy's dialect.
        connection: The driver's connection, if the call has one when it starts.
        changes_things: True only for the call that makes a change last, as a COMMIT of writes does.
        was_cut: Whether the latest attempt's connection was cut.
    """

    connection: Any = None
    changes_things = was_cut = False
    _timer: CutTimer | None = None
    _first_part: "ConnectedCall | None" = None

    def __init__(self, gate: Gate, name: str, owner: Any, send: Send) -> None:
        super().__init__(gate, name, send)
        self.owner = owner

    @abstractmethod
    def cut_after(self, seconds: float, connection: Any) -> CutTimer | None:
        """Start a timer that cuts the driver's connection. Return None if it cannot be cut."""

    def using_connection(self) -> AbstractContextManager[object]:
        """Return a block that lasts for as long as the connection may be cut."""
        return nullcontext()

    def perform(self) -> Any:
        return self.call()

    def continue_from(self, first_part: "ConnectedCall | None") -> None:
        """Count this call and the one that got its connection as one, with one deadline."""
        self.connected = first_part.claim() if first_part else None
        self._first_part = first_part if self.connected else None

    def run(self) -> Any:
        if (first_part := self._first_part) is not None:
            self._first_part = None  # A retry gets all of its time.
            self.deadline.continue_from(first_part.deadline, first_part.took)
        self.was_cut = False
        with self.using_connection(), SetWithin(running, self):
            try:
                self.watch(self.connection)
                result = self.send()
            finally:
                self.watch(None)
        if self.was_cut:
            self.discard(result)
            raise TimeoutError("the connection was cut just as the server answered")
        return result

    def watch(self, connection: Any) -> None:
        """Cut this connection at the deadline, instead of the previous one. None cuts nothing."""
        if self._timer is not None and not self._timer.cancel():
            self.was_cut = True
            self.deadline.note_timer_lateness(self._timer.late_by)
        left = None if connection is None else self.deadline.left()
        self._timer = None if left is None else self.cut_after(left, connection)

    def conclude(self, result: Any) -> Any:
        self.finish()  # There is no result here for `fail_if` to see.
        return result


def running_call_on(owner: object) -> CuttableCall | None:
    """Return the call on this server that the current code is part of, if there is one.

    The statements with which a library sets up a new connection are part of connecting.
    """
    call = running.get()
    return call if call is not None and call.owner is owner else None


class ConnectedCall:
    """A call that has connected, and stays unsettled so that its first statement can finish it.

    Connecting alone is not a success: a database that is too busy for queries still connects.
    If no statement comes soon, the call is ignored.
    """

    def __init__(self, call: CuttableCall) -> None:
        call.gate.note_connection(call.attempt)
        self.deadline, self.took = call.deadline, call.deadline.age
        self._unclaimed = [call.attempt]  # The alarm and the statement race to pop it.
        self._enclosing_calls = open_scopes()
        before_it_is_slow = (call.attempt.settings.slow_call or math.inf) / 4
        self._expiry = Alarm(min(STATEMENT_WAIT, before_it_is_slow), self._ignore)

    def claim(self) -> Call | None:
        """Take the attempt over, unless it has expired or the statement is inside another call."""
        self._expiry.cancel()
        if open_scopes() == self._enclosing_calls:
            with suppress(IndexError):
                return self._unclaimed.pop()
        self._ignore()
        return None

    def drop(self) -> None:
        """End the call now, because no statement will follow."""
        self._expiry.cancel()
        self._ignore()

    def _ignore(self) -> None:
        with suppress(IndexError):
            self._unclaimed.pop().settle(IGNORED)
