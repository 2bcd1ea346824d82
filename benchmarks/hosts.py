"""What 200 hosts ask of one Redis, and how long the status then takes to read."""

import logging
import multiprocessing
import random
import time
from collections import Counter
from contextlib import suppress
from multiprocessing.queues import Queue
from multiprocessing.synchronize import Barrier
from statistics import median
from wsgiref.util import setup_testing_defaults

from recloser import BreakerError, Registry
from recloser.wsgi import CircuitBreakerMiddleware

from .report import table
from .store_load import METHODS, count_requests, redis_seconds

# Each host is a registry with its own name, connection and thread.
PROCESSES, HOSTS_IN_EACH, BREAKERS, RATE = 8, 25, 10, 10
SETTLE, SECONDS = 10.0, 8.0
# The number of hosts on which one of the breakers fails every call.
SICK = {"Healthy": 0, "One host is sick": 1, "A dependency is dead": PROCESSES * HOSTS_IN_EACH}


def _registry(url: str, traffic: str, host: str) -> Registry:
    registry = Registry(url, namespace=traffic, host=host)
    for number in range(BREAKERS):
        registry.register(f"breaker {number}")
    return registry


def _dependency(*, fails: bool) -> None:
    if fails:
        raise ConnectionError


def _work(
    url: str, traffic: str, first: int, start: Barrier, results: "Queue[Counter[str]]"
) -> None:
    logging.disable()
    count_requests(asked := Counter())
    hosts = {n: _registry(url, traffic, f"host {n}") for n in range(first, first + HOSTS_IN_EACH)}
    start.wait(60)
    for seconds in (SETTLE, SECONDS):
        asked.clear()
        ends = time.monotonic() + seconds
        while time.monotonic() < ends:
            for host, registry in hosts.items():
                number = random.randrange(BREAKERS)
                with suppress(ConnectionError, BreakerError):
                    fails = number == 0 and host < SICK[traffic]
                    registry[f"breaker {number}"].call(_dependency, fails=fails)
            time.sleep(1 / RATE)
    results.put(asked.copy())


def _measure(url: str, traffic: str) -> list[str]:
    context = multiprocessing.get_context("fork")
    start, results = context.Barrier(PROCESSES), context.Queue()
    processes = [
        context.Process(target=_work, args=(url, traffic, n * HOSTS_IN_EACH, start, results))
        for n in range(PROCESSES)
    ]
    for process in processes:
        process.start()
    app = CircuitBreakerMiddleware(None, reader := _registry(url, traffic, "reader"))
    setup_testing_defaults(environ := {"PATH_INFO": "/_breakers"})
    time.sleep(SETTLE + 1)
    began, before, reads = time.monotonic(), redis_seconds(url), []
    while (now := time.monotonic()) < began + SECONDS - 2:
        app(environ, lambda status, headers: None)
        reads.append(time.monotonic() - now)
        time.sleep(0.5)
    share = (redis_seconds(url) - before) / (time.monotonic() - began)
    hosts = reader["breaker 0"].status()["hosts"]
    asked = sum((results.get(timeout=60) for _ in processes), Counter())
    for process in processes:
        process.join()
    reader.close()
    rates = (f"{asked[method] / SECONDS:,.0f}" for method in METHODS)
    tripped = f"{sum(hosts.values()) - hosts['closed']} of {sum(hosts.values())}"
    return [*rates, f"{share:.0%}", f"{median(reads) * 1000:.0f} ms", tripped]


def report(url: str) -> None:
    head = ["Traffic", "Polls", "Reads", "Writes", "Redis's share of a core", "A status read"]
    rows = ([traffic, *_measure(url, traffic)] for traffic in SICK)
    table(f"{PROCESSES * HOSTS_IN_EACH} hosts: requests a second", [*head, "Not closed on"], rows)
