"""What a timed call may still do through guarded clients, once its caller has left."""

import asyncio
import threading
import time
from concurrent.futures import Future

import httpx
import pytest
import redis
import requests
import sqlalchemy
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route
from starlette.testclient import TestClient

from harness.servers import wait_for
from recloser import CallTimeoutError, CircuitBreaker, time_left
from recloser.clients import guard, observe
from recloser.starlette import CircuitBreakerMiddleware
from recloser.testing import held_open
from tests.clients.counts import counted
from tests.clients.server import PATIENCE

pytestmark = pytest.mark.slow


def abandon(before, after):
    """Time a call out between these two steps, and give the second's result or error."""
    has_left, ending = threading.Event(), Future()

    def work():
        before()
        has_left.wait(PATIENCE)
        try:
            ending.set_result(after())
        except Exception as error:
            ending.set_result(error)

    with pytest.raises(CallTimeoutError):
        CircuitBreaker("checkout", call_timeout=0.5).call(work)
    has_left.set()
    return ending.result(PATIENCE)


@pytest.fixture
def cards(registry, server):
    guard(server.url, breaker := registry.register("cards", failure_threshold=1))
    return breaker


def methods(server):
    return [method for method, *_ in server.seen]


@pytest.mark.parametrize("method", ["GET", "PUT"])
def test_an_abandoned_call_sends_no_charge(http, guarded, server, method):
    breaker = guarded(failure_threshold=1)
    url = f"{server.url}/200"
    error = abandon(lambda: http.request(method, url), lambda: http.request("POST", url))
    assert isinstance(error, CallTimeoutError)
    assert isinstance(error, http.timeout_error)
    assert (error.name, methods(server), counted(breaker)) == ("checkout", [method], {"success": 1})


def test_that_is_no_failure_of_a_breaker_around_the_client_either(cards, server):
    charge = cards(lambda: requests.post(f"{server.url}/200"), fallback=lambda: "fell back")
    assert isinstance(abandon(int, charge), CallTimeoutError)
    assert (cards.state, counted(cards)) == ("closed", {"ignored": 1})


def test_work_that_has_begun_is_finished(cards, server):
    def rest():
        return [requests.request(method, f"{server.url}/200").ok for method in ("GET", "POST")]

    assert abandon(lambda: requests.post(f"{server.url}/200"), rest) == [True, True]


def test_a_charge_that_was_refused_has_not_begun_it(registry, cards, server, other):
    (closed := registry.register("closed")).force_open()
    guard(other.url, closed)

    def try_to_charge():
        with pytest.raises(requests.ConnectionError):
            requests.post(f"{other.url}/200")

    abandon(try_to_charge, lambda: requests.post(f"{server.url}/200"))
    assert server.seen == []


def test_a_request_in_progress_is_not_cut_by_the_outer_deadline(cards, server):
    ending = Future()

    def charge():
        ending.set_result(requests.post(f"{server.url}/hang").text)

    with pytest.raises(CallTimeoutError):
        CircuitBreaker("checkout", call_timeout=0.3).call(charge)
    wait_for(lambda: server.seen)
    server.go_on.set()
    assert (ending.result(PATIENCE), counted(cards)) == ("hello", {"success": 1})


def test_a_lock_is_released_but_nothing_else_is_sent(registry, redis_server):
    with guard(redis.Redis.from_url(redis_server.url), registry.register("cache")) as client:
        (lock := client.lock("order", thread_local=False)).acquire()
        assert isinstance(abandon(int, lambda: client.set("key", 1)), redis.TimeoutError)
        assert abandon(lambda: client.pipeline().get("key").execute(), lock.release) is None
        assert client.keys() == []


def test_a_lock_that_was_made_by_hand_is_released_too(registry, redis_server):
    with redis.Redis.from_url(redis_server.url) as client:
        (lock := redis.lock.Lock(client, "order", thread_local=False)).acquire()
        guard(redis_server.url, registry.register("cache"))
        with held_open(registry["cache"]):
            assert abandon(int, lock.release) is None
        assert client.keys() == []


def test_neither_a_read_nor_an_observed_call_begins_it(
    registry, cards, server, other, redis_server
):
    observe(registry)

    def look():
        requests.post(f"{other.url}/200")
        with client.pipeline() as pipeline:
            pipeline.watch("key")
            pipeline.get("key")

    with guard(redis.Redis.from_url(redis_server.url), registry.register("cache")) as client:
        abandon(look, lambda: requests.post(f"{server.url}/200"))
    assert (methods(other), server.seen) == (["POST"], [])


def test_a_client_in_shadow_refuses_nothing(cards, server):
    cards.configure(shadow=True)
    assert abandon(int, lambda: requests.post(f"{server.url}/200")).ok


def test_the_caller_and_its_fallback_go_on(cards, server):
    never = threading.Event()
    timed = CircuitBreaker("checkout", call_timeout=0.05)

    async def hang():
        await asyncio.to_thread(never.wait, PATIENCE)

    async def recover():
        with pytest.raises(CallTimeoutError):
            await timed.call(hang)
        never.set()
        return await asyncio.to_thread(httpx.post, f"{server.url}/200")

    assert timed(never.wait, fallback=lambda _: httpx.post(f"{server.url}/200"))(
        PATIENCE
    ).is_success
    assert asyncio.run(recover()).is_success


def test_a_def_endpoint_that_has_had_its_504_sends_no_charge(registry, cards, server):
    ending = Future()

    def checkout(_request):
        time.sleep(0.4)
        try:
            ending.set_result(requests.post(f"{server.url}/200"))
        except requests.Timeout as error:
            ending.set_result(error)
        return Response()

    registry.register("page", call_timeout=0.1)
    app = Starlette(routes=[Route("/", checkout)])
    app.add_middleware(CircuitBreakerMiddleware, registry=registry, routes={"/": "page"})
    assert TestClient(app).get("/").status_code == 504
    assert (ending.result(PATIENCE).name, server.seen) == ("page", [])


@pytest.mark.parametrize("takes", [0, 60], ids=["in-time", "timed-out"])
def test_a_task_that_outlives_its_call_has_no_deadline(cards, server, takes):
    async def notify():
        await asyncio.sleep(0.3)
        async with httpx.AsyncClient() as client:
            return time_left(), (await client.post(f"{server.url}/200")).status_code

    @CircuitBreaker("checkout", call_timeout=0.1)(fallback=lambda _: None)
    async def checkout(tasks):
        tasks.append(asyncio.create_task(notify()))
        await asyncio.sleep(takes)

    async def main():
        await checkout(tasks := [])
        return await tasks[0]

    assert asyncio.run(main()) == (None, 200)


# Databases


@pytest.fixture
def engine(registry, postgres):
    made = sqlalchemy.create_engine(postgres.url.replace("postgresql", "postgresql+psycopg"))
    with made.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE late_orders (id int)")
    yield guard(made, registry.register("db"))
    with made.begin() as connection:
        connection.exec_driver_sql("DROP TABLE late_orders")
    made.dispose()


def run(engine, sql="INSERT INTO late_orders VALUES (1)"):
    with engine.begin() as connection:
        return connection.exec_driver_sql(sql).rowcount


def orders(engine):
    return run(engine, "SELECT * FROM late_orders")


def test_an_order_is_recorded_after_its_charge_however_late(cards, server, engine):
    assert abandon(lambda: requests.post(f"{server.url}/200"), lambda: run(engine)) == 1
    assert orders(engine) == 1


def test_with_no_charge_it_is_not(registry, cards, server, engine):
    error = abandon(lambda: requests.get(f"{server.url}/200"), lambda: run(engine))
    assert isinstance(error, sqlalchemy.exc.SQLAlchemyError)
    assert (orders(engine), "failure" in counted(registry["db"])) == (0, False)


def test_an_order_that_was_committed_is_charged(cards, server, engine):
    assert abandon(lambda: run(engine), lambda: requests.post(f"{server.url}/200")).ok


def test_one_that_was_only_read_or_is_rolled_back_is_not(cards, server, engine):
    with engine.connect() as connection:

        def begin():
            orders(engine)
            connection.exec_driver_sql("INSERT INTO late_orders VALUES (1)")

        abandon(begin, lambda: requests.post(f"{server.url}/200"))
    assert (server.seen, orders(engine)) == ([], 0)


def test_a_timeout_still_rolls_back_the_transaction_that_is_open(cards, server, engine):
    with engine.connect() as connection:

        def begin():
            requests.post(f"{server.url}/200")
            connection.exec_driver_sql("INSERT INTO late_orders VALUES (1)")

        assert isinstance(abandon(begin, connection.commit), sqlalchemy.exc.SQLAlchemyError)
    assert orders(engine) == 0


# time_left


def test_there_is_no_time_left_to_give_without_a_timeout():
    timed = CircuitBreaker("a", call_timeout=30)
    assert (CircuitBreaker("a", slow_call=1).call(time_left), timed.call(int)) == (None, 0)
    assert time_left() is None


def in_block(breaker):
    with breaker:
        return time_left()


async def in_async_block(breaker):
    async with breaker:
        return time_left()


async def ask():
    return time_left()


def in_second_step():
    yield time.sleep(0.2)
    yield time_left()


STYLES = {
    "function": lambda breaker: breaker.call(time_left),
    "block": in_block,
    "generator": lambda breaker: list(breaker(in_second_step)())[1],
    "coroutine": lambda breaker: asyncio.run(breaker.call(ask)),
    "async block": lambda breaker: asyncio.run(in_async_block(breaker)),
    "thread": lambda breaker: asyncio.run(breaker.call(asyncio.to_thread, time_left)),
}


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("settings", [{}, {"slow_call": 20}], ids=str)
def test_time_left_is_that_of_the_call_in_any_style(style, settings):
    assert 25 < STYLES[style](CircuitBreaker("a", call_timeout=30, **settings)) <= 30
    assert time_left() is None


@pytest.mark.parametrize(("outer", "inner"), [(30, 300), (300, 30), (30, None)])
def test_the_nearest_deadline_counts(outer, inner):
    around, inside = (CircuitBreaker("a", call_timeout=each) for each in (outer, inner))
    assert 25 < around.call(inside.call, time_left) <= 30


def test_an_abandoned_call_has_none_left():
    assert abandon(int, time_left) == 0
