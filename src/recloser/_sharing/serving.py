"""The threads that this process's server has for requests, and the queue for them."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from .._core.rules.backlog import UNCOUNTED
from . import servers
from .listen_queue import unaccepted


class Serving(NamedTuple):
    workers: int
    threads: int  # in each
    queued: Callable[[], float]  # how many requests are waiting for a thread


def serving() -> Serving | None:
    """None unless the server has a fixed number of threads for requests."""
    if (worker := servers.gunicorn_worker()) is not None:
        kinds, workers = {kind.__name__ for kind in type(worker).__mro__}, worker.cfg.workers
        if "ThreadWorker" in kinds:
            return Serving(workers, worker.cfg.threads, partial(_unstarted, worker))
        if "SyncWorker" in kinds:
            listeners = [each.fileno() for each in worker.sockets]
            return Serving(workers, 1, partial(unaccepted, listeners))
    elif (uwsgi := servers.uwsgi_in_worker()) and uwsgi.loop is None and "async" not in uwsgi.opt:
        return Serving(uwsgi.numproc, uwsgi.cores, partial(unaccepted, uwsgi.sockets))
    return None


def _unstarted(worker: Any) -> float:
    """The threaded worker accepts at once, and queues requests in its executor."""
    with suppress(AttributeError):
        return int(worker.tpool._work_queue.qsize())
    return UNCOUNTED
