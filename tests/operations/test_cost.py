"""Reading the status takes a bounded share of the app's time, and stays true."""

import asyncio
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import pytest
import webtest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from harness.servers import wait_for
from recloser import Registry, asgi, wsgi
from recloser._breaker.reporting import snapshot
from recloser._sharing.sync_loop import SyncLoop
from recloser._status import route, time_budget
from recloser.metrics.otel import instrument
from recloser.testing import ManualClock
from tests.operations.scenes import TOKEN, fail, succeed

TRUSTED = {"Authorization": f"Bearer {TOKEN}"}
COST = 0.05


@pytest.fixture
def reads(monkeypatch):
    """How often each breaker, or the keys of each family, has been read."""
    counts, read = Counter(), snapshot._read

    def counted(now, gate, stats):
        counts[gate.name if gate.key is None else "keys"] += 1
        return read(now, gate, stats)

    monkeypatch.setattr(snapshot, "_read", counted)
    return counts


@pytest.fixture
def wall(monkeypatch, reads):
    """The time as the route knows it, in which reading a breaker is `COST` seconds of work."""
    wall = ManualClock()
    made = partial(time_budget.TimeBudget, clock=wall, work=lambda: reads.total() * COST)
    monkeypatch.setattr(route, "TimeBudget", made)
    return wall


@pytest.fixture
def workers(tmp_path):
    made = [Registry(f"sqlite:///{tmp_path}/store.db") for _ in range(2)]
    for registry in made:
        succeed(registry.register("search"))
    wait_for(lambda: all(each._snapshot().coverage.workers == 2 for each in made))
    yield made
    for registry in made:
        registry.close()


def web(registry):
    return webtest.TestApp(wsgi.CircuitBreakerMiddleware(None, registry, token=TOKEN))


def crowd(app, path="/_breakers"):
    """Reads until an answer is not a new one."""
    answers = (app.get(path, status="*") for _ in range(20))
    return next(each for each in answers if {"Age", "Retry-After"} & set(each.headers))


def test_a_crowd_gets_a_tenth_of_the_time_and_no_answer_is_old(registry, wall, reads):
    search, app = registry.register("search"), web(registry)
    for calls in range(1, 1001):
        succeed(search)
        wall.advance(0.02)
        assert calls - app.get("/_breakers").json["breakers"]["search"]["calls"]["success"] <= 26
    assert reads["search"] * COST <= 0.1 * 20 + time_budget.MOST_SAVED + 2 * COST + 1e-6


def test_within_its_share_every_answer_is_new(registry, wall):
    search, app = registry.register("search"), web(registry)
    for calls in range(1, 50):
        succeed(search)
        wall.advance(0.5)
        assert app.get("/_breakers/search").json["calls"]["success"] == calls


def test_two_hundred_readers_at_once_read_no_key_and_the_family_a_few_times(registry, wall, reads):
    hooks = registry.family("hooks", failure_threshold=1)
    for number in range(1000):
        fail(hooks[number])

    async def read_together():
        transport = httpx.ASGITransport(asgi.CircuitBreakerMiddleware(None, registry))
        async with httpx.AsyncClient(transport=transport, base_url="http://app") as client:
            asking = (client.get(f"/_breakers?detail&n={number}") for number in range(200))
            return await asyncio.gather(*asking)

    answers = asyncio.run(read_together())
    assert {each.json()["breakers"]["hooks"]["family"]["tripped"] for each in answers} == {1000}
    assert (reads["keys"], reads["hooks"] <= 7) == (0, True)


def test_a_long_read_takes_neither_the_event_loop_nor_its_threads(registry, wall, monkeypatch):
    registry.register("search")
    threads, read = [], snapshot._read
    monkeypatch.setattr(
        snapshot, "_read", lambda *given: threads.append(threading.get_ident()) or read(*given)
    )

    async def read_twice():
        asyncio.get_running_loop().set_default_executor(spent := ThreadPoolExecutor())
        spent.shutdown()
        transport = httpx.ASGITransport(asgi.CircuitBreakerMiddleware(None, registry))
        async with httpx.AsyncClient(transport=transport, base_url="http://app") as client:
            for _ in range(2):
                await client.get("/_breakers")

    asyncio.run(read_twice())
    assert (len(threads), threading.get_ident() in threads) == (2, False)


def test_a_crowd_hides_no_order_and_costs_an_operator_nothing(registry, wall):
    search, app = registry.register("search"), web(registry)
    crowd(app)
    succeed(search)
    assert app.get("/_breakers", headers=TRUSTED).json["breakers"]["search"]["calls"]["success"]
    app.post_json("/_breakers/search", {"action": "open", "reason": "secret"}, headers=TRUSTED)
    answer = app.get("/_breakers")
    assert (answer.json["status"], "secret" in answer.text) == ("degraded", False)
    search.reset()
    assert app.get("/_breakers").json["status"] == "ok"


def test_a_crowd_hides_no_order_that_another_worker_took(workers, wall):
    crowd(app := web(workers[0]))
    workers[1]["search"].force_closed()
    wait_for(lambda: app.get("/_breakers").json["breakers"]["search"]["override"] == "closed")


def test_old_counters_are_not_given_where_another_worker_may_have_given_newer(workers, wall):
    refusal = crowd(app := web(workers[0]), path := "/_breakers?format=prometheus")
    assert refusal.status_int == 429
    assert "recloser_calls_total" in app.get(path, headers=TRUSTED)
    wall.advance(int(refusal.headers["Retry-After"]))
    assert "recloser_calls_total" in app.get(path)


def test_one_breaker_is_read_and_exchanged_alone(workers, reads, monkeypatch):
    registry, asked, sync = workers[0], [], SyncLoop.sync
    for number in range(100):
        registry.register(f"other-{number}")

    def noting(loop, timeout, only):
        asked.append([replica.gate.name for replica in only])
        return sync(loop, timeout, only)

    monkeypatch.setattr(SyncLoop, "sync", noting)
    web(registry).get("/_breakers/search")
    web(registry).post_json("/_breakers/search", {"action": "open"}, headers=TRUSTED)
    registry["search"].status()
    assert (reads, asked) == ({"search": 3}, [["search"]] * 3)


def test_opentelemetry_asks_the_store_once_a_collection(workers, reads, monkeypatch):
    asked, sync = [], SyncLoop.sync
    monkeypatch.setattr(SyncLoop, "sync", lambda *given: asked.append(1) or sync(*given))
    provider = MeterProvider([reader := InMemoryMetricReader()])
    instrument(workers[0], meter_provider=provider)
    reads.clear()
    for collections in (1, 2):
        reader.get_metrics_data()
        assert (len(asked), reads["search"]) == (collections, collections)
    provider.shutdown()
