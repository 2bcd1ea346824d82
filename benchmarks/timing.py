"""Timing calls against each other, interleaved, so that the machine's moods fall on all alike."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from statistics import median

# Makes this many calls.
Batch = Callable[[int], object]


def calling(fn: Callable[[], object]) -> Batch:
    def batch(calls: int) -> None:
        for _ in range(calls):
            try:  # noqa: SIM105 - `suppress` would cost more than the call
                fn()
            except Exception:
                pass

    return batch


def awaiting(runner: asyncio.Runner, fn: Callable[[], Awaitable[object]]) -> Batch:
    async def batch(calls: int) -> None:
        for _ in range(calls // 100):
            for _ in range(100):
                await fn()
            await asyncio.sleep(0)  # so that the loop clears away cancelled timers, as in a server

    return lambda calls: runner.run(batch(calls))


def nanoseconds(
    batches: Mapping[str, Batch], *, rounds: int = 21, seconds: float = 0.03, calls: int = 0
) -> dict[str, float]:
    """The median time of a call, over rounds of so many `calls`, or else of about `seconds`."""

    def each_call(batch: Batch, calls: int) -> float:
        began = time.perf_counter()
        batch(calls)
        return (time.perf_counter() - began) / calls

    sizes = {}
    for name, batch in batches.items():
        batch(100)
        sizes[name] = calls or 100 * max(1, round(seconds / each_call(batch, 500) / 100))
    times: dict[str, list[float]] = {name: [] for name in batches}
    for _ in range(rounds):
        for name, batch in batches.items():
            times[name].append(each_call(batch, sizes[name]))
    return {name: median(each) * 1e9 for name, each in times.items()}


def overheads(bare: Batch, batches: Mapping[str, Batch], **options: float) -> dict[str, float]:
    """The nanoseconds that each batch's call takes over the bare one."""
    times = nanoseconds({"": bare, **batches}, **options)
    return {name: times[name] - times[""] for name in batches}
