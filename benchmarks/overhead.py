"""What a call costs through Recloser and through its peers. Exits with 1 if a target is missed."""

import asyncio
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import circuitbreaker
import httpx
import interlock
import nopanic
import pybreaker
import redis
from interlock.integrations.redis import RedisStorage

from harness.servers import serve_redis
from recloser import CircuitBreaker, Registry, Retry
from recloser.clients import guard

from . import scale
from .report import machine, table
from .requests_in_process import BUILDERS, Use
from .timing import awaiting, calling, nanoseconds, overheads

OURS = "Recloser"

# Each with its defaults, but for a wait that outlasts the measurement.
DECORATORS: dict[str, Callable[[], Any]] = {
    OURS: lambda: CircuitBreaker("bench", open_timeout=600),
    "circuitbreaker": lambda: circuitbreaker.circuit(recovery_timeout=600),
    "pybreaker": lambda: pybreaker.CircuitBreaker(reset_timeout=600),
    "nopanic": lambda: nopanic.circuit_breaker(reset_timeout=600),
    "interlock-cb": lambda: interlock.CircuitBreaker(
        name="bench", config=interlock.Config(wait_duration_in_open=600)
    ),
}

UNIT = "interlock-cb"  # whose decorator a call is measured against, as the peer that does as much
CALL_TARGET = 0.75
MIDDLEWARE_TARGETS = {"Starlette": 1.25, "Flask": 1.15}  # for a request that makes no call


class Row(NamedTuple):
    what: str
    times: dict[str, float]
    target: float | None

    @property
    def against(self) -> str:
        return UNIT if UNIT in self.times else next(each for each in self.times if each != OURS)

    @property
    def ratio(self) -> float:
        return self.times[OURS] / self.times[self.against]


def nothing() -> None:
    pass


async def nothing_async() -> None:
    pass


def tripped(decorator: Any) -> Callable[[], None]:
    attempts = []

    @decorator
    def dead() -> None:
        attempts.append(None)
        raise ConnectionError

    calling(dead)(1000)
    if len(attempts) > 100:
        raise RuntimeError(f"{decorator} did not open")
    return dead


def styles() -> Iterator[Row]:
    """The other ways to call, each beside the unit."""
    plain, heard = CircuitBreaker("bench"), CircuitBreaker("bench")
    heard.on("success", lambda event: None)
    limited = CircuitBreaker("bench", max_concurrency=100, slow_call=5, retry=Retry())
    family = Registry().family("bench")

    def in_block() -> None:
        with plain:
            pass

    ways = {
        "breaker.call": lambda: plain.call(nothing),
        "A with block": in_block,
        "With max_concurrency, slow_call and retry": limited(nothing),
        "family[key].call": lambda: family["key"].call(nothing),
        "With a success listener": heard(nothing),
    }
    batches = {what: calling(way) for what, way in ways.items()}
    times = overheads(calling(nothing), batches | {UNIT: calling(DECORATORS[UNIT]()(nothing))})
    for what in ways:
        yield Row(what, {OURS: times[what], UNIT: times[UNIT]}, CALL_TARGET)


def blocking() -> Iterator[Row]:
    """What needs a thread or a client, beside the plainest way to do without Recloser."""

    def on_thread() -> None:
        thread = threading.Thread(target=nothing)
        thread.start()
        thread.join(5)

    timed = CircuitBreaker("bench", call_timeout=5)(nothing)
    batches = {OURS: calling(timed), "a bare thread": calling(on_thread)}
    yield Row("A blocking call with call_timeout", overheads(calling(nothing), batches), None)

    transport = httpx.MockTransport(lambda request: httpx.Response(200))
    with httpx.Client(transport=transport) as bare, httpx.Client(transport=transport) as guarded:
        clients = {OURS: guard(guarded, CircuitBreaker("bench")), "no Recloser": bare}
        gets = {name: calling(partial(each.get, "http://bench/")) for name, each in clients.items()}
        yield Row("A request of a guarded httpx client", nanoseconds(gets), None)


def rows(runner: asyncio.Runner) -> Iterator[Row]:
    bare, bare_async = calling(nothing), awaiting(runner, nothing_async)

    closed = {name: calling(make()(nothing)) for name, make in DECORATORS.items()}
    yield Row("Closed, sync decorator", overheads(bare, closed), CALL_TARGET)

    closed = {
        name: awaiting(runner, make()(nothing_async))
        for name, make in DECORATORS.items()
        if name != "pybreaker"  # which does not await
    }
    yield Row("Closed, async decorator", overheads(bare_async, closed), CALL_TARGET)

    yield from styles()

    rejecting = {name: calling(tripped(make())) for name, make in DECORATORS.items()}
    yield Row("A rejection", overheads(bare, rejecting), None)

    async def with_timeout() -> None:
        async with asyncio.timeout(5):
            await nothing_async()

    timed = {
        OURS: awaiting(runner, CircuitBreaker("bench", call_timeout=5)(nothing_async)),
        "asyncio.timeout": awaiting(runner, with_timeout),
    }
    yield Row("An async call with call_timeout", overheads(bare_async, timed), None)

    yield from blocking()

    for framework, build in BUILDERS.items():
        for use in (each for each in Use if each is not Use.POOLED or framework == "Flask"):
            apps = {OURS: build(runner, use), "no Recloser": build(runner, None)}
            target = MIDDLEWARE_TARGETS[framework] if use is Use.MIDDLEWARE else None
            yield Row(f"A minimal {framework} request{use}", nanoseconds(apps, rounds=61), target)

    with serve_redis() as server, redis.Redis.from_url(server.url) as client:
        registry = Registry(server.url)
        theirs = interlock.CircuitBreaker(name="bench", storage=RedisStorage(client))
        in_redis = pybreaker.CircuitRedisStorage(pybreaker.STATE_CLOSED, client)
        shared = {
            OURS: calling(registry.register("bench")(nothing)),
            "interlock-cb": calling(theirs(nothing)),
            "pybreaker": calling(pybreaker.CircuitBreaker(state_storage=in_redis)(nothing)),
        }
        # Long enough to take in the work of the background threads.
        yield Row("A call with Redis sharing", overheads(bare, shared, rounds=7, seconds=0.7), None)
        registry.close()
        theirs.close()


def main() -> int:
    logging.disable()
    print(machine())
    with asyncio.Runner() as runner:
        measured = list(rows(runner))

    def cells(row: Row) -> list[str]:
        others = ", ".join(f"{name} {row.times[name]:,.0f}" for name in row.times if name != OURS)
        target = "" if row.target is None else f"{row.target}"
        return [row.what, f"{row.times[OURS]:,.0f}", others, f"{row.ratio:.2f}", target]

    head = ["", OURS, "Others", f"Ratio to {UNIT}, or the other", "Target"]
    table("Nanoseconds a call", head, map(cells, measured))
    scale.report()
    missed = [row.what for row in measured if row.target and row.ratio > row.target]
    print("\nMissed: " + "; ".join(missed) if missed else "\nEvery target is met.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
