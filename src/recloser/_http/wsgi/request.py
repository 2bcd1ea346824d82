"""A WSGI request, which holds a thread of its server's pool."""

import threading
from typing import Any

from ..._breaker import Request
from ..._threads.pool import Pool, PoolThread
from ..._threads.serving import servers_pool


class BlockingRequest(Request):
    """A request that holds the thread it began on, until `end`."""

    _is_borrowed = False

    def __init__(
        self, method: str, path: str, source: Any = None, pool: Pool | None = None
    ) -> None:
        self._pool, self._ident = pool or servers_pool(), threading.get_ident()
        self._thread: PoolThread | None = None
        Request.__init__(self, method, path, source)
        if self._pool:
            self._pool.table.count_request()

    def pool_thread(self, blocks: bool) -> PoolThread | None:
        if not blocks or threading.get_ident() != self._ident:
            return None
        if self._thread is None and self._pool:
            # A request that an app makes to itself runs on the thread of the one that made it.
            outer = self.outer and self.outer.serving_request()
            self._thread = outer.pool_thread(blocks) if outer else None
            self._is_borrowed = self._thread is not None
            self._thread = self._thread or self._pool.take_thread()
        return self._thread

    def end(self) -> None:
        thread, self._thread, self._pool = self._thread, None, None
        if thread is not None:
            thread.end_reservation(self)
            if not self._is_borrowed:
                thread.return_to_pool()
        Request.end(self)
