"""An ASGI request, and anyio's pool of threads, which runs its `def` endpoints."""

import sys
import threading
from contextlib import suppress
from importlib import import_module
from typing import Any

from ..._breaker import Request
from ..._calling.decorators import kind_of
from ..._runtime import event_loops
from ..._threads.pool import Pool, PoolThread
from ..._threads.pool_table import MOST_THREADS


class AnyioPool(Pool):
    def __init__(self, limiter: Any) -> None:
        super().__init__(0, self._count_waiting_tasks)
        self._limiter, self._waiting_tasks = limiter, 0

    def _count_waiting_tasks(self) -> int:
        with suppress(RuntimeError):  # the loop may change the limiter while a thread reads it
            self._waiting_tasks = self._limiter.statistics().tasks_waiting
        return self._waiting_tasks

    def follow_size(self) -> None:
        if (threads := min(self._limiter.total_tokens, 2 * MOST_THREADS)) != self.threads:
            self.resize(int(threads))

    def held(self) -> int:
        """Threads under a limiter of the app's own are anyio's too, but no part of this pool."""
        # A guarded route writes its row just before it takes its thread.
        return min(super().held(), int(self._limiter.borrowed_tokens) + 1)


class AsyncRequest(Request):
    """It holds a thread only while it runs blocking code on one of anyio's."""

    _pool: Pool | None = None
    _expected: PoolThread | None = None
    _threads: dict[int | None, PoolThread] | None = None

    def end(self) -> None:
        if self._threads:
            for thread in list(self._threads.values()):
                thread.end_reservation()
        if (pool := self._pool) is not None and pool.queue_wait.marks and self._took_a_thread():
            pool.table.count_request()  # as it ends, since nothing shows it leave the queue
        Request.end(self)

    def _took_a_thread(self) -> bool:
        endpoint = self._source.get("endpoint")
        return bool(self._threads) or not (callable(endpoint) and kind_of(endpoint))

    @staticmethod
    def pattern_of(source: Any) -> str | None:
        """Starlette's router leaves its match in the scope. A mount has no endpoint."""
        route = source and source.get("route")
        return getattr(route, "path", None) if hasattr(route, "endpoint") else None

    @staticmethod
    def follow_loop() -> None:
        """Take the pool of the running loop. Only the loop's own thread can ask for it."""
        if "anyio" in sys.modules and event_loops.on_event_loop():
            limiter = import_module("anyio.to_thread").current_default_thread_limiter()
            AsyncRequest._pool = AnyioPool(limiter)

    def expect_thread(self) -> None:
        """Have the next async call stand for the thread that a `def` endpoint is going to take."""
        self._expected = self._thread_for(None)

    def pool_thread(self, blocks: bool) -> PoolThread | None:
        if not blocks:
            expected, self._expected = self._expected, None
            return expected
        ident = threading.get_ident()
        if self._threads and ident in self._threads:
            return self._threads[ident]
        return self._thread_for(ident) if self._pool and _is_anyios_thread() else None

    def _thread_for(self, ident: int | None) -> PoolThread | None:
        if self._pool is None:
            return None
        if self._threads is None:
            self._threads = {}
        if ident not in self._threads:
            self._threads[ident] = PoolThread(self._pool)
        return self._threads[ident]


def _is_anyios_thread() -> bool:
    """anyio fills this in while a thread works for it. The names differ between its releases."""
    from_thread = sys.modules.get("anyio.from_thread") or import_module("anyio.from_thread")
    return bool(vars(from_thread.threadlocals))
