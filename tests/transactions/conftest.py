import json
import subprocess
import sys
import threading
import time

import psycopg
import pytest

from harness.servers import ROOT, wait_for
from recloser import Registry
from tests.transactions.database import database_with

# A row named "slow commit" holds up its COMMIT.
SCHEMA = """
CREATE TABLE item (id serial PRIMARY KEY, name text UNIQUE);
CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql
    AS 'BEGIN PERFORM pg_sleep(0.6); RETURN NULL; END';
CREATE CONSTRAINT TRIGGER slow_commit AFTER INSERT ON item INITIALLY DEFERRED
    FOR EACH ROW WHEN (NEW.name = 'slow commit') EXECUTE FUNCTION dawdle();
"""


@pytest.fixture
def database(postgres):
    with database_with(SCHEMA, postgres) as database:
        yield database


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
