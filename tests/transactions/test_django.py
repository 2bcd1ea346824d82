import asyncio
import io
from contextlib import closing, nullcontext, suppress
from contextvars import copy_context
from wsgiref.util import setup_testing_defaults

import django
import psycopg2
import pytest
from django.conf import settings
from django.core.cache import caches
from django.core.handlers.wsgi import WSGIHandler
from django.db import OperationalError, connection, connections, models, transaction
from django.db.transaction import TransactionManagementError, atomic
from django.http import HttpResponse
from django.urls import get_script_prefix, path, set_script_prefix
from django.utils import timezone, translation

from harness.servers import wait_for
from recloser import CallTimeoutError, Retry
from recloser.testing import skip_retry_waits
from recloser.wsgi import CircuitBreakerMiddleware
from tests.core.scenes import calls

pytestmark = pytest.mark.slow

if not settings.configured:
    databases = {"default": {"ENGINE": "django.db.backends.postgresql", "NAME": "postgres"}}
    settings.configure(DATABASES=databases, SECRET_KEY="test", LOGGING_CONFIG=None)
    django.setup()


class Item(models.Model):
    name = models.TextField()

    class Meta:
        app_label, db_table = "shop", "item"


def insert(name):
    return Item.objects.create(name=name)


def times_out(breaker, work, *arguments):
    with pytest.raises(CallTimeoutError):
        breaker.call(work, *arguments)


@pytest.fixture(autouse=True)
def configure(database, slow, monkeypatch):
    def change(pool=False, **more):
        for name, value in more.items():
            monkeypatch.setitem(connection.settings_dict, name, value)
        options = {"options": database.options, "pool": pool}
        monkeypatch.setitem(connection.settings_dict, "OPTIONS", options)

    change(USER="postgres", HOST="127.0.0.1", PORT=database.relay.port)
    yield change
    database.relay.thaw()
    slow.finish()
    assert not connection.allow_thread_sharing
    connection.close()
    connection.close_pool()
    del connections["default"]


@pytest.fixture
def get(registry, monkeypatch):
    """Make a request of a whole Django app, which is one view."""

    def get(view, routes=None):
        urls = type("Urls", (), {"urlpatterns": [path("", lambda request: HttpResponse(view()))]})
        monkeypatch.setattr(settings, "ROOT_URLCONF", urls, raising=False)
        setup_testing_defaults(environ := {"PATH_INFO": "/"})
        app, started = CircuitBreakerMiddleware(WSGIHandler(), registry, routes=routes), []
        body = app(environ, lambda status, headers: started.append(int(status[:3])))
        content = b"".join(body)
        getattr(body, "close", int)()
        return started[0], content

    return get


POOL = {"pool": {"min_size": 4, "max_size": 4, "timeout": 5}}
pooled_or_not = pytest.mark.parametrize("pool", [{}, POOL], ids=["plain", "pooled"])


def test_a_guarded_write_is_inside_its_callers_transaction(database, patient):
    committed = []
    with suppress(KeyError), atomic():
        patient.call(insert, "rolled back")
        patient.call(transaction.on_commit, lambda: committed.append("rolled back"))
        raise KeyError
    with atomic():
        insert("caller's")
        assert patient.call(patient(Item.objects.count)) == 1
        patient.call(transaction.on_commit, lambda: committed.append("caller's"))
    assert database.rows == committed == ["caller's"]


@pytest.mark.parametrize("guarded", ["route", "function"])
@pytest.mark.parametrize(("more", "expected"), [(POOL, 4), ({"CONN_MAX_AGE": 60}, 1)], ids=str)
def test_healthy_requests_open_no_more_connections(
    database, configure, get, patient, guarded, more, expected
):
    configure(**more)
    for _ in range(30):
        if guarded == "route":
            assert get(Item.objects.count, {"/": "patient"}) == (200, b"0")
        else:
            assert get(patient(Item.objects.count)) == (200, b"0")
    assert database.relay.connections == expected


def test_the_calls_own_transaction_is_whole_or_absent(database, timed, slow):
    @atomic
    def work():
        insert("first")
        slow()
        insert("second")

    times_out(timed, work)
    insert("caller's")
    slow.finish()
    assert (database.rows, connection.in_atomic_block) == (["caller's"], False)
    wait_for(lambda: not database.busy)


@pytest.mark.parametrize("block", [atomic, nullcontext])
def test_after_a_statement_the_callers_transaction_is_rolled_back(database, timed, slow, block):
    def work():
        with block():
            insert("half")
            slow()

    with atomic():
        insert("caller's")
        times_out(timed, work)
        slow.finish()
        with pytest.raises(TransactionManagementError):
            insert("later")
    insert("afresh")
    assert (database.rows, database.relay.connections) == (["afresh"], 1)


def test_rolling_back_to_a_savepoint_is_enough(database, timed, slow):
    with atomic():
        insert("before")
        with suppress(CallTimeoutError), atomic():
            timed.call(atomic(lambda: (insert("half"), slow())))
        slow.finish()
        insert("after")
    assert database.rows == ["before", "after"]


def test_without_autocommit_the_caller_must_roll_back_before_it_commits(database, timed, slow):
    transaction.set_autocommit(False)
    times_out(timed, lambda: (insert("half"), slow()))
    with pytest.raises(TransactionManagementError):
        transaction.commit()
    transaction.rollback()
    insert("afresh")
    transaction.commit()
    assert database.rows == ["afresh"]


def test_a_call_that_ran_no_statement_leaves_the_transaction_alone(database, timed, slow):
    hooks, refused = [], []

    def work(cursor):
        transaction.on_commit(lambda: hooks.append("half"))
        slow()
        for late in (
            lambda: insert("late"),
            lambda: cursor.execute("DELETE FROM item"),
            lambda: transaction.set_rollback(True),
            lambda: connection.close(),
        ):
            with pytest.raises(OperationalError, match="call_timeout"):
                late()
            refused.append(late)

    with atomic(), connection.cursor() as cursor:
        insert("before")
        times_out(timed, work, cursor)
        slow.finish()
        insert("after")
    assert (database.rows, hooks, len(refused)) == (["before", "after"], [], 4)


@pooled_or_not
@pytest.mark.parametrize("outer", [atomic, nullcontext])
@pytest.mark.parametrize("inner", [atomic, nullcontext])
def test_a_frozen_database_frees_the_caller(database, configure, timed, pool, outer, inner):
    configure(**pool)
    connection.ensure_connection()
    database.relay.freeze_at = b"SELECT COUNT"

    def work():
        with inner():
            Item.objects.count()

    with outer():
        insert("caller's")
        times_out(timed, work)
    times_out(timed, work)  # which has to connect again
    database.relay.thaw()
    insert("afresh")
    assert database.rows == ["caller's", "afresh"][outer is atomic :]
    if pool:
        connection.close()
        wait_for(lambda: connection.pool.get_stats()["pool_available"] == 4)


def test_a_timed_route_answers_while_the_database_is_frozen(database, configure, get, timed):
    configure(ATOMIC_REQUESTS=True, CONN_MAX_AGE=60, CONN_HEALTH_CHECKS=True)
    assert get(lambda: insert("first").name, {"/": "db"}) == (200, b"first")
    database.relay.freeze()
    assert [get(lambda: insert("half"), {"/": "db"})[0] for _ in range(2)] == [504, 504]
    database.relay.thaw()
    assert get(Item.objects.count, {"/": "db"}) == (200, b"1")


@pytest.mark.usefixtures("never_closed_in_use")
@pytest.mark.parametrize("freeze_at", [b"FETCH", b"CLOSE"])
def test_a_stream_is_cut_between_its_fetches(database, timed, freeze_at):
    insert("first")
    database.relay.freeze_at = freeze_at
    with atomic():
        times_out(timed, lambda: list(Item.objects.iterator()))


@pytest.mark.usefixtures("never_closed_in_use")
@pytest.mark.parametrize("autocommit", [True, False])
def test_a_copy_that_was_cut_is_cleaned_up_apart_from_its_caller(database, timed, autocommit):
    def copy():
        with connection.cursor() as cursor, cursor.copy("COPY item (name) FROM STDIN") as rows:
            database.relay.freeze()
            while True:
                rows.write_row(["half" * 100])

    transaction.set_autocommit(autocommit)
    times_out(timed, copy)
    connection.close()


def test_a_commit_is_waited_for_and_the_caller_learns_the_truth(database, registry, timed):
    assert timed.call(atomic(insert), "slow commit").name == "slow commit"
    assert (database.rows, calls(registry, "db")) == (["slow commit"], {"failure": 1})


def test_the_caller_does_not_wait_for_a_slow_commit_hook(database, timed, slow):
    times_out(timed, atomic(lambda: (insert("whole"), transaction.on_commit(slow))))
    insert("caller's")
    assert (database.rows, database.relay.connections) == (["whole", "caller's"], 1)


def test_a_call_from_an_event_loop_closes_its_own_connection(database, patient):
    async def main():
        return patient.call(lambda: (Item.objects.count(), connection.connection)[1])

    assert asyncio.run(main()).closed


@pytest.mark.parametrize("limits", [{}, {"call_timeout": 30}], ids=len)
@pytest.mark.parametrize(
    ("outer", "writes", "expected"), [(atomic, True, 1), (atomic, False, 3), (nullcontext, True, 3)]
)
def test_nothing_is_retried_inside_a_transaction(registry, limits, outer, writes, expected):
    breaker, attempts = registry.register("dep", retry=Retry(3), **limits), []

    def work():
        attempts.append(None)
        with atomic() if writes else nullcontext():
            raise ConnectionError(writes and insert("half"))

    with skip_retry_waits(breaker), outer(), pytest.raises(ConnectionError):
        breaker.call(work)
    assert len(attempts) == expected


def test_an_attempt_that_left_a_commit_hook_is_not_repeated(registry):
    breaker, sent = registry.register("dep", retry=Retry(3)), []

    def work():
        transaction.on_commit(lambda: sent.append("mail"))
        raise ConnectionError

    with skip_retry_waits(breaker), atomic(), pytest.raises(ConnectionError):
        breaker.call(work)
    assert sent == ["mail"]


@pooled_or_not
@pytest.mark.parametrize("inner", [atomic, nullcontext])
def test_a_freeze_between_statements_does_not_hold_the_rollback(
    database, configure, timed, slow, pool, inner
):
    configure(**pool)
    with database.thawing_after(5), pytest.raises(CallTimeoutError), atomic(), inner():
        timed.call(lambda: (insert("half"), database.relay.freeze(), slow()))
    insert("afresh")
    assert database.rows == ["afresh"]


def copy(name, meanwhile=int):
    with connection.cursor() as cursor, cursor.copy("COPY item (name) FROM STDIN") as rows:
        rows.write_row([name])
        meanwhile()


def stream(name, meanwhile=int):
    query = "INSERT INTO item (name) VALUES (%s) RETURNING id"
    with connection.cursor() as cursor:
        for _ in cursor.stream(query, [name]):
            meanwhile()


bulk = pytest.mark.parametrize("write", [copy, stream])


@bulk
@pytest.mark.parametrize("debug", [False, True])
def test_bulk_writes_are_whole_or_absent(database, timed, patient, slow, write, debug):
    connection.force_debug_cursor = debug
    with atomic():
        patient.call(write, "whole")
    with atomic(), connection.cursor() as cursor:
        late = lambda: list(cursor.stream("DELETE FROM item RETURNING id"))  # noqa: E731
        times_out(timed, lambda: (write("half"), slow(), late()))
    slow.finish()
    assert (database.rows, database.busy) == (["whole"], [])


@bulk
@pooled_or_not
@pytest.mark.parametrize("where", ["caller", "call"])
def test_a_bulk_write_that_is_left_open_is_cut(
    database, configure, timed, slow, write, pool, where
):
    configure(**pool)
    with database.thawing_after(5), atomic() if where == "caller" else nullcontext():
        times_out(timed, atomic(write), "half", slow)
    insert("afresh")
    slow.finish()
    assert database.rows == ["afresh"]


@bulk
def test_a_frozen_bulk_write_frees_the_caller(database, timed, write):
    database.relay.freeze_at = b"item (name)"
    with database.thawing_after(5), atomic():
        times_out(timed, write, "half")
    assert database.rows == []


def test_psycopg2s_copy_is_part_of_the_transaction(database, timed, slow):
    with (
        closing(
            psycopg2.connect(database.url.replace("+psycopg", ""), options=database.options)
        ) as raw,
        atomic(),
    ):
        cursor, rows = connection.make_cursor(raw.cursor()), io.StringIO("half\n")
        times_out(timed, lambda: (cursor.copy_from(rows, "item", columns=["name"]), slow()))
        assert transaction.get_rollback()


def test_a_timed_function_has_its_callers_language_time_zone_and_prefix(patient):
    def look():
        return translation.get_language(), timezone.get_current_timezone_name(), get_script_prefix()

    def caller():
        set_script_prefix("/shop/")
        with translation.override("fr"), timezone.override("Asia/Tokyo"):
            return patient.call(patient(look))

    assert copy_context().run(caller) == ("fr", "Asia/Tokyo", "/shop/")


def test_an_abandoned_function_shares_no_cache_client_with_its_caller(timed, slow):
    before, inside = caches["default"], []
    times_out(timed, lambda: (inside.append(caches["default"]), slow()))
    assert before is inside[0] is not caches["default"]
