"""How the cost of a call goes with the number of breakers and of threads, and their memory."""

import itertools
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from recloser import Registry

from .report import table
from .timing import Batch, calling, nanoseconds

BREAKERS = (10, 100, 1000, 10_000)
THREADS = (1, 2, 4, 8, 16)


def guarded(breakers: int, registry: Registry | None = None) -> list[Callable[[], object]]:
    registry = registry or Registry()
    return [registry.register(f"breaker {number}")(lambda: None) for number in range(breakers)]


def in_turn(functions: list[Callable[[], object]]) -> Batch:
    turns = itertools.cycle(functions)

    def batch(calls: int) -> None:
        for function in itertools.islice(turns, calls):
            function()

    batch(20 * len(functions))
    return batch


def _on_threads(threads: int) -> Batch:
    batch = calling(guarded(1)[0])

    def spread(calls: int) -> None:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(batch, [calls // threads] * threads))

    return spread


def _ratios(title: str, what: str, batches: dict[int, Batch]) -> None:
    times = nanoseconds({str(n): batch for n, batch in batches.items()}, rounds=11, calls=64_000)
    first = next(iter(times.values()))
    table(title, [what, *times], [["Ratio", *(f"{each / first:.2f}" for each in times.values())]])


def _seconds_to_register(breakers: int) -> float:
    with tempfile.TemporaryDirectory() as directory:
        registry, began = Registry(f"sqlite:///{directory}/store.db"), time.perf_counter()
        guarded(breakers, registry)
        seconds = time.perf_counter() - began
        registry.close()
    return seconds


def report() -> None:
    seconds = [f"{_seconds_to_register(count):.2f}" for count in BREAKERS[2:]]
    table("Registering on SQLite", ["Breakers", *map(str, BREAKERS[2:])], [["Seconds", *seconds]])
    everyone = {count: guarded(count) for count in BREAKERS}
    one = {count: in_turn(functions[:10]) for count, functions in everyone.items()}
    _ratios("Calls to 10 of the breakers", "Breakers", one)
    every = {count: in_turn(functions) for count, functions in everyone.items()}
    _ratios("Calls to every breaker in turn", "Breakers", every)
    _ratios("Calls to one breaker, shared out", "Threads", {n: _on_threads(n) for n in THREADS})

    tracemalloc.start()
    registry = Registry()
    breakers = [registry.register(f"breaker {number}") for number in range(1000)]
    sizes = [tracemalloc.get_traced_memory()[0]]
    for calls in (10, 500):
        for breaker in breakers:
            calling(breaker(lambda: None))(calls)
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    head = ["New", "After 10 calls", "After 510 calls"]
    table("Memory for a breaker", head, [[f"{size / 1000 / 1024:.1f} KiB" for size in sizes]])
