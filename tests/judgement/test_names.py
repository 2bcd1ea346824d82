"""What tells one operation from another, and what never gets into its name."""

from functools import partial

import httpx
import pytest
import sqlalchemy
from flask import Flask
from hypothesis import given
from hypothesis import strategies as st
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route
from starlette.testclient import TestClient

from recloser import CircuitOpenError
from recloser._databases import statements as sql
from recloser.clients import guard
from recloser.flask import Recloser
from recloser.starlette import CircuitBreakerMiddleware
from tests.core.scenes import ok, status


@pytest.fixture
def breaker(registry):
    return registry.register("dep")


def names(registry):
    return {each["name"] for each in status(registry, trusted=True)["operations"]}


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("http://ada:secret@host/orders?key=secret#secret", "GET /orders"),
        ("http://host", "GET /"),
        ("http://host/orders/17/items/", "GET /orders/*/items/"),
        ("http://host/services/T0/B0/AbCdEfGhIjKlMnOpQrStUvWx", "GET /services/*/*/*"),
        ("http://host/users/ada@example.org/a%0Ab/key;jsessionid=abc", "GET /users/*/*/*"),
        ("http://host" + "/word" * 39 + "/" + "s" * 40, ("GET " + "/word" * 39)[:120]),
    ],
)
def test_an_http_request_is_its_method_and_its_path_with_ids_folded(registry, breaker, url, name):
    with guard(
        httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(200))), breaker
    ) as client:
        client.get(url)
    assert names(registry) == {name}


@pytest.mark.parametrize(
    ("statement", "name", "writes"),
    [
        (
            'SELECT "a"."id" FROM "shop_order" INNER JOIN "auth_user" ON (1)',
            "SELECT shop_order, auth_user",
            False,
        ),
        (
            "/* from secret */ select 'x from secret' from public.orders -- join secret",
            "SELECT public.orders",
            False,
        ),
        ("SELECT units FROM stock WHERE id = 7 FOR UPDATE SKIP LOCKED", "SELECT stock", False),
        ("SELECT * FROM (SELECT 1 FROM events_2026_12) AS e", "SELECT events_*_*", False),
        ("SELECT pg_sleep(12)", "SELECT pg_sleep", False),
        ("(SELECT 1) UNION (SELECT 2)", "SELECT", False),
        (
            "INSERT INTO `audit`(note) VALUES ('secret') ON CONFLICT DO UPDATE SET a = 1",
            "INSERT audit",
            True,
        ),
        ("\n  update orders set paid = true", "UPDATE orders", True),
        ("WITH old AS (DELETE FROM carts RETURNING *) SELECT 1", "DELETE carts", True),
        ("WITH mine AS (SELECT 1 FROM carts FOR UPDATE) SELECT 1", "SELECT carts", False),
        (r"SELECT 'it\'s from secret' FROM orders", "SELECT", False),
        ("SELECT $q$ from secret $q$ FROM orders", "SELECT", False),
        ('SELECT trim(both FROM "a secret"), extract(year FROM 2026)', "SELECT", False),
        ('SAVEPOINT "s140_x1"', "SAVEPOINT", False),
        ("", "statement", True),
        (None, "statement", True),
        ("SELECT 1 /* a /* b */ from secret */", "SELECT", False),
        ("SELECT q'[it's from secret ]' FROM dual", "SELECT", False),
        ("SELECT doc #>> '{a}' FROM events FOR NO KEY UPDATE", "SELECT events", False),
        ("SELECT 1 INTO copies FROM orders", "SELECT copies, orders", True),
        ("COPY orders FROM STDIN", "COPY orders", True),
        ("BEGIN; UPDATE orders SET paid = true", "BEGIN orders", True),
    ],
)
def test_a_statement_is_its_verb_and_its_tables(statement, name, writes):
    assert sql.read(statement) == (name, writes)


@given(
    st.lists(st.sampled_from(["'", "\\", '"', "$$", "--", "/*", "*/", "\n", " from ", "secret "]))
)
def test_no_text_in_a_statement_gets_into_its_name(parts):
    text = "".join(parts)
    for literal in (text.replace("'", "''"), text.replace("\\", "\\\\").replace("'", "\\'")):
        assert "secret" not in sql.read(f"SELECT '{literal}' FROM orders").name


class Client:
    def __call__(self):
        pass

    def fetch(self):
        pass


def test_a_function_or_a_block_is_its_function(registry, breaker):
    for each in (ok, partial(ok), Client(), Client().fetch):
        breaker.call(each)
    with breaker:
        pass
    assert {name.rpartition("_names.")[2] for name in names(registry)} == {
        "tests.core.scenes.ok",
        "Client",
        "Client.fetch",
        "test_a_function_or_a_block_is_its_function",
    }


def test_in_a_request_it_is_with_the_frameworks_route(registry, breaker):
    flask, scopes = Flask(__name__), []
    flask.add_url_rule("/users/<name>", "user", lambda name: breaker.call(ok))
    Recloser(registry, app=flask)

    def post(request):
        scopes.append(request.scope)
        return Response(breaker.call(ok))

    starlette = Starlette(routes=[Route("/posts/{slug}", post)])
    starlette.add_middleware(CircuitBreakerMiddleware, registry=registry)
    for slug in ("ada", "bo"):
        flask.test_client().get(f"/users/{slug}")
        TestClient(starlette).get(f"/posts/{slug}")
    # An older Starlette does not say which route it has matched, so the path stands in for it.
    posts = ["/posts/{slug}"] if "route" in scopes[0] else ["/posts/ada", "/posts/bo"]
    paths = ["/users/<name>", *posts]
    assert names(registry) == {f"tests.core.scenes.ok in GET {path}" for path in paths}


@pytest.mark.slow
def test_a_failing_statement_does_not_stop_the_others_from_connecting(breaker, postgres):
    engine = guard(sqlalchemy.create_engine(postgres.url.replace(":", "+psycopg:", 1)), breaker)

    def ask(statement):
        with engine.connect() as connection:
            return connection.exec_driver_sql(statement).scalar()

    for _ in range(3):
        ask("SELECT count(*) FROM pg_class")
    for _ in range(5):
        with pytest.raises(sqlalchemy.exc.OperationalError):
            ask("SELECT pg_cancel_backend(pg_backend_pid()), pg_sleep(1)")
    with pytest.raises(CircuitOpenError):
        ask("SELECT pg_cancel_backend(pg_backend_pid()), pg_sleep(1)")
    assert (ask("SELECT count(*) FROM pg_class") > 0, breaker.state) == (True, "open")
    assert breaker.status()["calls"] == {"success": 4, "failure": 5, "ignored": 0, "rejected": 1}
    engine.dispose()
