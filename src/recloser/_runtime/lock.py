"""A lock, with a queue for work that must not run while it is held, such as users' listeners."""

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
        later: For each thread, the work that it has put off.
    """

    __slots__ = ("_get_ident", "is_held", "later", "mutex")

    def __init__(self) -> None:
        self.renew()

    def renew(self) -> None:
        """Start unlocked, as a child process must."""
        self.mutex = threading.RLock()
        # gevent may patch `threading` later. The queues must go on telling threads apart as this
        # mutex does.
        self._get_ident = threading.get_ident
        # `_is_owned` is private, but `threading.Condition` relies on it, so gevent's lock has it.
        self.is_held: Callable[[], bool] = self.mutex._is_owned  # type: ignore[attr-defined]
        self.later: dict[int, list[Callable[[], object]]] = {}

    def run(self, work: Callable[..., T], *arguments: Any) -> T:
        mutex = self.mutex
        try:
            mutex.acquire()
            return work(*arguments)
        finally:
            # Nothing may be called before this, since a signal handler can raise in any call.
            try:  # noqa: SIM105
                mutex.release()
            except RuntimeError:  # A signal handler raised while this thread waited for the lock.
                pass
            if self.later:
                self.run_put_off_work()

    def afterwards(self, work: Callable[[], object]) -> None:
        """Do the work once this thread has let go of the lock, or now if it does not hold it."""
        if self.is_held():
            self.later.setdefault(self._get_ident(), []).append(work)
        else:
            work()

    def run_put_off_work(self) -> None:
        """Do what this thread has put off, unless it still holds the lock."""
        if not self.is_held():
            for work in self.later.pop(self._get_ident(), ()):
                work()
