import asyncio
import contextvars
import gc
import threading
import time
from contextlib import suppress

import anyio
import flask
import pytest

from recloser import BulkheadFullError, CallTimeoutError, CircuitBreaker, CircuitOpenError, Registry
from tests.core.scenes import (
    ASYNC_STYLES,
    FUNCTIONS,
    PATIENCE,
    SYNC_STYLES,
    Call,
    DownError,
    block,
    calls,
    eventually,
    fail,
    generator,
    ok,
    on_threads,
    rejection,
    returned_awaitable,
    run_program,
    status,
    succeed,
    through,
    throw,
)

pytestmark = pytest.mark.anyio


@pytest.fixture
def hang():
    release = threading.Event()
    yield release
    release.set()


@pytest.mark.parametrize("style", FUNCTIONS)
def test_the_caller_of_a_blocking_call_is_freed(registry, hang, style):
    breaker = registry.register("dep", call_timeout=0.01, failure_threshold=1, fail_on=KeyError)
    with pytest.raises(CallTimeoutError, match=r"'dep' timed out after 0\.01 s"):
        style(breaker, hang.wait)
    assert (breaker.state, calls(registry)) == ("open", {"failure": 1})


@pytest.mark.parametrize("style", [each for each in ASYNC_STYLES if each is not returned_awaitable])
async def test_an_async_call_is_cancelled(registry, style):
    breaker, ended = registry.register("dep", call_timeout=0.02), []

    async def work():
        try:
            await anyio.sleep_forever()
        finally:
            ended.append(True)

    with pytest.raises(CallTimeoutError):
        await style(breaker, work)
    await anyio.sleep(0)
    assert (ended, calls(registry)) == ([True], {"failure": 1})


async def test_a_returned_awaitable_times_out(registry):
    with pytest.raises(CallTimeoutError):
        await returned_awaitable(registry.register("dep", call_timeout=0.1), anyio.sleep_forever)
    assert calls(registry) == {"failure": 1}


async def test_a_deadline_ends_with_its_call(registry):
    async with registry.register("dep", call_timeout=0.01):
        pass
    await anyio.sleep(0.03)
    assert calls(registry) == {"success": 1}


async def test_overlapping_calls_each_get_their_whole_time():
    breaker, lasted = CircuitBreaker("dep", call_timeout=0.05), []

    async def hang():
        began = anyio.current_time()
        with pytest.raises(CallTimeoutError):
            await breaker.call(anyio.sleep_forever)
        lasted.append(anyio.current_time() - began)

    async with anyio.create_task_group() as tasks:
        for _ in range(3):
            tasks.start_soon(hang)
            await anyio.sleep(0.02)
    assert min(lasted) >= 0.045


async def test_an_async_generators_limit_is_on_each_wait_for_an_item():
    @CircuitBreaker("dep", call_timeout=0.25)
    async def drip():
        for number in range(30):
            yield await anyio.sleep(0.01) or number
        await anyio.sleep_forever()

    items = drip()
    assert [await anext(items) for _ in range(30)] == list(range(30))
    with anyio.fail_after(PATIENCE), pytest.raises(CallTimeoutError):
        await anext(items)


@pytest.mark.parametrize("ending", [ok, lambda: throw(DownError)], ids=["returns", "raises"])
async def test_a_call_that_swallows_its_cancellation_still_times_out(registry, ending):
    @registry.register("dep", call_timeout=0.01)
    async def stubborn():
        with suppress(anyio.get_cancelled_exc_class()):
            await anyio.sleep_forever()
        return ending()

    with pytest.raises(CallTimeoutError):
        await stubborn()
    assert calls(registry) == {"failure": 1}


@pytest.mark.parametrize(
    ("outer", "inner", "expired", "other", "counted"),
    [(0.01, 60, "outer", "inner", "ignored"), (60, 0.01, "inner", "outer", "failure")],
)
async def test_of_nested_deadlines_the_first_names_the_error(
    registry, outer, inner, expired, other, counted
):
    with pytest.raises(CallTimeoutError, match=expired):
        async with registry.register("outer", call_timeout=outer):
            await registry.register("inner", call_timeout=inner).call(anyio.sleep_forever)
    assert (calls(registry, expired), calls(registry, other)) == ({"failure": 1}, {counted: 1})


async def test_nested_calls_through_one_breaker_time_out_once(registry):
    breaker = registry.register("dep", call_timeout=0.01)
    with pytest.raises(CallTimeoutError):
        await breaker.call(breaker(anyio.sleep_forever))
    await anyio.sleep(0)
    assert calls(registry) == {"failure": 1}


def test_the_callers_own_cancellation_outranks_the_timeout():
    @CircuitBreaker("dep", call_timeout=0.01)
    async def work():
        try:
            await asyncio.sleep(PATIENCE)
        finally:
            asyncio.current_task().cancel()

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(work())


@pytest.mark.parametrize("style", SYNC_STYLES + ASYNC_STYLES)
async def test_the_dependencys_own_timeout_error_is_raised_as_it_is(registry, style):
    breaker, own = registry.register("dep", call_timeout=60), TimeoutError()
    with pytest.raises(TimeoutError) as caught:
        await through(style, breaker, lambda: throw(own))
    assert caught.value is own


def test_a_blocking_call_reads_flasks_request_and_g():
    @CircuitBreaker("dep", call_timeout=60)
    def read():
        return flask.request.path, flask.g.user

    with flask.Flask(__name__).test_request_context("/cart"):
        flask.g.user = "ada"
        assert read() == ("/cart", "ada")


def test_a_blocking_call_gets_a_copy_of_the_context():
    trace = contextvars.ContextVar("trace")
    trace.set("caller")
    assert CircuitBreaker("dep", call_timeout=60).call(trace.set, "call").old_value == "caller"
    assert trace.get() == "caller"


def test_with_no_call_timeout_a_call_stays_on_its_thread():
    breaker = CircuitBreaker("dep", slow_call=60, max_concurrency=1)
    assert breaker.call(threading.current_thread) is threading.current_thread()


@pytest.mark.parametrize("callers", [16, 100])
def test_healthy_blocking_calls_wait_in_no_queue(registry, callers):
    breaker = registry.register("dep", call_timeout=PATIENCE)
    on_threads(callers, breaker(threading.Barrier(callers, timeout=PATIENCE).wait))
    assert calls(registry) == {"success": callers}


def test_threads_stay_bounded_when_calls_hang_for_good_and_the_process_exits():
    output = run_program("""
        import collections, threading
        from recloser import BreakerError, CircuitBreaker

        breaker = CircuitBreaker("dep", call_timeout=0.001, failure_threshold=1000)
        errors = collections.Counter()
        for _ in range(300):
            try:
                breaker.call(threading.Event().wait)
            except BreakerError as error:
                errors[type(error).__name__] += 1
        print(threading.active_count() - 1, dict(errors))
    """)
    assert output == "64 {'CallTimeoutError': 64, 'BulkheadFullError': 236}"


def test_an_abandoned_call_keeps_its_bulkhead_slot_until_it_ends(registry, hang):
    breaker = registry.register("dep", call_timeout=0.01, max_concurrency=1)
    with pytest.raises(CallTimeoutError):
        breaker.call(hang.wait)
    breaker.configure(call_timeout=None)
    assert isinstance(rejection(breaker), BulkheadFullError)
    hang.set()
    eventually(breaker(ok, fallback=lambda: None))
    assert (calls(registry)["failure"], calls(registry)["success"]) == (1, 1)


def test_the_slot_of_a_blocked_probe_expires_after_call_timeout(registry, clock, hang):
    breaker = registry.register("dep", failure_threshold=1, open_timeout=10, call_timeout=600)
    fail(breaker)
    clock.advance(10)
    began = threading.Event()
    probe = threading.Thread(target=breaker(lambda: began.set() or hang.wait()))
    probe.start()
    assert began.wait(PATIENCE)
    clock.advance(599)
    assert isinstance(rejection(breaker), CircuitOpenError)
    clock.advance(1)
    succeed(breaker)
    hang.set()
    probe.join()
    assert breaker.state == "closed"


@pytest.mark.parametrize("style", [block, generator])
def test_code_that_cannot_be_interrupted_runs_late_instead(registry, clock, style):
    breaker = registry.register("dep", call_timeout=0.001, failure_threshold=1)

    def slow():
        time.sleep(0.005)
        clock.advance(0.005)
        return breaker.state

    assert style(breaker, slow) == "open"
    assert calls(registry) == {"failure": 1}


def test_a_block_that_hangs_opens_it_though_nobody_looks(registry, clock):
    breaker = registry.register("dep", call_timeout=1, failure_threshold=1, open_timeout=10)
    succeed(breaker, 2)
    with breaker:
        clock.advance(1)
        assert isinstance(contextvars.Context().run(rejection, breaker), CircuitOpenError)


# slow_call


@pytest.mark.parametrize("style", SYNC_STYLES + ASYNC_STYLES)
async def test_a_slow_call_is_left_to_finish_and_counts_once(registry, clock, style):
    breaker = registry.register("dep", slow_call=2)
    assert await through(style, breaker, lambda: clock.advance(1.9) or "quick") == "quick"
    assert await through(style, breaker, lambda: clock.advance(2.1) or "late") == "late"
    assert calls(registry) == {"success": 1, "failure": 1}
    assert status(registry)["last_error"] == "SlowCall"


@pytest.mark.parametrize("error", [DownError(), asyncio.CancelledError()], ids=repr)
def test_hung_calls_open_it_while_they_hang_however_they_end(registry, clock, error):
    breaker = registry.register("dep", slow_call=2, failure_threshold=3, open_timeout=10)
    hung = [Call(breaker) for _ in range(3)]
    clock.advance(5)
    assert rejection(breaker).retry_after == 7
    for call in hung:
        call.fail(error)
    assert calls(registry) == {"failure": 3, "rejected": 1}


def test_a_late_call_that_is_cancelled_before_anyone_looks_still_counts(registry, clock):
    call = Call(registry.register("dep", slow_call=2))
    clock.advance(2)
    call.fail(asyncio.CancelledError())
    assert calls(registry) == {"failure": 1}


def test_a_late_call_keeps_its_bulkhead_slot(registry, clock):
    breaker = registry.register("dep", slow_call=2, max_concurrency=1)
    call = Call(breaker)
    clock.advance(3)
    assert isinstance(rejection(breaker), BulkheadFullError)
    call.succeed()
    succeed(breaker)


def test_a_late_probe_reopens_it(registry, clock):
    breaker = registry.register("dep", slow_call=2, failure_threshold=1, open_timeout=10)
    fail(breaker)
    clock.advance(10)
    probe = Call(breaker)
    clock.advance(2)
    probe.succeed()
    assert rejection(breaker).retry_after == 10


def test_a_call_that_outlasts_its_cancellation_counts_while_it_still_runs():
    breaker, release = (
        CircuitBreaker("a", call_timeout=0.05, failure_threshold=1),
        threading.Event(),
    )

    @breaker
    async def stubborn():
        await anyio.to_thread.run_sync(release.wait, PATIENCE)

    async def main():
        call = asyncio.create_task(stubborn())
        with anyio.fail_after(PATIENCE / 2):
            while breaker.state == "closed":
                await asyncio.sleep(0.01)
        release.set()
        with pytest.raises(CallTimeoutError):
            await call

    asyncio.run(main())
    assert breaker.state != "closed"


@pytest.mark.slow
def test_a_familys_abandoned_threads_are_bounded_over_all_its_keys(hang, registry):
    family = registry.family("hosts", max_keys=10, call_timeout=0.001)
    key = 0
    while family.status()["in_flight"] < 512:  # A thread that starts too late is not left behind.
        with pytest.raises(CallTimeoutError):
            family[key := key + 1].call(hang.wait, PATIENCE)
    with pytest.raises(BulkheadFullError):
        family["one more"].call(hang.wait, PATIENCE)


@pytest.mark.usefixtures("undisturbed")
@pytest.mark.slow
def test_keys_that_hang_do_not_shut_out_a_healthy_one(hang, registry):
    family = registry.family("hosts", call_timeout=0.001)
    for key in range(103):
        for _ in range(5):
            family[key](hang.wait, fallback=ok)()
    family.configure(call_timeout=PATIENCE)
    succeed(family["healthy"])


@pytest.fixture
def undisturbed():
    """No ending threads or collections, which can stall the loop until a probe's lease expires."""
    for thread in threading.enumerate():
        if thread.name == "recloser-call":
            thread.join(PATIENCE)
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("undisturbed")
def test_no_second_probe_slips_in_as_the_first_times_out():
    breaker = CircuitBreaker("a", failure_threshold=1, call_timeout=0.05, open_timeout=0.01)
    running, most = set(), []

    @breaker(fallback=lambda: None)
    async def hang():
        running.add(task := asyncio.current_task())
        most.append(len(running))
        try:
            await asyncio.sleep(PATIENCE)
        finally:
            running.discard(task)

    async def keep_calling():
        while len(most) < 6:
            await hang()
            await asyncio.sleep(0)

    async def main():
        await hang()
        await asyncio.gather(keep_calling(), keep_calling())

    asyncio.run(main())
    assert max(most) == 1


def test_a_timeout_never_shows_as_a_latency_above_it(hang):
    breaker = (registry := Registry()).register("dep", call_timeout=0.02)
    with pytest.raises(CallTimeoutError):
        breaker.call(hang.wait, PATIENCE)
    assert 0.015 < status(registry)["latency"]["p99"] <= 0.02
