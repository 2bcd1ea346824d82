"""`call_timeout` holds whatever has been done to the clock, and whatever a module is called."""

import asyncio
import socket
import threading
import time
from contextlib import contextmanager
from unittest import mock

import grpc
import httpx
import pytest
import requests
import sqlalchemy
from freezegun import freeze_time

from harness.servers import HOST
from recloser import CallTimeoutError, CircuitBreaker
from recloser.clients import guard
from tests.core.scenes import run_program

LIMIT, TOO_LONG = 0.02, 3
ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 50000000) "


@contextmanager
def coarse_clock():
    """As on Windows before Python 3.13."""
    exact = time.monotonic
    with mock.patch("time.monotonic", side_effect=lambda: exact() // 0.0156 * 0.0156):
        yield


@pytest.fixture(params=[coarse_clock, lambda: freeze_time("2020-01-01")], ids=["coarse", "frozen"])
def odd_clock(request):
    """A context manager. If it were in force between tests, pytest would go by it too."""
    return request.param()


@pytest.fixture
def breaker():
    return CircuitBreaker("dep", call_timeout=LIMIT, failure_threshold=100)


@pytest.fixture
def silent():
    """The address of a server that never answers."""
    with socket.create_server((HOST, 0)) as listener:
        yield f"{HOST}:{listener.getsockname()[1]}"


@pytest.mark.parametrize("make", [httpx.Client, requests.Session])
def test_a_clients_timeout_is_ours(odd_clock, breaker, silent, make):
    with odd_clock, guard(make(), breaker) as client:
        for _ in range(10):
            with pytest.raises(CallTimeoutError):
                client.get(f"http://{silent}", timeout=TOO_LONG)


def test_a_statement_is_cut(odd_clock, breaker):
    engine = guard(sqlalchemy.create_engine("sqlite://"), breaker)
    breaker.configure(call_timeout=0.2)  # time enough to connect
    with odd_clock, pytest.raises(CallTimeoutError), engine.connect() as connection:
        connection.exec_driver_sql(f"{ENDLESS} SELECT count(*) FROM n")
    engine.dispose()


def test_a_blocking_call_is_left(odd_clock, breaker):
    over = threading.Event()
    with odd_clock, pytest.raises(CallTimeoutError):
        breaker.call(over.wait, TOO_LONG)
    over.set()


def test_an_async_call_is_cancelled(odd_clock, breaker):
    over = threading.Event()

    async def main():
        try:
            await breaker.call(asyncio.to_thread, over.wait, TOO_LONG)
        finally:
            over.set()

    with odd_clock, pytest.raises(CallTimeoutError):
        asyncio.run(main())


def test_recloser_may_be_imported_while_the_clock_is_stopped():
    program = """
        import freezegun, socket
        with freezegun.freeze_time("2020-01-01"), socket.create_server(("127.0.0.1", 0)) as silent:
            import recloser, recloser.clients, requests
            breaker = recloser.CircuitBreaker("dep", call_timeout=0.02)
            try:
                session = recloser.clients.guard(requests.Session(), breaker)
                session.get("http://%s:%d" % silent.getsockname(), timeout=3)
            except Exception as error:
                print(type(error).__name__)
    """
    assert run_program(program) == "CallTimeoutError"


@pytest.mark.parametrize("module", ["aiops.client", "shop.aio", "shop.asyncio.db", "aiohttp_tools"])
def test_a_modules_name_does_not_turn_the_timeout_off(breaker, module):
    over = threading.Event()
    client = type("Client", (), {"__module__": module, "get": lambda _: over.wait(TOO_LONG)})()

    async def main():
        breaker.call(client.get)

    with pytest.raises(CallTimeoutError):
        asyncio.run(main())
    over.set()


def test_a_stub_of_grpc_aio_is_called_on_its_loop(breaker, silent):
    async def main():
        async with grpc.aio.insecure_channel(silent) as channel:
            await breaker.call(channel.unary_unary("/shop/Get"), b"")

    with pytest.raises(CallTimeoutError):
        asyncio.run(main(), debug=True)  # which refuses a task that is made on another thread
