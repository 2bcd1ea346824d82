"""The rules that open a circuit, and how long it then waits."""

import math
import random
from bisect import bisect
from dataclasses import dataclass, field
from operator import itemgetter

from .._settings.settings import Settings
from .causes import Cause, Reason

# The self-tuned threshold is the shortest run that is this unlikely at the recent error rate.
ODDS = 1e-6
SHORTEST_RUN, LONGEST_RUN = 5, 15
# These decay factors average the error rate over about the last 20 calls and the last 100. The
# higher rate is used: the first is quick to see a brownout begin, and the second is steady.
MEMORIES = (0.95, 0.99)

BROWNOUT = 0.1

SHORTEST_WAIT, LONGEST_WAIT = 1.0, 60.0
JITTER = 0.1
# A busy breaker's first waits are shorter: only as long as this many calls take to arrive.
FIRST_WAIT_CALLS, QUICKEST_WAIT = 3, 0.02
TRAFFIC_MEMORY = 10.0  # The rate of successes is averaged over about this many seconds.

WINDOW_SLICES = 30


@dataclass(slots=True)
class Evidence:
    """What the calls through a closed circuit have shown.

    Outcomes carry their time, because other workers' may arrive out of order.
    """

    run: int = 0
    run_began: float = 0.0
    last_failure: float = -math.inf
    last_success: float = -math.inf
    # These leave out the current run of failures, which must not raise its own threshold.
    error_rates: tuple[float, ...] = (0.0,) * len(MEMORIES)
    successes: float = 0.0  # This count decays with time, and is as of `last_success`.
    # This has [start, calls, failures] for each slice of the window that saw a call, oldest first.
    window: list[list[float]] = field(default_factory=list)

    def succeeded(self, at: float, calls: int, settings: Settings) -> None:
        if self.run and at >= self.run_began:
            self._end_run(at)
        self._average(0.0, calls)
        self.heard_of_success(at, calls)
        self._slide(at, calls, 0, settings)

    def heard_of_success(self, at: float, calls: int = 1) -> None:
        self.successes = self._successes_at(at) + calls
        self.last_success = max(self.last_success, at)

    def failed(self, at: float, settings: Settings, *, is_overtaken: bool = False) -> None:
        """Count a failure. If a later call has been answered, it does not lengthen a run."""
        if at < self.last_success or (is_overtaken and self.run):
            self._average(1.0, 1)
        else:
            self.run_began = min(self.run_began, at) if self.run else at
            self.run += 1
            self.last_failure = max(self.last_failure, at)
        self._slide(at, 1, 1, settings)

    def verdict(self, settings: Settings) -> Cause | None:
        """Why the circuit should open, if it should."""
        if settings.failure_threshold is not None:
            if self.run >= settings.failure_threshold:
                return Cause(Reason.RUN if self.run > 1 else Reason.ONE_FAILURE, (self.run,))
        elif settings.failure_rate is None and self.run >= self.tuned_threshold():
            reason = Reason.UNUSUAL_RUN if self.run > SHORTEST_RUN else Reason.RUN
            return Cause(reason, (self.run, max(self.error_rates)))
        if settings.failure_rate is not None:
            calls, failures = self._window_totals()
            if calls >= settings.minimum_calls and failures / calls >= settings.failure_rate:
                return Cause(Reason.RATE, (failures, calls, settings.window))
        return None

    def tuned_threshold(self) -> int:
        rate = min(max(*self.error_rates, ODDS), 0.5)
        return min(max(math.ceil(math.log(ODDS, rate)), SHORTEST_RUN), LONGEST_RUN)

    def expects_runs(self, settings: Settings) -> bool:
        """Whether errors are so common that the threshold has risen, and short runs are normal."""
        return settings.failure_threshold is None and max(self.error_rates) > BROWNOUT

    def first_wait(self, now: float) -> float:
        rate = self._successes_at(now) / TRAFFIC_MEMORY
        return max(QUICKEST_WAIT, FIRST_WAIT_CALLS / max(rate, FIRST_WAIT_CALLS / SHORTEST_WAIT))

    def wait_after_cheap_probe(self) -> float:
        """The time that a few calls take to arrive, judged by successes or by the failures."""
        apart = (self.last_failure - self.run_began) / max(1, self.run - 1)
        return max(QUICKEST_WAIT, min(self.first_wait(self.run_began), FIRST_WAIT_CALLS * apart))

    def _successes_at(self, now: float) -> float:
        return self.successes * math.exp(min(0.0, self.last_success - now) / TRAFFIC_MEMORY)

    def steady_until(self, now: float, settings: Settings) -> float:
        """The time until which no success can open the circuit, as by reaching `minimum_calls`."""
        if settings.failure_rate is None:
            return math.inf
        calls, failures = self._window_totals()
        if failures / max(calls, settings.minimum_calls) >= settings.failure_rate:
            return -math.inf
        oldest_leaves = (self.window[0][0] if self.window else now) + settings.window
        return float(min(oldest_leaves, now + settings.window / WINDOW_SLICES))

    @property
    def is_clean(self) -> bool:
        return not (self.run or self.window or any(self.error_rates))

    def start_afresh(self) -> None:
        """Forget the outage, which says nothing about the dependency's everyday error rate."""
        self.run = 0
        self.window = []

    def _end_run(self, at: float) -> None:
        """End the run at a success, but keep an estimate of the failures that came after it."""
        after = 0
        if at < self.last_failure:
            later = (self.last_failure - at) / (self.last_failure - self.run_began)
            after = math.ceil(later * (self.run - 1))
        self._average(1.0, self.run - after)
        self.run, self.run_began = after, at

    def _average(self, value: float, calls: int) -> None:
        pairs = zip(self.error_rates, MEMORIES, strict=True)
        self.error_rates = tuple(value + (rate - value) * memory**calls for rate, memory in pairs)

    def _slide(self, at: float, calls: int, failures: int, settings: Settings) -> None:
        if settings.failure_rate is None:
            return
        window, width = self.window, settings.window / WINDOW_SLICES
        index = bisect(window, at - width, key=itemgetter(0))
        if index == len(window) or window[index][0] >= at + width:
            window.insert(index, [at, 0, 0])
        window[index][1] += calls
        window[index][2] += failures
        newest = max(at, window[-1][0])
        del window[: bisect(window, newest - settings.window, key=itemgetter(0))]

    def _window_totals(self) -> tuple[float, float]:
        return sum(map(itemgetter(1), self.window)), sum(map(itemgetter(2), self.window))


def open_wait(
    settings: Settings,
    outage: float,
    first: float = SHORTEST_WAIT,
    retry_after: float | None = None,
) -> float:
    """Seconds until the next probe, when the outage has lasted `outage` seconds so far."""
    if settings.open_timeout is not None:
        return float(settings.open_timeout)
    if retry_after is not None:
        return min(max(retry_after, SHORTEST_WAIT), LONGEST_WAIT)
    # Fast growth saves probes at first. Slow growth after that keeps recovery prompt, even when
    # a probe or two are unlucky.
    wait = max(first, min(outage, SHORTEST_WAIT), min(outage / 4, 4 + outage / 25, LONGEST_WAIT))
    return min(wait * random.uniform(1 - JITTER, 1 + JITTER), LONGEST_WAIT)
