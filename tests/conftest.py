import gc
import os
import shutil
import signal

import pytest
from hypothesis import settings

from harness.mariadb import find_programs as find_mariadb
from harness.mariadb import serve_mariadb
from harness.postgres import find_programs, serve_postgres
from harness.servers import serve_redis
from recloser import Registry
from recloser._errors.error_log import sum_up_all
from recloser._http.exception_handlers import unregistered_errors
from recloser.testing import ManualClock, forget_addresses

settings.register_profile(
    "seeded", derandomize=True, report_multiple_bugs=False, deadline=None, database=None
)
settings.load_profile("seeded")


def pytest_collection_finish():
    """A full collection of all that the tests import takes long enough to pass for a stall."""
    gc.freeze()
    gc.set_threshold(*gc.get_threshold()[:2], 1_000_000)


def pytest_runtest_logfinish():
    """So does one of all that they gather as they run, which is why it comes between two tests."""
    if gc.get_count()[2] > 100:
        gc.collect()


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    """No configuration of the developer's own, and no proxy between a test and its server."""
    for name in list(os.environ):
        if name.upper().startswith("RECLOSER_") or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def no_repeats_left_over():
    """Or their counts would be logged a minute later, in the middle of another test."""
    yield
    sum_up_all()
    unregistered_errors.sum_up()


@pytest.fixture(autouse=True)
def no_addresses_left_over():
    yield
    forget_addresses()


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
def registry(clock):
    return Registry(clock=clock)


@pytest.fixture
def interruptible():
    """Children hear SIGINT even if pytest is a background job, whose ignoring it they inherit."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def required(name, found):
    """Without a program that pip cannot install, a test is skipped, or in CI fails."""
    if found is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return found


@pytest.fixture(scope="session")
def program():
    return lambda name: required(name, shutil.which(name))


@pytest.fixture(scope="session")
def postgres():
    with serve_postgres(required("PostgreSQL", find_programs())) as server:
        yield server


@pytest.fixture(scope="session")
def mariadb():
    with serve_mariadb(required("MariaDB", find_mariadb())) as server:
        yield server


@pytest.fixture
def redis_server(program):
    program("redis-server")
    with serve_redis() as server:
        yield server
