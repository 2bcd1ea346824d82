"""A caller that waits for a helper thread, and runs the helper's thread-bound work meanwhile."""

import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from . import real_time

T = TypeVar("T")

TIMED_OUT = "this call has run out of its breaker's call_timeout, and its caller has left"


class Task(Generic[T]):
    """Work that one thread does for another."""

    result: T
    error: BaseException | None = None
    done = False

    def __init__(self, work: Callable[[], T]) -> None:
        self._work = work

    def run(self, caught: type[BaseException] = BaseException) -> None:
        try:
            self.result = self._work()
        except caught as error:
            self.error = error

    def outcome(self) -> T:
        if self.error is None:
            return self.result
        try:
            raise self.error
        finally:
            self.error = None  # The traceback refers to this task, which would make a cycle.


class CallerThread:
    """The waiting side of one timed blocking call.

    Attributes:
        changed: Hold and notify this when changing anything that `wait` may be waiting for.
        helper: The identity of the thread that runs the call.
        found: A cache of the answers that the helper has already asked for.
    """

    helper: int | None = None
    _asked: Task[Any] | None = None
    _has_left = False

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.found: dict[object, Any] = {}

    def ask(self, work: Callable[[], T], refusal: Callable[[], Exception]) -> T:
        """From the helper: have the caller's thread do the work, unless it has left."""
        task = Task(work)
        with self.changed:
            if not self._has_left:
                self._asked = task
                self.changed.notify_all()
                self.changed.wait_for(lambda: task.done or self._has_left)
        if not task.done:
            raise refusal()
        return task.outcome()

    def wait(self, until: Callable[[], bool], seconds: float | None = None) -> bool:
        """Say whether `until` came true in time."""
        due = None if seconds is None else real_time.now() + seconds
        while True:
            with self.changed:
                left = None if due is None else due - real_time.now()
                self.changed.wait_for(lambda: until() or self._asked, left)
                if (task := self._asked) is None or (left is not None and left <= 0):
                    return until()
                self._asked = None
            # An interruption is meant for the caller, so it is not passed to the helper.
            task.run(Exception)
            with self.changed:
                task.done = True
                self.changed.notify_all()

    def leave(self) -> None:
        with self.changed:
            self._has_left, self._asked = True, None
            self.changed.notify_all()
