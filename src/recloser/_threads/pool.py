"""The threads that serve requests, and the calls that hold them."""

import time
from collections.abc import Callable, Iterable

from .._rules import crowding
from .._rules.crowding import GO, HOLD, REFUSE, WAIT, Crowd, Verdict
from .._rules.queue_wait import QueueWait
from .pool_table import MOST_THREADS, PoolTable, as_call, between_calls


class Pool:
    """A fixed number of threads. A server whose pool can change its size has a subclass.

    Args:
        queued: Gives how many requests are waiting for a thread.
        table: A table that other workers use too. Left out, the pool is this process's alone.
        indexes: The rows of the table that are this process's to use. The last is used first.
        clock: The clock for all times in the table, since breakers' own clocks need not agree.

    Attributes:
        unrestricted_threads: How many of its threads any call may take.
        indexes_used: Only rows below this index can be in use.
    """

    indexes_used = 0

    def __init__(
        self,
        threads: int,
        queued: Callable[[], int],
        table: PoolTable | None = None,
        indexes: Iterable[int] = range(MOST_THREADS - 1, -1, -1),
        sleep: Callable[[float], object] = time.sleep,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.table, self.is_shared = table or PoolTable(), table is not None
        self.queued, self.sleep, self.clock = queued, sleep, clock
        self._unused_indexes, self.queue_wait = list(indexes), QueueWait()
        self.idle_threads: list[PoolThread] = []
        self.resize(threads)

    def resize(self, threads: int) -> None:
        self.threads, self.unrestricted_threads = threads, crowding.unrestricted_threads(threads)
        self.indexes_used = max(self.indexes_used, min(threads, MOST_THREADS))

    def follow_size(self) -> None:
        """Look whether the server has added threads or taken some away."""

    def take_thread(self) -> "PoolThread | None":
        """A thread with a row of its own, until `return_to_pool`. None if no rows are left."""
        self.follow_size()
        try:
            return self.idle_threads.pop()
        except IndexError:
            pass
        try:
            index = self._unused_indexes.pop()
        except IndexError:
            return None
        self.indexes_used = max(self.indexes_used, index + 1)
        return PoolThread(self, index)

    def held(self) -> int:
        """How many of its threads are in guarded calls."""
        return self.table.taken(self.indexes_used)

    def queued_for(self, now: float) -> float | None:
        """How long the first request in the server's queue has waited, if there is one."""
        return self.queue_wait.measure(now, self.queued(), self.table.served)

    def is_strained_by(self, dependency: int) -> bool:
        """Whether a call that has just ended was among those that filled the pool."""
        is_refusing = self.clock() - self.table.refused_at(dependency) < HOLD
        return is_refusing or self.held() + 1 >= max(2, self.unrestricted_threads)


class PoolThread:
    """One thread of a pool. Its row in the pool's table describes the call that it is in.

    Calls can be inside each other, and then the row describes the innermost. Another thread may end
    one of them, as a timer does. That needs no lock: at worst the row is wrong for one call.
    """

    def __init__(self, pool: Pool, index: int) -> None:
        self.pool, self._index, self._table = pool, index, pool.table.buffer
        self._description, self._sent = pool.table.row(index)
        # The description of each call and when it was sent, innermost last.
        self._calls: dict[object, tuple[bytes, float]] = {}
        self._reserved: tuple[bytes, float] | None = None  # The row shows this between calls.
        self._reserved_for: object = None
        self._waiting: object = None  # This call has been told to wait.
        self._waits_since = 0.0

    def hold(self, call: object, description: bytes) -> bool:
        """Mark this thread as held by the call. If this returns False, the caller must `ask` next.

        Nothing locks the table, so a call writes its row first and counts afterwards. Of two calls
        that want the last place, at least one then sees the other.
        """
        pool = self.pool
        self._sent[0] = sent = pool.clock()
        self._description[:] = description
        self._calls[call] = description, sent
        self._table[self._index] = 1
        has_room = self._table[: pool.indexes_used].count(1) <= pool.unrestricted_threads
        return has_room and self._waiting is None

    def ask(self, call: object, description: bytes) -> Verdict:
        """Apply the rule for a crowded pool.

        The call holds the thread only if the verdict is GO.
        """
        pool, table, now = self.pool, self.pool.table, self.pool.clock()
        pool.follow_size()
        waited = now - self._waits_since if self._waiting is call else 0.0
        self._waiting = None
        if waited == 0 and pool.held() <= pool.unrestricted_threads:
            return GO
        self.release(call)
        wanted = as_call(description, now)
        others = [each for index, each in table.calls().items() if index != self._index]
        # A thread between calls counts only against the dependency that it is reserved for.
        calls = [x for x in others if not x.is_between_calls or x.dependency == wanted.dependency]
        queued_for, refused_at = pool.queued_for(now), table.refused_at(wanted.dependency)
        crowd = Crowd(pool.threads, calls, queued_for, refused_at, table.waits_made_up_at)
        verdict = crowding.judge(now, wanted, waited, crowd)
        if verdict is REFUSE:
            table.note_refusal(wanted.dependency, now)
            return REFUSE
        if verdict is GO:
            self.hold(call, description)
            if pool.held() <= max(len(others) + 1, pool.unrestricted_threads):
                table.waits_made_up_at = crowding.made_up_at_after(
                    now, waited, table.waits_made_up_at
                )
                return GO
            self.release(call)  # Another call came in between.
        self._waiting, self._waits_since = call, now - waited
        return WAIT

    def waited(self) -> float:
        """For how many seconds the call that was last told to wait has waited."""
        return self.pool.clock() - self._waits_since

    def release(self, call: object) -> None:
        if self._calls.pop(call, None) is None:
            return
        if self._calls or self._reserved:
            self._show_what_is_left()
        else:
            self._table[self._index] = 0

    def _show_what_is_left(self) -> None:
        if shown := [self._reserved, *self._calls.values()][-1]:
            self._description[:], self._sent[0] = shown
        self._table[self._index] = shown is not None

    def reserve(self, call: object, request: object) -> None:
        """Keep the thread's row when this call ends, for the next call of its request."""
        if (held := self._calls.get(call)) is not None:
            self._reserved = between_calls(held[0]), self.pool.clock()
            self._reserved_for = request

    def end_reservation(self, request: object) -> None:
        """End the request's reservation. A call that outlives the request keeps the row."""
        if self._reserved_for is request:
            self._reserved = self._reserved_for = None
            self._show_what_is_left()

    def return_to_pool(self) -> None:
        """Free its row for another thread, whatever calls are left."""
        self._calls.clear()
        self._reserved = self._reserved_for = self._waiting = None
        self._table[self._index] = 0
        self.pool.idle_threads.append(self)
