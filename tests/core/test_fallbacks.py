import functools
from unittest.mock import AsyncMock

import anyio
import pytest

from recloser import CircuitOpenError
from recloser.testing import collect_events
from tests.core.scenes import DownError, HTTPError, calls, down, ok, throw

pytestmark = pytest.mark.anyio


@pytest.fixture
def breaker(registry):
    return registry.register("dep", failure_threshold=1, open_timeout=10, ignore=KeyError)


def test_a_fallback_gets_the_arguments_on_failure_and_on_rejection(registry, breaker):
    @breaker(fallback=lambda user, *, limit: (user, limit))
    def fetch(user, *, limit):
        down()

    with collect_events(breaker, "fallback") as events:
        assert [fetch(1, limit=2), fetch(3, limit=4)] == [(1, 2), (3, 4)]
    assert [type(event.error) for event in events] == [DownError, CircuitOpenError]
    assert calls(registry) == {"failure": 1, "rejected": 1}


@pytest.mark.parametrize("fallback", [ok, AsyncMock(return_value="ok")], ids=["sync", "async"])
async def test_a_coroutine_falls_back_on_timeout_and_on_rejection(registry, breaker, fallback):
    breaker.configure(call_timeout=0.01, fail_on=OSError, ignore=TimeoutError)
    fetch = breaker(anyio.sleep_forever, fallback=fallback)
    assert [await fetch(), await fetch()] == ["ok", "ok"]
    assert calls(registry) == {"failure": 1, "rejected": 1}


def test_a_fallback_never_closes_the_circuit(breaker, clock):
    fetch = breaker(down, fallback=ok)
    for _ in range(5):
        assert (fetch(), breaker.state) == ("ok", "open")
        clock.advance(10)


@pytest.mark.parametrize(
    "error", [KeyError(), HTTPError(404), KeyboardInterrupt(), CircuitOpenError("other")], ids=repr
)
def test_an_error_that_is_no_failure_is_raised(breaker, error):
    with pytest.raises(type(error)):
        breaker(throw, fallback=pytest.fail)(error)


def test_its_own_rejections_in_a_group_fall_back(breaker):
    assert breaker(throw, fallback=lambda _: "ok")(ExceptionGroup("", [CircuitOpenError("dep")]))


def test_a_result_that_fail_if_counts_is_returned(breaker):
    breaker.configure(fail_if=bool)
    assert (breaker(ok, fallback=pytest.fail)(), breaker.state) == ("ok", "open")


def test_a_fallback_that_raises_shows_both_errors(registry, breaker):
    with pytest.raises(ZeroDivisionError) as caught:
        breaker(down, fallback=lambda: 1 / 0)()
    assert isinstance(caught.value.__context__, DownError)
    assert calls(registry) == {"failure": 1}


def test_a_methods_fallback_gets_self(breaker):
    class Client:
        @breaker(fallback=lambda self: self)
        def get(self):
            down()

    client = Client()
    assert client.get() is client


async def test_a_function_that_gave_an_awaitable_gives_one_when_rejected(breaker):
    fetch = breaker(lambda: AsyncMock(side_effect=DownError)(), fallback=ok)
    assert [await fetch(), await fetch()] == ["ok", "ok"]


async def test_a_plain_wrapper_of_a_coroutine_function_gives_an_awaitable_at_once(breaker):
    async def fetch(): ...

    breaker.force_open()
    assert await breaker(functools.wraps(fetch)(lambda: fetch()), fallback=ok)() == "ok"


def test_a_wrapper_that_runs_a_coroutine_function_gives_a_value(breaker):
    async def fetch(): ...

    breaker.force_open()
    assert breaker(functools.wraps(fetch)(lambda: anyio.run(fetch)), fallback=ok)() == "ok"


def test_a_generator_falls_back_only_before_its_first_item(breaker):
    @breaker(fallback=lambda given: ["cached"])
    def rows(given):
        yield from given
        down()

    with pytest.raises(DownError):
        list(rows([1]))
    assert list(rows([1])) == ["cached"]
    breaker.reset()
    assert list(rows([])) == ["cached"]


async def cached_rows():
    yield "cached"


@pytest.mark.parametrize(
    "fallback", [lambda: ["cached"], AsyncMock(return_value=["cached"]), cached_rows]
)
async def test_an_async_generator_falls_back_on_any_kind_of_items(breaker, fallback):
    @breaker(fallback=fallback)
    async def rows():
        yield down()

    assert [[row async for row in rows()] for _ in range(2)] == [["cached"]] * 2


@pytest.mark.parametrize(
    ("fallback", "message"), [([], "fallback takes a function"), (anyio.sleep, "is not async")]
)
def test_a_fallback_that_cannot_work_is_refused_at_once(breaker, fallback, message):
    with pytest.raises(TypeError, match=message):
        breaker(fallback=fallback)(ok)
