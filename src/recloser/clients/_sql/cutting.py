"""Ending a wait for a database at a deadline, with a blocking driver or an async one.

Cancelling the task will not do for the async ones: their clean-up waits for the frozen server.
"""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

from ..._databases import cancelling, drivers
from .._cuttable_call import CutTimer

_tasks: set[asyncio.Task[None]] = set()  # A loop holds its tasks only weakly.


def can_cut(dialect: Any) -> bool:
    return not dialect.is_async or dialect.driver in _ASYNC_CUTS


def cut_after(seconds: float, dialect: Any, connection: Any) -> CutTimer | None:
    if not can_cut(dialect):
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
        _tasks.add(task := asyncio.create_task(cut()))
        task.add_done_callback(_tasks.discard)

    def cancel(self) -> bool:
        self._timer.cancel()
        return not self._rang


async def _cut_asyncpg(connection: Any) -> None:
    """asyncpg's public ways to end a statement wait for the server, or drop the cancel request."""
    with suppress(Exception):  # It may have closed already.
        protocol = connection._protocol
        request = partial(
            sys.modules["asyncpg.connect_utils"]._cancel,
            addr=connection._addr,
            params=connection._params,
            backend_pid=protocol.backend_pid,
            backend_secret=protocol.backend_secret,
        )
        copy = drivers.copy_socket(connection._transport.get_extra_info("socket"))
        if not cancelling.start(lambda: asyncio.run(_send(request)), copy):
            cancelling.hang_up(copy)
    with suppress(Exception):
        connection._transport.abort()


async def _send(request: Callable[..., Awaitable[None]]) -> None:
    """Run this on a loop of its own, because the caller's loop may end with its web request."""
    await asyncio.wait_for(request(loop=asyncio.get_running_loop()), cancelling.GIVE_UP)


async def _cut_psycopg(connection: Any) -> None:
    drivers.cut(connection)


async def _cut_aiosqlite(connection: Any) -> None:
    with suppress(Exception):
        await connection.interrupt()


_ASYNC_CUTS = {"asyncpg": _cut_asyncpg, "psycopg": _cut_psycopg, "aiosqlite": _cut_aiosqlite}
