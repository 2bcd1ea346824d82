"""What a breaker keeps for a request goes when the request does."""

import gc
import threading
from contextvars import Context

import anyio
import pytest
import sqlalchemy
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route
from starlette.testclient import TestClient

from harness.servers import wait_for
from recloser._breaker import Request
from recloser._http.asgi.request import AsyncRequest
from recloser._http.wsgi.request import BlockingRequest
from recloser._threads.pool import Pool
from recloser.clients import guard
from recloser.starlette import CircuitBreakerMiddleware


@pytest.mark.parametrize("path", ["/route", "/call"])
def test_a_post_to_a_def_endpoint_gives_its_thread_back(registry, path):
    breaker, held = registry.register("dep"), []

    def view(request):
        breaker.call(int)
        held.append(AsyncRequest._pool.table.taken())
        return Response()

    app = Starlette(routes=[Route("/{name}", view, methods=["POST"])])
    app.add_middleware(CircuitBreakerMiddleware, registry=registry, routes={"/route": "dep"})
    with TestClient(app) as client:
        for _ in range(5):
            client.post(path)
    assert (held[-1], AsyncRequest._pool.table.taken()) == (1, 0)


def test_a_connection_that_is_left_open_in_a_transaction_is_still_collected(registry, tmp_path):
    engine = guard(sqlalchemy.create_engine(f"sqlite:///{tmp_path}/db"), registry.register("db"))
    request, connection = Request(), engine.connect()
    connection.exec_driver_sql("SELECT 1")
    assert request.changes_things()
    del connection
    gc.collect()
    assert (request.changes_things(), engine.pool.checkedout()) == (False, 0)
    request.end()
    engine.dispose()


def test_a_call_that_outlives_its_post_reserves_no_thread(registry):
    breaker, go_on = registry.register("dep"), threading.Event()

    async def view(request):
        with anyio.move_on_after(0.1):
            await anyio.to_thread.run_sync(breaker.call, go_on.wait, 30, abandon_on_cancel=True)
        return Response()

    app = Starlette(routes=[Route("/", view, methods=["POST"])])
    app.add_middleware(CircuitBreakerMiddleware, registry=registry)
    with TestClient(app) as client:
        client.post("/")
        go_on.set()
        wait_for(lambda: breaker.status()["calls"]["success"])
        assert AsyncRequest._pool.table.taken() == 0


def test_a_request_that_an_app_makes_to_itself_has_the_same_thread(registry):
    breaker, pool = registry.register("dep"), Pool(4, lambda: 0, indexes=[0])

    def serve():
        outer = BlockingRequest("GET", "/", pool=pool)
        breaker.call(int)
        inner = BlockingRequest("POST", "/inner", pool=pool)
        held = [breaker.call(pool.held)]
        inner.end()
        held += [pool.held(), breaker.call(pool.held)]
        outer.end()
        return held

    assert Context().run(serve) == [1, 0, 1]
