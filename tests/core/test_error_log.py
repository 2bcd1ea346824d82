"""What a value fallback replaces is logged, and its repeats are counted."""

import gc
import logging
import threading
import weakref

import anyio
import pytest

from recloser import CircuitBreaker
from recloser.testing import renew
from tests.core.scenes import PATIENCE, down, eventually, ok, on_threads, run_program, throw

pytestmark = pytest.mark.anyio


@pytest.fixture
def breaker(registry):
    return registry.register("dep", failure_threshold=10_000)


def price():
    return {}["mis" + "spelt"]


async def async_price():
    return price()


def prices():
    yield price()


async def async_prices():
    yield price()


async def use(result):
    if hasattr(result, "__aiter__"):
        return [item async for item in result]
    return list(await result if hasattr(result, "__await__") else result)


def tracebacks(caplog):
    assert {each.name for each in caplog.records if each.exc_info} <= {"recloser.errors"}
    return [each.exc_text for each in caplog.records if each.exc_info]


@pytest.mark.parametrize("fn", [price, async_price, lambda: async_price(), prices, async_prices])
async def test_a_failure_is_logged_from_its_caller_to_its_line(breaker, caplog, fn):
    assert await use(breaker(fn, fallback=lambda: ["spare"])()) == ["spare"]
    [traceback] = tracebacks(caplog)
    assert "in test_a_failure_is_logged" in traceback
    assert "in price\n" in traceback
    assert "KeyError: 'misspelt'" in traceback
    [(level, message)] = ((each.levelname, each.message) for each in caplog.records)
    line = price.__code__.co_firstlineno + 1
    assert level == "ERROR"
    assert message == f"Breaker 'dep' fell back: KeyError at {__file__}:{line} in price"


async def hang():
    await anyio.sleep(PATIENCE)


async def hanging_items():
    yield await hang()


@pytest.mark.parametrize("fn", [hang, hanging_items])
async def test_a_cancelled_call_is_logged_down_to_the_line_that_hung(breaker, caplog, fn):
    breaker.configure(call_timeout=0.01)
    await use(breaker(fn, fallback=list)())
    assert "in hang\n    await anyio.sleep(PATIENCE)" in tracebacks(caplog)[0]
    assert caplog.messages[0].endswith(" in hang")


@pytest.mark.slow
@pytest.mark.parametrize("first", ["", "from gevent import monkey; monkey.patch_all()"])
def test_a_blocking_call_is_logged_down_to_the_line_that_hung_with_no_set_up(first):
    pytest.importorskip("gevent")
    program = f"""
        {first}
        import sys, time, recloser
        sys.stderr = sys.stdout

        @recloser.CircuitBreaker("dep", call_timeout=0.1)(fallback=str)
        def query():
            time.sleep(5)

        for _ in range(3):
            query()
    """
    output = run_program(program)
    assert output.count("Traceback") == 1
    assert 'File "<string>", line 8, in query' in output
    assert output.endswith("at <string>:8 in query (2 more in the last minute)")  # as it exits


def test_a_rejection_is_not_logged(breaker, caplog):
    breaker.force_open()
    caplog.clear()
    assert (breaker(down, fallback=ok)(), caplog.records) == ("ok", [])


def test_each_sort_is_logged_once_a_minute_and_no_repeat_is_lost(breaker, clock, caplog):
    fetch, other = breaker(price, fallback=ok), breaker(down, fallback=ok)
    on_threads(8, lambda: [fetch() for _ in range(50)])
    clock.advance(59)
    other()
    assert (len(caplog.records), len(tracebacks(caplog))) == (2, 2)
    clock.advance(1)
    fetch()
    first, _, count, again = caplog.messages
    assert (count, again) == (f"{first} (399 more in the last minute)", first)


def test_the_last_repeats_are_logged_though_no_call_follows(caplog, clock):
    fetch = CircuitBreaker("dep", clock=clock)(down, fallback=ok)
    fetch()
    clock.advance(59.99)
    fetch()
    eventually(lambda: "(1 more in the last minute)" in caplog.text)


def test_endless_sorts_and_keys_are_bounded(registry, caplog):
    family = registry.family("hosts")
    for number in range(150):
        family[f"host{number}"](throw, fallback=str)(type(f"Error{number}", (Exception,), {})())
    registry.close()
    assert len(tracebacks(caplog)) == 100
    assert caplog.messages[100:] == [
        "Breaker 'hosts' fell back: errors of other sorts (50 more in the last minute)"
    ]


def test_nothing_of_a_failed_call_is_kept(breaker, monkeypatch):
    monkeypatch.setattr(logging.getLogger("recloser.errors"), "handle", id)  # pytest's keep all
    fetch, kept = breaker(lambda _: down(), fallback=id), []
    for _ in range(2):
        fetch(argument := threading.Event())
        kept.append(weakref.ref(argument))
    del argument
    gc.collect()
    assert [each() for each in kept] == [None, None]


def test_a_renewed_registry_logs_afresh(registry, breaker, caplog):
    for _ in range(2):
        breaker(down, fallback=ok)()
        renew(registry)
    assert len(tracebacks(caplog)) == 2


def test_a_broken_log_filter_does_not_cost_the_caller_its_fallback(breaker, monkeypatch):
    monkeypatch.setattr(logging.getLogger("recloser.errors"), "filters", [lambda _: 1 / 0])
    assert breaker(down, fallback=ok)() == "ok"


def test_only_tracebacks_hold_an_errors_text(breaker, caplog):
    caplog.set_level(logging.DEBUG)
    breaker.configure(failure_threshold=2, ignore=throw, fail_if=lambda _: price())
    breaker.on("failure", lambda event: throw(event.error))
    breaker.call(ok)
    for _ in range(2):
        breaker(price, fallback=ok)()
    assert all("misspelt" in each for each in tracebacks(caplog))
    assert "opened" in caplog.text
    assert [each for each in caplog.messages if "misspelt" in each] == []


@pytest.mark.slow
def test_a_running_threads_frames_can_be_read_while_the_collector_lets_it_go_on():
    program = """
        import gc, threading, time
        from recloser._runtime import stacks

        def nest(depth):
            return nest(depth - 1) if depth else time.sleep(0)

        # Its variables lie where the frames of `nest` were, and none of them is a frame.
        exec(f"def other({', '.join(f'x{n}=print' for n in range(200))}): time.sleep(0)")

        def work():
            followers.append(stacks.follow_this_thread())
            while True:
                nest(5)
                other()

        followers = []
        threading.Thread(target=work, daemon=True).start()
        while not followers:
            time.sleep(0.001)
        gc.callbacks.append(lambda *_: time.sleep(0.00001))  # as a finalizer that closes a socket
        gc.set_threshold(1)
        for _ in range(500):
            stacks.as_traceback(followers[0]())
        gc.callbacks.clear()
        print(gc.isenabled())
    """
    assert run_program(program) == "True"
