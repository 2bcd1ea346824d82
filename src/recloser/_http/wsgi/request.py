"""A WSGI request, and the server's pool that its thread belongs to."""

import os
import threading

from ..._core.log import log
from ..._core.nesting import Request
from ..._core.pool import Pool, PoolThread
from ..._sharing.serving import serving
from ..._sharing.worker_pool import WorkerPool

_finding = threading.Lock()
_pools: dict[int, Pool | None] = {}  # by process


class BlockingRequest(Request):
    """It holds the thread that began it, until `end`."""

    __slots__ = ("_ident", "_pool", "_thread")

    def __init__(self, pool: Pool | None = None) -> None:
        self._pool, self._ident = pool or servers_pool(), threading.get_ident()
        self._thread: PoolThread | None = None
        Request.__init__(self)

    def pool_thread(self, blocks: bool) -> PoolThread | None:
        if not blocks or threading.get_ident() != self._ident:
            return None
        if self._thread is None and self._pool:
            self._thread = PoolThread(self._pool)
        return self._thread

    def end(self) -> None:
        if self._thread is not None:
            self._thread.stand()
        Request.end(self)


def servers_pool() -> Pool | None:
    if (process := os.getpid()) not in _pools:
        with _finding:
            if process not in _pools:
                _pools[process] = _find_pool()
    return _pools[process]


def _find_pool() -> Pool | None:
    if (server := serving()) is None:
        return None
    if server.threads > 1:
        return Pool(server.threads, server.queued)
    try:
        return WorkerPool(server.workers, server.queued) if server.workers > 1 else None
    except OSError as error:
        log.warning("Late calls may fill every worker, which cannot see each other's: %s", error)
        return None
