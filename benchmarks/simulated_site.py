"""A site with a pool of threads and dependencies whose calls take time, in virtual time.

Each request is a greenlet that runs the real breaker, and sleeps by handing over to the schedule.
"""

import heapq
import itertools
import math
import random
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import NamedTuple, Protocol

from greenlet import getcurrent, greenlet

from recloser import CircuitBreaker
from recloser._breaker import Request, gate_of
from recloser._http.wsgi.request import BlockingRequest
from recloser._threads.pool import Pool
from recloser._threads.pool_table import PoolTable

PATIENCE = 3.0  # a visitor's
HOME_RATE = 5.0
AT_ONCE = 0.1
SETTLING = 5.0
NEVER = 1e5  # seconds

Clock = Callable[[], float]
Work = Callable[[], None]
Guard = Callable[[str, Work], None]  # makes a call of the operation with this name
Maker = Callable[[str, Clock], Guard]
# Gives the seconds until the dependency answers a call made now, or raises.
Dependency = Callable[[float], float]


def recloser(name: str, clock: Clock, **settings: float) -> Guard:
    """It names its calls as a guarded client does."""
    gate = gate_of(CircuitBreaker(name, clock=clock, **settings))

    def guard(operation: str, work: Work) -> None:
        call = gate.admit(operation, by_route=False)
        try:
            work()
        except Exception as error:
            call.raised(error)
            raise
        call.returned(None)

    return guard


def no_breaker(_name: str, _clock: Clock) -> Guard:
    return lambda _operation, work: work()


class Server(NamedTuple):
    name: str
    workers: int
    threads: float  # in each; infinity for an async app

    @property
    def size(self) -> float:
        return self.workers * self.threads


class Call(NamedTuple):
    """`is_ok` is false for one that ends in an error once its time has passed."""

    takes: Dependency
    operation: str = "call"
    dependency: int = 0
    is_ok: bool = True


class Visit(NamedTuple):
    """A request, which ends at the first of its calls that is not answered.

    Attributes:
        is_scored: False for one that is only there to make trouble for the others.
    """

    at: float
    calls: tuple[Call, ...] = ()
    path: str = "/page"
    method: str = "GET"
    patience: float = PATIENCE
    is_scored: bool = True


class Traffic(Protocol):
    """What a site is put through.

    Attributes:
        warm_up: The seconds before scoring begins.
        length: The seconds that are scored.
        timeout: The client library's own.
        page_seconds: What each page takes, apart from any call.
    """

    warm_up: float
    length: float
    timeout: float
    page_seconds: float

    def visits(self, seed: int) -> Iterable[Visit]:
        """Those that make calls, in order of time. The site adds the home page's."""


class Score(NamedTuple):
    """Of the visits that came after the warm-up."""

    home: float  # the share of home pages that were served in time
    good: float  # visits a second whose calls were answered, in time for their visitor
    good_share: float
    refused: float
    lost: float  # the share that were refused, or cut short of an answer that would come
    held_back: float  # seconds, on average, before a call was sent
    prompt: float  # from `SETTLING` on, the share of visitors who got a fallback at once


def arrivals(dice: random.Random, rate: Callable[[float], float], until: float) -> Iterator[float]:
    """Random moments, at a rate that may change with time."""
    now = 0.0
    while now < until:
        yield now
        now += dice.expovariate(rate(now))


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


@dataclass
class Worker:
    pool: Pool | None
    guards: dict[int, Guard] = field(default_factory=dict)


@dataclass
class Site:
    traffic: Traffic
    server: Server
    make: Maker
    seed: int
    schedule: Schedule = field(default_factory=Schedule)
    backlog: deque[Visit] = field(default_factory=deque)
    counts: Counter[str] = field(default_factory=Counter)
    waits: list[float] = field(default_factory=list)

    def play(self) -> Score:
        traffic, counts = self.traffic, self.counts
        random.seed(self.seed)  # the breaker's jitter
        self.idle, self.ends = deque(self._threads()), traffic.warm_up + traffic.length
        moments = arrivals(random.Random(f"None {self.seed}"), lambda _: HOME_RATE, self.ends)
        self.schedule.start(partial(self._arrive, (Visit(at, path="/") for at in moments)))
        self.schedule.start(partial(self._arrive, traffic.visits(self.seed)))
        self.schedule.run()
        served = max(counts["served"], 1)
        return Score(
            home=counts["home in time"] / max(counts["home"], 1),
            good=counts["good"] / traffic.length,
            good_share=counts["good"] / max(counts["served"] + counts["unserved"], 1),
            refused=counts["refused"] / served,
            lost=(counts["refused"] + counts["cut"]) / served,
            held_back=fmean(self.waits or [0]),
            prompt=counts["prompt"] / max(counts["settled"], 1),
        )

    def _threads(self) -> list[Worker]:
        """Sync workers share their table of threads, as on a real server, but not a circuit."""
        workers, threads = self.server.workers, self.server.threads
        pool = partial(
            Pool, queued=self._queued, sleep=self.schedule.sleep, clock=self.schedule.clock
        )
        if threads == math.inf:
            return [Worker(None)] * 10_000
        if threads == 1:
            table = PoolTable()
            return [Worker(pool(workers, table=table, indexes=[each])) for each in range(workers)]
        return [Worker(pool(int(threads)))] * int(threads)

    def _queued(self) -> int:
        return 0 if self.idle else len(self.backlog)

    def _arrive(self, visits: Iterable[Visit]) -> None:
        for visit in visits:
            self.schedule.sleep(visit.at - self.schedule.now)
            self.backlog.append(visit)
            if self.idle:
                self.schedule.start(partial(self._serve, self.idle.popleft()))

    def _serve(self, worker: Worker) -> None:
        while self.backlog:
            visit = self.backlog.popleft()
            if self.schedule.now > max(self.ends + PATIENCE, visit.at + visit.patience):
                self._count(visit, "unserved")
                continue
            line = visit.method, visit.path
            request = BlockingRequest(*line, pool=worker.pool) if worker.pool else Request(*line)
            endings = (self._call(worker, call) for call in visit.calls)
            ending = next((each for each in endings if each != "answered"), "answered")
            self.schedule.sleep(self.traffic.page_seconds)
            request.end()
            self._count(visit, ending)
        self.idle.append(worker)

    def _call(self, worker: Worker, call: Call) -> str:
        ending, asked, timeout = "refused", self.schedule.now, self.traffic.timeout

        def send() -> None:
            nonlocal ending
            ending = "failed"
            if asked >= self.traffic.warm_up:
                self.waits.append(self.schedule.now - asked)
            seconds = call.takes(self.schedule.now)
            self.schedule.sleep(min(seconds, timeout))
            if seconds > timeout:
                ending = "cut" if seconds < NEVER else "failed"
                raise TimeoutError
            if not call.is_ok:
                raise ConnectionError
            ending = "answered"

        if call.dependency not in worker.guards:
            name = f"dependency {call.dependency}"
            worker.guards[call.dependency] = self.make(name, self.schedule.clock)
        try:
            worker.guards[call.dependency](call.operation, send)
        except Exception as error:
            is_refusal = type(error).__name__.endswith(("OpenError", "FullError"))
            if not (is_refusal or isinstance(error, TimeoutError | ConnectionError)):
                raise
        return ending

    def _count(self, visit: Visit, ending: str) -> None:
        counts, took = self.counts, self.schedule.now - visit.at
        into = visit.at - self.traffic.warm_up
        if into < 0 or not visit.is_scored:
            return
        is_good = ending == "answered" and took <= visit.patience
        if not visit.calls:
            counts.update({"home": 1, "home in time": is_good})
        elif ending == "unserved":
            counts["unserved"] += 1
        else:
            counts.update(served=1, good=is_good, refused=ending == "refused", cut=ending == "cut")
            if into >= SETTLING:
                counts.update(settled=1, prompt=ending == "refused" and took <= AT_ONCE)
