import time
from contextlib import nullcontext, suppress

import anyio
import httpx
import pytest
from fastapi import Depends, FastAPI
from flask import Flask, g
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import create_engine, event, exc, func, select, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, scoped_session
from sqlalchemy.orm import sessionmaker as maker

from harness.servers import wait_for
from recloser import CallTimeoutError, Retry
from recloser.flask import Recloser
from recloser.starlette import CircuitBreakerMiddleware
from recloser.testing import skip_retry_waits
from tests.core.scenes import calls

pytestmark = pytest.mark.slow

STREAM = text("SELECT generate_series(1, 100)").execution_options(yield_per=5)


class Base(DeclarativeBase):
    pass


class Item(Base):
    __tablename__ = "item"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]


def insert(session, name):
    session.add(item := Item(name=name))
    session.flush()
    return item


def times_out(breaker, work, *arguments):
    with pytest.raises(CallTimeoutError):
        breaker.call(work, *arguments)


def write(target, name):
    target.execute(text("INSERT INTO item (name) VALUES (:name)"), {"name": name})


@pytest.fixture
def driver():
    return "psycopg"


@pytest.fixture
def engine(database, driver):
    url = database.url.replace("psycopg", driver)
    engine = create_engine(url, connect_args={"options": database.options}, pool_pre_ping=True)
    engine.connect().close()
    yield engine
    engine.dispose()


@pytest.fixture
def session(engine, slow):
    with Session(engine) as session:
        yield session


@pytest.fixture
def flask_db(database, slow):
    app, db = Flask(__name__), SQLAlchemy()
    app.config["SQLALCHEMY_DATABASE_URI"] = database.url
    app.config["SQLALCHEMY_ENGINE_OPTIONS"] = {"connect_args": {"options": database.options}}
    db.init_app(app)
    with app.app_context():
        engine = db.engine
    engine.connect().close()
    yield app, db, engine
    database.relay.thaw()
    slow.finish()
    assert (engine.pool.checkedout(), db.session.registry.registry) == (0, {})
    engine.dispose()


both_drivers = pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])


@pytest.mark.parametrize("guarded", ["route", "function"])
def test_a_flask_view_that_times_out_commits_no_half(
    database, flask_db, registry, timed, slow, guarded
):
    app, db, _ = flask_db

    def view():
        insert(db.session, "first")
        slow()
        insert(db.session, "second")
        db.session.commit()

    app.get("/")(view if guarded == "route" else timed(view))
    Recloser(registry, app=app, routes={"/": "db"} if guarded == "route" else None)
    assert app.test_client().get("/").status_code == 504
    slow.finish()
    assert (database.rows, database.busy) == ([], [])


def test_flask_serves_its_fallback_while_the_database_is_frozen(database, flask_db, timed):
    app, db, _ = flask_db
    count = timed(lambda: str(db.session.scalar(select(func.count(Item.id)))), fallback=lambda: "?")
    app.add_url_rule("/", "home", count)
    assert app.test_client().get("/").text == "0"
    database.relay.freeze()
    # The first is cut in its query, and the others are left as they connect.
    assert [app.test_client().get("/").text for _ in range(3)] == ["?"] * 3
    database.relay.thaw()
    assert app.test_client().get("/").text == "0"


def test_healthy_calls_share_their_callers_transaction_and_connection(database, flask_db, patient):
    app, db, _ = flask_db
    for name in map(str, range(20)):
        with app.app_context():
            patient.call(insert, db.session, name)
            assert patient.call(db.session) is db.session()
            db.session.commit() if name == "7" else db.session.rollback()
    assert (database.rows, database.relay.connections) == (["7"], 1)


def test_a_call_with_an_app_context_of_its_own_cleans_up_after_it(database, flask_db, timed, slow):
    app, db, _ = flask_db

    def job():
        with app.app_context():
            insert(db.session, "first")
            slow()
            db.session.commit()

    with app.app_context():
        insert(db.session, "caller's")
        times_out(timed, job)
        slow.finish()
        db.session.commit()
    assert database.rows == ["caller's"]


def test_a_thread_local_scoped_session_is_the_callers(database, engine, patient):
    scoped = scoped_session(maker(engine))
    patient.call(insert, scoped, "first")
    patient.call(patient(insert), scoped, "second")
    scoped.commit()
    scoped.remove()
    assert (database.rows, engine.pool.checkedout()) == (["first", "second"], 0)


def test_after_a_statement_the_caller_must_roll_back_before_it_commits(
    database, session, timed, slow
):
    insert(session, "caller's")
    times_out(timed, lambda: (insert(session, "half"), slow()))
    assert session.scalar(select(func.count(Item.id))) == 2  # it may still read
    for _ in range(2):
        with pytest.raises(exc.PendingRollbackError, match="call_timeout"):
            session.commit()
    session.rollback()
    insert(session, "afresh")
    session.commit()
    assert (database.rows, database.relay.connections) == (["afresh"], 1)


def test_rolling_back_to_a_savepoint_is_enough(database, session, timed, slow):
    insert(session, "before")
    with suppress(CallTimeoutError), session.begin_nested():
        timed.call(lambda: (insert(session, "half"), slow()))
    insert(session, "after")
    session.commit()
    assert database.rows == ["before", "after"]


@pytest.mark.parametrize("late", ["rollback", "close", "commit", "add", "edit", "query"])
def test_a_call_that_ran_no_statement_leaves_the_transaction_alone(
    database, session, timed, slow, late
):
    item, refused = insert(session, "before"), []
    actions = {
        "add": lambda: session.add(Item(name="late")),
        "edit": lambda: setattr(item, "name", "late"),
        "query": lambda: session.execute(text("DELETE FROM item")),
    }

    def work():
        slow()
        with pytest.raises(exc.ResourceClosedError, match="call_timeout") as caught:
            (actions.get(late) or getattr(session, late))()
        refused.append(caught)

    times_out(timed, work)
    slow.finish()
    insert(session, "after")
    session.commit()
    assert (database.rows, len(refused)) == (["before", "after"], 1)


def test_changes_that_it_never_flushed_are_dropped(database, session, timed, slow):
    edited, deleted = insert(session, "edited"), insert(session, "deleted")
    session.add(Item(name="pending"))

    def work():
        session.add(Item(name="half"))
        edited.name = "changed"
        session.delete(deleted)
        slow()

    times_out(timed, work)
    session.commit()
    assert database.rows == ["edited", "deleted", "pending"]


def test_a_change_that_is_mixed_with_the_callers_cannot_be_committed(session, timed, slow):
    item = insert(session, "first")
    item.name = "caller's"
    times_out(timed, lambda: (setattr(item, "name", "half"), slow()))
    with pytest.raises(exc.PendingRollbackError):
        session.commit()


@pytest.mark.parametrize("statements", [0, 1])
def test_a_block_that_the_call_left_open_does_not_trap_the_caller(
    database, session, timed, slow, statements
):
    def work():
        with session.begin():
            for _ in range(statements):
                insert(session, "half")
            slow()

    times_out(timed, work)
    if statements:
        session.rollback()
    with session.begin():
        insert(session, "caller's")
        slow.finish()
    assert database.rows == ["caller's"]


@both_drivers
@pytest.mark.parametrize("at", [b"INSERT", b"ROLLBACK"])
def test_a_frozen_database_is_cut_off_and_the_rest_of_the_pool_is_kept(
    database, engine, session, timed, at
):
    with engine.connect():
        session.execute(select(1))
    database.relay.freeze_at = at
    times_out(timed, lambda: (insert(session, "half"), session.rollback()))
    session.close()
    assert engine.pool.checkedout() == 0
    database.relay.thaw()
    insert(session, "afresh")
    session.commit()
    assert (database.rows, database.relay.connections) in [(["afresh"], n) for n in (2, 3)]


@both_drivers
def test_a_frozen_ping_frees_the_caller_and_loses_no_connection(
    database, engine, session, timed, slow
):
    database.relay.freeze()
    times_out(timed, insert, session, "half")
    session.close()
    database.relay.thaw()
    slow.finish()
    assert (database.rows, engine.pool.checkedout(), engine.pool.checkedin()) == ([], 0, 1)


def test_a_slow_statement_is_cancelled_on_the_server(database, session, timed):
    times_out(timed, session.execute, text("SELECT pg_sleep(60)"))
    with pytest.raises(exc.PendingRollbackError):
        session.commit()
    wait_for(lambda: not database.busy)


@pytest.mark.usefixtures("never_closed_in_use")
@pytest.mark.parametrize(
    ("read", "freeze_at"),
    [
        (list, b"FETCH FORWARD 5"),
        (lambda result: list(result.partitions(5)), b"FETCH FORWARD 5"),
        (lambda result: result.all(), b"FETCH FORWARD ALL"),
        (lambda result: result.first(), b"CLOSE"),
    ],
    ids=["rows", "partitions", "all", "first"],
)
def test_a_stream_is_cut_between_its_fetches(database, session, timed, read, freeze_at):
    database.relay.freeze_at = freeze_at
    times_out(timed, lambda: read(session.execute(STREAM)))
    session.rollback()


@both_drivers
@pytest.mark.usefixtures("never_closed_in_use")
def test_an_abandoned_stream_leaves_the_callers_next_transaction(database, engine, timed, slow):
    def read():
        with connection.execute(STREAM) as rows:
            slow()
            list(rows)

    with engine.connect() as connection:
        times_out(timed, read)
        connection.rollback()
        write(connection, "afresh")
        slow.finish()
        connection.commit()
    assert database.rows == ["afresh"]


@both_drivers
def test_a_commit_is_waited_for_and_the_caller_learns_the_truth(database, session, registry, timed):
    def work():
        item = insert(session, "slow commit")
        session.commit()
        return item.name

    assert timed.call(work) == "slow commit"
    assert (database.rows, calls(registry, "db")) == (["slow commit"], {"failure": 1})


@pytest.mark.parametrize("listener", ["after_commit", "after_transaction_end"])
@pytest.mark.parametrize("block", [False, True], ids=["commit", "begin"])
def test_the_caller_does_not_wait_for_a_listener_that_follows_the_commit(
    database, engine, session, timed, slow, listener, block
):
    def buy():
        with session.begin() if block else nullcontext():
            insert(session, "first")
            event.listen(session, listener, linger)
            if not block:
                session.commit()

    def linger(_session, transaction=None):
        if not lingered and (transaction is None or transaction.parent is None):
            lingered.append("began")
            slow()
            lingered.append("ended")

    lingered = []
    times_out(timed, buy)
    assert (lingered, database.rows, engine.pool.checkedout()) == (["began"], ["first"], 0)
    insert(session, "second")
    slow.finish()  # which must leave the caller's new transaction alone
    session.commit()
    assert (lingered, database.rows) == (["began", "ended"], ["first", "second"])


def test_a_slow_listener_of_the_calls_own_session_holds_up_nobody(database, engine, timed, slow):
    def buy():
        with sessions.begin() as own:
            insert(own, "first")

    sessions, lingered = maker(engine), []
    event.listen(sessions, "after_commit", lambda _session: lingered.append(slow()))
    times_out(timed, buy)
    assert (lingered, database.rows) == ([], ["first"])
    slow.finish()
    assert engine.pool.checkedout() == 0


def test_a_listener_that_ends_in_time_sees_what_it_would_without_us(database, session, patient):
    item, seen = insert(session, "first"), []
    event.listen(session, "after_commit", lambda _session: seen.append(item.name))
    patient.call(session.commit)
    assert (seen, database.rows, session.in_transaction()) == (["first"], ["first"], False)


def test_a_connection_that_is_passed_in_is_lent_too(database, engine, timed, slow):
    with engine.connect() as connection:

        def work():
            connection.execute(text("INSERT INTO item (name) VALUES ('half')"))
            slow()
            connection.commit()

        times_out(timed, work)
        slow.finish()
        with pytest.raises(exc.PendingRollbackError):
            connection.commit()
    assert (database.rows, database.busy) == ([], [])


@pytest.mark.parametrize("kind", ["session", "connection"])
def test_the_calls_own_transaction_is_rolled_back_and_returned(database, engine, timed, slow, kind):
    def work():
        with (maker(engine) if kind == "session" else engine).begin() as own:
            own.execute(text("INSERT INTO item (name) VALUES ('half')"))
            slow()

    times_out(timed, work)
    slow.finish()
    assert (database.rows, database.busy, engine.pool.checkedout()) == ([], [], 0)


@pytest.mark.parametrize("half", ["statement", "savepoint", "pending", "late"])
def test_a_session_that_the_call_left_on_g_cannot_be_committed(
    database, engine, registry, timed, slow, half
):
    app, refused = Flask(__name__), []

    @app.get("/")
    def view():
        g.session = session = Session(engine)
        with session.begin_nested() if half == "savepoint" else nullcontext():
            if half == "pending":
                session.add(Item(name="half"))
            elif half != "late":
                write(session, "half")
            slow()
        if half == "late":
            session.add(Item(name="half"))

    @app.teardown_appcontext
    def commit(_error):
        if half in ("savepoint", "late"):
            slow.finish()
        with g.session, pytest.raises(exc.PendingRollbackError) as caught:
            g.session.commit()
        refused.append(caught)

    Recloser(registry, app=app, routes={"/": "db"})
    assert app.test_client().get("/").status_code == 504
    assert (database.rows, len(refused)) == ([], 1)


@pytest.mark.parametrize("made", ["before", "inside"])
def test_a_session_on_the_callers_connection_spoils_that_too(database, engine, timed, slow, made):
    with engine.connect() as connection:
        write(connection, "caller's")
        passed = Session(connection)
        times_out(
            timed,
            lambda: (write(passed if made == "before" else Session(connection), "half"), slow()),
        )
        with pytest.raises(exc.PendingRollbackError):
            connection.commit()
    assert database.rows == []


def test_an_abandoned_session_cannot_roll_back_the_callers_connection(
    database, engine, timed, slow
):
    def work():
        with Session(connection) as own, own.begin():
            write(own, "half")
            slow()
            raise KeyError

    with engine.connect() as connection:
        write(connection, "before")
        with suppress(CallTimeoutError), connection.begin_nested():
            timed.call(work)
        write(connection, "after")
        slow.finish()
        connection.commit()
    assert database.rows == ["before", "after"]


@pytest.mark.parametrize("own_savepoint", [False, True])
def test_a_connection_can_commit_once_it_is_back_at_its_savepoint(
    database, engine, timed, slow, own_savepoint
):
    def work():
        with connection.begin_nested() if own_savepoint else nullcontext():
            write(connection, "half")
            slow()

    with engine.connect() as connection:
        write(connection, "before")
        savepoint = connection.begin_nested()
        times_out(timed, work)
        for too_soon in (savepoint, connection):
            with pytest.raises(exc.PendingRollbackError):
                too_soon.commit()
        savepoint.rollback()
        connection.commit()
    assert database.rows == ["before"]


def test_a_call_that_released_the_savepoint_spoils_what_is_around_it(database, engine, timed, slow):
    with engine.connect() as connection:
        savepoint = connection.begin_nested()
        times_out(timed, lambda: (savepoint.commit(), write(connection, "half"), slow()))
        with pytest.raises(exc.PendingRollbackError):
            connection.commit()
    assert database.rows == []


@both_drivers
@pytest.mark.parametrize("end", ["rollback", "close", "savepoint"])
def test_a_freeze_between_statements_does_not_hold_the_rollback(
    database, engine, session, timed, slow, end, driver
):
    with engine.connect():
        write(session, "caller's")
    undo = session.begin_nested().rollback if end == "savepoint" else getattr(session, end)
    times_out(timed, lambda: (write(session, "half"), database.relay.freeze(), slow()))
    with database.thawing_after(5):
        undo()
    if end == "savepoint":
        with pytest.raises(exc.PendingRollbackError):
            session.commit()
        session.rollback()
    write(session, "afresh")
    session.commit()
    assert database.rows == ["afresh"]
    # The pool's other connection is kept. psycopg may open one more to cancel.
    assert database.relay.connections <= 2 + (driver == "psycopg")


def test_a_commit_of_the_calls_own_session_is_waited_for(database, engine, registry, timed):
    def work():
        with Session(engine) as own, own.begin():
            write(own, "slow commit")
        return "done"

    assert timed.call(work) == "done"
    assert (database.rows, calls(registry, "db")) == (["slow commit"], {"failure": 1})


@pytest.mark.parametrize("first", ["outer", "inner"])
def test_nested_deadlines(database, session, timed, patient, slow, first):
    outer, inner = (timed, patient) if first == "outer" else (patient, timed)
    times_out(outer, inner(lambda: (insert(session, "half"), slow(), session.commit())))
    with pytest.raises(exc.PendingRollbackError):
        session.commit()
    session.rollback()
    insert(session, "caller's")
    slow.finish()
    session.commit()
    assert database.rows == ["caller's"]


@pytest.mark.parametrize("limits", [{}, {"call_timeout": 30}], ids=len)
@pytest.mark.parametrize(("uses", "expected"), [("caller's", 1), ("own", 3), ("none", 3)])
def test_nothing_is_retried_inside_a_transaction(engine, session, registry, limits, uses, expected):
    breaker, attempts = registry.register("dep", retry=Retry(3), **limits), []
    insert(session, "caller's")

    def work():
        attempts.append(uses)
        with Session(engine) as own:
            if uses != "none":
                insert(own if uses == "own" else session, f"attempt {len(attempts)}")
        raise ConnectionError

    with skip_retry_waits(breaker), pytest.raises(ConnectionError):
        breaker.call(work)
    assert len(attempts) == expected


def test_nothing_is_retried_inside_an_async_transaction(database, registry):
    breaker, attempts = registry.register("dep", retry=Retry(3)), []

    @breaker
    async def work(session):
        attempts.append(await session.scalar(select(1)))
        raise ConnectionError

    async def main():
        engine = create_async_engine(database.url)
        async with AsyncSession(engine) as session:
            with pytest.raises(ConnectionError):
                await work(session)
        await engine.dispose()

    anyio.run(main)
    assert attempts == [1]


def test_sqlite_is_interrupted(tmp_path, timed):
    engine = create_engine(f"sqlite:///{tmp_path}/db")
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION SELECT i + 1 FROM n) SELECT max(i) FROM n"
    with Session(engine) as session:
        times_out(timed, session.execute, text(endless))
        session.rollback()
        assert session.scalar(select(1)) == 1
    engine.dispose()


@pytest.mark.parametrize("trouble", ["slow rows", "slow statement for a row"])
def test_a_sqlite_result_that_is_half_read_holds_up_nobody(tmp_path, timed, trouble):
    engine = create_engine(f"sqlite:///{tmp_path}/db", pool_size=1)
    long = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 50000000)"
    kept = []

    def report(session):
        kept.append(rows := session.execute(text(f"{long} SELECT i FROM n WHERE i < 4")))
        for _row in rows:
            if trouble == "slow statement for a row":
                session.execute(text(f"{long} SELECT max(i) FROM n"))

    began = time.monotonic()
    with Session(engine) as session:
        times_out(timed, report, session)
    with Session(engine) as session:
        assert session.scalar(text("SELECT 1 + 1")) == 2
    assert time.monotonic() - began < 2
    engine.dispose()


def test_an_interrupted_write_in_a_sqlite_savepoint_loses_the_whole_transaction(tmp_path, timed):
    engine = create_engine(f"sqlite:///{tmp_path}/db")
    Base.metadata.create_all(engine)
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION SELECT i + 1 FROM n) SELECT max(i) FROM n"
    with Session(engine) as session:
        write(session, "first half")
        with pytest.raises(CallTimeoutError), session.begin_nested():
            timed.call(session.execute, text(f"INSERT INTO item (name) {endless}"))
        write(session, "second half")
        with pytest.raises(exc.PendingRollbackError):
            session.commit()
        session.rollback()
        insert(session, "afresh")
        session.commit()
        assert session.scalars(select(Item.name)).all() == ["afresh"]
    engine.dispose()


@pytest.mark.parametrize("trouble", ["frozen", "slow step"])
def test_a_def_endpoint_on_a_timed_route(database, engine, registry, timed, slow, trouble):
    app = FastAPI()
    app.add_middleware(CircuitBreakerMiddleware, registry=registry, routes={"/": "db"})
    database.relay.freeze_at = b"INSERT" if trouble == "frozen" else None

    def get_session():
        with Session(engine) as session:
            yield session

    @app.get("/")
    def endpoint(session=Depends(get_session)):  # noqa: B008
        insert(session, "half")
        slow()
        session.commit()

    async def served(scope, receive, send):
        async def sent(message):
            await send(message)
            slow.finish()

        await app(scope, receive, sent)

    async def main():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(served)) as client:
            return await client.get("http://shop/")

    assert anyio.run(main).status_code == 504
    wait_for(lambda: engine.pool.checkedout() == 0)
    database.relay.thaw()
    assert database.rows == []
