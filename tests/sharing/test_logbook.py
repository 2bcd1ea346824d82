"""Incidents and ordered settings, between workers."""

import json
import time
from contextlib import closing, contextmanager
from functools import reduce
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.servers import wait_for
from recloser import Registry, time_left
from recloser._breaker.configuration import SettingsOrder, shortened
from recloser._rules.incidents import GivenOrder, Incident
from recloser._sharing.encoding import DamagedRecordError, decode_logbook, encode_logbook
from recloser._sharing.logbook import combined_orders
from recloser._sharing.record import Logbook
from recloser.testing import ManualClock
from tests.operations.scenes import fail, hang
from tests.sharing.fleet import exchange, is_rejected
from tests.sharing.test_record import DOCS, values

pytestmark = pytest.mark.slow

KEY = "logbook:dependency"
SAMPLE = Path(__file__).with_name("record-version-2-logbook.json").read_bytes()


def detail(worker):
    return worker.breaker.status(detail=True)


def configure(worker, settings, **fields):
    order = {"action": "configure", "settings": settings, **fields}
    headers = {"Authorization": "Bearer secret"}
    return worker.web.post_json("/_breakers/dependency", order, headers=headers).json


def timeout(worker):
    """What its next call goes by. Reading this asks the store nothing."""
    return worker.breaker._gate.settings.call_timeout


def counts(worker):
    return [(each["failed"], each["refused"]) for each in detail(worker)["incidents"]]


def test_a_healthy_breaker_has_no_logbook(workers, store):
    [a] = workers(1)
    a.succeed(100)
    a.fail()
    exchange(a)
    assert sorted(store.records()) == ["fleet:dependency", "host:circuit:dependency"]


def test_the_workers_counts_add_up_in_one_incident_that_outlives_them(workers):
    a, b = workers(2, failure_threshold=4, open_timeout=600)
    for worker in (a, b):
        worker.fail(2)
        exchange(a, b)
    for worker in (a, b):
        worker.becomes("open")
        assert all(is_rejected(worker.breaker) for _ in range(10))
    b.order("reset")
    wait_for(lambda: counts(a) == counts(b) == [(4, 20)])
    for worker in (a, b):
        worker.registry.close()
    [incident] = detail(workers(1)[0])["incidents"]
    assert (incident["failed"], incident["refused"], incident["hosts"]) == (4, 20, ["here"])
    assert [order["action"] for order in incident["orders"]] == ["reset"]


def test_a_keys_last_refusals_reach_the_store_as_the_worker_leaves(store):
    with closing(Registry(store.url)) as registry:
        fail(registry.family("hooks", failure_threshold=1)["acme"], 101)
    with closing(Registry(store.url)) as registry:
        [incident] = registry.family("hooks").status(detail=True)["incidents"]
    assert (incident["failed"], incident["refused"]) == (1, 100)


def test_a_hang_reaches_the_store_with_nobody_watching_and_no_call_ending(store, hire):
    ahead = ManualClock()
    worker = hire(store.url, clock=lambda: time.monotonic() + ahead())
    with hang(worker.breaker):
        ahead.advance(6)
        stored = json.loads(wait_for(lambda: store.records().get(KEY)))
    assert stored["incidents"][0]["troubles"] == ["hanging"]


def test_one_hosts_brownout_shows_though_the_fleet_is_well(redis_server, hire):
    sick, well = (hire(redis_server.url, host=name, failure_threshold=9) for name in ("s", "w"))
    for _ in range(40):
        sick.fail()
        sick.succeed()
    exchange(sick)
    well.succeed(2000)
    expected = [{"trouble": "failing", "hosts": 1, "names": ["s"]}]
    wait_for(lambda: well.shown().get("elsewhere") == expected)
    assert well.shown()["trouble"] == "other_hosts"


def test_an_order_reaches_every_worker_and_new_ones_and_so_does_lifting_it(workers, store, hire):
    a, b = workers(2)
    assert configure(a, {"call_timeout": "2s"})["shared"]
    wait_for(lambda: timeout(b) == 2)
    new = hire(store.url, host="elsewhere")
    assert timeout(new) == 2
    configure(new, {"open_timeout": 3})
    wait_for(lambda: len(a.shown()["configured"]["settings"]) == 2)
    assert configure(b, {})["shared"]
    wait_for(lambda: timeout(a) is timeout(new) is None)


def ordered(worker):
    return worker.breaker.status().get("configured", {}).get("settings")


@contextmanager
def unheard(worker):
    """Keep the worker's logbook from the store. Its other records go on being exchanged."""
    logbook = worker.breaker._gate.replica.logbook
    logbook.merge = lambda stored, sender: setattr(logbook, "_merged", None)
    yield
    del logbook.merge


@pytest.mark.parametrize("first_heard", [0, 1])
@pytest.mark.parametrize(
    ("first", "second", "total"),
    [
        (
            {"call_timeout": 2},
            {"open_timeout": 3},
            {"shadow": True, "call_timeout": 2, "open_timeout": 3},
        ),
        ({"call_timeout": 2}, {"call_timeout": 3}, {"shadow": True, "call_timeout": 3}),
        ({}, {"call_timeout": 2}, {"call_timeout": 2}),
        ({"call_timeout": 2}, {}, None),
    ],
)
def test_orders_add_up_as_they_were_given_whichever_reaches_the_store_first(
    workers, first, second, total, first_heard
):
    both = workers(2)
    configure(both[0], {"shadow": True})
    wait_for(lambda: ordered(both[1]))
    with unheard(both[1 - first_heard]):
        with unheard(both[first_heard]):
            configure(both[0], first)
            time.sleep(0.05)
            configure(both[1], second)
        wait_for(lambda: not both[first_heard].breaker._gate.configuration.unsent)
        exchange(*both)
    everyone = [*both, *workers(1)]
    wait_for(lambda: not any(each.breaker._gate.configuration.unsent for each in both))
    wait_for(lambda: [ordered(each) for each in everyone] == [total] * 3)


def test_many_orders_add_up_in_a_record_that_stops_growing(workers, store):
    a, b = workers(2)
    configure(a, {"shadow": True})
    for seconds in range(1, 16):
        configure((a, b)[seconds % 2], {"call_timeout": seconds})
    wait_for(lambda: ordered(a) == ordered(b) == {"shadow": True, "call_timeout": 15})
    assert len(json.loads(store.records()[KEY])["earlier_orders"]) == 9


def test_a_worker_that_missed_many_orders_brings_back_none_that_was_lifted(workers):
    a, b = workers(2)
    configure(a, {"shadow": True})
    wait_for(lambda: ordered(b))
    with unheard(b):
        configure(a, {})
        for seconds in range(1, 12):
            configure(a, {"call_timeout": seconds})
    configure(b, {"open_timeout": 3})
    wait_for(lambda: ordered(a) == ordered(b) == {"call_timeout": 11, "open_timeout": 3})


@given(st.lists(st.sampled_from(["", "a", "b", "c"]), min_size=1, max_size=30), st.integers(0, 30))
def test_an_older_list_of_orders_adds_nothing_to_a_newer_one(names, heard):
    orders = [SettingsOrder(at, 99, {name: at} if name else {}) for at, name in enumerate(names)]
    older, newer = shortened(orders[:heard]), shortened(orders)
    assert combined_orders(older, newer) == combined_orders(newer, older) == newer
    assert reduce(SettingsOrder.then, newer) == reduce(SettingsOrder.then, orders)


def test_a_lost_order_is_put_back_into_its_incident(workers, store):
    [a] = workers(1, failure_threshold=1, open_timeout=600)
    a.fail()
    wait_for(lambda: counts(a) == [(1, 0)] and KEY in store.records())
    configure(a, {"call_timeout": 2})
    channel = a.breaker._gate.replica.logbook
    [incident] = wait_for(lambda: channel.last.incidents[0].orders and channel.last.incidents)
    older = Logbook(key=None, written=0, since=0, incidents=(incident._replace(orders=()),))
    store.put(KEY, encode_logbook(older))
    exchange(a)
    assert json.loads(store.records()[KEY])["incidents"][0]["orders"]


@pytest.mark.parametrize("is_key", [False, True])
def test_an_incident_does_not_grow_when_its_host_comes_back(store, monkeypatch, is_key):
    monkeypatch.setattr("recloser._rules.incidents.LASTING_RECOVERY", 0.5)

    def start(registry):
        made = (registry.family if is_key else registry.register)("dep", **settings)
        return made, made["key"] if is_key else made

    settings = {"failure_threshold": 1, "open_timeout": 0.2}
    with closing(Registry(store.url)) as registry:
        fail(start(registry)[1], 1)
    time.sleep(1)
    with closing(Registry(store.url)) as registry:
        made, breaker = start(registry)
        wait_for(lambda: breaker.status()["state"] == "half_open")
        [incident] = made.status(detail=True)["incidents"]
    assert incident["ended"] is not None


def test_a_new_workers_first_call_obeys_it(workers, store, hire):
    [worker] = workers(1)
    assert configure(worker, {"call_timeout": "2s"})["shared"]
    new = hire(store.url, join=False)
    assert new.breaker.call(time_left) is not None


def test_an_order_ends_in_a_worker_that_makes_no_call(workers):
    a, b = workers(2, call_timeout=9)
    configure(a, {"call_timeout": 2}, duration="1s")
    wait_for(lambda: timeout(b) == 2)
    wait_for(lambda: timeout(b) == 9)


def test_a_worker_whose_settings_contradict_it_keeps_them_and_says_so(store, hire, caplog):
    a, b = hire(store.url), hire(store.url, host="elsewhere", slow_call=5, call_timeout=9)
    configure(a, {"call_timeout": 2})
    wait_for(lambda: a.shown()["configured"]["workers_in_conflict"] == 1)
    assert "slow_call (5 s) must be shorter" in a.shown()["configured"]["conflict"]
    assert (timeout(a), timeout(b)) == (2, 9)
    assert caplog.text.count("keeps its own settings") == 1


def test_the_workers_put_back_a_lost_logbook_and_count_nothing_twice(workers, store):
    a, b = workers(2, failure_threshold=1, open_timeout=600)
    a.fail()
    configure(a, {"call_timeout": 2})
    wait_for(lambda: counts(a) == counts(b) == [(1, 0)] and timeout(b) == 2)
    store.lose_everything()
    [new] = workers(1)
    wait_for(lambda: timeout(new) == 2)
    exchange(a, b)
    assert counts(new) == [(1, 0)]


def test_a_worker_does_not_rewrite_what_another_has_added(workers, store):
    workers(1, name="another")  # which makes SQLite's tables
    store.put(KEY, SAMPLE)
    [a] = workers(1)
    later = json.loads(SAMPLE)
    later["incidents"][0] |= {"hosts": ["web-0", "web-1"], "last_error": "OSError", "failed": 13}
    store.put(KEY, stored := json.dumps(later).encode())
    a.order("open")
    wait_for(lambda: store.records()[KEY] != stored)
    assert json.loads(store.records()[KEY])["incidents"][0] == later["incidents"][0]


def test_a_newer_logbook_is_left_alone_and_a_damaged_one_is_replaced(workers, store):
    [a] = workers(1)
    store.put(KEY, newer := b'{"version": 3}')
    assert not configure(a, {"call_timeout": 2})["shared"]
    assert (store.records()[KEY], timeout(a)) == (newer, 2)
    store.put(KEY, b"{")
    assert configure(a, {"call_timeout": 3})["shared"]
    assert timeout(workers(1)[0]) == 3


def test_a_stored_order_cannot_set_what_no_order_may(workers, store):
    workers(1, name="another")  # which makes SQLite's tables
    order = {"at": 1, "until": time.time() + 600, "settings": {"critical": True}, "reason": None}
    store.put(KEY, json.dumps(json.loads(SAMPLE) | {"order": order}))
    status = detail(workers(1)[0])
    assert (status["settings"]["critical"], status["configured"]["workers_in_conflict"]) == (0, 1)


def test_records_that_an_older_worker_wrote_open_whole(workers, store):
    workers(1, name="another")
    fleet = Path(__file__).with_name("record-version-2-fleet.json").read_bytes()
    store.put("fleet:dependency", fleet)
    status, old = detail(workers(1)[0]), json.loads(fleet)
    assert old["calls"].items() <= status["calls"].items()
    assert status["override"] == old["orders"]["override"]["state"]
    assert status["counting_since"] < status["incidents_since"]
    assert json.loads(store.records()["fleet:dependency"])["version"] == 2


def test_the_sample_is_written_back_as_it_was_read_and_is_documented():
    sample = json.loads(SAMPLE)
    assert json.loads(encode_logbook(decode_logbook(SAMPLE))) == sample
    fields = [*sample, *sample["order"], *sample["incidents"][0]]
    assert [field for field in fields if f"`{field}`" not in DOCS.read_text()] == []


@given(st.sampled_from(["since", "order", "earlier_orders", "incidents", "receipts"]), values)
def test_a_logbook_is_refused_or_can_be_written_again(field, value):
    try:
        record = decode_logbook(json.dumps(json.loads(SAMPLE) | {field: value}).encode())
    except DamagedRecordError:
        return
    assert decode_logbook(encode_logbook(record)) == record


def test_long_reasons_cannot_make_it_too_large_to_read():
    orders = tuple(GivenOrder(at, "open", "\N{FIRE}" * 500) for at in range(10))
    incidents = tuple(Incident(at, at, orders=orders) for at in range(0, 2000, 100))
    record = Logbook(key=None, written=0, since=0, incidents=incidents)
    kept = decode_logbook(encode_logbook(record))
    assert (kept.incidents[-1].began, kept.since) == (1900, kept.incidents[0].began)
