"""A WSGI request, and the server's pool that its thread belongs to."""

import os
import threading
from functools import lru_cache

from ..._core.log import log
from ..._core.nesting import Request
from ..._core.pool import Pool, PoolThread
from ..._sharing import servers
from ..._sharing.worker_pool import WorkerPool

_finding = threading.Lock()


class BlockingRequest(Request):
    """It holds the thread that began it, until `end`."""

    _thread: PoolThread | None = None

    def __init__(self, pool: Pool | None = None) -> None:
        self._pool, self._ident = pool, threading.get_ident()
        Request.__init__(self)

    def pool_thread(self, blocks: bool) -> PoolThread | None:
        if not blocks or threading.get_ident() != self._ident:
            return None
        if self._thread is None and (pool := self._pool or servers_pool()):
            self._thread = PoolThread(pool)
        return self._thread

    def end(self) -> None:
        if self._thread is not None:
            self._thread.clear()
        Request.end(self)


def servers_pool() -> Pool | None:
    with _finding:
        return _pool_of(os.getpid())


@lru_cache(1)
def _pool_of(_process: int) -> Pool | None:
    if (size := servers.size()) is None:
        return None
    if size.threads > 1:
        return Pool(size.threads)
    try:
        return WorkerPool(size.workers) if size.workers > 1 else None
    except OSError as error:
        log.warning("Late calls may fill every worker, which cannot see each other's: %s", error)
        return None
