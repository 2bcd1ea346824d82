"""An ASGI request, and anyio's pool of threads, which runs its `def` endpoints."""

import sys
import threading
from contextlib import suppress
from importlib import import_module
from typing import Any

from ..._core import event_loops
from ..._core.nesting import Request
from ..._core.pool import Pool, PoolThread
from ..._core.pool_table import MOST_SEATS


class AnyioPool(Pool):
    def __init__(self, limiter: Any) -> None:
        super().__init__(0, self._count_waiting_tasks)
        self._limiter, self._waiting_tasks = limiter, 0

    def _count_waiting_tasks(self) -> int:
        with suppress(RuntimeError):  # the loop may change the limiter while a thread reads it
            self._waiting_tasks = self._limiter.statistics().tasks_waiting
        return self._waiting_tasks

    def has_room(self) -> bool:
        """Threads under a limiter of the app's own are anyio's too, but no part of this pool."""
        if (threads := min(self._limiter.total_tokens, 2 * MOST_SEATS)) != self.threads:
            self.resize(int(threads))
        return super().has_room() or self._limiter.borrowed_tokens < self._roomy


class AsyncRequest(Request):
    """It holds a thread only while it runs blocking code on one of anyio's."""

    __slots__ = ()

    _pool: Pool | None = None
    _expected: PoolThread | None = None
    _threads: dict[int, PoolThread] | None = None

    @staticmethod
    def follow_loop() -> None:
        """Take the pool of the running loop. Only the loop's own thread can ask for it."""
        if "anyio" in sys.modules and event_loops.on_event_loop():
            limiter = import_module("anyio.to_thread").current_default_thread_limiter()
            AsyncRequest._pool = AnyioPool(limiter)

    def expect_thread(self) -> None:
        """Have the next async call stand for the thread that a `def` endpoint is going to take."""
        self._expected = PoolThread(self._pool) if self._pool else None

    def pool_thread(self, blocks: bool) -> PoolThread | None:
        if not blocks:
            expected, self._expected = self._expected, None
            return expected
        if self._pool is None or not _is_anyios_thread():
            return None
        if self._threads is None:
            self._threads = {}
        return self._threads.setdefault(threading.get_ident(), PoolThread(self._pool))


def _is_anyios_thread() -> bool:
    try:
        import_module("anyio.from_thread").check_cancelled()
    except (RuntimeError, AttributeError):
        return False
    except BaseException:  # its task has been cancelled, which is not ours to act on
        return True
    return True
