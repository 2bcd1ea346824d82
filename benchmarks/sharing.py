"""What sharing costs a healthy call, and what many processes ask of a store."""

import logging
import multiprocessing
import random
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.queues import Queue
from multiprocessing.synchronize import Barrier

from harness.servers import serve_redis
from recloser import BreakerError, Registry

from . import hosts
from .report import machine, table
from .scale import guarded, in_turn
from .store_load import METHODS, count_requests, redis_seconds
from .timing import nanoseconds

BREAKERS = 100
PROCESSES = (4, 40)
SETTLE, SECONDS = 12.0, 6.0
# Calls a second in each process, and the share that fail. A process whose calls wait
# falls behind, and makes fewer.
TRAFFIC = {
    "Idle": (0, 0.0),
    "Healthy": (400, 0.0),
    "Healthy, 10 times the calls": (4000, 0.0),
    "40% of calls fail": (400, 0.4),
    "Every call fails": (400, 1.0),
}


@contextmanager
def stores() -> Iterator[dict[str, str]]:
    with tempfile.TemporaryDirectory() as directory, serve_redis() as server:
        yield {"SQLite": f"sqlite://{directory}/bench.db", "Redis": server.url}


def cost_of_a_call(urls: dict[str, str]) -> None:
    """Each store's thread runs only in that store's turns, so that its work is charged to it."""
    rows = []
    for breakers in (1, BREAKERS):
        batches = {}
        for name, url in {"memory": "memory://", **urls}.items():
            registry = Registry(url, namespace="cost")
            batch = in_turn(guarded(breakers, registry))
            registry.close()
            batches[name] = lambda calls, b=batch, r=registry: (b(calls), r.close())
        times = nanoseconds(batches, rounds=5, calls=700_000)
        rows.append([breakers, *(f"{times[name] / times['memory']:.2f}" for name in urls)])
    table("A healthy call, as a ratio to one with no store", ["Busy breakers", *urls], rows)


def _work(url: str, traffic: str, start: Barrier, results: "Queue[Counter[str]]") -> None:
    logging.disable()
    count_requests(asked := Counter())
    rate, errors = TRAFFIC[traffic]
    registry = Registry(url, namespace=f"{traffic} {start.parties}")

    def dependency() -> None:
        if random.random() < errors:
            raise ConnectionError

    functions = [registry.register(f"breaker {n}")(dependency) for n in range(BREAKERS)]
    start.wait(60)
    registry["breaker 0"].call(int)
    for seconds in (SETTLE, SECONDS):
        asked.clear()
        began, made = time.monotonic(), 0
        while (passed := time.monotonic() - began) < seconds:
            if made >= passed * rate:
                time.sleep(0.05)
                continue
            with suppress(ConnectionError, BreakerError):
                random.choice(functions)()
            made += 1
    results.put(asked + Counter(calls=made))
    registry.close()


def _load(url: str, traffic: str, processes: int) -> list[str]:
    context = multiprocessing.get_context("fork")
    start, results = context.Barrier(processes), context.Queue()
    workers = [
        context.Process(target=_work, args=(url, traffic, start, results), daemon=True)
        for _ in range(processes)
    ]
    for worker in workers:
        worker.start()
    time.sleep(SETTLE + 1)
    before = redis_seconds(url)
    time.sleep(SECONDS - 2)
    cpu = "" if before is None else f"{(redis_seconds(url) - before) / (SECONDS - 2):.1%}"
    asked = sum((results.get(timeout=60) for _ in workers), Counter())
    for worker in workers:
        worker.join()
    return [*(f"{asked[what] / SECONDS:,.0f}" for what in ("calls", *METHODS)), cpu]


def main() -> None:
    logging.disable()
    print(f"{machine()}. This takes about twelve minutes.")
    with stores() as urls:
        cost_of_a_call(urls)
        hosts.report(urls["Redis"])
        for name, url in urls.items():
            head = ["Processes", "Traffic", "Calls", "Polls", "Reads", "Writes", "Redis's CPU"]
            rows = (
                [processes, traffic, *_load(url, traffic, processes)]
                for processes in PROCESSES
                for traffic in TRAFFIC
            )
            table(f"{name}: requests a second, with {BREAKERS} breakers", head, rows)


if __name__ == "__main__":
    main()
