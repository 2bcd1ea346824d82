"""Registries in one process that stand in for workers, and the stores that they share."""

import os
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import redis
import webtest

from harness.servers import wait_for
from recloser import BreakerError, Registry
from recloser.wsgi import CircuitBreakerMiddleware


class Worker:
    def __init__(
        self,
        store,
        *,
        name="dependency",
        namespace=None,
        host="here",
        clock=time.monotonic,
        **settings,
    ):
        self.registry = Registry(store, namespace=namespace, host=host, clock=clock)
        self.breaker = self.registry.register(name, **settings)
        self.web = webtest.TestApp(CircuitBreakerMiddleware(None, self.registry, token="secret"))

    def succeed(self, calls=1):
        for _ in range(calls):
            self.breaker.call(int)

    def fail(self, calls=1):
        fail(self.breaker, calls)

    def status(self):
        return self.web.get("/_breakers", headers={"Authorization": "Bearer secret"}).json

    def shown(self, name=None):
        return self.status()["breakers"][name or self.breaker.name]

    def order(self, action):
        headers = {"Authorization": "Bearer secret"}
        return self.web.post_json(
            f"/_breakers/{self.breaker.name}", {"action": action}, headers=headers
        ).json

    def becomes(self, state):
        wait_for(lambda: self.breaker.state == state, 5)

    def store_becomes(self, *, healthy):
        wait_for(lambda: self.status()["store"]["healthy"] is healthy)


def fail(breaker, calls=1):
    for _ in range(calls):
        with suppress(ConnectionError), breaker:
            raise ConnectionError


def is_rejected(breaker):
    try:
        breaker.call(int)
    except BreakerError:
        return True
    return False


def exchange(*workers):
    """Have each worker send and hear everything. Answering the status route does that."""
    for worker in workers * 2:
        worker.status()


class SQLite:
    kind, scope = "sqlite", "host"

    def __init__(self, path):
        self.path, self.url = path, f"sqlite://{path}"

    def run(self, query, *arguments):
        with closing(sqlite3.connect(self.path, timeout=10)) as db, db:
            return db.execute(query, arguments).fetchall()

    def records(self):
        return dict(self.run("SELECT key, CAST(record AS BLOB) FROM records"))

    def put(self, key, record):
        self.run("REPLACE INTO records VALUES ('default', ?, ?, NULL, 0)", key, record)

    def announce(self, key):
        self.run("UPDATE records SET news = 1 WHERE key = ?", key)

    def life(self, key):
        [(expires,)] = self.run("SELECT expires FROM records WHERE key = ?", key)
        return expires and expires - time.time()

    def lose_everything(self):
        os.unlink(self.path)


class Redis:
    kind, scope = "redis", "fleet"
    PREFIX = "recloser:{default}:"

    def __init__(self, server):
        self.url, self.client = server.url, redis.Redis.from_url(server.url)

    def records(self):
        keys = [key.decode() for key in self.client.scan_iter(self.PREFIX + "*", _type="string")]
        short = (key.removeprefix(self.PREFIX).replace("host:here:", "host:") for key in keys)
        return dict(zip(short, map(self.client.get, keys), strict=True))

    def name(self, key):
        return self.PREFIX + key.replace("host:", "host:here:")

    def announce(self, key):
        self.client.zadd(self.PREFIX + "news", {key: 1})

    def put(self, key, record):
        self.client.set(self.name(key), record)

    def life(self, key):
        seconds = self.client.ttl(self.name(key))
        return None if seconds == -1 else seconds

    def lose_everything(self):
        self.client.flushall()


@contextmanager
def traffic(*calls, every=0.005):
    """Make each call over and over, on a thread of its own. Gives their [made, rejected]."""
    stop, tallies = threading.Event(), [[0, 0] for _ in calls]

    def drive(call, tally):
        while not stop.wait(every):
            tally[0] += 1
            try:
                call()
            except BreakerError:
                tally[1] += 1

    with ThreadPoolExecutor(len(calls)) as pool:
        drivers = [pool.submit(drive, *pair) for pair in zip(calls, tallies, strict=True)]
        try:
            yield tallies
        finally:
            stop.set()
        for driver in drivers:
            driver.result()
