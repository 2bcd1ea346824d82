"""The threads that serve requests, and the calls that hold them."""

import threading
import time
from collections.abc import Callable, Iterable

from .._rules import crowding
from .._rules.crowding import GO, HOLD, REFUSE, WAIT, Crowd, Seat, Verdict
from .._rules.queue_wait import QueueWait
from .pool_table import MOST_SEATS, PoolTable


class Pool:
    """A fixed number of threads. A server whose pool is otherwise has a subclass.

    Args:
        queued: Gives how many requests are waiting for a thread.
        table: One that other workers use too. Left out, the pool is this process's alone.
        indexes: Those of the table's seats that are this process's to use.
        clock: For all times in the table, since breakers' own clocks need not agree.
    """

    def __init__(
        self,
        threads: int,
        queued: Callable[[], int],
        table: PoolTable | None = None,
        indexes: Iterable[int] = range(MOST_SEATS - 1, -1, -1),
        sleep: Callable[[float], object] = time.sleep,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.table, self.is_shared = table or PoolTable(), table is not None
        self.queued, self.sleep, self.clock = queued, sleep, clock
        self.free_indexes, self.queue_wait = list(indexes), QueueWait()
        self.resize(threads)

    def resize(self, threads: int) -> None:
        self.threads, self.free_threads = threads, crowding.free_threads(threads)
        self.indexes_used = min(4 * threads, MOST_SEATS)  # the lowest are taken first

    def held(self) -> int:
        """How many of its threads are in guarded calls."""
        return self.table.taken(self.indexes_used)

    def queued_for(self, now: float) -> float | None:
        return self.queue_wait.measure(now, self.queued(), self.table.served)

    def is_strained_by(self, dependency: int) -> bool:
        """Whether the call that has just ended was among those that filled it."""
        is_refusing = self.clock() - self.table.refused_at(dependency) < HOLD
        return is_refusing or self.held() + 1 >= max(2, self.free_threads)


class PoolThread:
    """One thread, for one request. Of the calls that it is inside, the innermost has its seat.

    It has a lock, because a timer's thread can end one of those calls.
    """

    __slots__ = ("_index", "_lock", "_may_reserve", "_seats", "pool")

    def __init__(self, pool: Pool) -> None:
        self.pool, self._lock, self._may_reserve = pool, threading.RLock(), True
        self._index: int | None = None
        self._seats: list[Seat] = []

    def ask(self, seat: Seat, waited: float) -> Verdict:
        """Hold the seat if the rule allows it. The seat's `sent` is the present time.

        Nothing locks the table, so a call takes its seat first and counts afterwards. Of two that
        want one seat, at least one then sees the other.
        """
        pool, table, now = self.pool, self.pool.table, seat.sent
        if waited == 0 and self._hold_within(seat, pool.free_threads):
            return GO
        others = [each for index, each in table.seats().items() if index != self._index]
        # A thread between calls is spoken for only by the dependency that must finish its request.
        seats = [x for x in others if not x.is_between_calls or x.dependency == seat.dependency]
        queued_for, refused_at = pool.queued_for(now), table.refused_at(seat.dependency)
        crowd = Crowd(pool.threads, seats, queued_for, refused_at, table.waits_paid_at)
        if (verdict := crowding.judge(now, seat, waited, crowd)) is REFUSE:
            table.note_refusal(seat.dependency, now)
        if verdict is not GO:
            return verdict
        if not self._hold_within(seat, max(len(others) + 1, pool.free_threads)):
            return WAIT
        table.waits_paid_at = crowding.paid_at_after(now, waited, table.waits_paid_at)
        return GO

    def _hold_within(self, seat: Seat, most_held: int) -> bool:
        self.hold(seat)
        if self.pool.held() <= most_held:
            return True
        self.release(seat)
        return False

    def hold(self, seat: Seat) -> None:
        with self._lock:
            if self._index is None:
                try:
                    self._index = self.pool.free_indexes.pop()
                except IndexError:
                    return
            self._seats.append(seat)
            self.pool.table.sit(self._index, seat)

    def release(self, seat: Seat) -> None:
        with self._lock:
            if self._index is None or seat not in self._seats:
                return
            self._seats.remove(seat)
            if self._seats:
                self.pool.table.sit(self._index, self._seats[-1])
            else:
                self.release_all()

    def release_all(self) -> None:
        with self._lock:
            index, self._index, self._seats = self._index, None, []
            if index is not None:
                self.pool.table.vacate(index)
                self.pool.free_indexes.append(index)

    def reserve(self, seat: Seat) -> None:
        """Keep a seat when this call ends, for the next call of its request."""
        with self._lock:
            if self._may_reserve and self._seats:
                now = self.pool.clock()
                calls = [each for each in self._seats if not each.is_between_calls]
                self._seats = [seat._replace(sent=now, is_between_calls=True), *calls]

    def end_reservation(self) -> None:
        """The request is over. A call that runs on behind it keeps its seat."""
        with self._lock:
            self._may_reserve = False
            if self._seats and self._seats[0].is_between_calls:
                self.release(self._seats[0])
