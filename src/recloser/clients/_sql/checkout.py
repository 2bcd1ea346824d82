"""Getting a connection from an engine's pool: waiting for one, opening it and pinging it."""

import math
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from sqlalchemy.pool import QueuePool

from ..._core.calling.timeouts import Deadline
from ..._core.gate import Gate
from ..._core.nesting import enclosures
from ..._core.outcomes import IGNORED
from ..._core.permit import Permit
from .._alarm import Alarm
from .._deadline import wait_in_pool
from .._intercept import Method, intercept, require
from .operation import SqlOperation, running

RELEASES = "SQLAlchemy 2.0 and 2.1"
STATEMENT_WAIT = 0.1  # seconds for which a checkout keeps its permit for a first statement

_KEY = "recloser.checkout"
_latest: ContextVar["Checkout | None"] = ContextVar("recloser_checkout", default=None)


def fit_pool(gate: Gate, dialect: Any, pool: Any) -> None:
    # The pool's events all come after a wait, and none around one.
    require(pool, "_invoke_creator", RELEASES)
    if isinstance(pool, QueuePool):
        require(pool, "_pool.get", RELEASES)
        intercept(pool._pool, "get", _wait)
    intercept(pool, "_invoke_creator", _open)
    intercept(pool, "connect", partial(_check_out, gate, dialect))


def _check_out(gate: Gate, dialect: Any, unguarded: Method) -> Any:
    if (latest := _latest.get()) is not None:
        latest.drop()  # or it could hold the only place, which this one needs
    return Checkout(gate, dialect, unguarded).perform()


class Checkout(SqlOperation):
    """It can fail, but not succeed: a database that is too busy for queries still connects.

    So it is the first part of a call, and the connection's first statement is the rest.

    Attributes:
        took: The seconds of that call's time that it used.
    """

    repeatable = True

    def conclude(self, result: Any) -> Any:
        self.took, self._unclaimed = self.deadline.age, [self.permit]
        self._around = enclosures()
        before_late = (self.permit.settings.slow_call or math.inf) / 4
        self._alarm = Alarm(min(STATEMENT_WAIT, before_late), partial(_drop, self._unclaimed))
        result.info[_KEY] = self
        _latest.set(self)
        return result

    def discard(self, result: Any) -> None:
        result.invalidate()

    def claim(self) -> Permit | None:
        """Its permit, unless that has lapsed, or the statement is inside some other call."""
        self._alarm.cancel()
        if enclosures() == self._around:
            with suppress(IndexError):
                return self._unclaimed.pop()
        self.drop()
        return None

    def drop(self) -> None:
        self._alarm.cancel()
        _drop(self._unclaimed)


def _drop(unclaimed: list[Permit]) -> None:
    with suppress(IndexError):
        unclaimed.pop().settle(IGNORED)


def take_checkout(connection: Any) -> Checkout | None:
    """The checkout that gave this pooled connection, if nothing has been done with it since."""
    found: Checkout | None = connection.info.pop(_KEY, None)
    return found


def _wait(get: Method, block: bool = True, timeout: float | None = None) -> Any:
    if not isinstance(checkout := running.get(), Checkout):
        return get(block, timeout)
    record = wait_in_pool(get, block, timeout)
    checkout.watch(record.dbapi_connection)  # for `pool_pre_ping`
    return record


def _open(create: Method, record: Any) -> Any:
    if not isinstance(checkout := running.get(), Checkout):
        return create(record)
    deadline, dialect = checkout.deadline, checkout.dialect
    checkout.watch(None)
    left = deadline.shorten(None)
    deadline.note_queued(False)
    if dialect.name == "sqlite" or checkout.cancellable:  # a SQLite connection keeps to its thread
        connection = create(record)
    elif dialect.is_async:
        with Deadline(checkout.gate, checkout.permit, left, deadline.error):
            connection = create(record)
    else:
        connection = deadline.connect(partial(create, record))
    checkout.watch(connection)
    return connection
