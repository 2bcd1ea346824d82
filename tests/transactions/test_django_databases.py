"""`RECLOSER_DATABASES`: every query of Django's as a call through a breaker."""

import gc
import sqlite3
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from operator import methodcaller

import psycopg
import pytest
from django.core.exceptions import ImproperlyConfigured
from django.core.handlers.wsgi import WSGIHandler
from django.db import (
    Error,
    IntegrityError,
    OperationalError,
    connection,
    connections,
    transaction,
)
from django.db.backends.utils import CursorWrapper
from django.db.transaction import atomic
from django.http import HttpResponse
from django.test import override_settings

from harness.servers import free_port, wait_for
from recloser import BulkheadFullError, CallTimeoutError, CircuitOpenError, Retry
from recloser.django import _databases
from recloser.django._checks import check_settings
from recloser.testing import held_open, skip_retry_waits
from tests.web.django_sites import OURS, urls, use_project
from tests.web.sites import counts, trip
from tests.web.wire import Call, call_wsgi

pytestmark = pytest.mark.slow

TIMEOUT = 0.25
ENDLESS = "WITH RECURSIVE n AS (SELECT 1 UNION ALL SELECT 1 FROM n) SELECT count(*) FROM n"


def run(query, *parameters):
    with connection.cursor() as cursor:
        cursor.execute(query, parameters or None)
        return cursor.fetchall() if cursor.description else None


def insert(name):
    run("INSERT INTO item (name) VALUES (%s)", name)


def forget_connection():
    for each in connections.all(initialized_only=True):
        each.close()
        del connections[each.alias]


@pytest.fixture
def db(registry):
    return registry.register("db", call_timeout=30, failure_threshold=2, success_threshold=1)


@pytest.fixture
def configure(registry, db, monkeypatch):
    def change(**values):
        for name, value in values.items():
            monkeypatch.setitem(connections.settings["default"], name, value)

    with ExitStack() as stack:
        use_project(stack, registry, RECLOSER_DATABASES={"default": "db"}, MIDDLEWARE=[OURS])
        forget_connection()
        stack.callback(forget_connection)
        _databases.guard_databases()
        yield change


@pytest.fixture
def pg(configure, database):
    options = {"options": database.options}
    configure(USER="postgres", HOST="127.0.0.1", PORT=database.relay.port, OPTIONS=options)
    yield database
    database.relay.thaw()
    wait_for(lambda: all(each.name != "recloser-connect" for each in threading.enumerate()), 30)
    connection.close()
    connection.close_pool()


@pytest.fixture
def pool(pg, configure):
    configure(OPTIONS={"options": pg.options, "pool": {"min_size": 1, "max_size": 1, "timeout": 1}})


@pytest.fixture(params=["file", "memory"])
def sqlite(request, configure, tmp_path):
    name = ":memory:" if request.param == "memory" else tmp_path / "shop.db"
    configure(ENGINE="django.db.backends.sqlite3", NAME=name, OPTIONS={})
    run("CREATE TABLE item (name text)")
    yield
    connection.connection.close()


@pytest.fixture
def times_out(db):
    @contextmanager
    def times_out():
        db.configure(call_timeout=TIMEOUT)
        began = time.monotonic()
        with pytest.raises(CallTimeoutError) as raised:
            yield
        assert time.monotonic() - began < 1.9 * TIMEOUT
        assert isinstance(raised.value, OperationalError)
        db.configure(call_timeout=30)

    return times_out


def on_another_thread(work):
    def and_close():
        try:
            return work()
        finally:
            connection.close()

    with ThreadPoolExecutor(1) as threads:
        return threads.submit(and_close).result(30)


# Counting and refusing


def test_connecting_and_the_first_query_are_one_call(pg, registry):
    insert("ada")
    with pytest.raises(IntegrityError):
        insert("ada")
    with connection.cursor() as cursor:
        cursor.executemany("INSERT INTO item (name) VALUES (%s)", [["bob"], ["cy"]])
        cursor.callproc("now")
    assert (pg.rows, counts(registry)) == (["ada", "bob", "cy"], {"success": 4})


def test_a_dead_server_opens_the_circuit_and_a_rejection_is_djangos_error_too(pg, configure, db):
    configure(PORT=free_port())
    for _ in range(2):
        with pytest.raises(OperationalError, match="refused"):
            run("SELECT 1")
    configure(PORT=pg.relay.port)
    with pytest.raises(OperationalError) as raised:
        run("SELECT 1")
    assert (isinstance(raised.value, CircuitOpenError), pg.relay.connections) == (True, 0)


def test_a_server_that_connects_and_fails_each_query_opens_the_circuit(pg, db):
    for _ in range(2):
        with pytest.raises(OperationalError):
            run("SELECT pg_terminate_backend(pg_backend_pid())")
        connection.close()
    assert db.state == "open"


def test_a_probe_connects_and_closes_the_circuit_only_by_its_query(pg, db):
    db.configure(open_timeout=0.05)
    trip(db)
    wait_for(lambda: db.state == "half_open")
    connection.ensure_connection()
    assert db.state == "half_open"
    assert (run("SELECT 1"), db.state) == ([(1,)], "closed")


def test_the_time_between_connecting_and_the_first_query_is_the_programs(pg, db, registry):
    db.configure(call_timeout=2 * TIMEOUT, slow_call=2 * TIMEOUT - 0.05)
    connection.ensure_connection()
    time.sleep(2 * TIMEOUT)
    assert (run("SELECT 1"), counts(registry)) == ([(1,)], {"success": 1, "ignored": 1})


def test_a_server_side_cursor_gives_every_row(pg):
    with connection.chunked_cursor() as cursor:
        cursor.execute("SELECT generate_series(1, 250)")
        assert [cursor.fetchone(), *cursor] == [(n,) for n in range(1, 251)]
    assert run("SELECT name FROM pg_cursors") == []


def test_an_error_of_the_programs_own_wrapper_is_not_the_databases(pg, registry):
    with connection.execute_wrapper(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        run("SELECT 1")
    assert counts(registry) == {"ignored": 1}


def test_a_connection_from_before_start_up_is_guarded_once(pg, db, registry):
    with override_settings(RECLOSER_DATABASES={}):
        run("SELECT 1")
    _databases.guard_databases()
    _databases.guard_databases()
    run("SELECT 1")
    with held_open(db), override_settings(RECLOSER_DATABASES={}):
        run("SELECT 1")
    assert counts(registry) == {"success": 1}


def test_nothing_of_ours_is_put_on_a_connection_or_keeps_it_alive(pg, registry):
    database = connections["default"]
    with database.cursor() as cursor, database.schema_editor() as editor:
        assert (type(cursor), type(editor)) == (CursorWrapper, database.SchemaEditorClass)
    run("SELECT 1")
    assert [name for name in vars(database) if callable(getattr(type(database), name, 0))] == []
    reference = weakref.ref(database)
    del database, cursor, editor
    forget_connection()
    gc.collect()
    assert (reference(), counts(registry)["success"]) == (None, 1)


def test_a_release_without_a_private_name_is_a_clear_error(configure, monkeypatch):
    for method in ("__init__", "__enter__"):  # which set it and read it
        monkeypatch.delattr(transaction.Atomic, method)
    with pytest.raises(RuntimeError, match=r"Atomic\._from_testcase, .* it works with Django"):
        _databases.guard_databases()


def test_only_connecting_is_retried(pg, configure, db, registry):
    db.configure(retry=Retry(attempts=3), failure_threshold=10)
    with skip_retry_waits(db):
        run("CREATE SEQUENCE tries")
        with pytest.raises(OperationalError):
            run("SELECT nextval('tries'), pg_terminate_backend(pg_backend_pid())")
        connection.close()
        assert run("SELECT last_value FROM tries") == [(1,)]
        connection.close()
        configure(PORT=free_port())
        with pytest.raises(OperationalError):
            run("SELECT 1")
    assert counts(registry) == {"success": 2, "failure": 1 + 3}


# Transactions


def test_a_transaction_that_has_begun_is_never_refused(pg, db):
    hooks = []
    with atomic():
        insert("ada")
        db.force_open()
        transaction.on_commit(lambda: hooks.append("ran"))
        with atomic():
            insert("bob")
        with pytest.raises(IntegrityError), atomic():
            insert("bob")
    assert (pg.rows, hooks) == (["ada", "bob"], ["ran"])
    with pytest.raises(CircuitOpenError), atomic():
        insert("cy")
    assert (pg.rows, pg.busy) == (["ada", "bob"], [])


def test_a_transaction_needs_no_second_place_in_the_bulkhead(pg, db):
    db.configure(max_concurrency=1)
    inside, leave = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as threads, atomic():
        insert("ada")
        threads.submit(db.call, lambda: inside.set() or leave.wait(30))
        assert inside.wait(30)
        try:
            insert("bob")
            with pytest.raises(BulkheadFullError):
                on_another_thread(lambda: insert("cy"))
        finally:
            leave.set()
    assert pg.rows == ["ada", "bob"]


def test_each_manual_transaction_is_admitted_at_its_first_statement(pg, db):
    transaction.set_autocommit(False)
    insert("ada")
    db.force_open()
    insert("bob")
    transaction.commit()
    with pytest.raises(CircuitOpenError):
        insert("cy")
    transaction.rollback()
    assert pg.rows == ["ada", "bob"]


def test_a_transaction_that_is_written_in_sql_is_one_too(pg, db):
    run("begin")
    db.force_open()
    insert("ada")
    run("COMMIT;")
    with pytest.raises(CircuitOpenError):
        insert("bob")
    assert pg.rows == ["ada"]


def test_the_transaction_around_a_test_case_hides_no_rejection(pg, db):
    around = atomic()
    around._from_testcase = True  # as `TestCase` marks its own
    with around:
        run("SELECT 1")
        for name in ("ada", "bob"):
            with held_open(db), pytest.raises(CircuitOpenError):
                run("SELECT 1")
            with atomic():
                insert(name)
                db.force_open()
                insert(name.upper())
            db.reset()


def test_a_lost_transaction_gives_its_own_error_and_does_not_connect_again(pg, db):
    with pytest.raises(OperationalError, match="terminating"), atomic():  # noqa: PT012
        insert("ada")
        db.force_open()
        run("SELECT pg_terminate_backend(pg_backend_pid())")
    assert pg.relay.connections == 1
    db.reset()
    insert("bob")
    assert pg.rows == ["bob"]


# call_timeout


class TestFrozen:
    def test_a_query_ends_in_time_on_its_own_thread(self, pg, registry, times_out):
        threads = []

        def note(execute, *arguments):
            threads.append(threading.current_thread())
            return execute(*arguments)

        run("SELECT 1")
        pg.relay.freeze()
        with times_out(), connection.execute_wrapper(note):
            run("SELECT 1")
        pg.relay.thaw()
        assert (run("SELECT 2"), threads) == ([(2,)], [threading.current_thread()])
        assert counts(registry) == {"success": 2, "failure": 1}

    @pytest.mark.parametrize("mark", [b"postgres", b"TimeZone"], ids=["at once", "in its set-up"])
    def test_connecting_ends_in_time(self, pg, registry, times_out, mark):
        pg.relay.freeze_at = mark
        with times_out():
            run("SELECT 1")
        pg.relay.thaw()
        assert (run("SELECT 2"), counts(registry)) == ([(2,)], {"success": 1, "failure": 1})

    def test_a_transaction_is_rolled_back_whole(self, pg, registry, times_out):
        with pytest.raises(Error), atomic():  # noqa: PT012
            insert("ada")
            pg.relay.freeze_at = b"bob"
            with times_out():
                insert("bob")
            insert("cy")
        assert (pg.relay.connections <= 2, counts(registry)) == (True, {"success": 1, "failure": 1})
        pg.relay.thaw()
        insert("dee")
        assert pg.rows == ["dee"]

    def test_nested_blocks_are_left_in_time(self, pg, registry, times_out):
        connection.ensure_connection()
        pg.relay.freeze_at = b"bob"
        with times_out(), atomic(), atomic():
            insert("bob")
        assert counts(registry) == {"success": 1, "failure": 1}  # the savepoint, and the insert

    def test_a_manual_transaction_cannot_go_on_without_its_start(self, pg, times_out):
        transaction.set_autocommit(False)
        insert("ada")
        with times_out():
            run("SELECT pg_sleep(5)")
        for step in (lambda: insert("bob"), transaction.commit):
            with pytest.raises(Error):
                step()
        assert pg.rows == []

    @pytest.mark.parametrize("autocommit", [True, False])
    def test_the_end_of_a_manual_transaction_frees_its_connection(
        self, pg, configure, times_out, autocommit
    ):
        configure(AUTOCOMMIT=autocommit)
        transaction.set_autocommit(False)
        insert("ada")
        with times_out():
            run("SELECT pg_sleep(5)")
        with pytest.raises(CallTimeoutError):
            insert("bob")
        with suppress(Error):
            transaction.rollback()
        if autocommit:
            transaction.set_autocommit(True)
        insert("cy")
        assert pg.rows == ["cy"] * autocommit
        transaction.commit()
        assert pg.rows == ["cy"]

    def test_a_fetch_after_a_cut_is_a_timeout(self, pg, times_out):
        with suppress(CallTimeoutError), atomic(), connection.chunked_cursor() as cursor:
            cursor.execute("SELECT 1")
            with times_out():
                run("SELECT pg_sleep(5)")
            with pytest.raises(CallTimeoutError):
                cursor.fetchone()

    def test_a_rollback_ends_in_time_and_keeps_the_programs_error(self, pg, db):
        connection.ensure_connection()
        db.configure(call_timeout=TIMEOUT)
        pg.relay.freeze_at = b"ROLLBACK"
        with pytest.raises(KeyError), atomic():  # noqa: PT012
            insert("ada")
            raise KeyError
        assert connection.connection is None

    @pytest.mark.parametrize("then", [lambda: insert("bob"), int], ids=["statement", "commit"])
    def test_a_freeze_as_a_cursor_closes_ends_its_transaction(self, pg, times_out, then):
        connection.ensure_connection()
        pg.relay.freeze_at = b"CLOSE"
        with times_out(), atomic():
            insert("ada")
            with connection.chunked_cursor() as cursor:
                cursor.execute("SELECT 1")
            then()
        assert pg.rows == []

    def test_a_retry_after_a_connections_set_up_was_cut_gets_one(self, pg, configure, db):
        configure(TIME_ZONE="Asia/Tokyo")
        db.configure(call_timeout=0.5, retry=Retry(attempts=2))
        db.on("failure", lambda _event: pg.relay.thaw())
        pg.relay.freeze_at = b"set_config"
        insert("ada")
        assert pg.rows == ["ada"]

    def test_a_commit_is_seen_through_and_counted_late(self, pg, db, registry):
        connection.ensure_connection()
        db.configure(call_timeout=TIMEOUT)
        with atomic():
            insert("slow commit")
        assert (pg.rows, counts(registry)) == (["slow commit"], {"success": 1, "failure": 1})

    def test_each_fetch_of_an_iterator_has_its_time_and_is_never_refused(self, pg, db, times_out):
        with connection.chunked_cursor() as cursor:
            cursor.execute("SELECT generate_series(1, 9)")
            with held_open(db):
                assert cursor.fetchmany(2) == [(1,), (2,)]
            pg.relay.freeze()
            with times_out():
                cursor.fetchmany(2)

    def test_a_health_check_is_refused_or_ends_in_time(self, pg, configure, db, times_out):
        configure(CONN_MAX_AGE=60, CONN_HEALTH_CHECKS=True)
        run("SELECT 1")
        connection.close_if_unusable_or_obsolete()  # as between requests
        pg.relay.freeze()
        with held_open(db), pytest.raises(CircuitOpenError):
            run("SELECT 1")
        with times_out():
            run("SELECT 1")

    def test_the_check_at_the_end_of_a_request_ends_in_time(self, pg, configure, db):
        configure(CONN_MAX_AGE=60)
        with pytest.raises(Error):
            run("nonsense")
        db.configure(call_timeout=TIMEOUT)
        db.force_open()
        pg.relay.freeze()
        connection.close_if_unusable_or_obsolete()
        assert connection.connection is None

    def test_a_migration_is_not_cut(self, pg, db):
        connection.ensure_connection()
        db.configure(call_timeout=TIMEOUT)
        with connection.schema_editor() as editor:
            editor.execute(f"SELECT pg_sleep({TIMEOUT + 0.1})")
        with held_open(db), pytest.raises(CircuitOpenError):
            run("SELECT 1")

    def test_a_wait_for_an_advisory_lock_is_not_late(self, pg, db, registry, postgres):
        run("SELECT 1")
        db.configure(call_timeout=TIMEOUT)
        holder = psycopg.connect(postgres.url, autocommit=True)
        holder.execute("SELECT pg_advisory_lock(14)")
        threading.Timer(TIMEOUT + 0.1, holder.close).start()
        run("SELECT pg_advisory_lock(14)")
        assert counts(registry) == {"success": 2}

    def test_giving_up_an_advisory_lock_is_not_refused(self, pg, db):
        run("SELECT pg_advisory_lock(15)")
        with held_open(db):
            assert run("SELECT pg_advisory_unlock(15)") == [(True,)]

    def test_an_abandoned_calls_cut_does_not_reach_the_next_query(
        self, pg, db, registry, monkeypatch
    ):
        run("SELECT 1")
        monkeypatch.setattr("recloser._databases.cancelling._can_cancel", lambda _: time.sleep(0.5))
        db.configure(call_timeout=0.1)
        with pytest.raises(CallTimeoutError):
            registry.register("page", call_timeout=0.35).call(run, "SELECT pg_sleep(0.2)")
        db.configure(call_timeout=30)
        assert run("SELECT 2 FROM pg_sleep(0.5)") == [(2,)]

    def test_a_query_that_is_cut_for_another_breaker_is_ignored(self, pg, registry):
        run("SELECT 1")
        with pytest.raises(CallTimeoutError):
            registry.register("page", call_timeout=TIMEOUT).call(run, "SELECT pg_sleep(5)")
        wait_for(lambda: counts(registry) == {"success": 1, "ignored": 1})
        assert run("SELECT 2") == [(2,)]

    @pytest.mark.parametrize("sqlite", ["file"], indirect=True)
    def test_sqlites_wait_for_a_lock_ends_in_time(self, sqlite, times_out):
        with closing(sqlite3.connect(connection.settings_dict["NAME"])) as other:
            other.execute("BEGIN EXCLUSIVE")
            with times_out():
                insert("ada")

    def test_a_full_pool_is_no_failure_and_loses_no_place(self, pool, registry, times_out):
        run("SELECT 1")
        with times_out():
            on_another_thread(lambda: run("SELECT 1"))
        connection.close()
        assert on_another_thread(lambda: run("SELECT 2")) == [(2,)]
        assert counts(registry) == {"success": 2, "ignored": 1}

    @pytest.mark.parametrize("trouble", ["dead", "frozen"])
    def test_a_pool_that_cannot_connect_is_a_failure(
        self, pg, pool, configure, registry, times_out, trouble
    ):
        pg.relay.freeze() if trouble == "frozen" else configure(PORT=free_port())
        with times_out():
            run("SELECT 1")
        assert counts(registry) == {"failure": 1}

    def test_a_pool_replaces_a_connection_that_was_cut(self, pool, times_out):
        run("SELECT 1")
        with times_out():
            run("SELECT pg_sleep(5)")
        assert run("SELECT 2") == [(2,)]

    def test_sqlite_is_interrupted_and_commits_no_part(self, sqlite, db, times_out):
        with atomic():
            insert("ada")
            with times_out():
                run(f"INSERT INTO item {ENDLESS}")
            with pytest.raises(Error):
                insert("bob")
        with times_out():
            run(ENDLESS)
        db.reset()
        assert run("SELECT * FROM item") == []


def test_sqlites_begin_is_its_transactions_first_statement(sqlite, db):
    with atomic():
        db.force_open()
        insert("ada")
    with pytest.raises(CircuitOpenError), atomic():
        insert("bob")
    db.reset()
    assert run("SELECT * FROM item") == [("ada",)]


# In a request


@pytest.mark.parametrize("routes", [{}, {"/": "db"}, {"/": "page"}], ids=str)
@pytest.mark.parametrize("atomic_requests", [False, True])
def test_an_outage_is_504s_then_503s(pg, configure, registry, db, routes, atomic_requests):
    configure(ATOMIC_REQUESTS=atomic_requests)
    registry.register("page", call_timeout=30, failure_threshold=9)
    view = urls(lambda request: HttpResponse(insert(request.GET["name"])))
    with override_settings(ROOT_URLCONF=view, RECLOSER_ROUTES=routes):
        app = WSGIHandler()
        assert call_wsgi(app, Call("/?name=ada")).status == 200
        db.configure(call_timeout=TIMEOUT)
        pg.relay.freeze()
        assert [call_wsgi(app, Call("/?name=bob")).status for _ in range(3)] == [504, 504, 503]
        pg.relay.thaw()
        db.configure(call_timeout=30)
        db.reset()
        assert (call_wsgi(app, Call("/?name=cy")).status, pg.rows) == (200, ["ada", "cy"])


@pytest.mark.parametrize(
    ("databases", "message"),
    [
        ("db", "RECLOSER_DATABASES takes a dict"),
        ({"defualt": "db"}, "DATABASES has no 'defualt'; did you mean 'default'"),
        ({"default": "dbs"}, "RECLOSER_BREAKERS has no 'dbs'; did you mean 'db'"),
        ({"default": {"call_timeout": 2}}, "RECLOSER_DATABASES takes a breaker's name"),
        ({"default": "tenants"}, "'tenants' is a family"),
    ],
)
def test_a_mistake_shows_in_the_check_and_at_first_use(configure, registry, databases, message):
    registry.family("tenants")
    with override_settings(RECLOSER_DATABASES=databases):
        [found] = check_settings()
        assert message in found.msg
        for use in (WSGIHandler, lambda: run("SELECT 1")):
            with pytest.raises(ImproperlyConfigured, match=message):
                use()


# COPY and `stream`


def copy_in(*names):
    with connection.cursor() as cursor, cursor.copy("COPY item (name) FROM STDIN") as copy:
        for name in names:
            copy.write_row([name])


def copy_out(query):
    with connection.cursor() as cursor, cursor.copy(f"COPY ({query}) TO STDOUT") as copy:
        return list(copy.rows())


def stream(query):
    with connection.cursor() as cursor:
        return list(cursor.stream(query))


@pytest.mark.parametrize("debug", [False, True])
def test_copy_and_stream_are_counted_and_refused(pg, db, registry, debug):
    connection.force_debug_cursor = debug
    copy_in("ada", "bob")
    with pytest.raises(psycopg.IntegrityError):
        copy_in("ada")
    query = "SELECT name FROM item ORDER BY id"
    assert copy_out(query) == stream(query) == [("ada",), ("bob",)]
    assert counts(registry) == {"success": 7}
    with held_open(db):
        for refused in (copy_in, copy_out, stream):
            with pytest.raises(CircuitOpenError):
                refused(query)


@pytest.mark.parametrize("block", [atomic, ExitStack])
@pytest.mark.parametrize("at", [b"COPY item", b"half"])
def test_a_frozen_copy_times_out(pg, times_out, block, at):
    insert("before")
    pg.relay.freeze_at = at
    with pg.thawing_after(5), times_out(), block():
        copy_in("half")
    assert run("SELECT 1") == [(1,)]


# The first rows fill the server's buffer, so that they are sent before the last.
LAST_ROW = "SELECT repeat('x', 9000), CASE WHEN n = 9 THEN {} END FROM generate_series(1, 9) n"


@pytest.mark.parametrize("read", [copy_out, stream])
def test_rows_that_stop_coming_are_one_failure(pg, db, registry, times_out, read):
    db.configure(failure_threshold=9)
    with times_out():
        read(LAST_ROW.format("pg_sleep(5)::text"))
    assert counts(registry) == {"success": 1, "failure": 1}
    with pytest.raises(psycopg.OperationalError):
        read(LAST_ROW.format("pg_terminate_backend(pg_backend_pid()) AND pg_sleep(5) IS NULL"))
    assert counts(registry) == {"success": 2, "failure": 2}


def test_a_cursor_without_copy_gains_none(sqlite):
    with connection.cursor() as cursor:
        assert not hasattr(cursor, "copy")


@pytest.mark.parametrize("read", [list, methodcaller("fetchall")], ids=["loop", "fetchall"])
def test_a_timed_call_that_is_reading_sqlites_rows_holds_up_nobody(sqlite, registry, read):
    def report():
        long = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 50000000)"
        with connection.cursor() as cursor:
            cursor.execute(f"{long} SELECT i FROM n WHERE i < 4")
            return read(cursor)

    began = time.monotonic()
    with pytest.raises(CallTimeoutError):
        registry.register("report", call_timeout=TIMEOUT).call(report)
    assert run("SELECT count(*) FROM item") == [(0,)]
    assert time.monotonic() - began < 2
