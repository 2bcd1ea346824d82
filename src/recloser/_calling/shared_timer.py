"""One asyncio timer for many deadlines of the same length."""

import contextvars
from collections import OrderedDict
from functools import partial
from typing import Any, Protocol

from .._runtime import real_time
from .._runtime.alarm import Alarm


class Sleeper(Protocol):
    def expire(self, late_by: float) -> None: ...


class SharedTimer:
    """Deadlines of one length fall due in the order that they were set, so one timer serves all.

    Setting and cancelling a timer for each call would cost more than the rest of the call does.

    Attributes:
        pending: When each deadline is due. Take one out to cancel it.
    """

    __slots__ = ("_now", "_timer", "loop", "pending", "seconds")

    def __init__(self, loop: Any, seconds: float) -> None:
        self.loop, self.seconds = loop, seconds
        self.pending: OrderedDict[Sleeper, float] = OrderedDict()
        self._now = loop.time
        self._timer: Any = None

    def add(self, sleeper: Sleeper) -> None:
        self.pending[sleeper] = due = self._now() + self.seconds
        if self._timer is None:
            self._set(due)

    def stop(self) -> None:
        """Cancel the timer, once nothing is pending and nothing more will be added."""
        if self._timer is not None:
            self._timer.cancel()

    def _set(self, due: float) -> None:
        # Use an empty context, or the timer would keep the first request's variables alive.
        self._timer = self.loop.call_at(due, self._ring, due, context=contextvars.Context())

    def _ring(self, rung_for: float) -> None:
        self._timer = None
        now = max(rung_for, self._now())  # A loop may run a timer one tick early.
        while self.pending:
            sleeper, due = next(iter(self.pending.items()))
            if due > now:
                return self._set(due)
            del self.pending[sleeper]
            sleeper.expire(now - due)


class RealTimer(SharedTimer):
    """For a loop whose clock a test has stopped, so that its own timers would never ring."""

    __slots__ = ()

    def __init__(self, loop: Any, seconds: float) -> None:
        super().__init__(loop, seconds)
        self._now = real_time.now

    def _set(self, due: float) -> None:
        ring = partial(self.loop.call_soon_threadsafe, self._ring, due)
        self._timer = Alarm(due - self._now(), ring)
