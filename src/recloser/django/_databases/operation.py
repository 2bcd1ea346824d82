"""Something that Django asks of its database, which is cut off at its deadline."""

import math
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from django.db import Error, OperationalError

from ..._core.gate import Gate
from ..._core.outcomes import IGNORED, Outcome
from ..._core.permit import Permit
from ..._core.transactions import drivers
from ...clients._alarm import Alarm
from ...clients._errors import Errors
from ...clients._operation import Operation
from .._timed_view import is_abandoned

STATEMENT_WAIT = 0.1  # seconds for which a preparation keeps its permit for a statement

running: ContextVar["DatabaseOperation | None"] = ContextVar("recloser_django", default=None)


class DatabaseOperation(Operation):
    """It stays on its caller's thread. At the deadline another thread cuts its connection.

    Attributes:
        was_cut: Whether that has happened.
    """

    errors = Errors(OperationalError, OperationalError, faults=(Error,))
    was_cut = False
    _alarm: Alarm | None = None

    def __init__(
        self, gate: Gate, database: Any, send: Callable[[], Any], after: "Preparation | None"
    ) -> None:
        super().__init__(gate, send)
        self.database, self._after = database, after

    def admit(self) -> Permit:
        if self._after is not None and (permit := self._after.take_permit()):
            return permit
        self._after = None
        return super().admit()

    def run(self) -> Any:
        if (after := self._after) is not None:
            self._after = None
            self.deadline.carry_on(after.deadline, after.took)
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
        self._alarm = None if connection is None else cut_after(self.deadline.left(), connection)

    def conclude(self, result: Any) -> Any:
        self.finish()  # there is no result here for `fail_if` to see
        return result

    def judge_error(self, error: BaseException) -> Outcome:
        # Then it was cut for the deadline of a call around it, which is as a cancellation.
        return IGNORED if is_abandoned() else super().judge_error(error)


class Preparation(DatabaseOperation):
    """Connecting, or a health check. A database that is too busy for queries passes both.

    So it can fail but not succeed: it is the first part of a call, and a statement is the rest.

    Attributes:
        took: The seconds of that call's time that it used.
    """

    def conclude(self, result: Any) -> Any:
        self.took, self._kept = self.deadline.age, [self.permit]
        before_late = (self.permit.settings.slow_call or math.inf) / 4
        self._expiry = Alarm(min(STATEMENT_WAIT, before_late), self._give_up_permit)
        return result

    def take_permit(self) -> Permit | None:
        self._expiry.cancel()
        return self._kept.pop() if self._kept else None

    def drop(self) -> None:
        """No statement will follow."""
        self._expiry.cancel()
        self._give_up_permit()

    def _give_up_permit(self) -> None:
        with suppress(IndexError):
            self._kept.pop().settle(IGNORED)


def cut_after(seconds: float | None, connection: Any) -> Alarm | None:
    return None if seconds is None else Alarm(seconds, partial(drivers.cut, connection))
