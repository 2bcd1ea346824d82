"""Keeps the reading of the status to a share of a process's time."""

import threading
import time
from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple

from .._http.replies import Reply
from .job import Job

SHARE = 0.1
MOST_SAVED = 0.2  # This many seconds of work may be done in one burst.
LONG = 0.01  # Work that takes this many seconds is moved off the event loop.


class CachedReply(NamedTuple):
    reply: Reply
    age: float


class TimeBudget:
    """Answers afresh while there is time left in the budget, and from a cache while there is not.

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
        """The seconds until the budget has time left again."""
        return max(0.0, self._paid_at - self._clock())

    def cached(self, question: Hashable) -> CachedReply | None:
        """The cached answer, if the budget is spent and no order has been given since."""
        if self.owed and (cached := self._cache.get(question)) and cached[2] == self._orders():
            return CachedReply(cached[0], self._clock() - cached[1])
        return None

    def job(
        self, question: Hashable, make: Callable[[], Reply], spent: float
    ) -> Job[Reply | CachedReply]:
        """A job that answers the question.

        `spent` is the seconds that another thread worked on it.
        """
        # A question whose cost is not known yet is assumed to be long.
        is_long = self._costs.get(question, LONG) >= LONG
        return Job(partial(self._answer, question, make, spent), self._turn, is_long=is_long)

    def _answer(
        self, question: Hashable, make: Callable[[], Reply], spent: float
    ) -> Reply | CachedReply:
        # Without the lock, many requests could begin before the first was charged.
        with self._lock:
            if cached := self.cached(question):
                return cached
            if not self.owed:
                self._cache.clear()
            orders = self._orders()
            now = self._clock()
            began = self._work()
            reply = make()
            cost = self._work() - began + spent
            # Charge the lesser of the last two costs, since one may include an import or a garbage
            # collection.
            charge = min(cost, self._costs.get(question, 0.0))
            self._costs[question] = cost
            self._paid_at = max(self._paid_at, now - MOST_SAVED / SHARE) + charge / SHARE
            if self.owed:
                self._cache[question] = reply, now, orders
            return reply
