"""The threads that serve requests, and the calls that hold them."""

import time
from collections.abc import Callable, Iterable

from .pool_table import MOST_SEATS, PoolTable
from .rules import crowding
from .rules.crowding import GO, GO_BUSY, HOLD, REFUSE, WAIT, Crowd, Seat, Verdict
from .rules.queue_wait import QueueWait

_BETWEEN_CALLS = Seat()


class Pool:
    """A fixed number of threads. A server whose pool is otherwise has a subclass.

    Args:
        queued: Gives how many requests are waiting for a thread.
        table: One that other workers use too. Left out, the pool is this process's alone.
        places: The places in the table that are this process's to use.
        clock: For all times in the table, since breakers' own clocks need not agree.
    """

    def __init__(
        self,
        threads: int,
        queued: Callable[[], int],
        table: PoolTable | None = None,
        places: Iterable[int] = range(MOST_SEATS - 1, -1, -1),
        sleep: Callable[[float], object] = time.sleep,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.table, self.is_shared = table or PoolTable(), table is not None
        self.queued, self.sleep, self.clock = queued, sleep, clock
        self.free_places, self._queue_wait = list(places), QueueWait()
        self.resize(threads)

    def resize(self, threads: int) -> None:
        self.threads, self.free_threads = threads, crowding.free_threads(threads)
        self.places_used = min(4 * threads, MOST_SEATS)  # the lowest are taken first

    def held(self) -> int:
        """How many of its threads are in guarded calls."""
        return self.table.taken(self.places_used)

    def seats(self) -> dict[int, Seat]:
        return self.table.seats()

    def queued_for(self, now: float) -> float | None:
        return self._queue_wait.measure(now, self.queued(), self.table.served)

    @property
    def has_queue(self) -> bool:
        """Whether it had one at the last look."""
        return bool(self._queue_wait.marks)

    def is_strained_by(self, dependency: int) -> bool:
        """Whether the call that has just ended was among those that filled it."""
        is_refusing = self.clock() - self.table.refused_at(dependency) < HOLD
        return is_refusing or self.held() + 1 >= max(2, self.free_threads)


class PoolThread:
    """One thread, for one request. Of the calls that it is inside, the innermost has its seat."""

    __slots__ = ("_may_reserve", "_place", "_seats", "pool")

    def __init__(self, pool: Pool) -> None:
        self.pool, self._may_reserve = pool, True
        self._place: int | None = None
        self._seats: list[Seat] = []

    def ask(self, seat: Seat, waited: float) -> Verdict:
        """Sit down if the rule allows it.

        Nothing locks the table, so a call sits first and counts afterwards. Of two that want one
        seat, at least one then sees the other.
        """
        pool = self.pool
        if not waited:
            self.sit(seat)
            if pool.held() <= pool.free_threads:
                return GO
            self.stand(seat)
        now, table = seat.sent, pool.table
        others = [each for place, each in pool.seats().items() if place != self._place]
        queued_for, refused_at = pool.queued_for(now), table.refused_at(int(seat.dependency))
        crowd = Crowd(pool.threads, others, queued_for, refused_at, table.busy_at)
        verdict = crowding.judge(now, seat, waited, crowd)
        if verdict is GO_BUSY:
            verdict, table.busy_at = GO, now
        if verdict is REFUSE:
            table.note_refusal(int(seat.dependency), now)
        elif verdict is GO:
            self.sit(seat)
            if pool.held() > max(len(others) + 1, pool.free_threads):
                self.stand(seat)
                return WAIT
        return verdict

    def sit(self, seat: Seat) -> None:
        if self._place is None:
            try:
                self._place = self.pool.free_places.pop()
            except IndexError:
                return
        self._seats.append(seat)
        self.pool.table.sit(self._place, seat)

    def stand(self, seat: Seat) -> None:
        """End one call."""
        if self._place is None or seat not in self._seats:
            return
        self._seats.remove(seat)
        if self._seats:
            self.pool.table.sit(self._place, self._seats[-1])
        else:
            self.leave()

    def reserve(self) -> None:
        """Count as held between calls too, since the request's next call cannot be refused."""
        if self._may_reserve and self._seats and self._seats[0] is not _BETWEEN_CALLS:
            self._seats.insert(0, _BETWEEN_CALLS)

    def leave_when_idle(self) -> None:
        """End any reservation. A call that runs on behind its request keeps its seat."""
        self._may_reserve = False
        self.stand(_BETWEEN_CALLS)

    def leave(self) -> None:
        """End every call, and any reservation."""
        place, self._place, self._seats = self._place, None, []
        if place is not None:
            self.pool.table.vacate(place)
            self.pool.free_places.append(place)
