from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.transactions.database import database_with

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
    with database_with(SCHEMA, postgres) as database:
        yield database


@pytest.fixture
def begin():
    """Begins a request, and gives a future of its status. It ends when its server does."""
    with ThreadPoolExecutor(64) as threads, httpx.Client(timeout=60) as client:

        def status(method, url):
            return client.request(method, url, headers={"Connection": "close"}).status_code

        yield lambda url, method="GET": threads.submit(status, method, url)
