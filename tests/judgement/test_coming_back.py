"""Coming back is not much slower than with no breaker."""

import asyncio
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psycopg
import psycopg_pool
import pytest

from harness.postgres import find_programs, serve_postgres
from harness.servers import wait_for
from recloser import CircuitOpenError, Registry
from tests.conftest import required
from tests.core.scenes import Call, DownError, fail, on_threads, rejection


def half_open(registry, **settings):
    breaker = registry.register("dep", **settings)
    fail(breaker, 5)
    wait_for(lambda: breaker.state == "half_open")
    return breaker


# Cheap probes


def waits_after_probes(breaker, clock, seconds):
    for _ in range(300):
        breaker.call(clock.advance, 0.05)
    for _ in range(5):
        clock.advance(0.05)
        fail(breaker)
    waits = []
    for _ in range(40):
        clock.advance(rejection(breaker).retry_after + 1e-6)
        probe = Call(breaker)
        clock.advance(seconds)
        probe.fail()
        waits.append(rejection(breaker).retry_after)
    return waits


def test_two_dozen_probes_that_fail_at_once_do_not_lengthen_the_wait(registry, clock):
    waits = waits_after_probes(registry.register("dep"), clock, 0.001)
    assert max(waits[:24]) < 0.2 < 0.8 < waits[24] < waits[-1]


def test_probes_that_take_time_to_fail_do(registry, clock):
    assert waits_after_probes(registry.register("dep"), clock, 1)[0] > 0.8


@pytest.mark.slow
def test_a_restart_under_a_pool_of_twenty_costs_five_times_its_dead_connections_at_most():
    with (
        serve_postgres(required("PostgreSQL", find_programs())) as server,
        psycopg_pool.ConnectionPool(server.url, min_size=20, open=True) as pool,
    ):

        @Registry().register("db")
        def query():
            with pool.connection() as connection:
                return connection.execute("SELECT true").fetchone()[0]

        def lost_of(calls):
            answers = 0
            for _ in range(calls):
                with suppress(psycopg.OperationalError, CircuitOpenError):
                    answers += query()
                time.sleep(0.05)
            return calls - answers

        pool.wait()
        assert lost_of(40) == 0
        server.process.send_signal(signal.SIGINT)
        server.process.wait()
        server.start()
        wait_for(lambda: server.log.count("ready to accept connections") == 2)
        assert 20 <= lost_of(110) <= 100
        assert lost_of(10) == 0


# Waiting for the verdict


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 4])
def test_requests_that_come_at_once_after_stale_connections_are_served(postgres, tmp_path, workers):
    registries = [Registry(f"sqlite://{tmp_path}/store.db") for _ in range(workers)]
    breakers = [each.register("db") for each in registries]

    def query(connection=None):
        with connection or psycopg.connect(postgres.url) as connection:
            return connection.execute("SELECT true").fetchone()[0]

    for stale in [psycopg.connect(postgres.url) for _ in range(5)]:
        with psycopg.connect(postgres.url) as other:
            other.execute("SELECT pg_terminate_backend(%s, 5000)", [stale.info.backend_pid])
        with pytest.raises(psycopg.OperationalError):
            breakers[0].call(query, stale)
    wait_for(lambda: {each.state for each in breakers} == {"half_open"})
    turns, together = iter(breakers * 24), threading.Barrier(24)

    def request():
        breaker = next(turns)
        together.wait()
        return breaker.call(lambda: time.sleep(0.02) or True)

    assert on_threads(24, request) == [True] * 24
    for each in registries:
        each.close()


@pytest.mark.slow
@pytest.mark.parametrize("error", [None, DownError()])
def test_async_callers_share_the_probes_verdict(error):
    breaker, sent = half_open(Registry()), []

    async def work():
        sent.append(None)
        await asyncio.sleep(0.02)
        if error:
            raise error

    async def main():
        return await asyncio.gather(
            *(breaker.call(work) for _ in range(24)), return_exceptions=True
        )

    refused = sum(isinstance(each, CircuitOpenError) for each in asyncio.run(main()))
    assert (len(sent), refused) == ((1, 23) if error else (24, 0))


@pytest.mark.slow
def test_only_a_young_probe_is_waited_for(monkeypatch):
    breaker, pauses = half_open(Registry()), []
    with ThreadPoolExecutor(1) as elsewhere:
        probe = elsewhere.submit(Call, breaker).result()
    sleep = time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: sleep(pauses.append(seconds) or seconds))
    rejection(breaker)
    assert 0 < sum(pauses) <= 0.26
    pauses.clear()
    rejection(breaker)
    assert pauses == []
    probe.succeed()


@pytest.mark.parametrize("why", ["a replaced clock", "its own thread", "a setting", "a loop"])
def test_nobody_waits_where_that_cannot_help(why, clock, monkeypatch):
    registry = Registry(clock=clock) if why == "a replaced clock" else Registry()
    breaker = registry.register("dep", open_timeout=0.01)
    fail(breaker, 5)
    clock.advance(1)
    wait_for(lambda: breaker.state == "half_open")
    breaker.configure(open_timeout=9 if why == "a setting" else None)
    with ThreadPoolExecutor(1) as elsewhere:
        probe = (
            Call(breaker) if why == "its own thread" else elsewhere.submit(Call, breaker).result()
        )
    monkeypatch.setattr(time, "sleep", pytest.fail)

    async def on_a_loop():
        return rejection(breaker)

    error = asyncio.run(on_a_loop()) if why == "a loop" else rejection(breaker)
    assert isinstance(error, CircuitOpenError)
    probe.succeed()
