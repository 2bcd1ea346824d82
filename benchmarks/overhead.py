"""What Recloser costs a call and a request. Exits with 1 if a target is missed."""

import asyncio
import logging
import sys
import threading
from collections.abc import Iterator
from typing import NamedTuple

import interlock
import pybreaker
import redis
from interlock.integrations.redis import RedisStorage

from harness.servers import serve_redis
from recloser import CircuitBreaker, Registry

from . import scale, served
from .report import machine, table
from .requests_in_process import BUILDERS, Use
from .timing import awaiting, calling, nanoseconds, overheads

OURS = "Recloser"
MIDDLEWARE_TARGETS = {"Starlette": 1.25, "Flask": 1.15}  # for a request that makes no call


class Row(NamedTuple):
    """Recloser's time comes first, and is compared with the next."""

    what: str
    times: dict[str, float]
    target: float | None = None

    @property
    def ratio(self) -> float:
        ours, theirs, *_ = self.times.values()
        return ours / theirs


def nothing() -> None:
    pass


async def nothing_async() -> None:
    pass


def requests(runner: asyncio.Runner) -> Iterator[Row]:
    for framework, build in BUILDERS.items():
        for use in (each for each in Use if each is not Use.POOLED or framework == "Flask"):
            apps = {OURS: build(runner, use), "no Recloser": build(runner, None)}
            target = MIDDLEWARE_TARGETS[framework] if use is Use.MIDDLEWARE else None
            yield Row(f"A minimal {framework} request{use}", nanoseconds(apps, rounds=61), target)


def timeouts(runner: asyncio.Runner) -> Iterator[Row]:
    """Each beside the plainest way to have a timeout without Recloser."""

    async def with_timeout() -> None:
        async with asyncio.timeout(5):
            await nothing_async()

    def on_thread() -> None:
        thread = threading.Thread(target=nothing)
        thread.start()
        thread.join(5)

    timed = CircuitBreaker("bench", call_timeout=5)
    batches = {
        OURS: awaiting(runner, timed(nothing_async)),
        "asyncio.timeout": awaiting(runner, with_timeout),
    }
    yield Row(
        "An async call with call_timeout", overheads(awaiting(runner, nothing_async), batches)
    )
    batches = {OURS: calling(timed(nothing)), "a bare thread": calling(on_thread)}
    yield Row("A blocking call with call_timeout", overheads(calling(nothing), batches))


def with_redis() -> Row:
    with serve_redis() as server, redis.Redis.from_url(server.url) as client:
        registry = Registry(server.url)
        theirs = interlock.CircuitBreaker(name="bench", storage=RedisStorage(client))
        in_redis = pybreaker.CircuitRedisStorage(pybreaker.STATE_CLOSED, client)
        shared = {
            OURS: calling(registry.register("bench")(nothing)),
            "interlock-cb": calling(theirs(nothing)),
            "pybreaker": calling(pybreaker.CircuitBreaker(state_storage=in_redis)(nothing)),
        }
        # The rounds are long enough to take in the work of the background threads.
        times = overheads(calling(nothing), shared, rounds=7, seconds=0.7)
        registry.close()
        theirs.close()
    return Row("A call with Redis sharing", times)


def cells(row: Row) -> list[str]:
    ours, *others = (f"{name} {each / 1000:.1f}" for name, each in row.times.items())
    target = str(row.target or "")
    return [row.what, ours.removeprefix(f"{OURS} "), ", ".join(others), f"{row.ratio:.2f}", target]


def main() -> int:
    logging.disable()
    print(machine())
    missed = served.report()
    with asyncio.Runner() as runner:
        rows = [*requests(runner), *timeouts(runner), with_redis()]
    table("Microseconds, with no server", ["", OURS, "Others", "Ratio", "Target"], map(cells, rows))
    scale.report()
    missed += [row.what for row in rows if row.target and row.ratio > row.target]
    print("\nMissed: " + "; ".join(missed) if missed else "\nEvery target is met.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
