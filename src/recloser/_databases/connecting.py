"""Opening a connection on a thread that can be left behind.

Until there is a connection there is no socket to cut, and a name look-up takes no timeout.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from typing import Generic, TypeVar

from .._runtime.caller_thread import Task

T = TypeVar("T")


class ConnectingThread(Generic[T]):
    """Opens one connection, for a caller that starts it and then calls `wait`.

    Args:
        context: What `opening` runs in.
        discard: Takes a connection that comes after the caller has left.
        on_abandon: Called as the caller leaves without the connection.
        on_late_end: Called when a thread that was left behind ends, always after `on_abandon`.
    """

    _is_abandoned = False

    def __init__(
        self,
        context: Context,
        opening: Callable[[], T],
        discard: Callable[[T], object],
        on_abandon: Callable[[], object] = lambda: None,
        on_late_end: Callable[[], object] = lambda: None,
    ) -> None:
        self._thread = threading.Thread(
            target=context.run, args=(self._open,), name="recloser-connect", daemon=True
        )
        self._task, self._discard = Task(opening), discard
        self._on_abandon, self._on_late_end = on_abandon, on_late_end
        self._wait_is_over = threading.Event()
        self._lock = threading.Lock()  # The connection goes to the caller or to `discard`.

    def start(self) -> None:
        self._thread.start()

    def _open(self) -> None:
        self._task.run()
        with self._lock:
            self._task.done = True
        self._wait_is_over.set()
        if self._is_abandoned:
            with suppress(Exception):
                self._discard(self._task.outcome())
            self._on_late_end()

    def wait(self, seconds: float | None = None) -> bool:
        """Return True if `outcome` is ready. Otherwise the thread is left behind."""
        try:
            self._wait_is_over.wait(seconds)
        finally:
            with self._lock:
                if not self._task.done:
                    self._is_abandoned = True
                    self._on_abandon()
        return not self._is_abandoned

    def interrupt_wait(self) -> None:
        self._wait_is_over.set()

    def join(self) -> None:
        if self._thread.is_alive():  # It may never have started.
            self._thread.join()

    def outcome(self) -> T:
        """Return the connection, or raise the error from opening it."""
        return self._task.outcome()
