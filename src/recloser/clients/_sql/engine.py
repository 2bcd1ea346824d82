"""A SQLAlchemy `Engine` or `AsyncEngine`. Those made by `execution_options` share its parts."""

from functools import partial
from typing import Any

from sqlalchemy import Connection, event

from ..._core.breaker import CircuitBreaker, gate_of
from ..._core.errors import BreakerError, CallTimeoutError
from .._intercept import intercept, require
from .checkout import RELEASES, fit_pool
from .transaction import Transactions


def shared_part(engine: Any) -> object:
    return engine.dialect


def adapt(given: Any, breaker: CircuitBreaker, _library: object) -> Any:
    engine, gate = getattr(given, "sync_engine", given), gate_of(breaker)
    require(Connection, "_is_autocommit_isolation", RELEASES)
    fit_pool(gate, dialect := engine.dialect, engine.pool)
    transactions = Transactions(gate, dialect)
    for name in ("do_execute", "do_executemany", "do_execute_no_params"):
        intercept(dialect, name, transactions.execute)
    intercept(dialect, "do_commit", transactions.commit)
    intercept(dialect, "do_rollback", transactions.rollback)
    intercept(dialect, "do_prepare_twophase", transactions.take_phase)
    intercept(dialect, "do_commit_twophase", transactions.take_phase)
    intercept(dialect, "do_rollback_twophase", transactions.rollback_twophase)
    event.listen(engine, "handle_error", partial(_handle_error, dialect))
    event.listen(engine, "handle_error", partial(_blame_the_cut, transactions))
    return given


def _handle_error(dialect: Any, context: Any) -> None:
    error = context.original_exception
    if isinstance(error, CallTimeoutError):
        # SQLite is only interrupted, and its connection may be all there is of the database.
        context.is_disconnect = dialect.name != "sqlite"
        context.invalidate_pool_on_disconnect = False
    if isinstance(error, BreakerError) and context.connection is not None:
        # An error in a `begin` listener leaves this set, and each later commit then does nothing.
        context.connection._Connection__in_begin = False
    if isinstance(error, BreakerError) and context.sqlalchemy_exception is not None:
        raise error  # which SQLAlchemy 2.0 would wrap, when it comes from connecting again


def _blame_the_cut(transactions: Transactions, context: Any) -> None:
    """The driver may refuse to make a cursor on a connection that was cut, before any statement."""
    owner = context.connection
    if context.is_disconnect and owner is not None and not (owner.closed or owner.invalidated):
        try:
            transactions.raise_if_lost(owner.connection)
        except CallTimeoutError:
            context.invalidate_pool_on_disconnect = False
            raise
