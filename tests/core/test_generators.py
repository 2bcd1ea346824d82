import asyncio
import gc
from contextlib import suppress
from contextvars import Context

import anyio
import pytest

from recloser import BulkheadFullError, CallTimeoutError, CircuitOpenError
from tests.core.scenes import DownError, Pause, calls, fail, ok, rejection, succeed

pytestmark = pytest.mark.anyio


def test_a_generator_is_admitted_at_its_first_item(registry):
    breaker = registry.register("dep")
    items = breaker(lambda: (yield))()
    breaker.force_open()
    assert calls(registry) == {}
    with pytest.raises(CircuitOpenError):
        next(items)


def test_send_throw_and_the_return_value_pass_through(registry):
    @registry.register("dep")
    def echo():
        try:
            yield (yield "ready")
        except KeyError:
            yield "caught"
        return "done"

    items = echo()
    assert [next(items), items.send(1), items.throw(KeyError())] == ["ready", 1, "caught"]
    with pytest.raises(StopIteration, match="done"):
        next(items)
    assert calls(registry) == {"success": 1}


async def test_asend_and_athrow_pass_through(registry):
    @registry.register("dep")
    async def echo():
        try:
            yield (yield "ready")
        except KeyError:
            yield "caught"

    items = echo()
    assert [await anext(items), await items.asend(1)] == ["ready", 1]
    assert await items.athrow(KeyError()) == "caught"
    with pytest.raises(DownError):
        await items.athrow(DownError())
    assert calls(registry) == {"failure": 1}


@pytest.mark.parametrize("closed", [True, False], ids=["closed", "dropped"])
def test_a_generator_left_early_cleans_up_and_is_ignored(registry, closed):
    breaker, cleaned = registry.register("dep", max_concurrency=1), []

    @breaker
    def rows():
        try:
            yield
        finally:
            cleaned.append(breaker.call(ok))

    items = rows()
    next(items)
    if closed:
        items.close()
    del items
    gc.collect()
    succeed(breaker)
    assert (cleaned, calls(registry)) == (["ok"], {"ignored": 1, "success": 1})


async def test_an_async_generator_closed_early_cleans_up_and_is_ignored(registry):
    breaker, cleaned = registry.register("dep", max_concurrency=1), []

    @breaker
    async def rows():
        try:
            yield
        finally:
            await anyio.sleep(0)
            cleaned.append(breaker.call(ok))

    items = rows()
    await anext(items)
    await items.aclose()
    assert (cleaned, calls(registry)) == (["ok"], {"ignored": 1})


def test_a_loop_that_ends_closes_an_unfinished_async_generator_once(registry, caplog):
    cleaned = []

    @registry.register("dep")
    async def rows():
        try:
            yield
        finally:
            await asyncio.sleep(0)
            cleaned.append(True)

    async def main():
        await anext(items)

    items = rows()
    asyncio.run(main())
    assert (cleaned, caplog.messages, calls(registry)) == ([True], [], {"ignored": 1})


def test_an_async_generator_collected_mid_step_frees_its_slot(registry):
    @registry.register("dep")
    async def rows():
        yield await Pause()

    step = anext(rows())
    Context().run(step.send, None)
    del step
    gc.collect()
    assert calls(registry) == {"ignored": 1}


def test_the_consumer_is_not_inside_the_generators_call(registry):
    breaker = registry.register("dep", max_concurrency=1)
    with suppress(KeyError):
        for _ in breaker(lambda: (yield))():
            assert isinstance(rejection(breaker), BulkheadFullError)
            raise KeyError
    gc.collect()
    assert calls(registry) == {"rejected": 1, "ignored": 1}


def test_a_probe_of_another_breaker_may_span_a_yield(registry, clock):
    other = registry.register("other", failure_threshold=1, open_timeout=1, success_threshold=1)
    fail(other)
    clock.advance(1)

    @registry.register("dep")
    def rows():
        with other:
            yield other.call(ok)
            yield other.call(ok)

    assert list(rows()) == ["ok", "ok"]
    assert other.state == "closed"


async def test_an_async_generators_deadline_never_cancels_its_consumer(registry):
    @registry.register("dep", call_timeout=0.02)
    async def rows():
        yield
        await anyio.sleep_forever()

    items = rows()
    await anext(items)
    await anyio.sleep(0.05)
    with pytest.raises(CallTimeoutError):
        await anext(items)
    assert calls(registry) == {"failure": 1}


async def test_an_async_generator_that_outlives_its_deadline_is_closed(registry):
    cleaned = []

    @registry.register("dep", call_timeout=0.01)
    async def rows():
        try:
            with suppress(anyio.get_cancelled_exc_class()):
                await anyio.sleep_forever()
            yield
        finally:
            cleaned.append(True)

    with pytest.raises(CallTimeoutError):
        await anext(rows())
    assert cleaned == [True]


async def test_a_block_in_an_async_generator_runs_late_and_cancels_nobody(registry, clock):
    breaker = registry.register("dep", call_timeout=0.01)

    async def rows():
        async with breaker:
            yield

    async for _ in rows():
        clock.advance(1)
        await anyio.sleep(0.03)
    assert calls(registry) == {"failure": 1}
