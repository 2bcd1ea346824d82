"""Recloser's defaults beside fixed settings and the peers' defaults, on the same traffic."""

import logging
from concurrent.futures import ProcessPoolExecutor
from datetime import datetime
from functools import partial
from statistics import mean, median
from types import SimpleNamespace

import interlock
import pybreaker

from recloser.testing import ManualClock

from . import slow_scorecard
from .report import table
from .traffic import FLAKY, OUTAGES, Maker, Score, Subject, play, recloser

# For each rate in calls a second, the number of seeds. Slow traffic varies more, and costs less.
SEEDS = {1: 100, 10: 40, 100: 10, 1000: 3}
TRAFFIC = {traffic.name: traffic for traffic in FLAKY + OUTAGES}


def _pybreaker(clock: ManualClock) -> Subject:
    # It takes no clock, and reads only `datetime.now`.
    pybreaker.datetime = SimpleNamespace(now=lambda zone: datetime.fromtimestamp(clock(), zone))
    breaker = pybreaker.CircuitBreaker()
    return Subject(breaker, lambda: breaker.current_state == pybreaker.STATE_CLOSED)


def _interlock(clock: ManualClock) -> Subject:
    breaker = interlock.CircuitBreaker(name="dependency", clock=SimpleNamespace(monotonic=clock))
    return Subject(breaker, lambda: breaker.state is interlock.State.CLOSED)


SUBJECTS: dict[str, Maker] = {
    "Recloser": recloser,
    "5 in a row, 60 s": partial(recloser, failure_threshold=5, open_timeout=60),
    "50% rate, 60 s": partial(recloser, failure_rate=0.5, open_timeout=60),
    "pybreaker": _pybreaker,
    "interlock-cb": _interlock,
}

Runs = dict[int, list[Score]]


def _runs(cell: tuple[str, str]) -> Runs:
    logging.disable()
    traffic, make = TRAFFIC[cell[0]], SUBJECTS[cell[1]]
    return {
        rate: [play(traffic, make, rate, seed) for seed in range(seeds)]
        for rate, seeds in SEEDS.items()
    }


def main() -> None:
    print(f"Seeds for each rate in calls a second: {SEEDS}. This takes a few minutes.")
    cells = [(traffic, subject) for traffic in TRAFFIC for subject in SUBJECTS]
    with ProcessPoolExecutor() as pool:
        runs = dict(zip(cells, pool.map(_runs, cells), strict=True))

    def every(traffic: str, subject: str) -> list[Score]:
        return [score for scores in runs[traffic, subject].values() for score in scores]

    def refused(traffic: str, subject: str) -> str:
        means = [mean(s.refused for s in scores) for scores in runs[traffic, subject].values()]
        return f"{max(means):.1%} ({max(s.refused for s in every(traffic, subject)):.1%})"

    def reached(traffic: str, subject: str) -> int:
        return max(score.reached for score in every(traffic, subject))

    def delay(traffic: str, subject: str) -> str:
        medians = [median(s.delay for s in scores) for scores in runs[traffic, subject].values()]
        in_time = mean(s.delay <= TRAFFIC[traffic].allowed_delay for s in every(traffic, subject))
        return f"{max(medians):.0f} s ({in_time:.0%})"

    for title, kinds, figure in (
        ("Good calls refused: the mean at the worst rate (the worst run)", FLAKY, refused),
        ("Calls that reach the dependency in its outage: the worst run", OUTAGES, reached),
        ("Delay until closed: the median at the worst rate (runs in time)", OUTAGES, delay),
    ):
        rows = [[kind.name, *(figure(kind.name, each) for each in SUBJECTS)] for kind in kinds]
        table(title, ["Traffic", *SUBJECTS], rows)


if __name__ == "__main__":
    slow_scorecard.main()
    main()
