"""A lock that keeps users' code from running while it is held."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")


class Lock:
    """A critical section, and the work that must wait until it ends.

    It is no context manager, because a signal handler can raise as a Python `__exit__` begins.
    It is re-entrant, because the collector can end a guarded generator in the middle of anything.
    """

    __slots__ = ("_later", "mutex")

    def __init__(self) -> None:
        self.renew()

    def renew(self) -> None:
        self.mutex = threading.RLock()
        self._later: list[Callable[[], object]] | None = None  # a list while it is held

    def run(self, work: Callable[..., T], *arguments: Any) -> T:
        later: list[Callable[[], object]] = []
        has_entered = False
        try:
            with self.mutex:
                has_entered = True
                if self._later is not None:
                    return work(*arguments)
                try:
                    self._later = later
                    return work(*arguments)
                finally:
                    self._later = None
        finally:
            if not has_entered:
                self.undo_entry()
            while later:
                later.pop(0)()

    def run_unnested(self, work: Callable[..., object], *arguments: Any) -> None:
        """`run`, but if this thread is inside a critical section, only once that has ended."""
        if self._later is None:
            self.run(work, *arguments)
        else:
            self.afterwards(partial(self.run, work, *arguments))

    def afterwards(self, work: Callable[[], object]) -> None:
        """Do the work once this thread has let go of the lock, or now if it does not hold it."""
        has_entered = False
        try:
            with self.mutex:
                has_entered = True
                if self._later is not None:
                    return self._later.append(work)
        finally:
            if not has_entered:
                self.undo_entry()
        work()

    def undo_entry(self) -> None:
        """On Python 3.14 a signal handler can raise between `__enter__` and the block."""
        with suppress(RuntimeError):  # it was still waiting for the lock
            self.mutex.release()
