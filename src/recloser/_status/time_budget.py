"""Keeps the reading of the status to a share of a process's time."""

import threading
import time
from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple

from .._http.replies import Reply
from .job import Job

SHARE = 0.1
MOST_SAVED = 0.2  # seconds of work that may be done in one go
LONG = 0.01  # seconds of work that an event loop should not do


class CachedReply(NamedTuple):
    reply: Reply
    age: float


class TimeBudget:
    """Every answer is new while there is time in hand. In debt, a question is answered once.

    Args:
        orders: Gives a value that changes with every order. No answer outlives an order.
        work: Gives the seconds that this thread has worked.
    """

    def __init__(
        self,
        orders: Callable[[], object],
        clock: Callable[[], float] = time.monotonic,
        work: Callable[[], float] = time.thread_time,
    ) -> None:
        self._orders, self._clock, self._work = orders, clock, work
        self._lock, self._turn = threading.RLock(), threading.Lock()
        self._paid_at = clock() - MOST_SAVED / SHARE
        self._cache: dict[Hashable, tuple[Reply, float, object]] = {}
        self._costs: dict[Hashable, float] = {}

    @property
    def owed(self) -> float:
        """Seconds until it is out of debt."""
        return max(0.0, self._paid_at - self._clock())

    def cached(self, question: Hashable) -> CachedReply | None:
        """The answer that has to do for now, if there is one."""
        if self.owed and (cached := self._cache.get(question)) and cached[2] == self._orders():
            return CachedReply(cached[0], self._clock() - cached[1])
        return None

    def job(
        self, question: Hashable, make: Callable[[], Reply], spent: float
    ) -> Job[Reply | CachedReply]:
        """`spent` is the work that another thread has done for it."""
        is_long = self._costs.get(question, LONG) >= LONG  # the first may be, for all that is known
        return Job(partial(self._answer, question, make, spent), self._turn, is_long=is_long)

    def _answer(
        self, question: Hashable, make: Callable[[], Reply], spent: float
    ) -> Reply | CachedReply:
        with self._lock:  # or a crowd would all begin before the first had been charged
            if cached := self.cached(question):
                return cached
            if not self.owed:
                self._cache.clear()
            orders, now, began = self._orders(), self._clock(), self._work()
            reply = make()
            cost = self._work() - began + spent
            # The lesser of two, since an import or a garbage collection can fall within one.
            charge, self._costs[question] = min(cost, self._costs.get(question, 0.0)), cost
            self._paid_at = max(self._paid_at, now - MOST_SAVED / SHARE) + charge / SHARE
            if self.owed:
                self._cache[question] = reply, now, orders
            return reply
