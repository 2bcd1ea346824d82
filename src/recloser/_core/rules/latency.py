"""How long a dependency's answers usually take."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

# Durations go in buckets, each a fifth longer than the last. The first holds all up to SHORTEST.
SHORTEST, GROWTH = 0.002, 1.2
LAST_BUCKET = 130  # about a year
LATE = 1.5  # times what 19 in 20 usual answers took
FEWEST = 5  # with fewer answers nothing is usual, and so nothing is late
TRUSTED = 30  # the first answers are usual as soon as one is on time
LEAST_KEPT = 200
# Later answers wait for two turns, so that a dependency that is going bad cannot move the bar.
LONGEST_TURN = 300.0
# Until then they show only that such a duration does happen, in up to this share of calls.
RARE = 0.045

Buckets = dict[int, float]


def bucket_of(seconds: float) -> int:
    return math.ceil(min(math.log(max(1.0, seconds / SHORTEST), GROWTH), LAST_BUCKET))


def _end_of(bucket: int) -> float:
    return SHORTEST * GROWTH**bucket


def _quantile(share: float, *parts: Buckets) -> float:
    weights = sorted(pair for part in parts for pair in part.copy().items())
    left = share * sum(weight for _, weight in weights)
    for bucket, weight in weights:
        if (left := left - weight) <= 1e-9:
            return _end_of(bucket)
    return 0.0


def _add(buckets: Buckets, more: Mapping[int, float]) -> None:
    for bucket, weight in more.items():
        buckets[bucket] = buckets.get(bucket, 0) + weight


@dataclass(slots=True)
class Lessons:
    """What some calls have shown.

    Attributes:
        are_filling: Whether late answers among them were filling a pool, or a queue.
    """

    answers: Buckets = field(default_factory=dict)
    are_filling: bool = False

    @classmethod
    def of(cls, durations: Iterable[float], instant: int = 0) -> "Lessons":
        """`instant` is a number of further answers, which took next to no time."""
        return cls(dict(Counter(map(bucket_of, durations)) + Counter({0: instant})))

    def __bool__(self) -> bool:
        return bool(self.answers) or self.are_filling

    def add(self, more: "Lessons") -> None:
        _add(self.answers, more.answers)
        self.are_filling |= more.are_filling


@dataclass(slots=True)
class Latency:
    """One thread at a time may teach it, while any other reads it.

    Attributes:
        usual: The answers that count as usual, by bucket.
        older: Those that will at the next turn, as `newer` will at the one after.
        late_after: The age at which a call is late.
        mean: Of the usual ones.
    """

    usual: Buckets = field(default_factory=dict)
    older: Buckets = field(default_factory=dict)
    newer: Buckets = field(default_factory=dict)
    began: float = -math.inf
    turn_at: float = -math.inf
    late_after: float = field(default=math.inf, init=False)
    mean: float = field(default=math.inf, init=False)

    def __post_init__(self) -> None:
        if (weight := self.weight) >= FEWEST:
            self.late_after = LATE * _quantile(0.95, self.usual)
            self.mean = sum(_end_of(each) * calls for each, calls in self.usual.items()) / weight

    @classmethod
    def with_late_after(cls, seconds: float) -> "Latency":
        return cls({bucket_of(seconds / LATE): TRUSTED})

    @property
    def weight(self) -> float:
        return sum(self.usual.values())

    @property
    def is_young(self) -> bool:
        return self.weight < TRUSTED

    @property
    def answers(self) -> float:
        """How many it remembers, the recent ones included."""
        return sum(sum(part.copy().values()) for part in (self.usual, self.older, self.newer))

    @property
    def outline(self) -> object:
        """It changes only when much has been learnt."""
        return self.late_after, int(min(self.answers, LEAST_KEPT)).bit_length()

    def shifted(self, by: float) -> "Latency":
        """A copy for a clock that is `by` seconds ahead."""
        parts = self.usual.copy(), self.older.copy(), self.newer.copy()
        return Latency(*parts, self.began + by, self.turn_at + by)

    def take(self, now: float, lessons: Lessons) -> None:
        if lessons.are_filling:
            self._forget_recent()
        if not lessons.answers:
            return
        if not -math.inf < self.began <= now:
            self.began = now
        if not now < self.turn_at <= now + LONGEST_TURN:
            self.turn_at = now + min(LONGEST_TURN, (now - self.began) / 2)
            ready, self.older, self.newer = self.older, self.newer, {}
            self._make_usual(ready)
        _add(self.newer, lessons.answers)
        if self.is_young and _end_of(min(lessons.answers)) <= self.late_after:
            _add(self.newer, self.older)
            ready, self.older, self.newer = self.newer, {}, {}
            self._make_usual(ready)

    def _forget_recent(self) -> None:
        """Keep the late answers among the recent ones from becoming usual, unless they are rare."""
        for recent in (self.older, self.newer):
            late = [bucket for bucket in recent if _end_of(bucket) > self.late_after]
            most = 1 + RARE * sum(recent[each] for each in recent.keys() - late)
            kept = min(1.0, most / (sum(recent[each] for each in late) or 1))
            recent.update({each: recent[each] * kept for each in late})

    def _make_usual(self, answers: Mapping[int, float]) -> None:
        if not answers:
            return
        kept = min(1.0, max(LEAST_KEPT, 2 * sum(answers.values())) / (self.weight or 1))
        usual = {bucket: was * kept for bucket, was in self.usual.items() if was * kept > 0.1}
        _add(usual, answers)
        self.usual = usual
        self.__post_init__()

    def longest_expected(self) -> float:
        """What 99 in 100 answers come within, the recent ones included."""
        return _quantile(0.99, self.usual, self.older, self.newer)

    def share_longer_than(self, seconds: float, *, may_be_unseen: bool) -> float:
        """The chance that a healthy call lasts so long. It is never quite nothing.

        Args:
            may_be_unseen: Whether to allow for a slow kind of call of which none has ended yet.
        """
        bucket, usual = bucket_of(seconds), self.usual
        recent = [*self.older.copy().items(), *self.newer.copy().items()]
        answers = sum(usual.values()) + sum(calls for _, calls in recent)
        longer = sum(calls for each, calls in usual.items() if each >= bucket)
        lately = sum(calls for each, calls in recent if each >= bucket)
        unseen = may_be_unseen or min(1.0, _end_of(max([0, *usual, *dict(recent)])) / seconds) ** 3
        return (longer + min(lately, 1 + RARE * answers) + unseen) / (answers + 1)
