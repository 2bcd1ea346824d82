"""The counts and latencies that a breaker reports. None of them trips it."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self, TypeVar

K = TypeVar("K")

# The upper bound of each latency bucket, in seconds; one more bucket holds the rest.
BOUNDS = tuple(float(f"{m}e{e}") for e in range(-4, 2) for m in (1, 1.5, 2, 3, 5, 7.5))

OUTCOMES = ("success", "failure", "ignored", "rejected")

STEP, STEPS = 5, 36  # The timeline covers three minutes.
PLOTTED = ("success", "failure", "rejected")
SPAN, SPANS = 30, 3  # "Recent" means the last 60 to 90 seconds.
# The "latest" calls are about this many, and all from within this many seconds.
LATEST_CALLS, LATEST_WITHIN = 100, 60
# A dependency is failing when at least this share, and this number, of its latest calls fail.
FAILING_SHARE, FAILING_CALLS = 0.1, 3
RECOVERED_AFTER = 50  # It has recovered after this many successes in a row.
FIRST_SLOW = BOUNDS.index(1.0) + 1  # From this bucket on, one bucket spans seconds.


def _add(counts: dict[K, int], more: Mapping[K, int]) -> None:
    for key, count in more.items():
        counts[key] = counts.get(key, 0) + count


def _trim(slots: dict[int, K], kept: int) -> None:
    if len(slots) > kept:
        for slot in sorted(slots)[:-kept]:
            del slots[slot]


@dataclass(slots=True)
class Counts:
    """Calls by outcome, and how many of those that succeeded or failed fell in each bucket.

    Attributes:
        slow_ms: For each slow bucket, the sum of its calls' times.
        successes_before_error: How many of the successes came before the last failure.
    """

    calls: dict[str, int] = field(default_factory=dict)
    latency: dict[int, int] = field(default_factory=dict)
    seconds: float = 0.0
    last_error: tuple[str, str] | None = None  # This holds the error's type and text.
    slow_ms: dict[int, int] = field(default_factory=dict)
    successes_before_error: int = 0

    @property
    def successes_in_a_row(self) -> int:
        return self.calls.get("success", 0) - self.successes_before_error

    @property
    def has_recovered(self) -> bool:
        return self.successes_in_a_row >= RECOVERED_AFTER

    def beyond(self, other: Self) -> "Counts":
        """What this has that the other lacks."""
        calls = Counter(self.calls) - Counter(other.calls)
        latency = Counter(self.latency) - Counter(other.latency)
        return Counts(calls, latency, max(0.0, self.seconds - other.seconds))

    def add(self, more: Self) -> None:
        if more.last_error:
            self.successes_before_error = self.calls.get("success", 0) + more.successes_before_error
        _add(self.calls, more.calls)
        _add(self.slow_ms, more.slow_ms)
        _add(self.latency, more.latency)
        self.seconds += more.seconds
        self.last_error = more.last_error or self.last_error


@dataclass(slots=True)
class Stats:
    """Running totals, and the last few minutes by slot of time."""

    total: Counts = field(default_factory=Counts)
    steps: dict[int, list[int]] = field(default_factory=dict)
    spans: dict[int, dict[int, int]] = field(default_factory=dict)
    slow_ms: dict[int, dict[int, int]] = field(default_factory=dict)  # This goes by span too.
    since: float | None = None  # The totals in a store began at this time.

    def add(self, at: float, counts: Counts) -> None:
        if not counts.calls:
            return
        self.total.add(counts)
        step = self.steps.setdefault(int(at // STEP), [0] * len(PLOTTED))
        for column, outcome in enumerate(PLOTTED):
            step[column] += counts.calls.get(outcome, 0)
        _add(self.spans.setdefault(int(at // SPAN), {}), counts.latency)
        if counts.slow_ms:
            _add(self.slow_ms.setdefault(int(at // SPAN), {}), counts.slow_ms)
            _trim(self.slow_ms, SPANS)
        _trim(self.steps, STEPS)
        _trim(self.spans, SPANS)

    def restore(self, lost: Counts, source: "Stats") -> None:
        """Put back lost totals, and the recent past of the stats that still had them."""
        self.total.add(lost)
        self.total.last_error = self.total.last_error or source.total.last_error
        source = source.copy()
        self.steps = source.steps | self.steps
        self.spans = source.spans | self.spans
        _trim(self.steps, STEPS)
        _trim(self.spans, SPANS)

    def copy(self) -> "Stats":
        copied = Stats(
            steps={slot: step.copy() for slot, step in self.steps.items()},
            spans={slot: span.copy() for slot, span in self.spans.items()},
            slow_ms={slot: span.copy() for slot, span in self.slow_ms.items()},
            since=self.since,
        )
        copied.total.add(self.total)
        return copied

    def timeline(self, now: float) -> dict[str, list[int]]:
        """For each plotted outcome its count in each step, oldest first."""
        last, quiet = int(now // STEP), [0] * len(PLOTTED)
        steps = [self.steps.get(slot, quiet) for slot in range(last - STEPS + 1, last + 1)]
        return dict(zip(PLOTTED, map(list, zip(*steps, strict=True)), strict=True))

    def failure_rate(self, now: float) -> float | None:
        recent = [step for slot, step in self.steps.items() if _is_recent(slot * STEP, now)]
        failures = sum(step[1] for step in recent)
        calls = failures + sum(step[0] for step in recent)
        return failures / calls if calls else None

    def _latest(self, now: float, after: float) -> tuple[int, int, int]:
        """The successes, failures and rejections of the last few steps to begin after `after`."""
        after = max(after, now - LATEST_WITHIN)
        successes = failures = rejections = 0
        for slot in sorted(self.steps, reverse=True):
            if slot * STEP <= after or successes + failures + rejections >= LATEST_CALLS:
                break
            step = self.steps[slot]
            successes += step[0]
            failures += step[1]
            rejections += step[2]
        return successes, failures, rejections

    def is_failing(self, now: float, after: float = -math.inf) -> bool:
        """Whether a good share of the latest calls have failed, and it has not recovered since."""
        # The latest calls alone would have a steady few errors pass the share by chance.
        if self.total.has_recovered or (self.failure_rate(now) or 0) < FAILING_SHARE:
            return False
        successes, failures, _ = self._latest(now, after)
        return failures >= max(FAILING_CALLS, FAILING_SHARE * (successes + failures))

    def unanswered(self, now: float, after: float = -math.inf) -> float | None:
        """The share of the latest calls that failed or were refused."""
        successes, failures, rejections = self._latest(now, after)
        calls = successes + failures + rejections
        return (failures + rejections) / calls if calls else None

    def has_just_rejected(self, now: float) -> bool:
        return any(step[2] for slot, step in self.steps.items() if now - slot * STEP < SPAN)

    def percentile(self, now: float, share: float) -> float | None:
        """The recent latency at this share of calls, interpolated within its bucket."""
        recent = _recent_sum(self.spans, now)
        rank = share * sum(recent.values())
        for bucket, calls in sorted(recent.items()):
            if rank <= calls:
                low, high = self._range_of(now, bucket, calls)
                return low + (high - low) * rank / calls
            rank -= calls
        return None

    def _range_of(self, now: float, bucket: int, calls: int) -> tuple[float, float]:
        """Where a bucket's calls lie. In a slow one, that is evenly around their mean."""
        low = BOUNDS[bucket - 1] if bucket else 0.0
        high = BOUNDS[bucket] if bucket < len(BOUNDS) else low
        mean = _recent_sum(self.slow_ms, now).get(bucket, 0) / calls / 1000
        if bucket < FIRST_SLOW or mean < low:  # An older release may have dropped the sums.
            return low, high
        reach = max(0.0, min(mean - low, high - mean))
        return mean - reach, mean + reach


def _recent_sum(spans: dict[int, dict[int, int]], now: float) -> dict[int, int]:
    recent: dict[int, int] = {}
    for slot, span in spans.items():
        if _is_recent(slot * SPAN, now):
            _add(recent, span)
    return recent


def _is_recent(at: float, now: float) -> bool:
    return at // SPAN > now // SPAN - SPANS


class Recorder:
    """Gathers a breaker's or a family's counts, and files them once a step. Not thread-safe."""

    __slots__ = ("_at", "_fresh", "offset", "stats", "unsent")

    def __init__(self) -> None:
        self.renew()

    def renew(self) -> None:
        self.stats = Stats()
        # While sharing, these are the counts that the store lacks, and how far its clock is ahead
        # of ours.
        self.unsent = Counts()
        self.offset = 0.0
        self._fresh = Counts()
        self._at = 0.0

    def count(self, at: float, outcome: str, calls: int = 1) -> None:
        if at // STEP != self._at // STEP:
            self.file()
        self._at, counts = at, self._fresh.calls
        counts[outcome] = counts.get(outcome, 0) + calls

    def count_sent(self, at: float, outcome: str, times: list[float]) -> None:
        """Count calls that took these numbers of seconds."""
        self.count(at, outcome, len(times))
        self._fresh.seconds += max(sum(times), 0.0)
        latency = self._fresh.latency
        times = sorted(times)
        counted = 0
        while counted < len(times):
            bucket = bisect_left(BOUNDS, times[counted])
            end = bisect_right(times, BOUNDS[bucket]) if bucket < len(BOUNDS) else len(times)
            latency[bucket] = latency.get(bucket, 0) + end - counted
            if bucket >= FIRST_SLOW:
                _add(self._fresh.slow_ms, {bucket: round(sum(times[counted:end]) * 1000)})
            counted = end

    def note_error(self, kind: str, text: str) -> None:
        """Say what the failure was that has just been counted."""
        self._fresh.last_error = kind, text
        self._fresh.successes_before_error = self._fresh.calls.get("success", 0)

    def adopt(self, now: float, shared: Stats, offset: float) -> None:
        """Take all the workers' counts from the store, with what it has yet to hear on top."""
        self.file()
        self.stats, self.offset = shared.copy(), offset
        self.stats.add(now + offset, self.unsent)

    @property
    def has_unsent(self) -> bool:
        return bool(self._fresh.calls or self.unsent.calls)

    def take_unsent(self) -> Counts:
        self.file()
        unsent, self.unsent = self.unsent, Counts()
        return unsent

    def file(self) -> None:
        if self._fresh.calls:
            fresh, self._fresh = self._fresh, Counts()
            self.stats.add(self._at + self.offset, fresh)
            self.unsent.add(fresh)
