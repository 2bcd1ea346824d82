"""The request that has PostgreSQL stop a statement, which outlives the caller's wait."""

import asyncio
import threading
import time
from contextlib import ExitStack
from uuid import uuid4

import psycopg
import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.ext.asyncio import create_async_engine

from harness.pgbouncer import serve_pgbouncer
from harness.relay import relay_to
from harness.servers import wait_for
from recloser import CallTimeoutError
from recloser.clients import guard

pytestmark = pytest.mark.slow

drivers = pytest.mark.parametrize("driver", ["psycopg", "psycopg_async", "asyncpg"])


def requests_under_way():
    return sum(each.name == "recloser-cancel" for each in threading.enumerate())


class Scene:
    """A statement that times out, on the way to PostgreSQL that a test has built."""

    def __init__(self, stack, postgres, program, breaker):
        self._stack, self._program, self._breaker = stack, program, breaker
        self._outside = stack.enter_context(psycopg.connect(postgres.url, autocommit=True))
        self._statement = f"SELECT pg_sleep(30) AS _{uuid4().hex}"
        self.port = postgres.port
        stack.callback(self._ask, "pg_terminate_backend(pid)")

    def _ask(self, what):
        query = f"SELECT {what} FROM pg_stat_activity WHERE query = %s AND state = 'active'"
        return self._outside.execute(query, [self._statement]).fetchall()

    def is_running(self):
        return bool(self._ask("pid"))

    def add(self, serving):
        server = self._stack.enter_context(serving)
        self.port = server.port
        return server

    def add_relay(self):
        return self.add(relay_to(self.port))

    def add_pgbouncer(self, **options):
        return self.add(serve_pgbouncer(self._program("pgbouncer"), self.port, **options))

    def time_out(self, driver, prepare=int):
        """An async engine's loop ends as soon as its caller has the error."""

        def work(connection):
            self._breaker.configure(call_timeout=30)
            connection.execute(text("SELECT 1"))
            self._breaker.configure(call_timeout=0.25)
            prepare()
            with pytest.raises(CallTimeoutError):
                connection.execute(text(self._statement))

        async def on_a_loop():
            async with guard(create_async_engine(url), self._breaker).connect() as connection:
                await connection.run_sync(work)

        url = f"postgresql+{driver}://postgres@127.0.0.1:{self.port}/postgres"
        if "async" in driver:
            return asyncio.run(on_a_loop())
        with guard(create_engine(url), self._breaker).connect() as connection:
            work(connection)


@pytest.fixture
def scene(postgres, program, registry):
    with ExitStack() as stack:
        yield Scene(stack, postgres, program, registry.register("db"))
    wait_for(lambda: not requests_under_way())


@drivers
@pytest.mark.parametrize("pgbouncer", [False, True], ids=["direct", "pgbouncer"])
def test_a_request_that_is_slow_to_connect_arrives_after_the_caller_has_left(
    scene, driver, pgbouncer
):
    pooler = scene.add_pgbouncer() if pgbouncer else None
    relay = scene.add_relay()
    scene.time_out(driver, relay.hold_new_connections)
    time.sleep(0.15)
    assert scene.is_running()
    relay.thaw()
    wait_for(lambda: not scene.is_running())
    assert pooler is None or pooler.process.poll() is None


@drivers
def test_pgbouncer_outlives_a_request_that_its_server_is_slow_to_take(scene, driver, monkeypatch):
    monkeypatch.setattr("recloser._databases.cancelling.KEEP_OPEN", 0.1)
    relay, pooler = scene.add_relay(), scene.add_pgbouncer()
    scene.time_out(driver, relay.hold_new_connections)
    wait_for(lambda: "client unexpected eof" in pooler.log)
    relay.thaw()
    wait_for(lambda: not requests_under_way())
    psycopg.connect(pooler.url).close()


def test_over_tls_the_request_goes_before_psycopg_lets_go(scene, monkeypatch):
    monkeypatch.setattr("recloser._databases.cancelling.TLS_HEAD_START", 1.5)
    scene.add_pgbouncer(tls=True)
    scene.time_out("psycopg")
    wait_for(lambda: not scene.is_running())


def test_requests_that_get_no_answer_are_few_and_are_given_up(scene, postgres, monkeypatch):
    monkeypatch.setattr("recloser._databases.cancelling.MOST_AT_ONCE", 1)
    monkeypatch.setattr("recloser._databases.cancelling.GIVE_UP", 1.5)
    wait_for(lambda: not requests_under_way())
    for driver in ("psycopg", "asyncpg"):
        relay = scene.add_relay()
        scene.time_out(driver, relay.hold_new_connections)
        assert requests_under_way() <= 1
        scene.port = postgres.port
    wait_for(lambda: not requests_under_way())
