"""Several hosts on one Redis."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from harness.relay import relay_to
from harness.servers import HOST, wait_for
from recloser import CircuitOpenError
from tests.sharing.fleet import Redis, Worker, exchange, fail, is_rejected, traffic

pytestmark = pytest.mark.slow


@pytest.fixture
def store(redis_server):
    store = Redis(redis_server)
    with store.client:
        yield store


@pytest.fixture
def hosts(store, hire):
    names = (f"host {number}" for number in range(1000))
    return lambda count, **settings: [
        hire(store.url, host=next(names), **settings) for _ in range(count)
    ]


def trip(*sick):
    for host in sick:
        with suppress(CircuitOpenError):
            host.fail(5)
        exchange(host)


@pytest.mark.parametrize("was_well", [False, True], ids=["from its start", "later"])
def test_one_sick_host_costs_the_others_nothing(hosts, was_well):
    sick, busy, quiet = hosts(3, open_timeout=0.1)
    sick.succeed(10 * was_well)
    with traffic(sick.fail, busy.succeed) as tallies:
        time.sleep(1)
        quiet.succeed()
        hosts(1)[0].succeed()
    assert (tallies[0][1] > 50, tallies[1][1]) == (True, 0)


def test_two_sick_hosts_do_not_stop_a_new_one(hosts):
    trip(*hosts(2, open_timeout=30))
    assert not is_rejected(hosts(1)[0].breaker)


def test_a_host_with_a_recent_success_goes_by_its_own_calls(hosts, clock):
    [quiet] = hosts(1, open_timeout=3000, clock=lambda: time.monotonic() + clock())
    quiet.succeed()
    exchange(quiet)
    trip(*hosts(3, open_timeout=3000))
    exchange(quiet)
    assert quiet.breaker.state == "closed"
    clock.advance(61)
    assert is_rejected(quiet.breaker)


def test_any_hosts_success_closes_the_fleet(hosts):
    [well] = hosts(1)
    well.succeed()
    exchange(well)
    trip(*hosts(3, open_timeout=30))
    [new] = hosts(1)
    assert (is_rejected(new.breaker), new.shown()["state"]) == (True, "open")
    well.succeed()
    new.becomes("closed")


def test_each_busy_host_sends_a_dead_dependency_few_calls(store, hire):
    fleet = [hire(store.url, host=host, open_timeout=30) for host in "aaaabbbbcccc"]
    for worker in fleet:
        worker.succeed(20)
    exchange(*fleet)
    for worker in (fleet[0::4] + fleet[1::4] + fleet[2::4] + fleet[3::4]) * 4:
        with suppress(CircuitOpenError):
            worker.fail()
        time.sleep(0.01)
    exchange(*fleet)
    assert 15 <= fleet[0].shown()["calls"]["failure"] <= 3 * 8
    assert fleet[0].shown()["hosts"] == {"closed": 0, "open": 3, "half_open": 0}


def test_new_hosts_that_come_and_go_spare_a_dead_dependency_and_the_store(store, hosts):
    reached = 0
    for number in range(500):
        worker = Worker(store.url, host=f"pod {number}", open_timeout=600)
        with suppress(CircuitOpenError):
            worker.fail()
            reached += 1
        worker.registry.close()
    assert 5 <= reached <= 20
    calls = hosts(1)[0].shown()["calls"]
    assert (calls["failure"], calls["rejected"]) == (reached, 500 - reached)
    lives = [store.client.ttl(key) for key in store.client.keys("*:host:*")]
    assert 0 < min(lives) <= max(lives) <= 1500


def probes_at_once(workers):
    for worker in workers:
        worker.becomes("half_open")
    reached, go_on, barrier = [], threading.Event(), threading.Barrier(len(workers))

    def probe(worker):
        barrier.wait()
        worker.breaker.call(lambda: (reached.append(worker), go_on.wait(10)))

    with ThreadPoolExecutor(len(workers)) as pool:
        calls = [pool.submit(probe, worker) for worker in workers]
        wait_for(lambda: sum(call.done() for call in calls) + len(reached) == len(workers))
        go_on.set()
    return len(reached)


def test_the_fleets_followers_share_one_probe(hosts):
    followers = hosts(4, open_timeout=0.7)
    trip(*hosts(3, open_timeout=0.7))
    assert probes_at_once(followers) == 1
    for host in followers:
        host.becomes("closed")


@pytest.mark.parametrize("added", [0.03, 0.15])
def test_a_host_has_one_probe_at_a_time_however_far_redis_is(redis_server, hire, added):
    with relay_to(redis_server.port) as far:
        far.delay = added / 2
        url = f"redis://{HOST}:{far.port}"
        fleet = [hire(url, failure_threshold=1, open_timeout=1, call_timeout=10) for _ in range(4)]
        for worker in fleet:
            worker.store_becomes(healthy=True)
        fleet[0].fail()
        assert probes_at_once(fleet) == 1
        for worker in fleet:
            worker.registry.close()


def test_the_status_has_this_hosts_state_and_the_fleets_totals(hosts):
    sick, *well = hosts(3, open_timeout=30)
    well[0].succeed(2)
    trip(sick)
    exchange(*well, sick)
    for host, state in ((sick, "open"), (well[1], "closed")):
        shown = host.shown()
        assert (shown["state"], shown["hosts"]) == (state, {"closed": 2, "open": 1, "half_open": 0})
        assert (shown["calls"]["success"], shown["calls"]["failure"]) == (2, 5)
    metrics = well[1].web.get("/_breakers?format=prometheus").text
    assert 'recloser_hosts{breaker="dependency",state="open"} 1.0' in metrics
    sick.registry.close()
    assert well[1].shown()["hosts"] == {"closed": 2, "open": 0, "half_open": 0}


def test_orders_reach_every_host(hosts):
    sick, well = hosts(2, open_timeout=30)
    trip(sick)
    well.order("reset")
    sick.becomes("closed")
    sick.order("open")
    well.becomes("open")
    assert is_rejected(hosts(1)[0].breaker)


def test_a_familys_key_trips_on_its_own_host_alone(hosts):
    a, b = hosts(2)
    keys_a, keys_b = (each.registry.family("keys", open_timeout=30) for each in (a, b))
    fail(keys_a["x"], 5)
    keys_a["y"].force_open()
    wait_for(lambda: keys_b["y"].state == "open")
    assert (keys_a["x"].state, keys_b["x"].state) == ("open", "closed")


def test_the_environment_names_the_host(store, hire, monkeypatch):
    monkeypatch.setenv("RECLOSER_HOST", ' "web-1"\r')
    a, b = (hire(store.url, host=host, open_timeout=30) for host in (None, "web-1"))
    a.fail(5)
    b.becomes("open")
