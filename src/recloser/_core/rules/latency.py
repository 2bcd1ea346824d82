"""How long a dependency's answers usually take."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

# Durations go in buckets, each a fifth longer than the last. The first holds all up to SHORTEST.
SHORTEST, GROWTH = 0.002, 1.2
FEWEST = 5  # with fewer answers nothing is usual, and so nothing is late
TRUSTED = 30  # the first answers are usual at once
LEAST_KEPT = 200
# Later answers wait for two turns, so that a dependency that is going bad cannot move the bar.
LONGEST_TURN = 300.0
# Until then they show only that such a duration does happen, in up to this share of calls.
RARE = 0.02

Buckets = dict[int, float]


def bucket_of(seconds: float) -> int:
    return math.ceil(math.log(seconds / SHORTEST, GROWTH)) if seconds > SHORTEST else 0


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


class Latency:
    """One thread at a time may teach it, while any other reads it.

    Attributes:
        usual: The answers that count as usual, by bucket.
        late_after: A call is late at half as long again as 19 in 20 of those took.
        mean: Of those.
    """

    __slots__ = ("_began", "_newer", "_older", "_turn_at", "late_after", "mean", "usual")

    def __init__(self) -> None:
        self.usual: Buckets = {}
        self._older: Buckets = {}
        self._newer: Buckets = {}
        self.late_after = self.mean = self._began = math.inf
        self._turn_at = -math.inf

    @property
    def weight(self) -> float:
        return sum(self.usual.values())

    def learn(self, now: float, durations: Iterable[float], instant: int = 0) -> None:
        """Take answers. `instant` is a number of further ones, which took next to no time."""
        self._began = min(self._began, now)
        if now >= self._turn_at:
            self._turn_at = now + min(LONGEST_TURN, (now - self._began) / 2)
            ready, self._older, self._newer = self._older, self._newer, {}
            self._make_usual(ready)
        answers = Counter(map(bucket_of, durations)) + Counter({0: instant})
        if self.weight < TRUSTED:
            self._make_usual(answers)
        else:
            _add(self._newer, answers)

    def forget_recent(self) -> None:
        """Keep the late answers among the recent ones from becoming usual, unless they are rare."""
        for recent in (self._older, self._newer):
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
        if (weight := self.weight) >= FEWEST:
            self.late_after = 1.5 * _quantile(0.95, usual)
            self.mean = sum(_end_of(bucket) * calls for bucket, calls in usual.items()) / weight

    def longest_expected(self) -> float:
        """What 99 in 100 answers come within, the recent ones included."""
        return _quantile(0.99, self.usual, self._older, self._newer)

    def share_longer_than(self, seconds: float) -> float:
        """The chance that a healthy call lasts so long. It is never quite nothing."""
        bucket, usual = bucket_of(seconds), self.usual
        recent = [*self._older.copy().items(), *self._newer.copy().items()]
        answers = sum(usual.values()) + sum(calls for _, calls in recent)
        longer = sum(calls for each, calls in usual.items() if each >= bucket)
        lately = sum(calls for each, calls in recent if each >= bucket)
        unseen = min(1.0, _end_of(max([0, *usual, *dict(recent)])) / seconds) ** 3
        return (longer + min(lately, 1 + RARE * answers) + unseen) / (answers + 1)
