import json
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from uuid import uuid4

import psycopg
import pytest

from harness.relay import relay_to
from harness.servers import ROOT, wait_for
from recloser import Registry

# A row named "slow commit" holds up its COMMIT.
SCHEMA = """
CREATE TABLE item (id serial PRIMARY KEY, name text UNIQUE);
CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql
    AS 'BEGIN PERFORM pg_sleep(0.6); RETURN NULL; END';
CREATE CONSTRAINT TRIGGER slow_commit AFTER INSERT ON item INITIALLY DEFERRED
    FOR EACH ROW WHEN (NEW.name = 'slow commit') EXECUTE FUNCTION dawdle();
"""


class Database:
    """A schema of a test's own, behind a relay, and a view of it from outside."""

    def __init__(self, outside, relay, schema):
        self._outside, self.relay = outside, relay
        self.options = f"-c search_path={schema} -c application_name={schema}"
        self.url = f"postgresql+psycopg://postgres@127.0.0.1:{relay.port}/postgres"
        self._schema = schema

    @property
    def rows(self):
        return [name for [name] in self._outside.execute("SELECT name FROM item ORDER BY id")]

    @property
    def busy(self):
        """The states of the test's connections that are not idle."""
        query = "SELECT state FROM pg_stat_activity WHERE application_name = %s AND state != 'idle'"
        return [state for [state] in self._outside.execute(query, [self._schema])]

    @contextmanager
    def thawing_after(self, seconds):
        """Around code that must not wait for a frozen server. If it does, it fails in time."""
        timer = threading.Timer(seconds, self.relay.thaw)
        timer.start()
        began = time.monotonic()
        try:
            yield
        finally:
            timer.cancel()
            self.relay.thaw()
        assert time.monotonic() - began < seconds


@pytest.fixture
def database(postgres):
    schema = f"test_{uuid4().hex}"
    with psycopg.connect(postgres.url, autocommit=True) as outside:
        outside.execute(f"CREATE SCHEMA {schema}; SET search_path = {schema}; {SCHEMA}")
        with relay_to(postgres.port) as relay:
            yield Database(outside, relay, schema)


@pytest.fixture
def run_program():
    """Runs a module of this folder in a process of its own, and gives the JSON that it printed."""

    def run(name, *arguments):
        command = [sys.executable, "-m", f"tests.transactions.{name}", *map(str, arguments)]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=100)
        sys.stderr.write(done.stderr)  # for pytest to show if the test fails
        assert done.returncode == 0
        return json.loads(done.stdout)

    return run


class SlowStep:
    """A step that outlasts the deadline, and ends when the test lets it."""

    def __init__(self):
        self._release = threading.Event()

    def __call__(self):
        self._release.wait(30)

    def finish(self):
        """Let the abandoned call run on to its end."""
        self._release.set()
        threads = ("recloser-call", "recloser-connect")
        wait_for(lambda: not any(each.name in threads for each in threading.enumerate()), 30)


@pytest.fixture
def slow(database):
    yield (step := SlowStep())
    database.relay.thaw()
    step.finish()


@pytest.fixture
def registry():
    return Registry()


@pytest.fixture
def timed(registry):
    """For calls that are to run out of time."""
    return registry.register("db", call_timeout=0.25)


@pytest.fixture
def patient(registry):
    """For calls that run on a helper thread, and end in time."""
    return registry.register("patient", call_timeout=30)


@pytest.fixture
def never_closed_in_use(monkeypatch, slow):
    """To close a psycopg connection while another thread is inside it can crash the process."""
    wait, close, inside, clashes = psycopg.Connection.wait, psycopg.Connection.close, [], []

    def lingering_wait(connection, *args, **kwargs):
        inside.append(connection)
        try:
            return wait(connection, *args, **kwargs)
        except psycopg.OperationalError:
            time.sleep(0.1)
            raise
        finally:
            inside.remove(connection)

    def late_close(connection):
        time.sleep(0.05)
        clashes.append(connection in inside and connection.pgconn.pgconn_ptr is not None)
        close(connection)

    def note_cursor(cursor, *args, **kwargs):
        cursors.append(cursor)
        return execute(cursor, *args, **kwargs)

    execute, cursors = psycopg.ServerCursor.execute, []
    monkeypatch.setattr(psycopg.ServerCursor, "execute", note_cursor)
    monkeypatch.setattr(psycopg.Connection, "wait", lingering_wait)
    monkeypatch.setattr(psycopg.Connection, "close", late_close)
    yield
    slow.finish()
    for cursor in cursors:
        cursor.close()  # one that loses its connection stays open, and psycopg would warn of it
    assert not any(clashes)
