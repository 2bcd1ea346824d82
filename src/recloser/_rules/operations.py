"""What a breaker remembers of each kind of call that goes through it."""

import math
from dataclasses import dataclass, field, replace

from .long_answers import NO_LONG_ANSWERS, LongAnswers

MOST_OPERATIONS, MOST_FOR_A_KEY = 256, 16
LONGEST_NAME = 120
NOTABLE = 5  # The status lists this many each of the busiest, slowest and failing operations.
# The name of a database call until its first statement is known.
CONNECTING = "connecting"

SLOWER = 3  # A call is slow once it takes this many times its operation's usual time.
SEVERAL = 3  # An operation counts as working after this many answers in a row.
# An operation stops counting as working this many seconds after its last answer.
REMEMBERED_FOR = 600.0
TIMER_GRAIN = 0.01  # Timers cannot tell times apart that differ by fewer seconds than this.
MOST_EARLY_TIMEOUTS = 10  # This many of a function's are ignored, with no answer between.

# Each figure of a `Timing` covers about this many of the latest calls.
USUAL_CALLS, BATCH, LATELY_CALLS = 1000, 200, 20


@dataclass(slots=True)
class Timing:
    """How long an operation takes, in seconds. It is all numbers, so that workers can share it.

    Attributes:
        answers: How many answers are in `usual`. With none, the operation has no record.
        usual: The mean of its answers, leaving out those from times of trouble.
        longest: The longest of its answers in this batch and the one before.
        lately: The mean of its latest calls, failures included.
        in_batch: How many answers this batch has so far.
    """

    answers: float = 0.0
    usual: float = 0.0
    longest: float = 0.0
    lately: float = 0.0
    in_batch: float = 0.0
    longest_in_batch: float = 0.0

    def failed(self, seconds: float) -> None:
        self.lately += (seconds - self.lately) / LATELY_CALLS

    def answered(self, answers: list[float], *, in_trouble: bool) -> None:
        """Add the times of some answers.

        Args:
            in_trouble: Whether the calls filled a pool or a queue. Such times must not become the
                usual time. A pool that is busy from the start still has to learn, so its first few
                answers count, with a cap.
        """
        count, mean = len(answers), sum(answers) / len(answers)
        self.lately += (mean - self.lately) * (1 - (1 - 1 / LATELY_CALLS) ** count)
        self._add_to_longest(max(answers), count)
        if not in_trouble or not self.answers:
            self._add_to_usual(mean, count)
        elif self.answers < LATELY_CALLS:
            self._add_to_usual(min(mean, SLOWER * self.usual), count)

    def _add_to_longest(self, seconds: float, count: int) -> None:
        if self.in_batch >= BATCH:
            self.longest = self.longest_in_batch
            self.longest_in_batch = 0.0
            self.in_batch = 0
        self.in_batch += count
        if seconds > self.longest_in_batch:
            self.longest = max(self.longest, seconds)
            self.longest_in_batch = seconds

    def _add_to_usual(self, mean: float, count: int) -> None:
        self.answers = min(self.answers + count, USUAL_CALLS)
        self.usual += (mean - self.usual) * count / self.answers


@dataclass(slots=True, eq=False)
class Operation:
    """One kind of call, such as `GET /items/*` or `SELECT orders`.

    Attributes:
        streak: How many of its calls have been answered since one last failed.
        early_timeouts: Its timeouts since its last answer that came sooner than its usual time.
        long_answers: Its answers that took seconds, and longer than usual.
        prompt_within: An answer within this many seconds counts as prompt, once there is a record.
    """

    name: str
    timing: Timing = field(default_factory=Timing)
    successes: int = 0
    failures: int = 0
    streak: int = 0
    early_timeouts: int = 0
    answered_at: float = -math.inf
    failed_at: float = -math.inf
    long_answers: LongAnswers = NO_LONG_ANSWERS
    prompt_within: float = -math.inf

    def succeeded(self, now: float, calls: int, *, is_probe: bool = False) -> None:
        self.successes += calls
        self.early_timeouts = 0
        if is_probe:  # If probes made it count as working, its next call would be spared instead.
            return
        if now - self.answered_at > REMEMBERED_FOR:
            self.streak = 0
        self.streak += calls
        self.answered_at = now

    def failed(self, now: float) -> None:
        self.failures += 1
        self.streak, self.failed_at = 0, now

    def is_working(self, now: float) -> bool:
        """Whether it has answered several times lately, and has not failed since."""
        return self.streak >= SEVERAL and now - self.answered_at <= REMEMBERED_FOR


class Operations:
    """A bounded number of operations, by name.

    Attributes:
        unrecorded: How long the first call of an operation takes. It stands in for every
            operation that has no record, as where each path has a new slug in it.
    """

    __slots__ = ("_by_name", "_most", "unrecorded")

    def __init__(self, most: int) -> None:
        self._most = most
        self.renew()

    def renew(self) -> None:
        self._by_name: dict[str, Operation] = {}
        self.unrecorded = Timing()

    def named(self, name: str, now: float) -> Operation:
        """The operation with this name, which is made if it is new."""
        if (operation := self._by_name.get(name)) is not None:
            return operation
        if (name := name[:LONGEST_NAME]) not in self._by_name:
            if len(self._by_name) >= self._most:
                self._forget_a_quarter(now)
            self._by_name[name] = Operation(name)
        return self._by_name[name]

    def all(self) -> list[Operation]:
        return list(self._by_name.values())

    def most_notable(self) -> tuple[Operation, ...]:
        """Copies of the busiest few, the slowest few and the last few to fail."""
        called = [each for each in self.all() if each.successes or each.failures]
        busiest = sorted(called, key=lambda each: -each.successes - each.failures)
        slowest = sorted(called, key=lambda each: -each.timing.longest)
        failing = sorted((each for each in called if each.failures), key=lambda x: -x.failed_at)
        notable = {*busiest[:NOTABLE], *slowest[:NOTABLE], *failing[:NOTABLE]}
        return tuple(replace(x, timing=replace(x.timing)) for x in busiest if x in notable)

    def take_in(self, other: "Operations", now: float) -> None:
        """Add another's figures to these, so that a family's keys can be shown together."""
        for theirs in other.all():
            ours = self.named(theirs.name, now)
            ours.successes += theirs.successes
            ours.failures += theirs.failures
            if theirs.failed_at >= ours.failed_at:
                ours.failed_at, ours.streak = theirs.failed_at, theirs.streak
            timing, more = ours.timing, theirs.timing
            if more.answers:
                timing.answers += more.answers
                timing.usual += (more.usual - timing.usual) * more.answers / timing.answers
                timing.longest = max(timing.longest, more.longest)

    def timing_of(self, operation: Operation) -> Timing:
        return operation.timing if operation.timing.answers else self.unrecorded

    def longest(self) -> float:
        return max((each.timing.longest for each in self.all()), default=0.0)

    def usual_or_quickest(self, operation: Operation) -> float:
        """How long it usually takes, or if it has no record, how long the quickest does."""
        known = [operation] if operation.timing.answers else self.all()
        return min((each.timing.usual for each in known if each.timing.answers), default=0.0)

    def is_sooner_than_usual(self, operation: Operation, seconds: float) -> bool:
        return seconds + TIMER_GRAIN < self.usual_or_quickest(operation)

    def _forget_a_quarter(self, now: float) -> None:
        """A flood of names that are each used once must not push out the everyday ones."""

        def worth(operation: Operation) -> tuple[int, float]:
            used_at = max(operation.answered_at, operation.failed_at)
            calls = operation.successes + operation.failures
            return min(calls, SEVERAL) if now - used_at <= REMEMBERED_FOR else 0, used_at

        for operation in sorted(self.all(), key=worth)[: self._most // 4]:
            del self._by_name[operation.name]
