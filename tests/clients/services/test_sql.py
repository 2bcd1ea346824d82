"""What is particular to an engine: transactions, checkouts and cursors."""

import threading
import time

import pytest
from flask import Flask
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import Integer, create_engine, event, exc, text
from sqlalchemy.orm import DeclarativeBase, Session, mapped_column
from sqlalchemy.pool import StaticPool

from harness import postgres as postgresql
from harness.servers import wait_for
from recloser import BulkheadFullError, CallTimeoutError, CircuitOpenError, Retry
from recloser.clients import guard
from recloser.flask import Recloser
from tests.clients.counts import counted
from tests.clients.services.checks import LIMIT, at_the_deadline, only, verdicts, warmed_up
from tests.clients.services.drivers import POSTGRES, SQLITE

pytestmark = pytest.mark.slow

databases, servers = only(*POSTGRES, *SQLITE), only(*POSTGRES)
INSERT, SELECT = text("INSERT INTO item VALUES (1)"), text("SELECT 1")
ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 50000000)"


@pytest.fixture
def direct(service):
    """Runs a statement where no breaker or relay is, in a database that has an empty table."""
    engine = create_engine(service.address(direct=True), isolation_level="AUTOCOMMIT")

    def run(sql):
        with engine.connect() as connection:
            result = connection.execute(text(sql))
            return result.scalar() if result.returns_rows else None

    run("DROP TABLE IF EXISTS item")
    run("CREATE TABLE item (n integer)")
    yield run
    engine.dispose()


@pytest.fixture
def connected(service):
    """A decorator that runs a function at once, with a blocking connection."""
    return lambda work: service.run(service.on_connection(work))


@databases
def test_a_transaction_that_has_begun_is_not_refused(guarded, connected, direct):
    breaker = guarded()

    @connected
    def _(connection):
        connection.execute(INSERT)
        breaker.force_open()
        with connection.begin_nested():
            connection.execute(INSERT)
        connection.commit()
        with pytest.raises(CircuitOpenError):
            connection.execute(INSERT)
        connection.rollback()

    assert direct("SELECT count(*) FROM item") == 2
    assert verdicts(breaker) == {"success": 5, "rejected": 1}


@databases
def test_with_autocommit_only_begin_makes_a_transaction(guarded, connected, direct):
    breaker = guarded({"isolation_level": "AUTOCOMMIT"})

    @connected
    def _(connection):
        connection.execute(INSERT)
        breaker.force_open()
        with pytest.raises(CircuitOpenError):
            connection.execute(INSERT)
        breaker.reset()
        connection.execute(text("BEGIN"))
        breaker.force_open()
        connection.execute(INSERT)
        connection.execute(text("COMMIT"))
        with pytest.raises(CircuitOpenError):
            connection.execute(INSERT)

    assert direct("SELECT count(*) FROM item") == 2


@databases
def test_what_asks_the_database_nothing_is_no_success(guarded, connected):
    breaker = guarded({"pool_pre_ping": True}, max_concurrency=1)
    for _ in range(2):
        connected(lambda connection: connection.begin().commit())
    assert counted(breaker) == {"ignored": 2}


@only("psycopg", "asyncpg")
def test_a_checkout_and_its_first_statement_are_one_call(service, guarded, monkeypatch):
    monkeypatch.setattr("recloser.clients._cuttable_call.STATEMENT_WAIT", 30)
    breaker = guarded({"pool_pre_ping": True})
    service.ask()
    service.ask()
    assert counted(breaker) == {"success": 2}


@only("sqlite")
def test_a_connection_that_is_held_unused_takes_no_place(service, guarded):
    breaker = guarded(max_concurrency=1)
    with service.client.connect() as first, service.client.connect():
        assert wait_for(lambda: counted(breaker) == {"ignored": 2})
        first.execute(SELECT)


@databases
def test_nothing_is_committed_after_a_statement_timed_out(service, guarded, connected, direct):
    breaker = warmed_up(service, guarded())
    slow = "SELECT pg_sleep(30)"
    if "sqlite" in service.driver:
        slow = f"{ENDLESS} SELECT count(*) FROM n"

    @connected
    def _(connection):
        connection.execute(INSERT)
        with at_the_deadline(service), connection.begin_nested():
            connection.execute(text(slow))
        with pytest.raises(exc.PendingRollbackError):
            connection.execute(INSERT)
        with pytest.raises(exc.PendingRollbackError):
            connection.commit()
        connection.rollback()
        breaker.configure(call_timeout=30)
        connection.execute(INSERT)
        connection.commit()

    if service.driver == "psycopg2":  # which cannot cancel without holding the GIL
        direct("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'PgSleep'")
    assert direct("SELECT count(*) FROM item") == 1
    assert verdicts(breaker)["failure"] == 1


@only("psycopg", "psycopg-async", "asyncpg")
def test_the_server_stops_a_statement_that_timed_out_and_the_pool_stays(
    service, guarded, connected, direct
):
    breaker = guarded()
    connected(lambda connection: connection.engine.connect().close())
    warmed_up(service, breaker)
    with at_the_deadline(service):
        connected(lambda connection: connection.execute(text("SELECT pg_sleep(30)")))
    sleeping = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
    assert wait_for(lambda: direct(sleeping) == 0, 3)
    opened = service.link.relay.connections
    service.ask()
    assert service.link.relay.connections == opened


@only("psycopg", "asyncpg")
def test_a_commit_is_counted_late_and_seen_through(service, guarded, connected, direct, clock):
    breaker = warmed_up(service, guarded())

    def later():
        clock.advance(2 * LIMIT)
        service.bring_back()

    @connected
    def _(connection):
        connection.execute(INSERT)
        service.freeze()
        threading.Timer(2 * LIMIT, later).start()
        connection.commit()

    assert direct("SELECT count(*) FROM item") == 1
    assert verdicts(breaker) == {"success": 2, "failure": 1}


@servers
def test_a_rollback_on_a_frozen_server_ends_at_the_deadline_with_no_error(
    service, guarded, connected, direct, caplog
):
    breaker, started = warmed_up(service, guarded()), time.monotonic()

    @connected
    def _(connection):
        connection.execute(INSERT)
        service.freeze()
        connection.rollback()

    assert time.monotonic() - started < 1.5
    service.bring_back()
    breaker.configure(call_timeout=30)
    service.ask()
    assert verdicts(breaker) == {"success": 3, "failure": 1}
    assert direct("SELECT count(*) FROM item") == 0
    assert [each for each in caplog.records if each.levelname == "ERROR"] == []


@only("psycopg", "psycopg-async", "asyncpg")
def test_the_deadline_covers_a_ping(service, guarded):
    breaker = warmed_up(service, guarded({"pool_pre_ping": True}))
    service.freeze()
    with at_the_deadline(service):
        service.ask()
    assert verdicts(breaker) == {"success": 1, "failure": 1}
    assert service.client.pool.checkedout() == 0


@only("psycopg", "psycopg2", "asyncpg")
def test_each_fetch_of_a_streamed_result_has_its_own_time(service, guarded, connected):
    breaker = warmed_up(service, guarded())

    @connected
    def _(connection):
        query = text("SELECT generate_series(1, 1000)").execution_options(yield_per=10)
        rows = connection.execute(query)
        time.sleep(LIMIT)
        assert len(rows.fetchmany(20)) == 20
        service.freeze()
        with at_the_deadline(service):
            rows.fetchmany(500)

    assert verdicts(breaker)["failure"] == 1


@only("psycopg", "psycopg2")
@pytest.mark.parametrize("then", ["statement", "commit"])
def test_a_freeze_as_a_cursor_closes_ends_its_transaction_as_a_timeout(
    service, guarded, direct, then
):
    breaker = warmed_up(service, guarded())
    with Session(service.client) as session:
        session.execute(INSERT)
        rows = session.execute(SELECT.execution_options(yield_per=10))
        service.freeze()
        with at_the_deadline(service):
            rows.close()
            session.commit() if then == "commit" else session.execute(SELECT)
    assert (direct("SELECT count(*) FROM item"), verdicts(breaker)["failure"]) == (0, 1)
    assert service.client.pool.checkedout() == 0


@servers
def test_a_retry_after_a_ping_was_cut_gets_a_connection(service, guarded):
    breaker = warmed_up(service, guarded({"pool_pre_ping": True}, retry=Retry(attempts=2)), 0.5)
    breaker.on("failure", lambda _event: service.link.relay.thaw())
    service.freeze()
    service.ask()
    assert verdicts(breaker) == {"success": 2, "failure": 1}


@only("psycopg", "psycopg2", "psycopg-async")
def test_a_first_connection_that_drops_as_the_dialect_is_set_up_is_a_failure(service, guarded):
    breaker, relay = guarded(), service.link.relay
    relay.freeze_at = b"pg_catalog.version()"
    relay.freeze = service.link.stop
    with pytest.raises(exc.OperationalError):
        service.ask()
    assert counted(breaker) == {"failure": 1}


@only("psycopg")
def test_a_wait_for_an_advisory_lock_is_not_late(service, guarded):
    breaker, lock = warmed_up(service, guarded()), text("SELECT pg_advisory_xact_lock(1)")
    with service.client.connect() as holder, service.client.connect() as waiter:
        holder.execute(lock)
        (timer := threading.Timer(2 * LIMIT, holder.rollback)).start()
        waiter.execute(lock)
        timer.join()
    assert verdicts(breaker) == {"success": 3}


@servers
def test_giving_up_an_advisory_lock_is_not_refused(guarded, connected):
    breaker = guarded()

    @connected
    def _(connection):
        connection.execute(text("SELECT pg_advisory_lock(1)"))
        connection.commit()
        breaker.force_open()
        assert connection.scalar(text("SELECT pg_advisory_unlock(1)"))


class TestTwoPhaseCommit:
    @pytest.fixture
    def postgres(self, postgres, monkeypatch):
        settings = (*postgresql._SETTINGS, "max_prepared_transactions=1")
        monkeypatch.setattr(postgresql, "_SETTINGS", settings)
        with postgresql.serve_postgres(postgresql.find_programs()) as server:
            yield server

    @servers
    def test_each_phase_is_seen_through(self, service, guarded, connected, direct):
        breaker = warmed_up(service, guarded())

        @connected
        def _(connection):
            for end in ("rollback", "commit"):
                breaker.reset()
                transaction = connection.begin_twophase()
                connection.execute(INSERT)
                breaker.force_open()
                for step in ("prepare", end):
                    service.freeze()
                    threading.Timer(1.5 * LIMIT, service.bring_back).start()
                    getattr(transaction, step)()
            with pytest.raises(CircuitOpenError):
                connection.execute(INSERT)

        assert direct("SELECT count(*) FROM item") == 1
        assert direct("SELECT count(*) FROM pg_prepared_xacts") == 0


@databases
def test_a_rejection_in_a_begin_listener_loses_no_later_commit(guarded, connected, direct):
    breaker = guarded()

    @connected
    def _(connection):
        event.listen(connection, "begin", lambda it: it.execute(SELECT))
        connection.execute(SELECT)
        connection.commit()
        breaker.force_open()
        with pytest.raises(CircuitOpenError) as caught:
            connection.execute(INSERT)
        assert not caught.value.detail
        breaker.reset()
        connection.execute(INSERT)
        connection.commit()

    assert direct("SELECT count(*) FROM item") == 1


@only("asyncpg")
def test_an_async_driver_that_cannot_be_cut_is_cancelled(service, guarded, connected, monkeypatch):
    monkeypatch.setattr("recloser.clients._sql.cutting._ASYNC_CUTS", {})
    breaker = warmed_up(service, guarded())
    with at_the_deadline(service):
        connected(lambda connection: connection.execute(text("SELECT pg_sleep(30)")))
    assert verdicts(breaker) == {"success": 1, "failure": 1}


@only("psycopg")
def test_listeners_and_statements_stay_on_the_callers_thread(service, guarded):
    guarded(call_timeout=30)
    threads = set()
    for name in ("connect", "checkout", "after_cursor_execute", "checkin"):
        event.listen(service.client, name, lambda *_: threads.add(threading.current_thread()))
    service.ask()
    assert threads == {threading.current_thread()}


@databases
def test_it_stays_guarded_after_dispose(service, guarded):
    breaker = guarded()
    service.stop()
    service.run(service.client.dispose())
    with pytest.raises((exc.OperationalError, OSError)):
        service.ask()
    assert counted(breaker) == {"failure": 1}


@only("psycopg")
def test_a_derived_engine_stays_guarded_when_its_source_is_disposed(service, registry):
    source, breaker = service.make(), registry.register("it")
    engine = guard(source.execution_options(logging_token="derived"), breaker)
    source.dispose()
    service.ask(client=engine)
    source.dispose()
    assert verdicts(breaker) == {"success": 1}


@only("sqlite")
def test_sqlite_gets_its_own_busy_timeout_back(service, guarded):
    guarded({"pool": 1}, call_timeout=LIMIT)
    service.ask()
    raw = service.client.raw_connection()
    assert raw.execute("PRAGMA busy_timeout").fetchone() == (5000,)
    raw.close()


@only("sqlite")
def test_a_value_that_the_driver_cannot_send_is_no_failure(service, guarded):
    breaker = guarded()
    with service.client.connect() as connection, pytest.raises(OverflowError):
        connection.execute(text("SELECT :n"), {"n": 10**30})
    assert verdicts(breaker) == {}


def test_a_database_in_memory_outlives_a_timeout(registry):
    engine = create_engine("sqlite://", poolclass=StaticPool)
    guard(engine, breaker := registry.register("db"))
    with Session(engine) as session:
        session.execute(text("CREATE TABLE item (n integer)"))
        breaker.configure(call_timeout=0.05)
        with pytest.raises(CallTimeoutError):
            session.execute(text(f"{ENDLESS} SELECT count(*) FROM n"))
        session.rollback()
        breaker.configure(call_timeout=30)
        assert session.scalar(text("SELECT count(*) FROM item")) == 0
    engine.dispose()


@only("psycopg")
def test_flask_sqlalchemy_answers_504_and_then_503(service, registry):
    app = Flask(__name__)
    app.config["SQLALCHEMY_DATABASE_URI"] = service.address()
    db, breaker = SQLAlchemy(app), registry.register("db", failure_threshold=1)
    with app.app_context():
        engine = guard(db.engine, breaker)
    Recloser(registry, app=app)
    app.route("/")(lambda: str(db.session.scalar(SELECT)))
    assert app.test_client().get("/").text == "1"
    breaker.configure(call_timeout=LIMIT)
    service.freeze()
    assert [app.test_client().get("/").status_code for _ in range(2)] == [504, 503]
    assert engine.pool.checkedout() == 0
    engine.dispose()


@only("sqlite")
def test_a_first_statement_leaves_its_caller_inside_its_own_call(service, guarded, registry):
    guarded()
    outer = registry.register("outer", max_concurrency=1)
    with service.client.connect() as connection:
        outer.call(lambda: connection.scalar(SELECT) and outer.call(int))
    assert counted(outer) == {"success": 1}


@only("sqlite")
def test_a_wait_for_the_pool_is_in_flight(service, guarded):
    breaker = guarded({"pool": 1}, max_concurrency=1)
    with service.client.connect() as holder:
        holder.execute(SELECT)
        (waiter := threading.Thread(target=service.ask)).start()
        assert wait_for(lambda: breaker.status()["in_flight"])
        with pytest.raises(BulkheadFullError):
            service.ask()
        holder.execute(SELECT)
    waiter.join()
    assert verdicts(breaker) == {"success": 3, "rejected": 1}


@only("sqlite")
def test_a_rejection_comes_through_an_autoflush_and_the_session_recovers(service, guarded, direct):
    class Base(DeclarativeBase):
        pass

    class Item(Base):
        __tablename__ = "item"
        n = mapped_column(Integer, primary_key=True)

    breaker = guarded()
    with Session(service.client) as session:
        breaker.force_open()
        session.add(Item(n=1))
        with pytest.raises(CircuitOpenError):
            session.query(Item).count()
        breaker.reset()
        session.rollback()
        session.add(Item(n=2))
        session.commit()
    assert direct("SELECT sum(n) FROM item") == 2
