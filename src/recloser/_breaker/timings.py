"""Learning how long a breaker's operations take, together with the server's other workers."""

from collections import defaultdict
from typing import NamedTuple

from .._rules import crowding
from .._rules.operations import Operation, Operations, Timing
from .._threads.pool import Pool
from .._threads.pool_table import number_of

MOST_PENDING = 100  # An operation's prompt answers are added at the latest once it has this many.


class Expectation(NamedTuple):
    """What the limit on threads expects of an operation's next call. See `crowding.PooledCall`."""

    operation: int
    slow_after: float
    ends_within: float


class Timings:
    """Keeps the operations' `Timing`s up to date. The gate's lock guards it.

    An answer that comes in its usual time tells the rules nothing urgent. Such answers are added
    together at the next review, which saves most of their cost. Any other is added at once.

    Attributes:
        dependency: The number that stands for the breaker in a pool's table.
        is_queueing: Whether calls are being limited because the dependency has a queue.
    """

    is_queueing = False
    _pool: Pool | None = None  # It is known once a call has run on one of its threads.

    def __init__(self, dependency: int, operations: Operations) -> None:
        self.dependency, self._operations = dependency, operations
        self._pending: defaultdict[Operation, list[float]] = defaultdict(list)
        self._expectations: dict[Operation, Expectation] = {}

    def expectation(self, operation: Operation, pool: Pool) -> Expectation:
        if (known := self._expectations.get(operation)) is not None:
            return known
        self._pool = pool
        number, timing = self._read_shared(operation), operation.timing
        if not timing.answers:
            number, timing = 0, self._operations.unrecorded
        slow_after = crowding.slow_in_pool_after(timing, pool.threads)
        expectation = Expectation(number, slow_after, crowding.ends_within(timing))
        self._expectations[operation] = expectation
        return expectation

    def answered_promptly(self, operation: Operation, seconds: float) -> None:
        pending = self._pending[operation]
        pending.append(seconds)
        if len(pending) >= MOST_PENDING:
            self.catch_up()

    def answered(self, operation: Operation, seconds: float) -> None:
        self._pending[operation].append(seconds)
        self.catch_up()

    def failed(self, operation: Operation, seconds: float) -> None:
        self.catch_up()
        timings = self._timings_to_change(operation)
        for timing in timings.values():
            timing.failed(seconds)
        self._write_shared(timings)

    def catch_up(self) -> None:
        """Add the pending answers, and have the next calls look at the other workers' too."""
        self._expectations.clear()
        if not self._pending:
            return
        pending, self._pending = self._pending, defaultdict(list)
        is_strained = self._pool is not None and self._pool.is_strained_by(self.dependency)
        for operation, answers in pending.items():
            timings = self._timings_to_change(operation)
            for timing in timings.values():
                timing.answered(answers, in_trouble=is_strained or self.is_queueing)
            self._write_shared(timings)

    def _timings_to_change(self, operation: Operation) -> dict[int, Timing]:
        """By their numbers. An operation's first answer also shows what new operations take."""
        timings = {self._read_shared(operation): operation.timing}
        if not operation.timing.answers:
            timings[self.dependency] = self._operations.unrecorded
        return timings

    def _read_shared(self, operation: Operation) -> int:
        """Take what one-thread workers keep in their table, and give the operation's number."""
        number = number_of(operation.name, self.dependency)
        if self._pool is not None and self._pool.is_shared:
            self._pool.table.read_timing(number, operation.timing)
            if not operation.timing.answers:
                self._pool.table.read_timing(self.dependency, self._operations.unrecorded)
        return number

    def _write_shared(self, timings: dict[int, Timing]) -> None:
        if self._pool is not None and self._pool.is_shared:
            for number, timing in timings.items():
                self._pool.table.write_timing(number, timing)
