"""Something that an engine asks of its database, which is cut off at its deadline."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from sqlalchemy import exc
from sqlalchemy.util import await_only, greenlet_spawn

from ..._breaker import Gate
from ..._errors.known_errors import meaning_of
from ..._errors.outcomes import Outcome
from .._call import ClientCall
from .._errors import Errors
from .cutting import Cutoff, can_cut, cut_after


class DatabaseUnavailable(exc.OperationalError):
    """With the attributes that SQLAlchemy's constructor would have set."""

    connection_invalidated = hide_parameters = False
    detail = ()  # type: ignore[assignment]

    def add_detail(self, msg: str) -> None:
        """Our message needs none. A session adds one to an error from an autoflush."""


running: ContextVar["SqlOperation | None"] = ContextVar("recloser_sql", default=None)


class SqlOperation(ClientCall):
    """`send` is blocking code. With an async driver it runs in a greenlet, as SQLAlchemy's does."""

    errors = Errors(DatabaseUnavailable, DatabaseUnavailable, faults=(exc.DBAPIError, OSError))
    _cutoff: Cutoff | None = None
    _was_cut = False

    def __init__(self, gate: Gate, name: str, dialect: Any, send: Callable[[], Any]) -> None:
        super().__init__(gate, name, send)
        self.dialect, self.cancellable = dialect, not can_cut(dialect)

    def perform(self) -> Any:
        return await_only(self.call_async()) if self.dialect.is_async else self.call()

    def watch(self, connection: Any) -> None:
        """From now on it waits on this driver's connection, or on None."""
        if self._cutoff is not None and not self._cutoff.cancel():
            self._was_cut = True
            self.deadline.timer_rang(self._cutoff.late_by)
        left = None if connection is None else self.deadline.left()
        self._cutoff = cut_after(left, self.dialect, connection)

    def run(self) -> Any:
        token = running.set(self)
        try:
            result = self.send()
        finally:
            self.watch(None)
            running.reset(token)
            was_cut, self._was_cut = self._was_cut, False  # another attempt may follow
        if was_cut:
            self.discard(result)
            raise TimeoutError("the connection was cut just as the database answered")
        return result

    async def run_async(self) -> Any:
        return await greenlet_spawn(self.run)

    def conclude(self, result: Any) -> Any:
        self.finish()  # there is no result here for `fail_if` to see
        return result

    def is_fault(self, error: BaseException) -> bool:
        return meaning_of(error) is not None or super().is_fault(error)

    def judge_error(self, error: BaseException) -> Outcome:
        """Judge the error that SQLAlchemy is about to make of it, which `fail_on` may name."""
        drivers = self.dialect.loaded_dbapi.Error
        if isinstance(error, Exception) and isinstance(error, drivers):
            wrapped = exc.DBAPIError.instance(None, None, error, drivers, dialect=self.dialect)
            wrapped.__cause__ = error
            return super().judge_error(wrapped)
        return super().judge_error(error)


def is_inside_operation(dialect: Any) -> bool:
    """As are the statements with which SQLAlchemy gets to know a new database."""
    return (operation := running.get()) is not None and operation.dialect is dialect
