"""SQL drivers and SQLAlchemy, on a real PostgreSQL and SQLite."""

import asyncio
import pickle
import select
import sqlite3
from contextlib import closing, contextmanager

import asyncpg
import psycopg
import psycopg2
import psycopg2.errors
import psycopg2.pool
import psycopg_pool
import pytest
import sqlalchemy as sa
from sqlalchemy import orm
from sqlalchemy.ext.asyncio import create_async_engine

from harness.servers import HOST, free_port, wait_for
from tests.core.scenes import PATIENCE
from tests.errors.verdicts import outcome, raised_by


def directly(driver):
    def run(url, statements):
        with closing(driver.connect(url)) as connection:
            for statement in statements:
                connection.cursor().execute(statement)

    return run


@contextmanager
def engine_for(url, **options):
    engine = sa.create_engine(url, **options)
    try:
        yield engine
    finally:
        engine.dispose()


def through_sqlalchemy(driver):
    def run(url, statements):
        with engine_for(url.replace(":", f"+{driver}:", 1)) as engine, engine.connect() as db:
            for statement in statements:
                db.exec_driver_sql(statement)

    return run


async def on_asyncpg(url, statements):
    connection = await asyncpg.connect(url)
    try:
        for statement in ("begin", *statements):
            await connection.execute(statement)
    finally:
        await connection.close()


async def on_async_sqlalchemy(url, statements):
    engine = create_async_engine(url.replace(":", "+asyncpg:", 1), poolclass=sa.NullPool)
    async with engine.connect() as connection:
        for statement in statements:
            await connection.exec_driver_sql(statement)


DRIVERS = {
    "psycopg": directly(psycopg),
    "psycopg2": directly(psycopg2),
    "asyncpg": lambda *args: asyncio.run(on_asyncpg(*args)),
    "sqlalchemy-psycopg": through_sqlalchemy("psycopg"),
    "sqlalchemy-psycopg2": through_sqlalchemy("psycopg2"),
    "sqlalchemy-asyncpg": lambda *args: asyncio.run(on_async_sqlalchemy(*args)),
}


def raising(condition):
    return [f"do $$ begin raise {condition}; end $$"]


DUPLICATE = ["create temp table t (n int unique)", "insert into t values (1), (1)"]
STATEMENTS = {
    "duplicate key": (DUPLICATE, "success"),
    "bad value": (["select 'x'::int"], "success"),
    "no table": (["select * from nowhere"], "success"),
    "deadlock": (raising("deadlock_detected"), "success"),
    "serialization": (raising("serialization_failure"), "success"),
    "locked row": (raising("lock_not_available"), "success"),
    "trigger": (raising("exception 'overdrawn'"), "success"),
    "app's own code": (raising("'overdrawn' using errcode = 'U0001'"), "success"),
    "object not ready": (["create temp sequence s", "select currval('s')"], "success"),
    "no return": (
        [
            "create function pg_temp.f() returns int language plpgsql as 'begin end'",
            "select pg_temp.f()",
        ],
        "success",
    ),
    "fixed setting": (["set shared_buffers = 100"], "success"),
    "table in use": (
        ["create temp table t ()", "declare c cursor for table t", "drop table t"],
        "success",
    ),
    "new enum value": (["alter type mood add value 'sad'", "select 'sad'::mood"], "success"),
    "no prepared statement": (["execute nowhere"], "success"),
    "no schema": (["create table nowhere.t ()"], "success"),
    "no savepoint": (["rollback to nowhere"], "ignored"),
    "timeout": (["set statement_timeout = 5", "select pg_sleep(5)"], "failure"),
    "replica": (["set transaction read only", "create table t ()"], "failure"),
    "disk full": (raising("disk_full"), "failure"),
    "transaction timeout": (raising("sqlstate '25P04'"), "failure"),
    "unknown commit": (raising("statement_completion_unknown"), "failure"),
    "corruption": (raising("data_corrupted"), "failure"),
    "killed": (["select pg_terminate_backend(pg_backend_pid())"], "failure"),
}


@pytest.fixture
def dead_url():
    return f"postgresql://postgres@{HOST}:{free_port()}/postgres"


@pytest.fixture(scope="module")
def mood(postgres):
    with psycopg.connect(postgres.url, autocommit=True) as connection:
        connection.execute("create type mood as enum ()")
        yield
        connection.execute("drop type mood")


@pytest.mark.usefixtures("mood")
@pytest.mark.parametrize("driver", DRIVERS)
@pytest.mark.parametrize("case", STATEMENTS)
def test_postgresql(postgres, driver, case):
    statements, expected = STATEMENTS[case]
    assert outcome(raised_by(DRIVERS[driver], postgres.url, statements)) == expected


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
def test_a_list_that_is_too_long_to_bind(postgres, driver):
    async def ask():
        url = postgres.url.replace(":", f"+{driver}:", 1)
        async with create_async_engine(url, poolclass=sa.NullPool).connect() as connection:
            await connection.execute(sa.select(sa.literal(1).in_(range(66_000))))

    error = raised_by(asyncio.run, ask())
    assert outcome(error) == outcome(error.orig) == "ignored"


async def fetch_from_a_closed_cursor(connection):
    async with connection.transaction():
        cursor = await connection.cursor("select 1")
    await cursor.fetch(1)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda connection: connection.fetch("select $1::int"),
        lambda connection: asyncio.gather(*map(connection.fetch, ["select 1", "select 2"])),
        fetch_from_a_closed_cursor,
    ],
    ids=["too few arguments", "two at once", "closed cursor"],
)
def test_a_misused_asyncpg_connection(postgres, misuse):
    async def ask():
        connection = await asyncpg.connect(postgres.url)
        try:
            await misuse(connection)
        finally:
            connection.terminate()

    assert outcome(raised_by(asyncio.run, ask())) == "ignored"


@pytest.mark.parametrize("driver", DRIVERS)
def test_a_dead_server_is_a_failure(dead_url, driver):
    assert outcome(raised_by(DRIVERS[driver], dead_url, [])) == "failure"


def test_a_database_that_takes_no_connections_is_a_failure(postgres):
    url = postgres.url.rpartition("/")[0] + "/template0"
    error = raised_by(DRIVERS["asyncpg"], url, [])
    assert (error.sqlstate, outcome(error)) == ("55000", "failure")


def test_a_refused_login_is_a_failure_though_its_sqlstate_is_an_answers(postgres):
    error = raised_by(DRIVERS["asyncpg"], postgres.url + "?work_mem=much", [])
    assert (error.sqlstate, outcome(error)) == ("22023", "failure")


def test_a_transaction_that_the_app_left_idle_is_ignored(postgres):
    with closing(psycopg.connect(postgres.url)) as connection:
        # With less time, the server's last words could arrive with this statement's answer.
        connection.execute("set idle_in_transaction_session_timeout = '1s'")
        assert select.select([connection], [], [], PATIENCE)[0]
        error = raised_by(connection.execute, "select 1")
    assert (error.sqlstate, outcome(error)) == ("25P03", "ignored")


@pytest.mark.parametrize("driver", [psycopg, psycopg2])
def test_a_closed_cursor_is_ignored_but_a_lost_connection_is_not(postgres, driver):
    with closing(driver.connect(postgres.url)) as connection:
        with connection.cursor() as cursor:
            cursor.execute("select 1")
        assert outcome(raised_by(cursor.fetchall)) == "ignored"
        assert outcome(raised_by(cursor.execute, "select 1")) == "ignored"
        raised_by(connection.cursor().execute, *STATEMENTS["killed"][0])
        assert outcome(raised_by(connection.cursor)) == "failure"


def test_asyncpgs_word_for_a_lost_connection_is_not_taken_for_misuse(postgres):
    async def ask():
        pool = asyncpg.create_pool(postgres.url, min_size=1)
        async with pool, pool.acquire() as connection, connection.transaction():
            await connection.execute(*STATEMENTS["killed"][0])

    error = raised_by(asyncio.run, ask())
    assert (type(error), outcome(error)) == (asyncpg.InterfaceError, "failure")


class DriversOwnError(Exception):
    sqlstate = "HY000"


def test_a_sqlstate_that_says_nothing_is_no_answer():
    assert outcome(DriversOwnError()) == "failure"


def test_a_value_that_cannot_be_sent_is_ignored(postgres):
    with closing(psycopg2.connect(postgres.url)) as connection:
        for value in ("a\0", "\ud800"):
            error = raised_by(connection.cursor().execute, "select %s", [value])
            assert outcome(error) == "ignored"
    with closing(sqlite3.connect(":memory:")) as connection:
        for value in (2**70, "\ud800"):
            assert outcome(raised_by(connection.execute, "select ?", [value])) == "ignored"
    for other in (raised_by(int, "x"), raised_by(float, 10**400), raised_by(b"\xff".decode)):
        assert outcome(other) == "failure"


def test_fail_on_can_name_psycopg2s_class_for_a_sqlstate(postgres):
    error = raised_by(DRIVERS["psycopg2"], postgres.url, STATEMENTS["object not ready"][0])
    assert outcome(error, fail_on=psycopg2.errors.ObjectNotInPrerequisiteState) == "failure"
    assert outcome(error, fail_on=psycopg2.OperationalError) == "success"


def test_a_statement_in_a_failed_transaction_is_ignored(postgres):
    with closing(psycopg.connect(postgres.url)) as connection:
        raised_by(connection.execute, "select 1 / 0")
        assert outcome(raised_by(connection.execute, "select 1")) == "ignored"


def test_a_value_that_asyncpg_cannot_encode_is_no_failure(postgres):
    async def ask():
        connection = await asyncpg.connect(postgres.url)
        try:
            await connection.execute("select $1::int", "x")
        finally:
            await connection.close()

    assert outcome(raised_by(asyncio.run, ask())) == "success"


def test_settings_can_name_the_wrapper_or_the_drivers_error(postgres):
    run = DRIVERS["sqlalchemy-psycopg"]
    deadlock = raised_by(run, postgres.url, raising("deadlock_detected"))
    assert outcome(deadlock, fail_on=sa.exc.OperationalError) == "success"
    assert outcome(deadlock, fail_on=psycopg.errors.DeadlockDetected) == "failure"
    assert outcome(deadlock, ignore=psycopg.Error) == "ignored"
    assert outcome(pickle.loads(pickle.dumps(deadlock))) == "success"
    duplicate = raised_by(run, postgres.url, DUPLICATE)
    assert outcome(duplicate, fail_on=sa.exc.SQLAlchemyError) == "success"
    assert outcome(duplicate, fail_on=sa.exc.IntegrityError) == "failure"


def test_a_wrapper_around_an_unknown_error_goes_by_its_own_class():
    assert outcome(sa.exc.IntegrityError("", {}, Exception())) == "success"
    assert outcome(sa.exc.InterfaceError("", {}, Exception())) == "failure"


def test_a_busy_psycopg_pool_is_ignored(postgres):
    pool = psycopg_pool.ConnectionPool(postgres.url, min_size=1, max_waiting=1, open=False)
    with pool, pool.connection():
        error = raised_by(pool.getconn, 0.01)
        assert outcome(error) == "ignored"
        assert outcome(error, fail_on=psycopg.OperationalError) == "ignored"
        assert outcome(error, fail_on=psycopg_pool.PoolTimeout) == "failure"


def test_a_psycopg_pool_with_a_dead_server_is_a_failure(dead_url):
    with psycopg_pool.ConnectionPool(dead_url, min_size=1, open=False) as pool:
        wait_for(lambda: pool.get_stats().get("connections_errors"))
        assert outcome(raised_by(pool.getconn, 0.05)) == "failure"
        assert outcome(raised_by(pool.wait, 0.01)) == "failure"


def test_an_async_psycopg_pool_with_a_dead_server_is_a_failure(dead_url):
    async def judge():
        async with psycopg_pool.AsyncConnectionPool(dead_url, min_size=1, open=False) as pool:
            while not pool.get_stats().get("connections_errors"):
                await asyncio.sleep(0.01)
            with pytest.raises(psycopg_pool.PoolTimeout) as caught:
                await pool.getconn(0.05)
            return outcome(caught.value)

    assert asyncio.run(judge()) == "failure"


def test_a_full_psycopg2_pool_is_ignored(postgres):
    pool = psycopg2.pool.SimpleConnectionPool(0, 1, postgres.url)
    with closing(pool.getconn()):
        assert outcome(raised_by(pool.getconn)) == "ignored"


def test_sqlite(tmp_path):
    def connect():
        return closing(sqlite3.connect(tmp_path / "db", timeout=0))

    with connect() as one, connect() as other:
        one.execute("create table t (n unique)")
        one.execute("insert into t values (1)")
        assert outcome(raised_by(one.execute, "insert into t values (1)")) == "success"
        assert outcome(raised_by(one.execute, "select * from nowhere")) == "success"
        assert outcome(raised_by(other.execute, "insert into t values (2)")) == "failure"
    assert outcome(raised_by(sqlite3.connect, tmp_path / "missing/db")) == "failure"


class Base(orm.DeclarativeBase):
    pass


class User(Base):
    __tablename__ = "users"
    id = sa.Column(sa.Integer, primary_key=True)
    born = sa.Column(sa.Date)


def test_sqlalchemys_own_errors(tmp_path):
    pool = {"pool_size": 1, "max_overflow": 0, "pool_timeout": 0.01}
    with engine_for(f"sqlite:///{tmp_path}/db", **pool) as engine, orm.Session(engine) as session:
        Base.metadata.create_all(engine)
        assert outcome(raised_by(session.query(User).one)) == "success"
        session.execute(sa.insert(User), [{"id": 1}, {"id": 2}])
        assert outcome(raised_by(session.query(User).one)) == "success"
        assert outcome(raised_by(engine.connect)) == "ignored"
        assert outcome(raised_by(session.execute, "not text()")) == "ignored"
        session.add(User(id=3, born="yesterday"))
        assert outcome(raised_by(session.flush)) == "ignored"
        error = raised_by(session.query(User).all)
        assert (type(error), outcome(error)) == (sa.exc.PendingRollbackError, "ignored")
