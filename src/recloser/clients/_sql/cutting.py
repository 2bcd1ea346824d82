"""Ending a wait for a database at a deadline, with a blocking driver or an async one.

Cancelling the task will not do for the async ones: their clean-up waits for the frozen server.
"""

import asyncio
import sys
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

from ..._core.transactions import drivers

_ASYNCPG_CANCEL_WAIT = 0.1  # seconds; its request to cancel does not outlive the connection

_tasks: set[asyncio.Task[None]] = set()  # a loop holds its tasks only weakly


class Cutoff(Protocol):
    late_by: float

    def cancel(self) -> bool:
        """Whether that was in time."""


def can_cut(dialect: Any) -> bool:
    return not dialect.is_async or dialect.driver in _ASYNC_CUTS


def cut_after(seconds: float | None, dialect: Any, connection: Any) -> Cutoff | None:
    if seconds is None or not can_cut(dialect):
        return None
    if dialect.is_async:
        cut = partial(_ASYNC_CUTS[dialect.driver], connection.driver_connection)
        return _LoopAlarm(seconds, cut)
    return drivers.cut_after(seconds, connection)


class _LoopAlarm:
    late_by = 0.0
    _rang = False

    def __init__(self, seconds: float, cut: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._timer = asyncio.get_running_loop().call_later(seconds, self._ring, cut)

    def _ring(self, cut: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._rang, self.late_by = True, asyncio.get_running_loop().time() - self._timer.when()
        _start(cut())

    def cancel(self) -> bool:
        self._timer.cancel()
        return not self._rang


def _start(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    _tasks.add(task := asyncio.create_task(work))
    task.add_done_callback(_tasks.discard)
    return task


async def _cut_asyncpg(connection: Any) -> None:
    """Its `close` has the server cancel the statement, and hangs up if it is cancelled itself."""
    with suppress(Exception):
        await asyncio.wait_for(connection.close(), _ASYNCPG_CANCEL_WAIT)
    with suppress(Exception):
        connection.terminate()


async def _cut_psycopg(connection: Any) -> None:
    async def cancel() -> None:
        with suppress(Exception):
            await connection.cancel_safe(timeout=drivers.CANCEL_TIMEOUT)

    if hasattr(connection, "cancel_safe") and sys.modules["psycopg"].capabilities.has_cancel_safe():
        await asyncio.wait([_start(cancel())], timeout=drivers.CANCEL_WAIT)
    drivers.shut_down(connection)


async def _cut_aiosqlite(connection: Any) -> None:
    with suppress(Exception):
        await connection.interrupt()


_ASYNC_CUTS = {"asyncpg": _cut_asyncpg, "psycopg": _cut_psycopg, "aiosqlite": _cut_aiosqlite}
