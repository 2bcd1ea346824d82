"""A lock that keeps users' code from running while it is held."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class Lock:
    """Runs work in a critical section, and puts off other work until that section has ended.

    It is not a context manager, because a signal handler can raise just as a Python `__exit__`
    begins, which would leave it locked. It is re-entrant, because the garbage collector can end a
    guarded generator in the middle of any other work.

    Attributes:
        is_held: Says whether this thread is inside the critical section.
    """

    __slots__ = ("_later", "_mutex", "is_held")

    def __init__(self) -> None:
        self.renew()

    def renew(self) -> None:
        self._mutex = threading.RLock()
        # `threading.Condition` relies on this method, so gevent's lock has it too.
        self.is_held: Callable[[], bool] = self._mutex._is_owned  # type: ignore[attr-defined]
        self._later: list[Callable[[], object]] | None = None

    def run(self, work: Callable[..., T], *arguments: Any) -> T:
        if self.is_held():
            return work(*arguments)
        mutex, later = self._mutex, None
        try:
            mutex.acquire()
            try:
                return work(*arguments)
            finally:
                later = self._later
                self._later = None
        finally:
            # Nothing may be called before this, since a signal handler can raise in any call.
            try:  # noqa: SIM105
                mutex.release()
            except RuntimeError:  # A signal handler raised while this thread waited for the lock.
                pass
            while later:
                later.pop(0)()

    def afterwards(self, work: Callable[[], object]) -> None:
        """Do the work once this thread has let go of the lock, or now if it does not hold it."""
        if not self.is_held():
            work()
        elif self._later is None:
            self._later = [work]
        else:
            self._later.append(work)
