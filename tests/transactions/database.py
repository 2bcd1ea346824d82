"""A PostgreSQL schema for one test, which tests/judgement uses too."""

import threading
import time
from contextlib import contextmanager
from uuid import uuid4

import psycopg

from harness.relay import relay_to


class Database:
    """A schema of a test's own, behind a relay, and a view of it from outside."""

    def __init__(self, outside, relay, schema):
        self._outside, self.relay = outside, relay
        self.options = f"-c search_path={schema} -c application_name={schema}"
        self.url = f"postgresql+psycopg://postgres@127.0.0.1:{relay.port}/postgres"
        self.env = {
            "PGHOST": "127.0.0.1",
            "PGPORT": str(relay.port),
            "PGUSER": "postgres",
            "PGOPTIONS": self.options,
        }
        self._schema = schema

    def ask(self, sql):
        return self._outside.execute(sql).fetchone()[0]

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


@contextmanager
def database_with(tables, postgres):
    schema = f"test_{uuid4().hex}"
    with psycopg.connect(postgres.url, autocommit=True) as outside:
        outside.execute(f"CREATE SCHEMA {schema}; SET search_path = {schema}; {tables}")
        with relay_to(postgres.port) as relay:
            yield Database(outside, relay, schema)
