"""The threads that serve requests, and the calls that hold them."""

import threading
import time
from collections.abc import Callable, Iterable

from .._rules import crowding
from .._rules.crowding import GO, HOLD, REFUSE, WAIT, Crowd, Verdict
from .._rules.queue_wait import QueueWait
from .pool_table import MOST_THREADS, PoolTable, between_calls, unpack_call


class Pool:
    """A fixed number of threads. A server whose pool can change its size has a subclass.

    Args:
        queued: Gives how many requests are waiting for a thread.
        table: One that other workers use too. Left out, the pool is this process's alone.
        indexes: The rows of the table that are this process's to use. The last is used first.
        clock: For all times in the table, since breakers' own clocks need not agree.

    Attributes:
        free_threads: How many of its threads any call may take.
        indexes_used: Only the first so many rows of the table can be in use.
    """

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
        self.free_indexes, self.queue_wait = list(indexes), QueueWait()
        self.resize(threads)

    def resize(self, threads: int) -> None:
        self.threads, self.free_threads = threads, crowding.free_threads(threads)
        self.indexes_used = min(4 * threads, MOST_THREADS)

    def follow_size(self) -> None:
        """Look whether the server has added threads or taken some away."""

    def held(self) -> int:
        """How many of its threads are in guarded calls."""
        return self.table.taken(self.indexes_used)

    def queued_for(self, now: float) -> float | None:
        """How long the first request in the server's queue has waited, if there is one."""
        return self.queue_wait.measure(now, self.queued(), self.table.served)

    def is_strained_by(self, dependency: int) -> bool:
        """Whether a call that has just ended was among those that filled the pool."""
        is_refusing = self.clock() - self.table.refused_at(dependency) < HOLD
        return is_refusing or self.held() + 1 >= max(2, self.free_threads)


class PoolThread:
    """One thread, for one request. It has a row in the pool's table while it is in a call.

    Calls can be inside each other, and then the row describes the innermost. It has a lock, because
    a timer's thread can end one of those calls.
    """

    __slots__ = ("_index", "_lock", "_may_reserve", "_reserved", "_rows", "_waits_since", "pool")

    def __init__(self, pool: Pool) -> None:
        pool.follow_size()
        self.pool, self._lock = pool, threading.RLock()
        self._index: int | None = None
        self._rows: dict[object, bytes] = {}  # by call, innermost last
        self._reserved: bytes | None = None  # This is its row between the calls of its request.
        self._may_reserve = True
        self._waits_since: float | None = None

    def ask(self, call: object, row: bytes) -> Verdict:
        """Have the call hold this thread, if the limit on threads allows it.

        Nothing locks the table, so a call writes its row first and counts afterwards. Of two calls
        that want the last place, at least one then sees the other.
        """
        if self._waits_since is None:
            pool = self.pool
            self.hold(call, row)
            if pool.table.taken(pool.indexes_used) <= pool.free_threads:
                return GO
            self.release(call)
        return self._ask_in_a_crowd(call, row)

    def _ask_in_a_crowd(self, call: object, row: bytes) -> Verdict:
        pool, table, wanted = self.pool, self.pool.table, unpack_call(row)
        pool.follow_size()
        now = wanted.sent
        began = now if self._waits_since is None else self._waits_since
        if self._waits_since is None and self._hold_within(call, row, pool.free_threads):
            return GO
        others = [each for index, each in table.calls().items() if index != self._index]
        # A thread between calls is spoken for only by the dependency that must finish its request.
        calls = [x for x in others if not x.is_between_calls or x.dependency == wanted.dependency]
        queued_for, refused_at = pool.queued_for(now), table.refused_at(wanted.dependency)
        crowd = Crowd(pool.threads, calls, queued_for, refused_at, table.waits_paid_at)
        verdict = crowding.judge(now, wanted, now - began, crowd)
        if verdict is REFUSE:
            table.note_refusal(wanted.dependency, now)
        elif verdict is GO:
            if self._hold_within(call, row, max(len(others) + 1, pool.free_threads)):
                table.waits_paid_at = crowding.paid_at_after(now, now - began, table.waits_paid_at)
            else:
                verdict = WAIT
        self._waits_since = began if verdict is WAIT else None
        return verdict

    def _hold_within(self, call: object, row: bytes, most_held: int) -> bool:
        self.hold(call, row)
        if self.pool.held() <= most_held:
            return True
        self.release(call)
        return False

    def waited(self) -> float:
        """For how many seconds its call has been told to wait."""
        return 0.0 if self._waits_since is None else self.pool.clock() - self._waits_since

    def hold(self, call: object, row: bytes) -> None:
        """Have the call hold this thread, whatever the limit says."""
        with self._lock:
            self._waits_since = None
            if self._index is None:
                try:
                    self._index = self.pool.free_indexes.pop()
                except IndexError:
                    return
            self._rows[call] = row
            self.pool.table.write_call(self._index, row)

    def release(self, call: object) -> None:
        with self._lock:
            self._waits_since = None
            if self._rows.pop(call, None) is not None:
                self._show_innermost()

    def _show_innermost(self) -> None:
        if (index := self._index) is None:
            return
        row = next(reversed(self._rows.values())) if self._rows else self._reserved
        if row is None:
            self._index = None
            self.pool.table.clear_call(index)
            self.pool.free_indexes.append(index)
        else:
            self.pool.table.write_call(index, row)

    def reserve(self, call: object) -> None:
        """Keep the thread's row when this call ends, for the next call of its request."""
        if self._may_reserve and (row := self._rows.get(call)) is not None:
            self._reserved = between_calls(row, self.pool.clock())

    def end_reservation(self) -> None:
        """The request is over. A call that runs on behind it keeps its row."""
        with self._lock:
            self._may_reserve, self._reserved = False, None
            self._show_innermost()

    def release_all(self) -> None:
        with self._lock:
            self._rows.clear()
            self.end_reservation()
