"""anyio's pool of threads, which runs the `def` endpoints of Starlette and FastAPI."""

import threading
import weakref
from contextlib import suppress
from importlib import import_module
from typing import Any

from .pool import Pool, PoolThread
from .pool_table import MOST_THREADS


class AnyioPool(Pool):
    """Its size is that of anyio's default limiter, which an app can change at any time."""

    def __init__(self, limiter: Any) -> None:
        super().__init__(0, self._count_waiting_tasks)
        self._limiter = limiter
        self._waiting_tasks = 0
        self._local = threading.local()

    def _count_waiting_tasks(self) -> int:
        with suppress(RuntimeError):  # The loop may change the limiter while a thread reads it.
            self._waiting_tasks = self._limiter.statistics().tasks_waiting
        return self._waiting_tasks

    def follow_size(self) -> None:
        if (threads := min(self._limiter.total_tokens, 2 * MOST_THREADS)) != self.threads:
            self.resize(int(threads))

    def held(self) -> int:
        """Count held threads, leaving out those that anyio runs under an app's own limiter."""
        # A guarded route writes its row just before it takes its thread.
        return min(super().held(), int(self._limiter.borrowed_tokens) + 1)

    def this_thread(self) -> PoolThread | None:
        """The current thread, if it is one of anyio's. It keeps its row for as long as it lives."""
        if (owner := getattr(self._local, "owner", None)) is None:
            if not _is_anyios_thread() or (thread := self.take_thread()) is None:
                return None
            owner = self._local.owner = _Owner(thread)
        return owner.thread


class _Owner:
    """Frees a thread's row when the thread ends, since only its thread-local data holds this."""

    def __init__(self, thread: PoolThread) -> None:
        self.thread = thread
        weakref.finalize(self, thread.return_to_pool).atexit = False


def _is_anyios_thread() -> bool:
    """anyio fills this in while a thread works for it. The names differ between its releases."""
    return bool(vars(import_module("anyio.from_thread").threadlocals))
