from contextlib import ExitStack

import pytest

from tests.sharing.fleet import Redis, SQLite, Worker


@pytest.fixture(params=["sqlite", "redis"])
def store(request, tmp_path):
    if request.param == "sqlite":
        yield SQLite(tmp_path / "breakers.db")
    else:
        store = Redis(request.getfixturevalue("redis_server"))
        with store.client:
            yield store


@pytest.fixture
def hire():
    """Makes a worker that has joined its store, or given up on it."""
    with ExitStack() as stack:

        def make(store, *, join=True, **settings):
            worker = Worker(store, **settings)
            stack.callback(worker.registry.close)
            if join:
                worker.status()
            return worker

        yield make


@pytest.fixture
def workers(store, hire):
    return lambda count, **settings: [hire(store.url, **settings) for _ in range(count)]
