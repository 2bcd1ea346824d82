"""The scorecard for calls that take time: a site with a pool, in virtual time."""

import logging
import math
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from statistics import mean
from types import SimpleNamespace
from typing import NamedTuple

import interlock

from .report import table
from .simulated_site import Clock, Guard, Score, Server, Site, no_breaker, recloser
from .slow_scenes import (
    ASYNC,
    AT_THE_EDGE,
    HEALTHY,
    POOLS,
    SYNC_4,
    TINY_POOLS,
    TROUBLES,
    cold_start,
    everyday,
    lost_capacity,
)

# For each rate in calls a second, the number of seeds.
SEEDS, HEALTHY_SEEDS = {5: 6, 20: 2, 100: 1}, {1: 8, 10: 2, 100: 1}
SCENES = TROUBLES | HEALTHY | {"capacity": lost_capacity, "cold": cold_start}
OURS, PEER = "Recloser", "interlock-cb"
BUSY = (0.05, 0.1, 0.25, 0.5, 0.75)


class ByHand(NamedTuple):
    """A timeout, and a bulkhead for each process, on Recloser with its own limit off."""

    timeout: float
    places: float


Subject = str | ByHand
Runs = dict[int, list[Score]]


def _interlock(name: str, clock: Clock) -> Guard:
    breaker = interlock.CircuitBreaker(name=name, clock=SimpleNamespace(monotonic=clock))
    return lambda _operation, work: breaker(work)()


def _runs(cell: tuple[str, Server, Subject]) -> Runs:
    logging.disable()
    name, server, subject = cell
    make, runs = _interlock if subject == PEER else recloser, {}
    for rate, seeds in (HEALTHY_SEEDS if name in HEALTHY else SEEDS).items():
        if scene := SCENES[name](server, rate):
            if rate == 100 and name in HEALTHY:
                scene = replace(scene, length=60)
            if isinstance(subject, ByHand):
                make = partial(recloser, max_concurrency=subject.places)
                scene = replace(scene, timeout=min(scene.timeout, subject.timeout))
            runs[rate] = [Site(scene, server, make, seed).play() for seed in range(seeds)]
    return runs


def _by_hand(name: str, server: Server) -> list[ByHand]:
    """The settings to choose the best from. A bulkhead means nothing to a one-thread worker."""
    places = server.threads - 1 or math.inf
    if name == "capacity":
        return [ByHand(2, each) for each in (2, 8, 32)]
    return [ByHand(2, places)] if name in HEALTHY else [ByHand(0.5, places), ByHand(2, places)]


def _by_rate(runs: Runs, figure: Callable[[Score, int], float]) -> list[float]:
    return [mean(figure(score, rate) for score in scores) for rate, scores in runs.items()]


def _home(score: Score, _rate: int) -> float:
    return score.home


def _held_back(server: Server, busy: float) -> str:
    scores = (Site(everyday(server, busy), server, recloser, seed).play() for seed in range(4))
    return f"{1000 * mean(score.held_back for score in scores):.0f}"


def _at_the_edge(name: str) -> list[str]:
    ours, none = (
        [Site(AT_THE_EDGE[name], SYNC_4, make, seed).play() for seed in range(24)]
        for make in (recloser, no_breaker)
    )
    homes = (f"{mean(score.home for score in scores):.1%}" for scores in (ours, none))
    return [name, f"{mean(score.refused for score in ours):.1%}", *homes]


def main() -> None:
    logging.disable()
    rows = [(name, server) for name in TROUBLES for server in POOLS]
    rows += [(name, ASYNC) for name in ("All calls hang", "capacity", "cold")]
    rows += [("capacity", POOLS[-1])]
    rows += [(name, server) for name in HEALTHY for server in (*POOLS, ASYNC)]
    cells = [(*row, subject) for row in rows for subject in (OURS, PEER, *_by_hand(*row))]
    cells += [(name, server, OURS) for name in TROUBLES | HEALTHY for server in TINY_POOLS]
    with ProcessPoolExecutor() as pool:
        runs = dict(zip(cells, pool.map(_runs, cells), strict=True))

    def worst(name: str, server: Server, figure: Callable[[Score, int], float]) -> list[float]:
        """At each one's worst rate. Those set by hand are chosen anew for each rate."""
        tried = [_by_rate(runs[name, server, each], figure) for each in _by_hand(name, server)]
        figures = [_by_rate(runs[name, server, each], figure) for each in (OURS, PEER)]
        return [min(each) for each in (*figures, map(max, *tried))]

    def good(name: str, server: Server) -> list[str]:
        scores = [runs[name, server, each][20] for each in (OURS, PEER, *_by_hand(name, server))]
        ours, peer, *tried = (mean(score.good for score in each) for each in scores)
        bulkhead = _runs((name, server, ByHand(math.inf, server.threads - 1)))[20]
        return [f"{x:.1f}" for x in (ours, peer, max(tried), mean(s.good for s in bulkhead))]

    def lost(name: str, subject: Callable[[Server], Subject], servers: list[Server]) -> str:
        shares = [_by_rate(runs[name, s, subject(s)], lambda score, _: score.lost) for s in servers]
        return f"{max((share for each in shares for share in each), default=0):.1%}"

    def home(name: str) -> list[str]:
        """Ours on each server, and the others' on the worst for them."""
        ours = (runs[name, server, OURS] for server in (*TINY_POOLS, *POOLS))
        others = (worst(name, server, _home)[1:] for server in POOLS)
        figures = [*(min(_by_rate(each, _home)) for each in ours), *map(min, *others)]
        return [f"{figure:.0%}" for figure in figures]

    head = [OURS, PEER, "By hand"]
    table(
        "Home pages served within 3 s",
        ["Traffic", *(server.name for server in (*TINY_POOLS, *POOLS)), *head[1:]],
        ([name, *home(name)] for name in TROUBLES),
    )
    table(
        "Good calls a second, of 20 calls",
        ["Traffic", "Server", *head, "A bulkhead alone"],
        ([n, s.name, *good(n, s)] for n in ("20% hang", "50% hang") for s in POOLS[1:]),
    )
    others = [
        ("Capacity falls to a third: good calls, of that", "capacity", POOLS[-1], "capacity"),
        ("Capacity falls to a third: good calls, of that", "capacity", ASYNC, "capacity"),
        ("All calls hang: fallbacks at once, from 5 s on", "All calls hang", ASYNC, "prompt"),
        ("It comes back cold: good calls", "cold", ASYNC, "good"),
    ]
    figures: dict[str, Callable[[Score, int], float]] = {
        "capacity": lambda score, rate: score.good / (rate / 3),
        "prompt": lambda score, _: score.prompt,
        "good": lambda score, rate: score.good / rate,
    }
    table(
        "Other troubles",
        ["Traffic", "Server", *head],
        (
            [title, s.name, *(f"{x:.0%}" for x in worst(name, s, figures[what]))]
            for title, name, s, what in others
        ),
    )
    subjects = [lambda _: OURS, lambda _: PEER, lambda s: _by_hand("A long tail", s)[0]]
    table(
        "Healthy calls refused or cut short, on the worst server at the worst rate",
        ["Traffic", *head, "Recloser on 2 or 3 workers"],
        (
            [
                name,
                *(lost(name, each, [*POOLS, ASYNC]) for each in subjects),
                lost(name, subjects[0], TINY_POOLS),
            ]
            for name in HEALTHY
        ),
    )
    table(
        "Four workers, half busy with one operation's long calls",
        ["Traffic", "Refused", "Home pages", "Home pages with no breaker"],
        map(_at_the_edge, AT_THE_EDGE),
    )
    table(
        "Milliseconds that a healthy call of 100 ms waits, on average",
        ["Server", *(f"{busy:.0%} busy" for busy in BUSY)],
        ([s.name, *(_held_back(s, busy) for busy in BUSY)] for s in (TINY_POOLS[0], *POOLS[:2])),
    )


if __name__ == "__main__":
    main()
