"""Calls that are broken into at any moment, and what they leave behind."""

import gc
import signal
import weakref
from contextlib import suppress

import pytest

from recloser import BreakerError, Retry
from recloser.testing import skip_retry_waits
from tests.core.scenes import (
    ASYNC_FUNCTIONS,
    FUNCTIONS,
    fail,
    run_program,
    through,
)

SIGNALLED = """
import gc, logging, random, signal, sys, threading
from recloser import BreakerError, Registry, Retry
from tests.core import scenes

logging.disable()
sys.unraisablehook = lambda report: None  # a signal can land in a finaliser too

class TimeLimit(Exception):
    pass

def interrupt(*_):
    signalled.append(None)
    raise TimeLimit

# A function, because on Python 3.13 a `try` does not cover the jump back of a `while` in it.
def call_until_signalled():
    while not signalled:
        for work in (scenes.ok, scenes.ok, scenes.ok, scenes.down):
            try:
                scenes.{style}(breaker, work)
            except (scenes.DownError, BreakerError):
                pass

signal.signal(signal.SIGALRM, interrupt)
random.seed(1)
for settings in ({{}}, {{"max_concurrency": 2}}, {{"max_concurrency": 2, "retry": Retry(1)}}):
    breaker = Registry().register("dep", failure_threshold=10**9, **settings)
    for _ in range(500):
        signalled = []
        try:
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 3e-4))
            call_until_signalled()
        except TimeLimit:
            pass
    gc.collect()
    breaker.configure(max_concurrency=2)
    # Another thread gets the lock and a place, and this one is inside no call.
    first = []
    thread = threading.Thread(target=lambda: first.append(scenes.Call(breaker)), daemon=True)
    thread.start()
    thread.join(10)
    second = scenes.Call(breaker)
    print(len(first), type(scenes.rejection(breaker)).__name__, end=" ")
"""


# A handler runs as a Python function begins, or as one in C returns.
AT_EACH_STEP = """
import itertools, logging, sys
from recloser import Registry
from tests.core import scenes

logging.disable()
sys.unraisablehook = lambda report: None

class TimeLimit(BaseException):
    pass

def interrupt(_frame, event, _argument):
    if event in ("call", "c_return") and next(steps) == at:
        raise TimeLimit

breaker = Registry("sqlite://{file}").register("dep", failure_threshold=2)
for at in itertools.count():
    breaker.reset()
    steps = itertools.count()
    try:
        sys.setprofile(interrupt)
        for _ in range(2):
            try:
                breaker.call(scenes.down)
            except scenes.DownError:
                pass
        sys.setprofile(None)
        if next(steps) <= at:
            break
    except TimeLimit:
        breaker.reset()
        scenes.fail(breaker, 2)
        assert breaker.state == "open", at
print(at > 100)
"""


@pytest.mark.slow
def test_wherever_a_shared_trip_is_broken_into_later_calls_go_on(tmp_path):
    assert run_program(AT_EACH_STEP.format(file=tmp_path / "store.db")).split() == ["True"]


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs timers")
@pytest.mark.parametrize("style", ["function", "call", "block", "generator"])
@pytest.mark.slow
def test_a_signal_handler_that_raises_takes_neither_the_lock_nor_a_place(style):
    assert run_program(SIGNALLED.format(style=style)).split() == ["1", "BulkheadFullError"] * 3


def test_callers_killed_as_their_timed_call_starts_stay_within_the_bulkhead():
    pytest.importorskip("gevent")
    output = run_program("""
        from gevent import monkey; monkey.patch_all()
        import gevent
        from recloser import CircuitBreaker

        running = []

        @CircuitBreaker("dep", call_timeout=60, max_concurrency=2)(fallback=lambda: None)
        def hang():
            running.append(None)
            gevent.sleep(60)

        for turn in range(100):
            caller = gevent.spawn(hang)
            for _ in range(1 + turn % 3):
                gevent.sleep(0)
            caller.kill()
        gevent.sleep(0.01)
        print(len(running))
    """)
    assert output == "2"


def test_a_timed_call_makes_no_greenlet_where_gevent_is_only_imported():
    pytest.importorskip("gevent")
    output = run_program("""
        import gevent.monkey
        from greenlet._greenlet import get_total_main_greenlets
        from recloser import CircuitBreaker

        before = get_total_main_greenlets()
        print(CircuitBreaker("dep", call_timeout=60).call(get_total_main_greenlets) - before)
    """)
    assert output == "0"


def test_calls_are_counted_that_end_while_a_greenlet_sleeps_under_the_lock():
    """The breaker is older than gevent's patches, and a finalizer may sleep wherever it runs."""
    pytest.importorskip("gevent")
    output = run_program("""
        from recloser import CircuitBreaker
        from recloser._breaker import gate_of

        breaker = CircuitBreaker("dep")
        from gevent import monkey; monkey.patch_all()
        import gevent

        callers = [gevent.spawn(breaker.call, int) for _ in range(5)]
        gate_of(breaker).lock.run(gevent.joinall, callers)
        print(breaker.status()["calls"]["success"])
    """)
    assert output == "5"


def test_generators_that_are_dropped_in_cycles_do_not_crash_python():
    output = run_program("""
        import gc, random
        from recloser import CircuitBreaker

        breaker = CircuitBreaker("dep")

        @breaker
        def rows():
            yield from (1, 2)

        random.seed(0)
        for _ in range(10_000):
            cycle = [rows()]
            next(cycle[0])
            cycle.append(cycle)
            for _ in range(random.randrange(4)):
                breaker.call(int)
                (garbage := []).append(garbage)
        del cycle
        gc.collect()
        print(breaker.status()["in_flight"])
    """)
    assert output == "0"


class Interruption(BaseException):
    pass


@pytest.mark.anyio
@pytest.mark.parametrize("style", FUNCTIONS + ASYNC_FUNCTIONS)
async def test_an_interruption_is_never_retried(registry, style):
    breaker, attempts = registry.register("dep", fail_on=Interruption, retry=Retry(3)), []

    def work():
        attempts.append(None)
        raise Interruption

    with skip_retry_waits(breaker), pytest.raises(Interruption):
        await through(style, breaker, work)
    assert len(attempts) == 1


@pytest.mark.parametrize("why", ["open", "forced", "full", "heard"])
@pytest.mark.parametrize("keyed", [False, True], ids=["breaker", "key"])
def test_a_rejection_frees_its_callers_locals_at_once(registry, why, keyed):
    made = (registry.family if keyed else registry.register)("dep", max_concurrency=1)
    breaker = made["key"] if keyed else made
    rows = breaker(lambda: (yield))()
    if why == "full":
        next(rows)
    elif why == "forced":
        made.force_open()
    else:
        fail(breaker, 5)
    if why == "heard":
        made.on("reject", id)

    def handle(request):
        with suppress(BreakerError):
            breaker.call(pytest.fail)
        return weakref.ref(request)

    gc.disable()
    try:
        assert [handle(set())() for _ in range(2)] == [None, None]
    finally:
        gc.enable()
