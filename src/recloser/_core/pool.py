"""The threads that serve requests, and the calls that hold them."""

import time
from collections.abc import Callable, Iterable

from . import event_loops
from .pool_table import MOST_SEATS, PoolTable
from .rules import brim, crowding
from .rules.backlog import Backlog
from .rules.crowding import (
    GO,
    HICCUP,
    REFUSE,
    WAIT,
    Calls,
    Crowd,
    Seat,
    Trouble,
    Verdict,
    Waiter,
)
from .rules.latency import Latency
from .rules.traffic import RATE_MEMORY, Traffic

# Seconds between a waiting call's looks for room. They begin short, since most calls end soon.
SHORTEST_PAUSE, LONGEST_PAUSE = 0.001, 0.01


# A `Seat`, as a plain tuple, which is quicker to make.
SeatFields = tuple[float, float, float, float]


class Pool:
    """A fixed number of threads. A server whose pool is otherwise has a subclass.

    Args:
        places: The places in the table that are this process's to use.
        queued: Gives how many requests are waiting for a thread, or `backlog.UNCOUNTED`.
        clock: For all times in the table, since breakers' own clocks need not agree.
    """

    def __init__(
        self,
        threads: int,
        queued: Callable[[], float],
        table: PoolTable | None = None,
        places: Iterable[int] = range(MOST_SEATS - 1, -1, -1),
        sleep: Callable[[float], object] = time.sleep,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.table, self.sleep, self.free = table or PoolTable(), sleep, list(places)
        self.queued, self.clock = queued, clock
        self.resize(threads)

    def resize(self, threads: int) -> None:
        self.threads, self._roomy = threads, crowding.seats_for(threads, keeps_two=True)
        self._places_used = min(4 * threads, MOST_SEATS)  # the lowest are taken first

    def held(self) -> int:
        """How many of its threads are in guarded calls. It may say too many."""
        return self.table.taken(self._places_used)

    def has_room(self) -> bool:
        """Whether so few are that no rule need be asked."""
        return self.table.taken(self._places_used) <= self._roomy

    def may_pause(self, now: float, seconds: float) -> bool:
        """Take one pause from a budget, so that a busy pool loses little to them."""
        if not brim.can_afford(now, paid_until := self.table.paid_until):
            return False
        if self.queued():
            self.table.paid_until = brim.paid_until_after(seconds, now, paid_until)
        return True

    def seats(self) -> dict[int, Seat]:
        return self.table.seats()


class PoolThread:
    """One thread, for one request. Of the calls that it is inside, the innermost has its seat."""

    __slots__ = ("_seats", "place", "pool")

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.place: int | None = None
        self._seats: list[SeatFields] = []

    def sit(self, seat: SeatFields) -> None:
        if (place := self.place) is None:
            try:
                place = self.place = self.pool.free.pop()
            except IndexError:
                return
        self._seats.append(seat)
        self.pool.table.sit(place, seat)

    def stand(self, seat: SeatFields | None = None) -> None:
        """End one call, or all."""
        if (place := self.place) is None:
            return
        if len(seats := self._seats) > 1 and seat in seats:
            seats.remove(seat)
            return self.pool.table.sit(place, seats[-1])
        self.pool.table.vacate(place)
        self.place, self._seats = None, []
        self.pool.free.append(place)


class PooledCall:
    """A blocking call on a thread of a pool, from when it arrives until the thread is let go."""

    __slots__ = (
        "_arrived", "_dependency", "_latency", "_pauses", "_row", "_seat", "_thread", "_waited",
    )  # fmt: skip

    answered = False  # as a `Wait`, it is a pause and no more

    def __init__(self, thread: PoolThread, dependency: int, latency: Latency) -> None:
        now = thread.pool.clock()
        self._thread, self._dependency, self._latency = thread, dependency, latency
        self._arrived, self._pauses, self._waited = now, 0, 0.0
        self._seat: SeatFields | None = None
        table = thread.pool.table
        self._row = table.arrive(dependency, now)
        if not self._row:
            self._row = table.row_of(dependency, now)
            traffic = table.traffic(self._row)
            if traffic.has_paused(now) and not self._is_held_up():
                traffic = Traffic(now, now)
            traffic.arrived(now)
            table.put(self._row, traffic)

    def _is_held_up(self) -> bool:
        pool = self._thread.pool
        return pool.table.is_troubled(self._row) or pool.held() >= pool.threads - 1

    @property
    def has_waited(self) -> bool:
        return self._pauses > 0

    @property
    def limit(self) -> int:
        return crowding.seats_for(self._thread.pool.threads)

    def sit(self) -> bool:
        """Take a seat, and say whether there was plainly room. It is counted once it is taken."""
        thread = self._thread
        if self._seat is None:
            number, now = thread.pool.table.sent(self._row, 1), thread.pool.clock()
            self._seat = seat = self._dependency, number, now, now + self._latency.late_after
            thread.sit(seat)
        return thread.pool.has_room()

    def ask(self) -> Verdict:
        """Take a seat if the rule gives one."""
        self.withdraw()  # from the seat that it took as it came
        verdict = GO if self.sit() else self._judge(self._thread.pool.clock())
        if verdict is not GO:
            self.withdraw()
        return verdict

    def withdraw(self) -> None:
        """Give up the seat of a call that is not sent."""
        if (seat := self._seat) is not None:
            self._seat = None
            self._thread.stand(seat)
            self._thread.pool.table.sent(self._row, -1)

    def block(self) -> None:
        self._thread.pool.sleep(self._begin_pause())

    async def sleep(self) -> None:
        await event_loops.sleep(self._begin_pause())

    @property
    def _next_pause(self) -> float:
        return min(LONGEST_PAUSE, SHORTEST_PAUSE + self._waited / 4)

    def _begin_pause(self) -> float:
        pause = self._next_pause
        self._pauses, self._waited = self._pauses + 1, self._waited + pause
        return pause

    def end(self, *, answered: bool) -> bool:
        """Let the thread go. Says whether this was one of the late calls that fill the pool."""
        if (seat := self._seat) is None:
            return False
        pool = self._thread.pool
        is_late = (now := pool.clock()) > seat[3]
        try:
            if pool.table.is_troubled(self._row) or (is_late and pool.held() >= self.limit):
                return self._end_in_trouble(now, now - seat[2], answered) and is_late
            return False
        finally:
            self._seat = None
            self._thread.stand(seat)

    def _end_in_trouble(self, now: float, duration: float, answered: bool) -> bool:
        pool, table = self._thread.pool, self._thread.pool.table
        own = self._own_calls(now, pool.seats().values())
        trouble, latency = self._review(now, own)
        # Stragglers are part of what is usual, even if they were enough to fill the pool.
        is_one_of_many = own.late_in(trouble, latency) > 1
        demand = trouble.demand
        if trouble:
            trouble.ended(now, duration, answered, latency)
            traffic = table.traffic(self._row)
            if (backlog := self._follow_backlog(now, own, trouble, traffic)).length:
                demand = max(demand, backlog.rates(traffic).likely * own.take(trouble, latency))
        table.put(self._row, trouble)
        return is_one_of_many and (trouble.is_refusing(now) or demand > pool.threads)

    def _review(self, now: float, own: Calls) -> tuple[Trouble, Latency]:
        trouble = self._thread.pool.table.trouble(self._row)
        latency = trouble.measure(self._latency)
        return crowding.review(trouble, now, own, latency), latency

    def _own_calls(self, now: float, seats: Iterable[Seat], unsent: int = 0) -> Calls:
        own = [seat for seat in seats if seat.dependency == self._dependency]
        last = self._thread.pool.table.sent(self._row, 0) - unsent
        sent = last - min((seat.number for seat in own), default=last + 1) + 1
        ages = sorted((now - seat.started for seat in own), reverse=True)
        return Calls(ages, max(sent, len(own)), last)

    def _follow_backlog(
        self, now: float, own: Calls, trouble: Trouble, traffic: Traffic
    ) -> Backlog:
        pool = self._thread.pool
        backlog = pool.table.backlog(self._row)
        if backlog.began < max(trouble.began, traffic.since):
            since = now - own.oldest
            filled_at = self._arrived if self.has_waited else now - min(own.ages, default=0.0)
            backlog = Backlog(now, since, traffic.calls_at(since, own.sent), front=filled_at)
        backlog.look(now, pool.queued())
        pool.table.put(self._row, backlog)
        return backlog

    def _judge(self, now: float) -> Verdict:
        pool, table = self._thread.pool, self._thread.pool.table
        seats = [seat for place, seat in pool.seats().items() if place != self._thread.place]
        own = self._own_calls(now, seats, unsent=1)
        trouble, latency = self._review(now, own)
        waited, traffic = self._waited, table.traffic(self._row)
        is_shared = now - table.last_change() < RATE_MEMORY
        if trouble and (crowd := self._crowd(now, seats, own, is_shared)):
            waiter = Waiter(waited, (now - self._arrived - waited) / (self._pauses or 1))
            backlog = self._follow_backlog(now, own, trouble, traffic)
            verdict = crowding.judge(now, waiter, crowd, own, trouble, traffic, latency, backlog)
            if verdict is WAIT and waited > crowding.LONGEST_WAIT + HICCUP:
                verdict = GO
            if verdict is REFUSE and own.ages:
                trouble.refused_at = now
        else:
            at_brim = len(seats) >= pool.threads - 1 - (is_shared and len(own.ages) == len(seats))
            rate = traffic.least_rate(now)
            waits = at_brim and brim.pauses(len(seats), waited, own, rate, latency)
            verdict = WAIT if waits and pool.may_pause(now, self._next_pause) else GO
        table.put(self._row, trouble)
        return verdict

    def _crowd(self, now: float, seats: list[Seat], own: Calls, is_shared: bool) -> Crowd | None:
        """None if late dependencies hold fewer seats than they may."""
        pool, table = self._thread.pool, self._thread.pool.table
        others = {seat.dependency for seat in seats} - {self._dependency}
        troubles = {each: table.trouble(table.row_of(each, now)) for each in others}
        held = [seat for seat in seats if now > seat.late_at or troubles.get(seat.dependency, True)]
        others_held = [seat for seat in held if seat.dependency != self._dependency]
        keeps_two = is_shared and not others_held
        if len(held) < crowding.seats_for(pool.threads, own.oldest, keeps_two=keeps_two):
            return None
        demand = sum(each.demand for each in troubles.values())
        return Crowd(pool.threads, demand, any(now > seat.late_at for seat in others_held))
