"""MariaDB, with mysqlclient and PyMySQL, under SQLAlchemy and Django."""

import time

import pytest
from sqlalchemy import create_engine, exc, text
from sqlalchemy.orm import Session

from recloser import CallTimeoutError
from recloser.clients import guard

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("driver", ["mysqldb", "pymysql"])]

# A caller that waits for the statement fails the test, and one that does not is far quicker.
SLEEP, WAITED = text("SELECT sleep(20)"), 15


@pytest.fixture
def engine(mariadb, driver):
    engine = create_engine(mariadb.url.replace("mysql", f"mysql+{driver}"))
    yield engine
    engine.dispose()


@pytest.mark.parametrize("guarded", ["engine", "function"])
def test_a_slow_statement_is_cut_and_its_transaction_is_lost(engine, registry, driver, guarded):
    breaker, table = registry.register("db"), f"{driver}_{guarded}"
    if guarded == "engine":
        guard(engine, breaker)
    with Session(engine) as session:
        session.execute(text(f"CREATE OR REPLACE TABLE {table} (n integer)"))
        session.execute(text(f"INSERT INTO {table} VALUES (1)"))
        breaker.configure(call_timeout=0.3)
        execute = session.execute if guarded == "engine" else breaker(session.execute)
        began = time.monotonic()
        with pytest.raises(CallTimeoutError):
            execute(SLEEP)
        assert time.monotonic() - began < WAITED
        with pytest.raises(exc.PendingRollbackError):
            session.commit()
        session.rollback()
        breaker.configure(call_timeout=30)
        assert session.scalar(text(f"SELECT count(*) FROM {table}")) == 0


def test_django_answers_504_and_commits_no_half(run_program, mariadb, driver):
    began = time.monotonic()
    assert run_program("django_on_mysql", driver, mariadb.port) == {
        "autocommit": 504,
        "connected again": 200,
        "atomic": 504,
        "healthy": 200,
        "nested": 504,
        "timed function": 504,
        "rows": "<body>(Decimal('1'),)</body>",
    }
    assert time.monotonic() - began < WAITED
