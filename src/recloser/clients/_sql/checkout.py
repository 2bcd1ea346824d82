"""Getting a connection from an engine's pool: waiting for one, opening it and pinging it."""

from contextvars import ContextVar
from functools import partial
from typing import Any

from sqlalchemy.pool import QueuePool

from ..._core.calling.timeouts import Deadline
from ..._core.gate import Gate
from ..._core.rules.operations import CONNECTING
from .._deadline import wait_in_pool
from .._intercept import Method, intercept, require
from .operation import SqlOperation, running
from .statements import BegunCall

RELEASES = "SQLAlchemy 2.0 and 2.1"

_KEY = "recloser.checkout"
_latest: ContextVar[BegunCall | None] = ContextVar("recloser_checkout", default=None)


def fit_pool(gate: Gate, dialect: Any, pool: Any) -> Any:
    # The pool's events all come after a wait, and none around one.
    require(pool, "_invoke_creator", RELEASES)
    if isinstance(pool, QueuePool):
        require(pool, "_pool.get", RELEASES)
        intercept(pool._pool, "get", _wait)
    intercept(pool, "_invoke_creator", _open)
    intercept(pool, "connect", partial(_check_out, gate, dialect))
    intercept(pool, "recreate", lambda recreate: fit_pool(gate, dialect, recreate()))
    return pool


def _check_out(gate: Gate, dialect: Any, unguarded: Method) -> Any:
    if (latest := _latest.get()) is not None:
        latest.drop()  # or it could hold the only place, which this one needs
    return Checkout(gate, CONNECTING, dialect, unguarded).perform()


class Checkout(SqlOperation):
    """The first part of a call. The connection's first statement is the rest."""

    repeatable = True

    def conclude(self, result: Any) -> Any:
        result.info[_KEY] = begun = BegunCall(self.gate, self.permit, self.deadline)
        _latest.set(begun)
        return result

    def discard(self, result: Any) -> None:
        result.invalidate()


def take_checkout(connection: Any) -> BegunCall | None:
    """The checkout that gave this pooled connection, if nothing has been done with it since."""
    found: BegunCall | None = connection.info.pop(_KEY, None)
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
