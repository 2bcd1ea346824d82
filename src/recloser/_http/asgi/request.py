"""An ASGI request, and the anyio threads that it uses."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from ..._breaker import Request
from ..._calling.decorators import kind_of
from ..._runtime import event_loops
from ..._threads.anyio_pool import AnyioPool
from ..._threads.pool import PoolThread


class AsyncRequest(Request):
    """A request that holds a thread only while it runs blocking code in anyio's pool."""

    _pool: AnyioPool | None = None
    _threads: set[PoolThread] | None = None  # These may be reserved for its next call.
    # This stands for the thread that a guarded route's `def` endpoint is going to take.
    _routes_thread: PoolThread | None = None
    _expects_thread = False

    def end(self) -> None:
        if self._threads is not None:
            self.done = True  # From now on, a call that ends reserves nothing.
            for thread in self._threads.copy():
                thread.end_reservation(self)
            if self._routes_thread is not None:
                self._routes_thread.return_to_pool()
        if (pool := self._pool) is not None and pool.queue_wait.marks and self._took_a_thread():
            # Count it at its end, because nothing shows when it leaves the queue.
            pool.table.count_request()
        Request.end(self)

    def _took_a_thread(self) -> bool:
        endpoint = self._source.get("endpoint")
        return self._threads is not None or not (callable(endpoint) and kind_of(endpoint))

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

    @contextmanager
    def expecting_thread(self) -> Iterator[None]:
        """Have an async call that is admitted in the block stand for a `def` endpoint's thread."""
        self._routes_thread = self._pool.take_thread() if self._pool else None
        self._threads, self._expects_thread = self._threads or set(), True
        try:
            yield
        finally:
            self._expects_thread = False

    def pool_thread(self, blocks: bool) -> PoolThread | None:
        if not blocks:
            return self._routes_thread if self._expects_thread else None
        if self._pool is None or (thread := self._pool.this_thread()) is None:
            return None
        if self._threads is None or thread not in self._threads:
            self._pool.follow_size()
            # Two of its threads may be here at once, and `setdefault` gives both the same set.
            vars(self).setdefault("_threads", set()).add(thread)
        return thread
