from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from uuid import uuid4

import httpx
import psycopg
import pytest

from harness.relay import relay_to

SCHEMA = """
CREATE TABLE stock (id int PRIMARY KEY, units int);
CREATE TABLE member (name text);
CREATE TABLE purchase (id serial PRIMARY KEY, paid boolean);
CREATE TABLE audit (note text);
INSERT INTO stock VALUES (1, 100);
INSERT INTO member VALUES ('ada');
"""


@pytest.fixture
def database(postgres):
    """A schema of the test's own, behind a relay that can freeze."""
    schema = f"test_{uuid4().hex}"
    with psycopg.connect(postgres.url, autocommit=True) as outside:
        outside.execute(f"CREATE SCHEMA {schema}; SET search_path = {schema}; {SCHEMA}")
        with relay_to(postgres.port) as relay:
            yield SimpleNamespace(
                relay=relay,
                ask=lambda sql: outside.execute(sql).fetchone()[0],
                env={
                    "PGHOST": "127.0.0.1",
                    "PGPORT": str(relay.port),
                    "PGUSER": "postgres",
                    "PGOPTIONS": f"-c search_path={schema}",
                },
            )


@pytest.fixture
def begin():
    """Begins a request, and gives a future of its status. It ends when its server does."""
    with ThreadPoolExecutor(64) as threads, httpx.Client(timeout=60) as client:

        def status(method, url):
            return client.request(method, url, headers={"Connection": "close"}).status_code

        yield lambda url, method="GET": threads.submit(status, method, url)
