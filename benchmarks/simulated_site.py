"""A site with a pool of threads and a dependency whose calls take time, in virtual time.

Each request is a greenlet that runs the real breaker, and sleeps by handing over to the schedule.
"""

import heapq
import itertools
import math
import random
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import NamedTuple

from greenlet import getcurrent, greenlet

from recloser import CircuitBreaker
from recloser._core.breaker import gate_of
from recloser._core.nesting import Request
from recloser._core.pool import Pool
from recloser._core.pool_table import PoolTable
from recloser._http.wsgi.request import BlockingRequest

WARM_UP, LENGTH = 60.0, 120.0
PATIENCE = 3.0  # a visitor's
HOME_RATE = 5.0
AT_ONCE = 0.1
SETTLING = 5.0
NEVER = 1e5  # seconds

Clock = Callable[[], float]
Work = Callable[[], None]
Maker = Callable[[str, Clock], Callable[[Work], Work]]
# Gives the seconds until the dependency answers a call made now, or raises.
Dependency = Callable[[float], float]


def recloser(name: str, clock: Clock, **settings: float) -> CircuitBreaker:
    return CircuitBreaker(name, clock=clock, **settings)


class Server(NamedTuple):
    name: str
    workers: int
    threads: float  # in each; infinity for an async app

    @property
    def size(self) -> float:
        return self.workers * self.threads


@dataclass(frozen=True)
class Scene:
    """Traffic to a site. Its trouble, if any, begins after the warm-up.

    Attributes:
        dependency: Makes one, given the dice.
        timeout: The client library's own.
        surge: What the rate of visits is multiplied by after the warm-up.
        page_seconds: What each page takes, apart from any call.
    """

    rate: float
    dependency: Callable[[random.Random], Dependency]
    dependencies: int = 1
    timeout: float = 30.0
    surge: float = 1.0
    warm_up: float = WARM_UP
    length: float = LENGTH
    page_seconds: float = 0.002


class Score(NamedTuple):
    """Of the visits that came after the warm-up."""

    home: float  # the share of home pages that were served in time
    good: float  # calls a second that were answered, in time for their visitor
    refused: float
    lost: float  # the share of calls that were refused, or cut short of an answer that would come
    held_back: float  # seconds, on average, before a call was sent
    prompt: float  # from `SETTLING` on, the share of visitors who got a fallback at once


class Schedule:
    def __init__(self) -> None:
        self.now = 0.0
        self._due: list[tuple[float, int, greenlet]] = []
        self._order, self._main = itertools.count(), getcurrent()

    def clock(self) -> float:
        return self.now

    def start(self, work: Work) -> None:
        heapq.heappush(self._due, (self.now, next(self._order), greenlet(work, self._main)))

    def sleep(self, seconds: float) -> None:
        heapq.heappush(self._due, (self.now + seconds, next(self._order), getcurrent()))
        self._main.switch()

    def run(self) -> None:
        while self._due:
            self.now, _, sleeper = heapq.heappop(self._due)
            sleeper.switch()


def _learn_together(guards: tuple[object, ...]) -> None:
    """What is usual is shared, as on a real server. Their circuits here are not."""
    limits = [gate_of(each).limit for each in guards if isinstance(each, CircuitBreaker)]
    for limit in limits:
        limit.latency = limits[0].latency


class Worker(NamedTuple):
    pool: Pool | None
    guards: list[Callable[[Work], Work]]


@dataclass
class Site:
    scene: Scene
    server: Server
    make: Maker
    seed: int
    schedule: Schedule = field(default_factory=Schedule)
    backlog: deque[tuple[float, int | None]] = field(default_factory=deque)
    counts: Counter[str] = field(default_factory=Counter)
    waits: list[float] = field(default_factory=list)

    def play(self) -> Score:
        scene, counts = self.scene, self.counts
        random.seed(self.seed)  # the breaker's jitter
        self.dependencies = [
            scene.dependency(random.Random(f"dependency {each} {self.seed}"))
            for each in range(scene.dependencies)
        ]
        self.idle = deque(self._threads())
        self.schedule.start(lambda: self._visitors(HOME_RATE, 1, None))
        for each in range(scene.dependencies):
            rate = scene.rate / scene.dependencies
            self.schedule.start(partial(self._visitors, rate, scene.surge, each))
        self.schedule.run()
        return Score(
            home=counts["home in time"] / counts["home"],
            good=counts["good"] / scene.length,
            refused=counts["refused"] / max(counts["calls"], 1),
            lost=(counts["refused"] + counts["cut"]) / max(counts["calls"], 1),
            held_back=fmean(self.waits or [0]),
            prompt=counts["prompt"] / max(counts["settled"], 1),
        )

    def _threads(self) -> list[Worker]:
        workers, threads = self.server.workers, self.server.threads
        pool = partial(
            Pool, queued=self._queued, sleep=self.schedule.sleep, clock=self.schedule.clock
        )
        if threads == math.inf:
            return [self._worker(None)] * 10_000
        if threads == 1:
            table = PoolTable()
            pools = [pool(workers, table=table, places=[place]) for place in range(workers)]
            everyone = [self._worker(each if workers > 1 else None) for each in pools]
            for guards in zip(*(worker.guards for worker in everyone), strict=True):
                _learn_together(guards)
            return everyone
        return [self._worker(pool(int(threads)))] * int(threads)

    def _queued(self) -> int:
        return 0 if self.idle else len(self.backlog)

    def _worker(self, pool: Pool | None) -> Worker:
        names = (f"dependency {each}" for each in range(self.scene.dependencies))
        return Worker(pool, [self.make(name, self.schedule.clock) for name in names])

    def _visitors(self, rate: float, surge: float, page: int | None) -> None:
        schedule, scene, dice = self.schedule, self.scene, random.Random(f"{page} {self.seed}")
        while schedule.now < scene.warm_up + scene.length:
            self.backlog.append((schedule.now, page))
            if self.idle:
                schedule.start(partial(self._serve, self.idle.popleft()))
            schedule.sleep(dice.expovariate(rate * (surge if schedule.now > scene.warm_up else 1)))

    def _serve(self, worker: Worker) -> None:
        while self.backlog:
            came, page = self.backlog.popleft()
            if self.schedule.now > self.scene.warm_up + self.scene.length + PATIENCE:
                self.counts["home" if page is None else "unserved"] += came > self.scene.warm_up
                continue
            request = BlockingRequest(worker.pool) if worker.pool else Request()
            ending = "home" if page is None else self._call(worker, page)
            self.schedule.sleep(self.scene.page_seconds)
            request.end()
            self._count(came, ending)
        self.idle.append(worker)

    def _call(self, worker: Worker, page: int) -> str:
        ending, asked = "refused", self.schedule.now

        def call() -> None:
            nonlocal ending
            ending = "failed"
            if asked > self.scene.warm_up:
                self.waits.append(self.schedule.now - asked)
            seconds = self.dependencies[page](self.schedule.now)
            self.schedule.sleep(min(seconds, self.scene.timeout))
            if seconds > self.scene.timeout:
                ending = "cut" if seconds < NEVER else "failed"
                raise TimeoutError
            ending = "answered"

        try:
            worker.guards[page](call)()
        except Exception as error:
            if ending == "refused" and not type(error).__name__.endswith(
                ("OpenError", "FullError")
            ):
                raise
        return ending

    def _count(self, came: float, ending: str) -> None:
        counts, took, into = self.counts, self.schedule.now - came, came - self.scene.warm_up
        if into < 0:
            return
        if ending == "home":
            counts.update({"home": 1, "home in time": took <= PATIENCE})
            return
        counts.update(calls=1, refused=ending == "refused", cut=ending == "cut")
        counts["good"] += ending == "answered" and took <= PATIENCE
        if into >= SETTLING:
            counts.update(settled=1, prompt=ending == "refused" and took <= AT_ONCE)
