"""The pool of threads that this process's server has for requests, and the queue for them."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from .._runtime.log import log, tracebacks
from . import servers
from .listen_queue import UNCOUNTED, unaccepted
from .pool import Pool
from .worker_pool import WorkerPool

_finding = threading.Lock()
_pools: dict[int, Pool | None] = {}  # The key is a process id.
_is_expected = False


def servers_pool() -> Pool | None:
    """The server's pool, or None unless it has a fixed number of threads for requests."""
    if (process := os.getpid()) not in _pools:
        with _finding:
            if process not in _pools:
                _pools[process] = _find_pool()
    return _pools[process]


def join_pool_early() -> None:
    """Have each worker join as it starts, so that one that has had no request yet is counted."""
    global _is_expected
    if servers.master_pid() is not None:
        return _join()
    if not _is_expected and hasattr(os, "register_at_fork"):
        _is_expected = True
        servers.when_uwsgi_forks(_join)
        os.register_at_fork(after_in_child=partial(servers.when_gunicorn_worker_runs, _join))


def _join() -> None:
    servers_pool()


def _find_pool() -> Pool | None:
    if (worker := servers.gunicorn_worker()) is not None:
        kinds = {kind.__name__ for kind in type(worker).__mro__}
        if "ThreadWorker" in kinds:
            return _pool_of(worker.cfg.threads, partial(_unstarted, worker))
        if "SyncWorker" in kinds:
            return _pool_of(1, partial(unaccepted, [each.fileno() for each in worker.sockets]))
    elif (uwsgi := servers.uwsgi_in_worker()) and uwsgi.loop is None and "async" not in uwsgi.opt:
        return _pool_of(uwsgi.cores, partial(unaccepted, uwsgi.sockets))
    return None


def _pool_of(threads: int, queued: Callable[[], int]) -> Pool | None:
    try:
        return Pool(threads, queued) if threads > 1 else WorkerPool(queued)
    except OSError as error:
        log.warning("Slow calls may fill every worker, because the workers cannot share a table")
        tracebacks.warning("Could not open the workers' table of threads: %s", error)
        return None


def _unstarted(worker: Any) -> int:
    """The threaded worker accepts at once, and queues requests in its executor."""
    with suppress(AttributeError):
        return int(worker.tpool._work_queue.qsize())
    return UNCOUNTED
