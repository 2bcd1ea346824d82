import contextvars
import os
import sys
import threading
import time
from contextlib import suppress

import anyio
import pytest

from recloser import BreakerError, BulkheadFullError, CircuitOpenError, Registry
from tests.core.scenes import (
    ASYNC_STYLES,
    PATIENCE,
    SYNC_STYLES,
    Call,
    DownError,
    block,
    calls,
    down,
    fail,
    function,
    ok,
    on_threads,
    rejection,
    run_program,
    succeed,
)


@pytest.fixture
def eager_switching():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


@pytest.mark.parametrize("style", SYNC_STYLES)
def test_twenty_threads_are_inside_at_once(registry, style):
    breaker, inside = registry.register("dep"), threading.Barrier(20, timeout=PATIENCE)
    assert set(on_threads(20, lambda: style(breaker, inside.wait))) == set(range(20))
    assert calls(registry) == {"success": 20}


def test_twenty_threads_are_inside_a_listener_or_a_predicate_at_once(registry):
    inside, passed = threading.Barrier(20, timeout=PATIENCE), []
    breaker = registry.register("dep", fail_if=lambda result: passed.append(inside.wait()))
    breaker.on("success", lambda event: passed.append(inside.wait()))
    on_threads(20, breaker(ok))
    assert len(passed) == 40


@pytest.mark.usefixtures("eager_switching")
@pytest.mark.parametrize("style", [function, block])
def test_of_fifty_threads_that_arrive_as_the_wait_ends_one_gets_through(registry, clock, style):
    breaker = registry.register("dep", failure_threshold=1, open_timeout=10)
    fail(breaker)
    clock.advance(10)
    start, decided = (threading.Barrier(50, timeout=PATIENCE) for _ in range(2))

    def arrive():
        start.wait()
        try:
            style(breaker, decided.wait)
        except CircuitOpenError:
            decided.wait()

    assert on_threads(50, arrive) == [None] * 50
    assert calls(registry) == {"failure": 1, "success": 1, "rejected": 49}


@pytest.mark.anyio
@pytest.mark.parametrize("style", ASYNC_STYLES)
async def test_of_fifty_tasks_that_arrive_as_the_wait_ends_one_gets_through(registry, clock, style):
    breaker, answer = registry.register("dep", failure_threshold=1, open_timeout=10), anyio.Event()
    fail(breaker)
    clock.advance(10)

    async def arrive():
        with suppress(CircuitOpenError):
            await style(breaker, answer.wait)

    async with anyio.create_task_group() as tasks:
        for _ in range(50):
            tasks.start_soon(arrive)
        await anyio.wait_all_tasks_blocked()
        assert calls(registry) == {"failure": 1, "rejected": 49}
        answer.set()
    assert calls(registry)["success"] == 1


@pytest.mark.usefixtures("eager_switching")
@pytest.mark.parametrize("limits", [{}, {"max_concurrency": 3, "slow_call": 600}], ids=len)
def test_counts_are_exact_while_threads_flap_it_and_read_it(limits):
    registry = Registry()
    breaker = registry.register("dep", failure_threshold=3, open_timeout=0.0002, **limits)
    works = [breaker(ok)] * 20 + [breaker(down)] * 4

    def run():
        seen = {"success": 0, "failure": 0, "rejected": 0}
        for turn in range(2400):
            try:
                works[turn % len(works)]()
                seen["success"] += 1
            except DownError:
                seen["failure"] += 1
            except BreakerError:
                seen["rejected"] += 1
            if turn % 600 == 0:
                calls(registry)
        return seen

    results = on_threads(8, run)
    assert calls(registry) == {kind: sum(seen[kind] for seen in results) for kind in results[0]}


@pytest.mark.usefixtures("eager_switching")
def test_no_healthy_call_is_lost_between_threads(registry):
    guarded = registry.register("dep")(ok)
    on_threads(8, lambda: [guarded() for _ in range(10_000)])
    assert calls(registry) == {"success": 80_000}


def test_a_full_bulkhead_rejects_at_once_and_trips_nothing(registry):
    breaker = registry.register("dep", max_concurrency=2, failure_threshold=1)
    first, second = Call(breaker), Call(breaker)
    assert {type(rejection(breaker)) for _ in range(5)} == {BulkheadFullError}
    first.succeed()
    succeed(breaker)
    second.succeed()
    assert (breaker.state, calls(registry)) == ("closed", {"success": 3, "rejected": 5})


@pytest.mark.anyio
async def test_threads_and_tasks_share_one_bulkhead(registry):
    breaker = registry.register("dep", max_concurrency=2)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(breaker(anyio.sleep_forever))
        await anyio.wait_all_tasks_blocked()
        [[third]] = on_threads(1, breaker(lambda: on_threads(1, unrelated(breaker(ok)))))
        tasks.cancel_scope.cancel()
    assert isinstance(third, BulkheadFullError)


def unrelated(work):
    """Threads inherit their starter's context on some builds of Python."""
    return lambda: contextvars.Context().run(work)


@pytest.mark.usefixtures("eager_switching")
def test_the_bulkhead_is_never_overfull(registry):
    breaker, inside, most = registry.register("dep", max_concurrency=3), [], set()

    @breaker(fallback=ok)
    def work():
        inside.append(None)
        time.sleep(0)
        most.add(len(inside))
        inside.pop()

    on_threads(8, lambda: [work() for _ in range(300)])
    assert max(most) <= 3


def test_a_probe_turned_away_by_the_bulkhead_takes_no_slot(registry, clock):
    breaker = registry.register("dep", failure_threshold=1, open_timeout=10, max_concurrency=2)
    old = Call(breaker)
    fail(breaker)
    breaker.configure(max_concurrency=1)
    clock.advance(10)
    assert isinstance(rejection(breaker), BulkheadFullError)
    old.succeed()
    succeed(breaker)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_keeps_the_state_and_none_of_the_parents_locks_or_slots():
    output = run_program("""
        import logging, os, signal, threading, time, warnings
        from recloser import Registry

        logging.disable()
        warnings.simplefilter("ignore", DeprecationWarning)
        stuck, go_on = threading.Event(), threading.Event()

        def clock():
            if threading.current_thread().name == "reader":
                stuck.set()
                go_on.wait()
            return time.monotonic()

        registry = Registry(clock=clock)
        busy = registry.register("busy", max_concurrency=1, call_timeout=60)
        forced = registry.register("forced")
        forced.force_open()
        rows = busy(lambda: (yield))()
        next(rows)
        threading.Thread(target=lambda: busy.state, name="reader").start()
        stuck.wait()
        if os.fork() == 0:
            signal.alarm(30)
            print(busy.call(str, "ok"), forced.state, flush=True)
            os._exit(0)
        go_on.set()
        os.wait()
    """)
    assert output == "ok open"
