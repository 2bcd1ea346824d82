"""Waking another thread from a caller's."""

import threading
from contextlib import suppress


class Wakeup:
    """Used in place of `threading.Event`, which a raising signal handler can leave locked."""

    __slots__ = ("_unset",)

    def __init__(self) -> None:
        self._unset = threading.Lock()
        self._unset.acquire()

    def set(self) -> None:
        with suppress(RuntimeError):  # It is already set.
            self._unset.release()

    def take(self, timeout: float = 0.0) -> bool:
        """Wait until it is set, and clear it. Says whether it was."""
        return self._unset.acquire(timeout=max(0.0, timeout))
