"""A lock that keeps users' code from running while it is held."""

import threading
from collections.abc import Callable, Sequence


class Lock:
    """A critical section, and the work that must wait until it ends.

    It is re-entrant because the garbage collector can finalise a guarded generator, and so settle
    its permit, in the middle of anything.
    """

    __slots__ = ("_after", "_depth", "mutex")

    def __init__(self) -> None:
        self.renew()

    def renew(self) -> None:
        self.mutex = threading.RLock()
        self._depth = 0
        self._after: list[Callable[[], object]] = []

    def __enter__(self) -> None:
        self.mutex.acquire()
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        after: Sequence[Callable[[], object]] = ()
        if self._after and not self._depth:
            after, self._after = self._after, []
        self.mutex.release()
        for work in after:
            work()

    def afterwards(self, work: Callable[[], object]) -> None:
        """From inside the section: do the work on leaving it."""
        self._after.append(work)

    def put_off(self, work: Callable[[], object]) -> bool:
        """If this thread is inside the section already, do the work when it leaves."""
        with self.mutex:
            if self._depth:
                self._after.append(work)
            return self._depth > 0
