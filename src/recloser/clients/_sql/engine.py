"""A SQLAlchemy `Engine` or `AsyncEngine`. Those made by `execution_options` share its parts."""

from functools import partial
from typing import Any

from sqlalchemy import event

from ..._breaker import gate_of
from ..._calling.circuit_breaker import CircuitBreaker
from ..._databases.private_names import RELEASES, require_private_names
from ..._errors.errors import BreakerError, CallTimeoutError
from ..._runtime.hooks import Method, hook
from .._cuttable_call import running_call_on
from .._guarded import guarded
from .checkout import guard_pool
from .connection import PooledConnectionGuard
from .migrations import is_migrating


def shared_part(engine: Any) -> object:
    return engine.dialect


def adapt(given: Any, breaker: CircuitBreaker, _library: object) -> Any:
    engine = getattr(given, "sync_engine", given)
    dialect = engine.dialect
    require_private_names("sqlalchemy")
    require_private_names(dialect.driver)
    for name, wrapper in _HOOKS.items():
        hook(type(dialect), name, wrapper, _breaker_of, RELEASES["sqlalchemy"])
    guard_pool(engine.pool, breaker)
    guarded[dialect] = breaker
    event.listen(engine, "handle_error", _handle_error)
    event.listen(engine, "handle_error", _blame_the_cut)
    return given


def _breaker_of(dialect: Any) -> CircuitBreaker | None:
    """Return None if the engine is not guarded, or if the current code is part of a call on it."""
    return None if running_call_on(dialect) else guarded.get(dialect)


def _guard(breaker: CircuitBreaker, dialect: Any, pooled: Any) -> PooledConnectionGuard:
    return PooledConnectionGuard(gate_of(breaker), dialect, pooled)


# The methods with which a dialect talks to its driver


def _execute(
    unguarded: Method,
    dialect: Any,
    breaker: Any,
    /,
    cursor: Any,
    sql: str,
    *rest: Any,
    **named: Any,
) -> Any:
    send = partial(unguarded, cursor, sql, *rest, **named)
    context: Any = named.get("context", rest[-1] if rest else None)
    if (owner := getattr(context, "root_connection", None)) is None:
        return send()
    guard = _guard(breaker, dialect, owner.connection)
    if is_migrating():
        guard.limit_lock_wait(None)
        return send()
    return guard.execute(cursor, sql, send, context)


def _commit(unguarded: Method, dialect: Any, breaker: Any, pooled: Any) -> None:
    _guard(breaker, dialect, pooled).commit(partial(unguarded, pooled))


def _roll_back(unguarded: Method, dialect: Any, breaker: Any, pooled: Any) -> None:
    _guard(breaker, dialect, pooled).roll_back(partial(unguarded, pooled))


def _send_commit_phase(
    unguarded: Method, dialect: Any, breaker: Any, owner: Any, /, *args: Any, **named: Any
) -> None:
    send = partial(unguarded, owner, *args, **named)
    _guard(breaker, dialect, owner.connection).send_commit_phase(send)


def _roll_back_twophase(
    unguarded: Method,
    dialect: Any,
    breaker: Any,
    owner: Any,
    xid: Any,
    is_prepared: bool = True,
    **named: Any,
) -> None:
    if is_prepared:
        _send_commit_phase(unguarded, dialect, breaker, owner, xid, True, **named)
    else:
        unguarded(owner, xid, False, **named)


_HOOKS: dict[str, Method] = {
    "do_execute": _execute,
    "do_executemany": _execute,
    "do_execute_no_params": _execute,
    "do_commit": _commit,
    "do_rollback": _roll_back,
    "do_prepare_twophase": _send_commit_phase,
    "do_commit_twophase": _send_commit_phase,
    "do_rollback_twophase": _roll_back_twophase,
}


# Errors


def _handle_error(context: Any) -> None:
    error = context.original_exception
    if isinstance(error, CallTimeoutError):
        # SQLite is only interrupted, and its connection may be all there is of the database.
        context.is_disconnect = context.dialect.name != "sqlite"
        context.invalidate_pool_on_disconnect = False
    if isinstance(error, BreakerError) and context.connection is not None:
        # An error in a `begin` listener leaves this set, and each later commit then does nothing.
        context.connection._Connection__in_begin = False
    if isinstance(error, BreakerError) and context.sqlalchemy_exception is not None:
        raise error  # SQLAlchemy 2.0 would wrap it, if it comes from connecting again.


def _blame_the_cut(context: Any) -> None:
    """The driver may refuse to make a cursor on a connection that was cut, before any statement."""
    owner, breaker = context.connection, _breaker_of(context.dialect)
    if breaker is None or owner is None or owner.closed or owner.invalidated:
        return
    if context.is_disconnect:
        guard = _guard(breaker, context.dialect, owner.connection)
        if guard.is_lost:
            context.invalidate_pool_on_disconnect = False
            guard.raise_if_unusable()
