import asyncio
import functools
import gc
import inspect
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from contextvars import Context
from unittest.mock import AsyncMock

import anyio
import pytest

from recloser import CallTimeoutError, CircuitBreaker, CircuitOpenError
from tests.core.scenes import (
    ASYNC_STYLES,
    SYNC_STYLES,
    DownError,
    Pause,
    calls,
    down,
    fail,
    ok,
    succeed,
    through,
    throw,
)

pytestmark = pytest.mark.anyio
every_style = pytest.mark.parametrize("style", SYNC_STYLES + ASYNC_STYLES)


@every_style
@pytest.mark.parametrize("limits", [{}, {"call_timeout": 60, "max_concurrency": 1}], ids=len)
async def test_it_opens_rejects_probes_and_closes(registry, clock, style, limits):
    breaker = registry.register(
        "dep", failure_threshold=2, open_timeout=10, ignore=KeyError, **limits
    )
    assert await through(style, breaker, ok) == "ok"
    for work, error in [(down, DownError), ({}.popitem, KeyError), (down, DownError)]:
        assert breaker.state == "closed"
        with pytest.raises(error):
            await through(style, breaker, work)
    with pytest.raises(CircuitOpenError):
        await through(style, breaker, pytest.fail)
    clock.advance(10)
    for _ in range(2):
        assert breaker.state == "half_open"
        await through(style, breaker, ok)
    assert breaker.state == "closed"
    assert calls(registry) == {"success": 3, "failure": 2, "ignored": 1, "rejected": 1}


@every_style
async def test_a_probe_may_call_a_helper_behind_the_same_breaker(registry, clock, style):
    breaker = registry.register("dep", failure_threshold=1, open_timeout=10, max_concurrency=1)
    fail(breaker)
    clock.advance(10)
    assert await through(style, breaker, breaker(ok)) == "ok"
    assert breaker.state == "half_open"
    with pytest.raises(DownError):
        await through(style, breaker, breaker(down))
    assert breaker.state == "open"
    assert calls(registry) == {"success": 1, "failure": 2}


@every_style
@pytest.mark.parametrize("limits", [{}, {"call_timeout": 60}], ids=len)
async def test_a_failure_in_nested_calls_counts_once(registry, style, limits):
    breaker = registry.register("dep", **limits)
    for _ in range(3):
        with pytest.raises(DownError):
            await through(style, breaker, breaker(breaker(down)))
    assert calls(registry) == {"failure": 3}


def test_a_caught_inner_failure_counts_though_another_breaker_fails_later(registry):
    breaker, other = registry.register("dep"), registry.register("other", failure_threshold=99)

    @breaker
    def page():
        breaker(down, fallback=ok)()
        other(down, fallback=ok)()

    for _ in range(5):
        assert breaker.state == "closed"
        page()
    assert breaker.state == "open"


@every_style
async def test_the_rejection_of_another_breaker_is_ignored(registry, style):
    outer, inner = registry.register("dep", failure_threshold=1), registry.register("inner")
    inner.force_open()
    with pytest.raises(CircuitOpenError, match="inner"):
        await through(style, outer, inner(ok))
    assert (outer.state, calls(registry)) == ("closed", {"ignored": 1})


@every_style
@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt, SystemExit])
async def test_a_probe_that_says_nothing_frees_its_slot(registry, clock, style, error):
    breaker = registry.register(
        "dep", failure_threshold=1, open_timeout=10, success_threshold=1, ignore=KeyError
    )
    fail(breaker)
    clock.advance(10)
    with pytest.raises(error):
        await through(style, breaker, lambda: throw(error))
    assert (breaker.state, calls(registry)) == ("half_open", {"failure": 1, "ignored": 1})
    succeed(breaker)
    assert breaker.state == "closed"


@pytest.mark.parametrize("style", ASYNC_STYLES)
@pytest.mark.parametrize("call_timeout", [None, 60])
async def test_a_cancelled_probe_frees_its_slot(registry, clock, style, call_timeout):
    breaker = registry.register(
        "dep", failure_threshold=1, open_timeout=10, call_timeout=call_timeout
    )
    fail(breaker)
    clock.advance(10)

    async def hang():
        scope.cancel()
        await anyio.sleep_forever()

    with anyio.CancelScope() as scope:
        await style(breaker, hang)
    assert (breaker.state, calls(registry)) == ("half_open", {"failure": 1, "ignored": 1})
    succeed(breaker)


def test_a_decorator_keeps_the_name_signature_and_kind():
    def plain(a: int, /, b: str = "", *, c: float = 0) -> None:
        """Its documentation."""

    async def coroutine(a: int): ...

    def generator(a: int):
        yield

    async def async_generator(a: int):
        yield

    breaker = CircuitBreaker("dep")
    kinds = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
    for fn in (plain, coroutine, generator, async_generator):
        for guarded in (breaker(fn), breaker()(fn), breaker(fallback=ok)(fn)):
            assert (guarded.__name__, guarded.__doc__) == (fn.__name__, fn.__doc__)
            assert inspect.signature(guarded) == inspect.signature(fn)
            assert [kind(guarded) for kind in kinds] == [kind(fn) for kind in kinds]


@pytest.mark.parametrize("settings", [{}, {"call_timeout": 60}], ids=len)
def test_call_passes_on_arguments_of_any_name(settings):
    named = {"fn": 1, "self": 2, "fallback": 3, "func": 4}
    assert CircuitBreaker("dep", **settings).call(dict, [("a", 0)], **named) == {"a": 0, **named}


def test_class_and_static_methods_take_the_decorator_on_either_side(registry):
    breaker = registry.register("dep")

    class Client:
        above = breaker(classmethod(lambda cls: cls))
        below = classmethod(breaker(lambda cls: cls))
        static = breaker(staticmethod(lambda value: value))

    assert (Client().above(), Client.below(), Client().static(1)) == (Client, Client, 1)
    assert calls(registry) == {"success": 3}


def test_what_is_not_callable_is_refused():
    with pytest.raises(TypeError, match="guards a callable, not 'fetch'"):
        CircuitBreaker("dep")("fetch")


def test_a_class_is_refused():
    with pytest.raises(TypeError, match="decorate its methods"):

        @CircuitBreaker("dep")
        class Client: ...


async def test_an_async_mock_is_awaited(registry):
    with pytest.raises(DownError):
        await registry.register("dep").call(AsyncMock(side_effect=DownError))
    assert calls(registry) == {"failure": 1}


async def test_awaitables_made_together_and_awaited_in_turn_each_count(registry):
    breaker = registry.register("dep")
    succeed(breaker)
    failing = AsyncMock(side_effect=DownError)
    for awaitable in [breaker.call(lambda: failing()) for _ in range(3)]:
        with pytest.raises(DownError):
            await awaitable
    assert calls(registry) == {"success": 1, "failure": 3}


def test_a_returned_future_decides_the_outcome(registry):
    breaker = registry.register("dep")

    async def main():
        await breaker.call(asyncio.get_running_loop().run_in_executor, None, down)

    with pytest.raises(DownError):
        asyncio.run(main())
    assert calls(registry) == {"failure": 1}


@pytest.mark.parametrize("fallback", [None, ok])
def test_a_task_cancelled_before_it_starts_holds_no_slot(registry, fallback):
    breaker = registry.register("dep", max_concurrency=1)

    async def main():
        task = asyncio.create_task(breaker(lambda: asyncio.sleep(60), fallback=fallback)())
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())
    gc.collect()
    succeed(breaker)
    assert calls(registry) == {"ignored": 1, "success": 1}


def test_one_breaker_serves_many_loops_in_turn(registry):
    guarded = registry.register("dep", call_timeout=60)(functools.partial(anyio.sleep, 0))
    for backend in ("asyncio", "trio", "asyncio"):
        anyio.run(guarded, backend=backend)
    assert calls(registry) == {"success": 3}


# Blocks


def test_a_block_gives_its_breaker():
    breaker = CircuitBreaker("dep")
    with breaker as entered:
        assert entered is breaker


async def test_overlapping_blocks_in_tasks_each_keep_their_own_outcome(registry, clock):
    breaker = registry.register("dep", failure_threshold=1, open_timeout=10, success_threshold=1)
    old_may_end, probe_may_end = anyio.Event(), anyio.Event()

    async def use(may_end, work):
        with suppress(DownError):
            async with breaker:
                await may_end.wait()
                work()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(use, old_may_end, down)
        await anyio.wait_all_tasks_blocked()
        fail(breaker)
        clock.advance(10)
        tasks.start_soon(use, probe_may_end, ok)
        await anyio.wait_all_tasks_blocked()
        old_may_end.set()
        await anyio.wait_all_tasks_blocked()
        assert breaker.state == "half_open"
        probe_may_end.set()
    assert breaker.state == "closed"


def test_blocks_of_two_breakers_nest(registry):
    outer, inner = registry.register("dep"), registry.register("inner")
    with outer, suppress(DownError), inner:
        down()
    assert (calls(registry), calls(registry, "inner")) == ({"success": 1}, {"failure": 1})


def test_blocks_in_interleaved_generators_are_separate_calls(registry):
    breaker = registry.register("dep")

    def rows(work):
        with breaker:
            yield
            work()

    good, bad = rows(ok), rows(down)
    next(good), next(bad)
    succeed(breaker, 2)
    list(good)
    with pytest.raises(DownError):
        next(bad)
    assert calls(registry) == {"success": 3, "failure": 1}


def test_a_probe_in_a_generators_block_may_call_a_helper(registry, clock):
    breaker = registry.register("dep", failure_threshold=1, open_timeout=10, success_threshold=1)
    fail(breaker)
    clock.advance(10)

    def rows():
        with breaker:
            yield breaker.call(ok)
            yield breaker.call(ok)

    assert list(rows()) == ["ok", "ok"]
    assert breaker.state == "closed"


def test_a_generators_block_may_end_on_another_thread(registry):
    breaker = registry.register("dep")

    def rows():
        with breaker:
            yield

    items = rows()
    next(items)
    with ThreadPoolExecutor() as pool:
        pool.submit(list, items).result()
    assert calls(registry) == {"success": 1}


def test_an_exit_stack_may_be_closed_in_another_context(registry):
    breaker = registry.register("dep", max_concurrency=1)
    stack = ExitStack()
    Context().run(stack.enter_context, breaker)
    Context().run(stack.close)
    succeed(breaker)
    assert calls(registry) == {"success": 2}


def test_a_coroutine_collected_unfinished_ends_its_own_block_and_no_other(registry):
    breaker = registry.register("dep", max_concurrency=2)

    async def forgotten():
        async with breaker:
            await Pause()

    coroutine = forgotten()
    Context().run(coroutine.send, None)
    with breaker:
        del coroutine
        gc.collect()
    assert calls(registry) == {"ignored": 1, "success": 1}


def test_a_block_that_has_ended_keeps_nothing_of_its_caller_alive():
    breaker = CircuitBreaker("dep")

    def handle(request):
        with breaker:
            return weakref.ref(request)

    request = handle(set())
    gc.collect()
    assert request() is None


@pytest.mark.parametrize("how", ["inner failure", "slow_call", "call_timeout"])
def test_an_inner_success_after_its_outer_call_has_failed_ends_no_run(registry, clock, how):
    breaker = registry.register(
        "dep", open_timeout=60, **({} if how == "inner failure" else {how: 0.05})
    )
    left, ended = threading.Semaphore(0), threading.Semaphore(0)

    @breaker
    def outer():
        try:
            if how == "inner failure":
                breaker.call(down)
            elif how == "slow_call":
                clock.advance(1)
            else:
                left.acquire()
        finally:
            with suppress(CircuitOpenError):
                breaker.call(ok)
            ended.release()

    for _ in range(5):
        with suppress(DownError, CallTimeoutError):
            outer()
        left.release()
        ended.acquire()
    assert breaker.state == "open"


def test_the_calls_of_one_long_block_make_runs_as_if_they_were_apart(registry):
    with (breaker := registry.register("dep", failure_threshold=3)):
        for _ in range(10):
            fail(breaker, 2)
            breaker.call(ok)
        assert breaker.state == "closed"
        fail(breaker, 3)
        assert breaker.state == "open"
