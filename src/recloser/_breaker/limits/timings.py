"""Learning how long a breaker's operations take, together with the server's other workers."""

from ..._rules import crowding, queueing
from ..._rules.operations import Operation, Operations, Timing
from ..._threads.pool import Pool
from ..._threads.pool_table import describe_call, number_of


class Timings:
    """Keeps the operations' `Timing`s up to date. Use it under the gate's lock.

    Attributes:
        dependency: The number that stands for the breaker in a pool's table.
        is_queueing: Whether calls are being limited because the dependency has a queue.
        descriptions: What `describe` has lately given, by its first three arguments.
    """

    def __init__(self, dependency: int, operations: Operations) -> None:
        self.dependency, self._operations, self.is_queueing = dependency, operations, False
        self._pool: Pool | None = None  # It is known once a call has run on one of its threads.
        self.descriptions: dict[tuple[Operation, str, bool], bytes] = {}

    def describe(self, operation: Operation, page: str, must_go: bool, pool: Pool) -> bytes:
        """What a pool's table is to say of such a call."""
        self._pool = pool
        number, timing = self._read_shared(operation), operation.timing
        if not timing.answers:
            number, timing = 0, self._operations.unrecorded
        slow_after = crowding.slow_in_pool_after(timing, pool.threads)
        ends_within = crowding.ends_within(timing)
        description = self.descriptions[operation, page, must_go] = describe_call(
            self.dependency, number, number_of(page), must_go, slow_after, ends_within
        )
        return description

    def forget_descriptions(self) -> None:
        """Have the next calls look at the timings again, which other workers may have changed."""
        self.descriptions.clear()

    def answered(self, operation: Operation, times: list[float]) -> None:
        is_strained = self._pool is not None and self._pool.is_strained_by(self.dependency)
        timings = self._timings_to_change(operation)
        for timing in timings.values():
            timing.answered(times, in_trouble=is_strained or self.is_queueing)
        self._changed(timings)
        operation.prompt_within = queueing.late_after(operation.timing)

    def failed(self, operation: Operation, seconds: float) -> None:
        timings = self._timings_to_change(operation)
        for timing in timings.values():
            timing.failed(seconds)
        self._changed(timings)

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

    def _changed(self, timings: dict[int, Timing]) -> None:
        self.forget_descriptions()
        if self._pool is not None and self._pool.is_shared:
            for number, timing in timings.items():
                self._pool.table.write_timing(number, timing)
