"""A SQLite store in trouble."""

import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from harness.servers import wait_for
from tests.sharing.fleet import SQLite, exchange, fail, is_rejected

# A one-page cache spills the half-done write into the file itself.
MID_WRITE = """
import sqlite3, sys, time
db = sqlite3.connect(sys.argv[1], isolation_level=None, timeout=10)
db.executescript('''PRAGMA cache_size = 1; BEGIN EXCLUSIVE;
    UPDATE records SET record = randomblob(500000)''')
print(flush=True)
time.sleep(60)
"""


@pytest.fixture
def store(tmp_path):
    return SQLite(tmp_path / "breakers.db")


@contextmanager
def writer_in_mid_write(store):
    with subprocess.Popen([sys.executable, "-c", MID_WRITE, store.path], stdout=-1) as writer:
        try:
            writer.stdout.readline()
            yield writer
        finally:
            writer.kill()


def test_a_worker_killed_mid_write_damages_nothing(workers, store, caplog):
    [a] = workers(1)
    a.succeed(5)
    a.registry.close()
    with writer_in_mid_write(store):
        assert store.path.stat().st_size > 400000
    [b] = workers(1)
    assert b.shown()["calls"]["success"] == 5
    assert caplog.text == ""


def test_a_worker_frozen_with_the_lock_holds_up_no_call(workers, store):
    a, b = workers(2, failure_threshold=2, open_timeout=0.1, success_threshold=1)
    a.succeed()
    exchange(a, b)
    with writer_in_mid_write(store) as writer:
        writer.send_signal(signal.SIGSTOP)
        a.fail(2)
        assert a.breaker.state == "open"
        a.becomes("half_open")
        began = time.monotonic()
        assert not is_rejected(a.breaker)
        assert time.monotonic() - began < 0.1
        a.store_becomes(healthy=False)
        answer = a.order("open")
        assert (answer["shared"], answer["scope"]) == (False, "process")
        assert "did not reach the other workers" in answer["detail"]
    b.becomes("open")
    wait_for(
        lambda: b.shown()["calls"] == {"success": 2, "failure": 2, "ignored": 0, "rejected": 0}
    )


def test_a_file_that_cannot_be_made_is_reported_once_and_tried_again(hire, tmp_path, caplog):
    worker = hire(f"sqlite://{tmp_path}/missing/a.db", failure_threshold=2, open_timeout=30)
    worker.fail(2)
    time.sleep(0.6)
    assert worker.breaker.state == "open"
    assert worker.status()["store"] == {"kind": "sqlite", "healthy": False}
    assert caplog.text.count("The sqlite store cannot be used") == 1
    (tmp_path / "missing").mkdir()
    worker.store_becomes(healthy=True)
    hire(f"sqlite://{tmp_path}/missing/a.db").becomes("open")


def test_an_outage_that_ended_while_the_store_was_away_stays_ended(hire, tmp_path, clock):
    worker = hire(f"sqlite://{tmp_path}/missing/a.db", clock=clock)
    breakers = [worker.registry.register(f"breaker {number}") for number in range(30)]
    for breaker in breakers:
        fail(breaker, 5)
    for _ in range(120):
        clock.advance(0.01)
        for breaker in breakers:
            is_rejected(breaker)
    (tmp_path / "missing").mkdir()
    worker.store_becomes(healthy=True)
    assert {breaker.state for breaker in breakers} == {"closed"}


def test_a_python_without_sqlite_still_serves(store):
    program = f"""
import sys, recloser
sys.modules["sqlite3"] = None
print(recloser.Registry({store.url!r}).register("a").call(int, "7"))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "7\n"
    assert "The sqlite store cannot be used" in done.stderr


def test_a_file_that_is_no_database_is_left_alone(workers, store, caplog):
    store.path.write_text(text := "somebody's notes\n" * 100)
    [a] = workers(1)
    a.succeed()
    assert a.status()["store"]["healthy"] is False
    quoting = {each.name for each in caplog.records if "file is not a database" in each.message}
    assert quoting == {"recloser.errors"}
    assert store.path.read_text() == text


def test_a_full_disk_loses_no_count(store):
    # To this process, a limit of 0 on the size of its files is a disk with no room.
    program = f"""
import resource
from tests.sharing.fleet import Worker
worker = Worker({store.url!r}, failure_threshold=2, open_timeout=30)
worker.store_becomes(healthy=True)
_, most = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (0, most))
worker.succeed(3)
worker.fail(2)
worker.store_becomes(healthy=False)
assert worker.breaker.state == "open"
resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
worker.store_becomes(healthy=True)
other = Worker({store.url!r})
other.becomes("open")
print(other.shown()["calls"])
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "{'success': 3, 'failure': 2, 'ignored': 0, 'rejected': 0}\n", done.stderr
