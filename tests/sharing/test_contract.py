"""What both stores must do."""

import itertools
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from unittest.mock import Mock

import anyio
import pytest

from harness.servers import wait_for
from recloser import CircuitOpenError
from recloser._breaker import Gate, gate_of
from recloser._sharing import replica
from recloser._sharing.channel import HostChannel
from recloser._sharing.stores.location import locate
from recloser._sharing.stores.protocol import Swap
from recloser.testing import collect_events
from tests.sharing.fleet import exchange, fail, is_rejected

pytestmark = pytest.mark.slow

KEY, HOST_KEY = "fleet:dependency", "host:circuit:dependency"
ONE_FAILURE = {"failure_threshold": 1, "open_timeout": 600}


def test_of_racing_swaps_one_wins(store):
    def swap(number):
        connection = locate(store.url).open("default", "here")
        barrier.wait()
        [won] = connection.swap([Swap("key", None, b"%d" % number, 60, False)])
        [held] = connection.read(["key"])
        connection.close()
        return won, int(held)

    barrier = threading.Barrier(8)
    with ThreadPoolExecutor(8) as pool:
        wins, held = zip(*pool.map(swap, range(8)), strict=True)
    assert sum(wins) == 1
    assert set(held) == {wins.index(True)}


def test_a_record_is_gone_after_its_life(store):
    connection = locate(store.url).open("default", "here")
    connection.swap([Swap("brief", None, b"1", 0.2, False), Swap("kept", None, b"2", None, False)])
    assert connection.read(["brief", "kept"]) == [b"1", b"2"]
    wait_for(lambda: connection.read(["brief", "kept"]) == [None, b"2"])
    connection.close()


# The counts that trip


def test_failures_on_different_workers_add_up(workers):
    fleet = workers(4, failure_threshold=4, open_timeout=30)
    for worker in fleet[:3]:
        worker.fail()
    exchange(*fleet)
    assert [worker.breaker.state for worker in fleet] == ["closed"] * 4
    fleet[3].fail()
    for worker in fleet:
        worker.becomes("open")
        assert worker.shown()["cause"] == "4 failures in a row"


def test_a_success_on_another_worker_ends_the_run(workers):
    a, b = workers(2, failure_threshold=5)
    with collect_events(a.registry, "open") as opened:
        for _ in range(3):
            a.fail(4)
            time.sleep(0.3)
            b.succeed()
            time.sleep(0.3)
        a.fail(4)
        exchange(a, b)
    assert opened == []


def test_a_success_from_before_a_run_does_not_end_it_by_arriving_late(workers):
    a, b = workers(2, failure_threshold=4, open_timeout=30)
    b.succeed(2)
    time.sleep(0.03)  # more than two workers' ideas of the store's time can differ
    a.fail(2)
    exchange(a, b)
    b.fail(2)
    a.becomes("open")


def test_the_failure_rate_is_of_all_workers_calls(workers):
    a, b = workers(2, failure_rate=0.5, minimum_calls=20, open_timeout=30)
    b.succeed(30)
    exchange(b, a)
    a.fail(29)
    exchange(a, b)
    assert (a.breaker.state, b.breaker.state) == ("closed", "closed")
    b.fail()
    a.becomes("open")
    assert a.shown()["cause"] == "30 of 60 calls failed within 30 s"


def test_a_new_worker_knows_the_error_rate(workers):
    [a] = workers(1)
    for _ in range(60):
        a.fail()
        a.succeed(2)
    exchange(a)
    [b] = workers(1)
    b.fail(8)
    exchange(b, a)
    assert b.breaker.state == "closed"
    with suppress(CircuitOpenError):
        b.fail(7)
    b.becomes("open")


def test_a_hung_call_opens_the_others_with_no_further_call(workers):
    a, b = workers(2, failure_threshold=1, slow_call=0.1, open_timeout=30)
    with a.breaker:
        b.becomes("open")


# State


def test_a_worker_that_starts_later_is_open_and_overwrites_nothing(workers, store, hire):
    [a] = workers(1, failure_threshold=2, open_timeout=30)
    a.fail(2)
    exchange(a)
    b = hire(store.url, join=False, failure_threshold=2, open_timeout=30)
    with pytest.raises(CircuitOpenError) as rejection:
        b.succeed()
    assert 25 < rejection.value.retry_after <= 30
    exchange(b, a)
    assert a.breaker.state == "open"


@pytest.mark.anyio
async def test_an_async_call_joins_too(workers, store, hire):
    [a] = await anyio.to_thread.run_sync(workers, 1)
    a.breaker.force_open()
    await anyio.to_thread.run_sync(exchange, a)
    with pytest.raises(CircuitOpenError):
        await hire(store.url, join=False).breaker.call(anyio.sleep, 0)


def test_a_clock_that_is_a_minute_fast_waits_the_same(workers, store, hire):
    [a] = workers(1, failure_threshold=1, open_timeout=30)
    b = hire(store.url, clock=lambda: time.monotonic() + 60, failure_threshold=1, open_timeout=30)
    b.fail()
    exchange(b, a)
    assert a.shown()["retry_after"] == pytest.approx(b.shown()["retry_after"], abs=0.5)
    assert a.shown()["retry_after"] > 25


def test_a_step_of_the_wall_clock_moves_no_deadline(workers, monkeypatch):
    [a] = workers(1, failure_threshold=1, open_timeout=30)
    a.fail()
    exchange(a)
    wall = time.time
    monkeypatch.setattr(time, "time", lambda: wall() + 3600)
    [b] = workers(1, failure_threshold=1, open_timeout=30)
    assert 25 < b.shown()["retry_after"] <= 30


def test_a_record_from_before_the_stores_clock_stepped_back_keeps_its_wait(workers, store):
    [a] = workers(1, failure_threshold=1, open_timeout=30)
    a.fail()
    a.registry.close()
    record = json.loads(store.records()[HOST_KEY])
    for field in ("written", "since", "probe_at", "outage_began"):
        record[field] += 3600
    store.put(HOST_KEY, json.dumps(record))
    [b] = workers(1)
    assert 25 < b.shown()["retry_after"] <= 30


def test_names_and_namespaces_are_separate(store, hire):
    tripped = hire(store.url, name="b:c", namespace="a", failure_threshold=1, open_timeout=30)
    others = [
        hire(store.url, name="b:d", namespace="a"),
        hire(store.url, name="b:c", namespace="z"),
        hire(store.url, name="c", namespace="a:b"),
    ]
    tripped.fail()
    exchange(tripped, *others)
    assert [worker.breaker.state for worker in others] == ["closed"] * 3


def test_overrides_reach_every_worker(workers):
    a, b = workers(2)
    a.breaker.force_open("maintenance")
    b.becomes("open")
    assert b.shown()["reason"] == "maintenance"
    b.breaker.force_closed()
    a.becomes("closed")
    a.fail(20)
    assert a.order("reset")["shared"] is True
    wait_for(lambda: b.shown()["override"] is None)
    a.breaker.force_open(duration=0.5)
    b.becomes("open")
    b.becomes("closed")


def test_idle_records_expire_but_an_override_does_not(workers, store):
    [a] = workers(1)
    for act, life in [
        (a.succeed, pytest.approx(86400, abs=60)),
        (a.breaker.force_open, None),
        (lambda: a.breaker.force_open(duration=7 * 86400), pytest.approx(8 * 86400, abs=60)),
        (a.breaker.reset, pytest.approx(86400, abs=60)),
    ]:
        act()
        exchange(a)
        assert store.life(KEY) == life


# Probes


def test_one_probe_goes_at_a_time_in_all(workers):
    fleet = workers(4, failure_threshold=1, open_timeout=0.5, call_timeout=10)
    fleet[0].fail()
    for worker in fleet:
        worker.becomes("open")
    for worker in fleet:
        worker.becomes("half_open")
    reached, go_on, barrier = [], threading.Event(), threading.Barrier(20)

    def probe(worker):
        barrier.wait()
        worker.breaker.call(lambda: (reached.append(worker), go_on.wait(10)))

    with ThreadPoolExecutor(20) as pool:
        calls = [pool.submit(probe, worker) for worker in fleet * 5]
        wait_for(lambda: sum(call.done() for call in calls) + len(reached) == 20)
        go_on.set()
    assert len(reached) == 1
    # The second success may come from any worker.
    other = next(worker for worker in fleet if worker is not reached[0])
    wait_for(lambda: not is_rejected(other.breaker))
    for worker in fleet:
        worker.becomes("closed")


def test_the_lease_of_a_probe_that_never_reports_expires_under_traffic(workers):
    a, b = workers(2, failure_threshold=1, open_timeout=0.6)
    a.fail()
    b.becomes("open")
    a.becomes("half_open")
    with ExitStack() as hung:
        hung.enter_context(a.breaker)
        assert is_rejected(b.breaker)
        wait_for(lambda: not is_rejected(b.breaker), 3, every=0.001)


def test_a_failed_probe_reopens_everyone(workers):
    a, b = workers(2, failure_threshold=1, open_timeout=0.7)
    a.fail()
    b.becomes("open")
    b.becomes("half_open")
    a.becomes("half_open")
    b.fail()
    a.becomes("open")


# Totals


def test_totals_are_exact_from_any_worker_and_outlive_one(workers, store):
    fleet = workers(3)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda worker: worker.succeed(5000), fleet * 2))
    fleet[0].fail(2)
    time.sleep(1)
    expected = {"success": 30000, "failure": 2, "ignored": 0, "rejected": 0}
    assert fleet[2].shown()["calls"] == expected
    assert fleet[2].status().items() >= {"scope": store.scope, "workers": 3}.items()
    fleet[0].succeed()
    fleet[0].registry.close()
    [late] = workers(1)
    assert late.shown()["calls"]["success"] == 30001
    assert late.shown()["latency"]["p50"] > 0
    assert late.status()["workers"] == 3


def test_a_write_whose_answer_is_lost_counts_once(workers, store, monkeypatch):
    [a] = workers(1)
    kind = type(locate(store.url).open("default", "here"))
    swap = kind.swap

    def swap_unheard(self, swaps):
        monkeypatch.undo()
        swap(self, swaps)
        raise TimeoutError

    monkeypatch.setattr(kind, "swap", swap_unheard)
    a.succeed(7)
    wait_for(lambda: kind.swap is swap)
    a.succeed(3)
    wait_for(lambda: a.status()["store"]["healthy"] and a.shown()["calls"]["success"] >= 10)
    assert a.shown()["calls"]["success"] == 10


def test_the_workers_put_back_what_the_store_loses(workers, store):
    a, b = workers(2)
    a.succeed(5)
    a.breaker.force_open("maintenance")
    exchange(a, b)
    store.lose_everything()
    [late] = workers(1)
    late.becomes("open")
    wait_for(lambda: late.status()["workers"] == 3)
    assert late.shown()["calls"]["success"] == 5
    late.breaker.reset()
    a.becomes("closed")


def test_an_old_snapshot_brings_back_no_lifted_override(workers, store):
    [a] = workers(1)
    a.succeed()
    a.breaker.force_open()
    exchange(a)
    snapshot = store.records()
    a.breaker.reset()
    a.succeed(4)
    exchange(a)
    for key, record in snapshot.items():
        store.put(key, record)
    exchange(a)
    assert (a.breaker.state, a.shown()["calls"]["success"]) == ("closed", 5)


def test_counts_from_before_and_after_a_loss_add_up(workers, store):
    fleet = workers(3)
    for worker in fleet:  # each has last seen a different total
        worker.succeed(100)
        worker.status()
    store.lose_everything()
    for worker in fleet:
        worker.succeed(7)
        worker.store_becomes(healthy=True)
    exchange(*fleet)
    assert [worker.shown()["calls"]["success"] for worker in fleet] == [321] * 3


def test_an_override_that_was_reset_long_ago_never_comes_back(workers, store, clock):
    stale, a = workers(2, failure_threshold=1, open_timeout=0.01, success_threshold=1)
    a.breaker.force_open()
    stale.becomes("open")
    stale.registry.close()
    a.breaker.reset()
    for _ in range(5):
        a.fail()
        wait_for(lambda: not is_rejected(a.breaker))
    exchange(a)
    store.lose_everything()
    exchange(stale, a, stale)
    assert (a.breaker.state, stale.breaker.state) == ("closed", "closed")


@pytest.mark.parametrize("key", [None, "acme"])
def test_a_worker_that_was_away_puts_no_override_back_into_an_empty_store(workers, store, key):
    def breaker_of(worker):
        return worker.registry.family("tenants")[key] if key else worker.breaker

    stale, a = workers(2)
    stales, given = breaker_of(stale), breaker_of(a)
    given.force_open()
    exchange(a, stale)
    assert stales.state == "open"
    stale.registry.close()
    given.reset()
    a.registry.close()
    store.lose_everything()
    exchange(stale)
    [new] = workers(1)
    news = breaker_of(new)
    exchange(new)
    assert (stales.state, news.state) == ("closed", "closed")


def test_a_worker_that_was_away_keeps_an_override_that_still_holds(workers):
    [a] = workers(1)
    a.order("open")
    a.registry.close()
    with collect_events(a.registry, "close") as closed:
        exchange(a)
    assert (a.breaker.state, closed) == ("open", [])


def test_an_order_given_while_the_store_comes_back_is_sent(workers, store, monkeypatch):
    a, b = workers(2)
    kind = type(locate(store.url).open("default", "here"))
    a.registry.close()
    read, calls = kind.read, itertools.count()

    def read_unsteadily(self, keys):
        if (call := next(calls)) == 0:
            raise TimeoutError
        stored = read(self, keys)
        if call == 1:
            monkeypatch.setattr(kind, "read", read)
            family["acme"].force_open()
        return stored

    b.registry.close()
    family = a.registry.family("tenants")
    monkeypatch.setattr(kind, "read", read_unsteadily)
    assert a.breaker.state == "closed"
    wait_for(lambda: kind.read is read)
    theirs = b.registry.family("tenants")
    wait_for(lambda: theirs["acme"].state == "open", 5)


def test_a_shadow_worker_adds_to_the_totals_and_changes_nobodys_state(workers):
    [live], shadows = workers(1), workers(2, shadow=True, failure_threshold=2, open_timeout=30)
    for shadow in shadows:
        shadow.fail()
    shadows[0].becomes("open")
    shadows[0].fail(20)
    exchange(*shadows, live)
    assert (live.breaker.state, live.shown()["calls"]["failure"]) == ("closed", 22)
    shadows[0].breaker.configure(shadow=False)
    exchange(shadows[0], live)
    assert live.breaker.state == "closed"


def test_a_blocking_call_on_an_event_loop_is_the_only_probe(workers):
    fleet = workers(4, failure_threshold=1, open_timeout=0.3, call_timeout=10)
    fleet[0].fail()
    for state in ("open", "half_open"):
        for worker in fleet:
            worker.becomes(state)
    reached, barrier = [], threading.Barrier(4)

    async def serve(worker):
        barrier.wait()
        with suppress(CircuitOpenError), worker.breaker:
            reached.append(time.sleep(0.3))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda worker: anyio.run(serve, worker), fleet))
    assert len(reached) == 1


def test_a_long_probe_keeps_its_slot_while_its_worker_lives(workers, monkeypatch):
    monkeypatch.setattr(replica, "LEASE_SECONDS", 0.9)
    a, b = workers(2, failure_threshold=1, open_timeout=0.2, call_timeout=120)
    a.fail()
    a.becomes("half_open")
    with a.breaker:
        for _ in range(15):
            time.sleep(0.1)
            assert is_rejected(b.breaker)
        a.registry.close()
        wait_for(lambda: not is_rejected(b.breaker), 2)


def test_sharing_resumes_if_its_thread_once_fails_to_start(workers, store, hire, monkeypatch):
    [a] = workers(1)
    a.breaker.force_open()
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", Mock(side_effect=RuntimeError))
        (b := hire(store.url, join=False)).succeed()
    b.becomes("open")


def test_a_slow_listener_holds_up_no_sharing(workers):
    a, b = workers(2)
    entered, go_on = threading.Event(), threading.Event()
    b.breaker.on("open", lambda event: (entered.set(), go_on.wait(10)))
    with collect_events(b.breaker, "close") as closed:
        a.breaker.force_open()
        assert entered.wait(5)
        a.breaker.reset()
        b.becomes("closed")
        go_on.set()
        wait_for(lambda: closed)


# Records


@pytest.mark.parametrize(
    "damage", [b"", b"\xff\xfe{", b"[]", b'{"version": 2}', b"[" * 50000], ids=len
)
@pytest.mark.parametrize("key", [KEY, HOST_KEY])
def test_a_damaged_record_is_reported_and_replaced(workers, store, caplog, damage, key):
    workers(1)[0].registry.close()
    store.put(key, damage)
    a, b = workers(2, failure_threshold=1, open_timeout=30)
    a.fail()
    b.becomes("open")
    assert caplog.text.count("shared record of breaker 'dependency' is damaged") == 1


def test_a_newer_record_is_reported_and_never_overwritten(workers, store, caplog):
    workers(1)[0].registry.close()
    store.put(KEY, newer := b'{"version": 3, "anything": true}')
    [a] = workers(1, failure_threshold=2, open_timeout=0.2)
    a.fail(2)
    assert a.breaker.state == "open"
    wait_for(lambda: not is_rejected(a.breaker) and a.breaker.state == "closed")
    assert a.order("open")["shared"] is False
    assert a.shown()["calls"]["failure"] == 2
    assert store.records()[KEY] == newer
    assert caplog.text.count("is from a newer Recloser (it has version 3") == 1


# Families


def test_a_familys_key_is_one_breaker_across_workers(workers):
    a, b = workers(2)
    hosts_a, hosts_b = (
        w.registry.family("hosts", failure_threshold=2, open_timeout=30) for w in (a, b)
    )
    fail(hosts_a["x"])
    fail(hosts_b["x"])
    fail(hosts_a["y"], 2)
    hosts_b["z"].call(int)
    wait_for(lambda: hosts_a["x"].state == hosts_b["x"].state == "open")
    wait_for(lambda: "y" in hosts_b and hosts_b["y"].state == "open")
    exchange(a, b)
    assert a.shown("hosts")["calls"] == {"success": 1, "failure": 4, "ignored": 0, "rejected": 0}

    [late] = workers(1)
    hosts_late = late.registry.family("hosts", failure_threshold=2, open_timeout=30)
    wait_for(lambda: hosts_late["y"].state == "open")
    hosts_late.reset()
    wait_for(lambda: hosts_a["y"].state == "closed")
    hosts_a.force_open()
    wait_for(lambda: is_rejected(hosts_b["never seen"]))


def test_a_familys_reset_reaches_every_key_once(workers, store, hire):
    fleet = [*workers(2), hire(store.url, host="elsewhere")]
    settings = {"max_keys": 100, "failure_threshold": 2, "open_timeout": 600}
    families = [worker.registry.family("hooks", **settings) for worker in fleet]
    keys = [f"{number * 7919}.example" for number in range(90)]  # some have one slot

    def become(tripped):
        exchange(*fleet)
        wait_for(lambda: sum(busy[key].state == "open" for key in keys) == tripped, 10)

    for busy, resetting in ((families[0], families[1]), (families[2], families[0])):
        for _ in range(2):  # the second time, straight after a reset
            for key in keys:
                with suppress(CircuitOpenError):
                    fail(busy[key], 2)
            become(90)
            time.sleep(0.3)
            become(90)
            resetting.reset()
            become(0)
            wait_for(lambda: [each.status()["family"]["tripped"] for each in families] == [0] * 3)


def test_a_familys_reset_lifts_its_keys_overrides_but_no_later_one(workers):
    a, b = workers(2)
    ours, theirs = (worker.registry.family("hooks") for worker in (a, b))
    ours["earlier"].force_open()
    ours.force_closed()
    ours.reset()
    ours["later"].force_open()
    exchange(a, b)
    [late] = workers(1)
    for hooks in (ours, theirs, late.registry.family("hooks")):
        exchange(a, b, late)
        assert (hooks["earlier"].state, hooks["later"].state) == ("closed", "open")


def test_a_reset_that_is_heard_late_closes_no_later_trip(workers):
    a, b = workers(2)
    ours, theirs = (worker.registry.family("hooks", **ONE_FAILURE) for worker in (a, b))
    fail(theirs["earlier"])
    exchange(a, b)
    channel, may_hear = gate_of(theirs).replica.fleet, threading.Event()
    hear = channel.arrived
    channel.arrived = lambda offset: may_hear.wait(30) and hear(offset)
    ours.reset()
    exchange(a)
    time.sleep(0.1)
    fail(theirs["later"])
    assert gate_of(theirs["earlier"]).circuits.own.state != "closed"
    may_hear.set()
    for hooks in (ours, theirs):
        exchange(a, b)
        assert (hooks["earlier"].state, hooks["later"].state) == ("closed", "open")


@pytest.mark.parametrize("of_family", [True, False])
def test_a_reset_forgets_failures_that_are_on_their_way(workers, monkeypatch, of_family):
    def reset_and_merge(channel, *arguments):
        if channel is gate_of(key).replica.host and not has_reset.is_set():
            (hooks if of_family else key).reset()
            has_reset.set()
        return merge(channel, *arguments)

    [a] = workers(1)
    hooks, has_reset = a.registry.family("hooks", **ONE_FAILURE), threading.Event()
    key, merge = hooks["acme"], HostChannel.merge
    exchange(a)
    monkeypatch.setattr("recloser._sharing.journal.SKEW", 5)  # however slow this machine is
    monkeypatch.setattr(HostChannel, "merge", reset_and_merge)
    fail(key)
    assert has_reset.wait(5)
    exchange(a)
    assert key.state == "closed"


def test_a_familys_reset_lets_go_of_its_lock_before_it_decides_for_each_key(workers, monkeypatch):
    def note(gate):
        if gate.key and threading.current_thread() is threading.main_thread():
            was_locked.append(gate.lock.is_held())
        refresh(gate)

    hooks = workers(1)[0].registry.family("hooks", **ONE_FAILURE)
    for key in range(5):
        fail(hooks[key])
    was_locked, refresh = [], Gate.refresh
    monkeypatch.setattr(Gate, "refresh", note)
    hooks.reset()
    assert was_locked == [False] * 5


def test_a_familys_records_are_bounded(workers, store):
    [a] = workers(1)
    hosts = a.registry.family("hosts", max_keys=10, failure_threshold=1, open_timeout=30)
    for key in range(400):
        fail(hosts[key])
        time.sleep(0.001)
    exchange(a)
    assert 10 < len(store.records()) <= 2 * (4 * 10 + 1)
    assert a.shown("hosts")["calls"]["failure"] == 400


def test_a_keys_override_spreads_after_eviction_and_from_a_taken_slot(workers):
    a, b = workers(2)
    hosts_a, hosts_b = (worker.registry.family("hosts", max_keys=2) for worker in (a, b))
    held = hosts_a["held"]
    for key in range(40):
        fail(hosts_a[key])
        exchange(a)
    assert "held" not in hosts_a
    held.force_open()
    wait_for(lambda: "held" in hosts_b and hosts_b["held"].state == "open")


def test_healthy_keys_have_no_record(workers, store):
    [a] = workers(1)
    hosts = a.registry.family("hosts")
    for key in range(50):
        hosts[key].call(int)
    exchange(a)
    assert list(store.records()) == ["fleet:hosts"]


def test_a_process_whose_first_call_is_on_a_key_joins(workers, store, hire):
    [a] = workers(1)
    a.registry.family("hosts")["x"].force_open()
    exchange(a)
    assert is_rejected(hire(store.url, join=False).registry.family("hosts")["x"])
