"""Stores that hold records of version 1."""

import json
import time
import zlib
from pathlib import Path

import pytest

from harness.servers import wait_for
from tests.sharing.fleet import exchange

pytestmark = pytest.mark.slow

KEY = "breaker:dependency"
VERSION_1 = Path(__file__).with_name("record-version-1.json").read_bytes()
CALLS = {"success": 120, "failure": 3, "ignored": 0, "rejected": 41}


@pytest.fixture(autouse=True)
def old_record(workers, store):
    workers(1, name="another")  # which makes SQLite's tables
    store.put(KEY, VERSION_1)


def test_it_opens_whole_and_is_never_written(workers, store):
    for worker in workers(2):
        shown = worker.shown()
        assert (shown["state"], shown["reason"], shown["calls"]) == ("open", "maintenance", CALLS)
        assert (shown["since"], shown["last_error"]) == ("2026-01-01T00:00:09Z", "ConnectionError")
    worker.order("reset")
    worker.succeed()
    assert worker.shown()["calls"]["success"] == 121
    assert store.records()[KEY] == VERSION_1


def test_it_is_imported_once(workers, store, hire):
    [a] = workers(1)
    a.order("reset")
    store.put(KEY, json.dumps(json.loads(VERSION_1) | {"calls": {"success": 9000}}))
    store.announce(KEY)
    exchange(a)
    shown = hire(store.url, host="elsewhere").shown()
    assert (shown["state"], shown["calls"]) == ("closed", CALLS)
    assert store.life("fleet:dependency") is None  # or the old override would come back


def test_an_override_keeps_the_time_that_it_has_left(workers, store):
    override = {"state": "open", "until": time.time() + 600, "reason": None}
    store.put(KEY, json.dumps(json.loads(VERSION_1) | {"override": override}))
    assert 590 < workers(1)[0].shown()["override_ends_in"] < 601


def test_a_keys_override_is_imported_too(workers, store):
    slot = f"family:hosts:{zlib.crc32(b'acme') % 4000}"
    store.put(slot, json.dumps(json.loads(VERSION_1) | {"key": "acme"}))
    store.announce(slot)
    family = workers(1)[0].registry.family("hosts")
    wait_for(lambda: family["acme"].state == "open")


def test_a_familys_old_reset_closes_no_later_trip_of_a_key(workers, store):
    now, why = time.time(), "3 failures in a row"
    old = json.loads(VERSION_1) | {"override": None, "written": now}
    head = {"state": "closed", "since": now - 60, "changes": [[now - 60, "closed", "reset"]]}
    changes = [
        [now - 90, "open", why],
        [now - 80, "closed", "1 probe succeeded"],
        [now, "open", why],
    ]
    trip = {"since": now, "outage_began": now, "probe_at": now + 600, "changes": changes}
    slot = f"family:hosts:{zlib.crc32(b'acme') % 4000}"
    store.put("breaker:hosts", json.dumps(old | head))
    store.put(slot, json.dumps(old | trip | {"key": "acme"}))
    store.announce(slot)
    [a] = workers(1)
    family = a.registry.family("hosts")
    wait_for(lambda: "acme" in family)
    exchange(a)
    assert family["acme"].state == "open"
