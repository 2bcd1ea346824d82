"""Something that Django asks of its database, which is cut off at its deadline."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from django.db import Error, OperationalError

from ..._breaker import Gate
from ..._databases import drivers
from ..._databases.lending.django import in_use
from ..._errors.outcomes import IGNORED, Outcome
from ..._runtime.alarm import Alarm
from ...clients._call import ClientCall
from ...clients._errors import Errors
from ...clients._sql.statements import BegunCall
from .._timed_view import is_abandoned

running: ContextVar["DatabaseOperation | None"] = ContextVar("recloser_django", default=None)


class DatabaseOperation(ClientCall):
    """It stays on its caller's thread. At the deadline another thread cuts its connection.

    Attributes:
        was_cut: Whether that has happened.
    """

    errors = Errors(OperationalError, OperationalError, faults=(Error,))
    was_cut = False
    _alarm: Alarm | None = None

    def __init__(
        self, gate: Gate, name: str, database: Any, send: Callable[[], Any], after: BegunCall | None
    ) -> None:
        super().__init__(gate, name, send)
        self.database, self.connected = database, after.claim() if after else None
        self._after = after if self.connected else None

    def run(self) -> Any:
        if (after := self._after) is not None:
            self._after = None
            after.charge(self.deadline)
        self.was_cut = False  # by an earlier attempt
        with in_use(self.database):
            token = running.set(self)
            try:
                self.watch(self.database.connection)
                result = self.send()
            finally:
                self.watch(None)
                running.reset(token)
        if self.was_cut:
            raise TimeoutError("the connection was cut just as the database answered")
        return result

    def watch(self, connection: Any) -> None:
        """From now on it waits on this driver's connection, or on None."""
        if self._alarm is not None and not self._alarm.cancel():
            self.was_cut = True
            self.deadline.timer_rang(self._alarm.late_by)
        self._alarm = None if connection is None else cut_after(self.deadline.left(), connection)

    def conclude(self, result: Any) -> Any:
        self.finish()  # there is no result here for `fail_if` to see
        return result

    def is_fault(self, error: BaseException) -> bool:
        # Django leaves the errors of COPY as the driver's own.
        return isinstance(error, self.database.Database.Error) or super().is_fault(error)

    def judge_error(self, error: BaseException) -> Outcome:
        # Then it was cut for the deadline of a call around it, which is as a cancellation.
        return IGNORED if is_abandoned() else super().judge_error(error)


class Preparation(DatabaseOperation):
    """Connecting, or a health check. Its result is a call for the next statement to finish."""

    def conclude(self, result: Any) -> BegunCall:
        return BegunCall(self.gate, self.attempt, self.deadline)


def cut_after(seconds: float | None, connection: Any) -> Alarm | None:
    return None if seconds is None else drivers.cut_after(seconds, connection)
