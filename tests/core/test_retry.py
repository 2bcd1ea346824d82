import time
from contextlib import suppress
from datetime import timedelta
from unittest.mock import Mock

import anyio
import pytest
import stamina
import tenacity
import trio
import trio.testing

from recloser import CircuitOpenError, Retry
from recloser.testing import skip_retry_waits
from tests.core.scenes import (
    ASYNC_FUNCTIONS,
    FUNCTIONS,
    DownError,
    HTTPError,
    async_block,
    async_generator,
    block,
    calls,
    down,
    fail,
    generator,
    ok,
    succeed,
    through,
)

pytestmark = pytest.mark.anyio


@pytest.fixture
def breaker(registry):
    breaker = registry.register("dep", retry=Retry(3), failure_threshold=10**6, ignore=KeyError)
    with skip_retry_waits(breaker):
        yield breaker


@pytest.fixture
def slept(monkeypatch):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    return waits


def attempts(breaker, error=DownError):
    work = Mock(side_effect=error)
    with pytest.raises(error if isinstance(error, type) else type(error)):
        breaker.call(work)
    return work.call_count


@pytest.mark.parametrize("style", FUNCTIONS + ASYNC_FUNCTIONS)
async def test_each_attempt_goes_through_the_breaker(registry, breaker, style):
    assert await through(style, breaker, Mock(side_effect=[DownError, DownError, "ok"])) == "ok"
    assert calls(registry) == {"failure": 2, "success": 1}


@pytest.mark.parametrize("style", FUNCTIONS + ASYNC_FUNCTIONS)
async def test_the_last_attempts_error_is_raised(breaker, style):
    with pytest.raises(DownError, match="2"):
        await through(style, breaker, Mock(side_effect=map(DownError, range(9))))


@pytest.mark.parametrize("style", [block, generator, async_block, async_generator])
async def test_blocks_and_generators_are_not_repeated(registry, breaker, style):
    with pytest.raises(DownError):
        await through(style, breaker, down)
    assert calls(registry) == {"failure": 1}


@pytest.mark.parametrize(
    "error", [KeyError(), HTTPError(404), CircuitOpenError("other"), KeyboardInterrupt()], ids=repr
)
def test_only_counted_failures_are_retried(breaker, error):
    assert attempts(breaker, error) == 1


def test_a_rejection_is_not_retried(registry, breaker):
    breaker.force_open()
    with pytest.raises(CircuitOpenError):
        breaker.call(ok)
    assert calls(registry) == {"rejected": 1}


def test_a_bad_result_is_retried_and_the_last_is_returned(breaker):
    breaker.configure(fail_if=lambda code: code >= 500)
    assert breaker.call(Mock(side_effect=[500, 501, 502, 200])) == 502


async def test_each_attempt_gets_its_own_timeout(registry, breaker):
    breaker.configure(call_timeout=0.01)
    assert await breaker(anyio.sleep_forever, fallback=ok)() == "ok"
    assert calls(registry) == {"failure": 3}


def test_a_late_call_that_succeeds_is_not_repeated(registry, breaker, clock):
    breaker.configure(slow_call=1)
    breaker.call(clock.advance, 2)
    assert calls(registry) == {"failure": 1}


def test_it_stops_with_the_calls_own_error_when_the_circuit_opens(registry, breaker, clock):
    breaker.configure(failure_threshold=2, open_timeout=10)
    assert attempts(breaker) == 2
    clock.advance(10)
    assert attempts(breaker) == 1
    assert calls(registry) == {"failure": 3}


def test_it_stops_when_the_circuit_opens_during_the_wait(breaker, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: breaker.force_open())
    assert attempts(breaker) == 1


def test_no_bulkhead_slot_is_held_during_the_wait(registry, breaker, monkeypatch):
    breaker.configure(max_concurrency=1)
    monkeypatch.setattr(time, "sleep", lambda seconds: succeed(breaker))
    fail(breaker)
    assert calls(registry) == {"failure": 3, "success": 2}


def test_nested_calls_do_not_multiply_the_attempts(registry, breaker):
    work = Mock(side_effect=DownError)
    with pytest.raises(DownError):
        breaker(breaker(breaker(lambda: work())))()
    assert (work.call_count, calls(registry)) == (3, {"failure": 3})


def test_a_call_inside_a_block_is_still_retried(breaker):
    with breaker:
        assert attempts(breaker) == 3


def test_waits_double_with_jitter_up_to_max_wait(registry, slept):
    retry = Retry(6, backoff=1, max_wait=timedelta(seconds=5))
    fail(registry.register("dep", retry=retry, failure_threshold=9))
    shares = [wait / most for wait, most in zip(slept, [1, 2, 4, 5, 5], strict=True)]
    assert all(0.5 <= share <= 1 for share in shares)
    assert len(set(shares)) > 1


@pytest.mark.parametrize(("asked", "waits"), [("3", [3, 3]), ("5", [5, 5]), ("6", [])])
def test_retry_after_is_honoured_up_to_max_wait(registry, slept, asked, waits):
    fail(registry.register("dep", retry=Retry()), 1, HTTPError(429, {"Retry-After": asked}))
    assert slept == waits


def test_an_async_wait_leaves_the_loop_free_and_can_be_cancelled(registry):
    @registry.register("dep", retry=Retry(5, backoff=100, max_wait=1000))
    async def work():
        down()

    async def main():
        with trio.move_on_after(101):
            await work()

    trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
    assert calls(registry) == {"failure": 2}


def test_at_volume_retries_stay_under_a_fifth_of_calls(breaker, clock):
    made = 0
    for _ in range(1000):
        made += attempts(breaker)
        clock.advance(0.01)
    assert 1100 < made <= 1200


def test_a_quiet_app_can_always_retry(breaker, clock):
    for _ in range(50):
        assert attempts(breaker) == 3
        clock.advance(10)


def test_a_long_calm_saves_up_no_storm_of_retries(breaker, clock):
    succeed(breaker, 1000)
    clock.advance(86400)
    assert sum(attempts(breaker) - 1 for _ in range(20)) < 15


@pytest.mark.parametrize(
    "given", [{"attempts": 0}, {"attempts": 1.5}, {"backoff": -1}, {"max_wait": "5s"}]
)
def test_a_bad_retry_is_refused(given):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(given))} takes"):
        Retry(**given)


def test_a_backoff_over_max_wait_is_refused():
    with pytest.raises(ValueError, match=r"backoff .* max_wait"):
        Retry(backoff=10)


def is_retryable(error):
    return isinstance(error, DownError)


@pytest.mark.parametrize(
    "retrying",
    [
        tenacity.retry(retry=tenacity.retry_if_exception(is_retryable), reraise=True),
        stamina.retry(on=is_retryable, attempts=9, wait_initial=0, wait_jitter=0),
    ],
    ids=["tenacity", "stamina"],
)
async def test_another_librarys_retries_stop_at_the_first_rejection(registry, retrying):
    @retrying
    @registry.register("dep", failure_threshold=3)
    async def fetch():
        down()

    with suppress(CircuitOpenError):
        await fetch()
    assert calls(registry) == {"failure": 3, "rejected": 1}
