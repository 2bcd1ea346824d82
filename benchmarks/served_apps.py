"""Sites that time guarded calls inside one of their own requests, for `benchmarks.overhead`.

Each call keeps the processor busy for 0.15 ms and notes how long it really took. What is left of
the time of a batch of calls is what the breaker added.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from statistics import median
from typing import Any

import circuitbreaker
import httpx
import interlock
import nopanic
import pybreaker
from flask import Flask
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from recloser import Registry, Retry
from recloser.clients import guard
from recloser.flask import Recloser
from recloser.starlette import CircuitBreakerMiddleware

WORK = 0.00015  # seconds
CALLS, ROUNDS = 200, 21
BARE = "no breaker"
URL = "http://bench/items/7"

logging.disable()
registry = Registry()
worked = 0.0

# Each has its defaults, but for a wait that outlasts the measurement.
PEERS: dict[str, Callable[[], Any]] = {
    "interlock-cb": lambda: interlock.CircuitBreaker(
        name="bench", config=interlock.Config(wait_duration_in_open=600)
    ),
    "circuitbreaker": lambda: circuitbreaker.circuit(recovery_timeout=600),
    "nopanic": lambda: nopanic.circuit_breaker(reset_timeout=600),
    "pybreaker": lambda: pybreaker.CircuitBreaker(reset_timeout=600),
}


def work() -> None:
    global worked
    began = now = time.perf_counter()
    while now - began < WORK:
        now = time.perf_counter()
    worked += now - began


async def work_async() -> None:
    work()


def respond(_request: httpx.Request) -> httpx.Response:
    work()
    return httpx.Response(200)


class BusyError(Exception):
    """A self-tuned circuit stays open for as long as this asks."""

    headers = {"Retry-After": "60"}  # noqa: RUF012


def rejecting(decorator: Any) -> Callable[[], None]:
    """A call that the decorator rejects."""
    attempts = []

    @decorator
    def dead() -> None:
        attempts.append(None)
        raise BusyError

    def rejected() -> None:
        try:  # noqa: SIM105 (`suppress` would be a good part of the cost)
            dead()
        except Exception:
            pass

    for _ in range(1000):
        rejected()
    if len(attempts) > 100:
        raise RuntimeError(f"{decorator} did not open")
    return rejected


def from_function(call: Callable[[], object]) -> Callable[[], object]:
    return lambda: call()


def blocking_calls() -> dict[str, dict[str, Callable[[], object]]]:
    """In each group, every call is compared with that group's bare one.

    Each is made from a function of its own, since a block has to be.
    """
    plain, family = registry.register("plain"), registry.family("family")
    limited = registry.register("limited", max_concurrency=100, slow_call=5, retry=Retry())
    heard = Registry().register("heard")
    heard.on("success", lambda event: None)

    def in_block() -> None:
        with plain:
            work()

    def fetching(breaker: str | None = None) -> Callable[[], object]:
        client = httpx.Client(transport=httpx.MockTransport(respond))
        client = guard(client, registry.register(breaker)) if breaker else client
        return lambda: client.get(URL)

    return {
        "A call": {
            BARE: from_function(work),
            "A decorator": from_function(plain(work)),
            "breaker.call": lambda: plain.call(work),
            "A with block": in_block,
            "family[key].call": lambda: family["key"].call(work),
            "With max_concurrency, slow_call and retry": from_function(limited(work)),
            "With a success listener": from_function(heard(work)),
            **{name: from_function(make()(work)) for name, make in PEERS.items()},
        },
        "A rejection": {
            BARE: lambda: None,
            "A rejection": rejecting(registry.register("dead")),
            **{f"{name}'s rejection": rejecting(make()) for name, make in PEERS.items()},
        },
        "A mock": {
            BARE: fetching(),
            "A request of a guarded httpx client": fetching("mock"),
            "A decorator around such a request": registry.register("around")(fetching()),
            "interlock-cb around such a request": PEERS["interlock-cb"]()(fetching()),
        },
    }


def async_calls() -> dict[str, dict[str, Callable[[], Awaitable[object]]]]:
    plain, family = registry.register("plain"), registry.family("family")
    limited = registry.register("limited", max_concurrency=100, slow_call=5, retry=Retry())
    heard = Registry().register("heard")
    heard.on("success", lambda event: None)

    async def in_block() -> None:
        async with plain:
            work()

    def fetching(breaker: str | None = None) -> Callable[[], Awaitable[object]]:
        client = httpx.AsyncClient(transport=httpx.MockTransport(respond))
        client = guard(client, registry.register(breaker)) if breaker else client

        async def fetch() -> object:
            return await client.get(URL)

        return fetch

    awaiting = {name: make for name, make in PEERS.items() if name != "pybreaker"}
    return {
        "A call": {
            BARE: work_async,
            "A decorator": plain(work_async),
            "breaker.call": partial(plain.call, work_async),
            "A with block": in_block,
            "family[key].call": lambda: family["key"].call(work_async),
            "With max_concurrency, slow_call and retry": limited(work_async),
            "With a success listener": heard(work_async),
            **{name: make()(work_async) for name, make in awaiting.items()},
        },
        "A mock": {
            BARE: fetching(),
            "A request of a guarded httpx client": fetching("mock"),
            "A decorator around such a request": registry.register("around")(fetching()),
            "interlock-cb around such a request": PEERS["interlock-cb"]()(fetching()),
        },
    }


class Stopwatch:
    """Collects the seconds that each contender's batches took, apart from their work."""

    def __init__(self) -> None:
        self._times: dict[tuple[str, str], list[float]] = {}

    def start(self) -> None:
        self._began = time.perf_counter() - worked

    def stop(self, group: str, name: str) -> None:
        self._times.setdefault((group, name), []).append(time.perf_counter() - worked - self._began)

    def added(self) -> dict[str, float]:
        """The nanoseconds that each adds to a call."""
        times = {key: median(each) / CALLS * 1e9 for key, each in self._times.items()}
        return {name: took - times[group, BARE] for (group, name), took in times.items()}


def time_blocking_calls() -> dict[str, float]:
    groups, stopwatch = blocking_calls(), Stopwatch()
    for _ in range(ROUNDS):
        for group, calls in groups.items():
            for name, call in calls.items():
                stopwatch.start()
                for _ in range(CALLS):
                    call()
                stopwatch.stop(group, name)
    return stopwatch.added()


async def time_async_calls(_request: object) -> JSONResponse:
    groups, stopwatch = async_calls(), Stopwatch()
    for _ in range(ROUNDS):
        for group, calls in groups.items():
            for name, call in calls.items():
                stopwatch.start()
                for _ in range(CALLS):
                    await call()
                stopwatch.stop(group, name)
                await asyncio.sleep(0)
    return JSONResponse(stopwatch.added())


flask = Flask(__name__)
flask.json.sort_keys = False
flask.add_url_rule("/blocking", view_func=time_blocking_calls)
Recloser(registry, app=flask)

starlette = Starlette(
    routes=[
        Route("/blocking", lambda _request: JSONResponse(time_blocking_calls())),
        Route("/async", time_async_calls),
    ]
)
starlette.add_middleware(CircuitBreakerMiddleware, registry=registry)
