"""Choosing a store, and who shares when none is chosen."""

import gc
import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor

import pytest
import redis.asyncio

from harness.servers import wait_for
from recloser import Registry
from recloser._sharing.stores.location import sqlite_path
from tests.sharing.fleet import Worker, exchange

ALONE = {"scope": "process", "workers": 1, "store": {"kind": "memory", "healthy": True}}


@pytest.mark.parametrize("store", [None, "memory://", " Memory:// "])
def test_outside_a_server_there_is_no_store_and_no_thread(store):
    before = set(threading.enumerate())
    worker = Worker(store)
    worker.fail()
    assert worker.status().items() >= ALONE.items()
    assert set(threading.enumerate()) <= before


def test_the_workers_of_a_process_pool_do_not_share():
    program = (
        "(lambda r: (r.register('a').call(int), __import__('threading').active_count())[1])"
        "(__import__('recloser').Registry())"
    )
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        assert list(pool.map(eval, [program] * 2)) == [1, 1]


def test_the_environment_names_the_store_unless_the_code_does(hire, monkeypatch, tmp_path):
    monkeypatch.setenv("RECLOSER_STORE", f' "sqlite://{tmp_path}/a.db"\r')
    assert hire(None).status()["store"] == {"kind": "sqlite", "healthy": True}
    assert hire("memory://").status()["store"]["kind"] == "memory"


@pytest.mark.parametrize(
    "url",
    ["sqlite://{}/a b.db", "sqlite:///{}/a b.db", "SQLite:///a%20b.db", "sqlite:///./a b.db"],
)
def test_a_sqlite_url_as_people_write_it(hire, monkeypatch, tmp_path, url):
    monkeypatch.chdir(tmp_path)
    hire(url.format(tmp_path))
    assert (tmp_path / "a b.db").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("store", "cause"),
    [
        ("postgres://me:hunter2@127.0.0.1/db", "not postgres://"),
        ("me:hunter2@127.0.0.1:6379", "store takes memory://"),
        ("redis://:hunter2@127.0.0.1:port", "not a valid Redis URL"),
        ("redis://:hunter2/x@127.0.0.1", "percent-encoded"),
        ("redis://:a@hunter2#x@127.0.0.1", "percent-encoded"),
        ("redis://:hunter2@127.0.0.1?colour=red", "a bad option, 'colour'"),
        ("redis://:hunter2@127.0.0.1?db=1&socket_timeout=soon", "a bad option, 'socket_timeout'"),
        ("redis://:1?hunter2=x@127.0.0.1", "percent-encoded"),
        ("sqlite://", "needs a file"),
        (redis.asyncio.Redis(host="127.0.0.1", password="hunter2"), "a blocking one"),
        (6379, "not builtins.int"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_a_bad_store_is_refused_without_its_password(store, cause):
    with pytest.raises((TypeError, ValueError), match=cause) as refusal:
        Registry(store)
    assert "hunter2" not in str(refusal.value)
    assert refusal.value.__context__ is None


def test_a_script_that_ends_at_once_still_delivers(store, hire):
    program = (
        f"import recloser; recloser.Registry({store.url!r}).register('dependency').force_open()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
    worker = hire(store.url)
    assert (worker.breaker.state, worker.status()["workers"]) == ("open", 1)


def test_forked_children_share_and_do_not_count_their_parents_calls_again(store, hire):
    program = f"""
import os, sys, warnings, recloser
warnings.simplefilter("ignore", DeprecationWarning)
call = recloser.Registry({store.url!r}).register("dependency")(int)
for _ in range(3):
    for _ in range(100):
        call()
    if os.fork() == 0:
        call()
        sys.exit()
for _ in range(3):
    assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert hire(store.url).shown()["calls"]["success"] == 303


def test_a_dropped_registry_ends_its_thread(store):
    before = set(threading.enumerate())
    worker = Worker(store.url)
    exchange(worker)
    [thread] = set(threading.enumerate()) - before
    del worker
    wait_for(lambda: gc.collect() is not None and not thread.is_alive())


def test_a_sqlite_url_with_a_drive_letter():
    assert sqlite_path("/C:/data/b.db") == "C:/data/b.db"


@pytest.mark.parametrize("host", ["", " ", 7, "x" * 256])
def test_a_bad_host_is_refused(host):
    with pytest.raises(ValueError, match="host takes a name"):
        Registry(host=host)


def test_a_key_that_was_made_before_the_app_named_its_store_shares(store, hire):
    worker, other = hire(None), hire(store.url)
    family = worker.registry.family("tenants")
    early = family["acme"]
    worker.registry._share(store.url, None, None)
    early.force_open()
    theirs = other.registry.family("tenants")
    wait_for(lambda: theirs["acme"].state == "open", 5)
