"""Getting a connection from an engine's pool: waiting for one, opening it and pinging it."""

from contextvars import ContextVar
from functools import partial
from typing import Any

from sqlalchemy.pool import Pool, QueuePool

from ..._breaker import Gate, gate_of
from ..._calling.circuit_breaker import CircuitBreaker
from ..._calling.timeouts import Deadline
from ..._databases.private_names import RELEASES
from ..._rules.operations import CONNECTING
from ..._runtime.hooks import Method, hook, require
from .._cuttable_call import ConnectedCall, running
from .._deadline import wait_in_pool
from .._guarded import guarded
from .connection import EngineCall, state_of
from .migrations import follow_alembic, is_migrating

# The latest checkout in this context, whose call may still be waiting for a statement.
_latest: ContextVar[ConnectedCall | None] = ContextVar("recloser_checkout", default=None)


def guard_pool(pool: Any, breaker: CircuitBreaker) -> Any:
    """This needs hooks, because a pool's events all come after a wait, and none around one."""
    releases = RELEASES["sqlalchemy"]
    if isinstance(pool, QueuePool):
        require(pool, "_pool.get", releases)
        hook(type(pool._pool), "get", _wait, _checkout_of_queue, releases)
    hook(type(pool), "connect", _check_out, guarded.get, releases)
    hook(type(pool), "recreate", _recreate, guarded.get, releases)
    Pool._invoke_creator = _CREATOR  # type: ignore[assignment]
    guarded[pool] = breaker
    return pool


def _recreate(recreate: Method, _pool: object, breaker: CircuitBreaker) -> Any:
    return guard_pool(recreate(), breaker)


def _check_out(unguarded: Method, pool: Any, breaker: CircuitBreaker) -> Any:
    follow_alembic()
    if is_migrating():
        return unguarded()
    if (latest := _latest.get()) is not None:
        latest.drop()  # It could be holding the breaker's only place, which this checkout needs.
    return Checkout(gate_of(breaker), pool, unguarded).perform()


class Checkout(EngineCall):
    """The first part of a call. The connection's first statement is the rest."""

    repeatable = True

    def __init__(self, gate: Gate, pool: Any, send: Method) -> None:
        super().__init__(gate, CONNECTING, pool._dialect, send)
        self.pool = pool

    def conclude(self, result: Any) -> Any:
        state_of(result).connected_call = connected = ConnectedCall(self)
        _latest.set(connected)
        return result

    def discard(self, result: Any) -> None:
        result.invalidate()


def _checkout_of_queue(queue: object) -> Checkout | None:
    """Return the running checkout if it is for this queue. Its listeners may use other pools."""
    checkout = running.get()
    if isinstance(checkout, Checkout) and getattr(checkout.pool, "_pool", None) is queue:
        return checkout
    return None


def _wait(
    get: Method,
    _queue: object,
    checkout: Checkout,
    block: bool = True,
    timeout: float | None = None,
) -> Any:
    record = wait_in_pool(get, block, timeout)
    checkout.watch(record.dbapi_connection)  # `pool_pre_ping` may wait on it next.
    return record


def _get_creator(pool: Any) -> Any:
    create, checkout = vars(pool)["_invoke_creator"], running.get()
    if isinstance(checkout, Checkout) and checkout.pool is pool:
        return partial(_open, create, checkout)
    return create


def _set_creator(pool: Any, create: Method) -> None:
    vars(pool)["_invoke_creator"] = create


def _delete_creator(pool: Any) -> None:
    del vars(pool)["_invoke_creator"]


# Each pool keeps its creator in an instance attribute, which only a property can intercept.
_CREATOR = property(_get_creator, _set_creator, _delete_creator)


def _open(create: Method, checkout: Checkout, record: Any) -> Any:
    deadline, dialect = checkout.deadline, checkout.owner
    checkout.watch(None)
    left = deadline.shorten(None)
    deadline.note_queued(False)
    # A SQLite connection must stay on its thread. A cancellable checkout has its deadline already.
    if dialect.name == "sqlite" or checkout.cancellable:
        connection = create(record)
    elif dialect.is_async:
        with Deadline(checkout.gate, checkout.attempt, left, deadline.error):
            connection = create(record)
    else:
        connection = deadline.connect(partial(create, record))
    checkout.watch(connection)
    return connection
