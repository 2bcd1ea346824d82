"""PyMySQL and mysqlclient, on a real MariaDB."""

import struct
from contextlib import closing

import MySQLdb
import pymysql
import pytest
import sqlalchemy as sa

from harness.servers import HOST, free_port
from tests.errors.verdicts import outcome, raised_by

TABLE = "create temporary table t (n int unique check (n > 0), s char(1) charset utf8mb3, g point)"
ANSWERS = {
    1050: TABLE,
    1054: "select nothing from t",
    1062: "insert into t (n) values (1), (1)",
    1064: "selec",
    1136: "insert into t values (1)",
    1139: "select 'a' regexp '('",
    1146: "select * from nowhere",
    1270: "select * from t where s in ('a', '😀')",
    1271: "select * from t where s in ('a', 'b', '😀')",
    1300: "select _utf8mb4 x'ff'",
    1305: "select nothing()",
    1406: "insert into t (s) values ('long')",
    1416: "insert into t (g) values ('here')",
    1644: "signal sqlstate '45000'",
    4025: "insert into t (n) values (0)",
    30001: "signal sqlstate '45000' set mysql_errno = 30001",
}
TROUBLE = {
    1049: ["use nowhere"],
    1114: [
        "set max_heap_table_size = 16384",
        "create temporary table small engine memory select * from seq_1_to_100000",
    ],
    1317: ["kill query connection_id()"],
    1792: ["set session transaction read only", "create table written (n int)"],
    1927: ["kill connection_id()"],
    1969: ["set max_statement_time = 0.01", "select sleep(10) from seq_1_to_2"],
}


@pytest.fixture(params=[pymysql, MySQLdb], ids=["pymysql", "mysqlclient"])
def driver(request):
    return request.param


@pytest.fixture
def connect(mariadb, driver):
    address = {"host": HOST, "port": mariadb.port, "user": "root", "database": "test"}
    return lambda **options: closing(driver.connect(charset="utf8mb4", **address | options))


def run(connection, *statements):
    for statement in statements:
        connection.cursor().execute(statement)


def judged(error, driver):
    """Its number and its outcome, which is the same inside SQLAlchemy's wrapper."""
    assert outcome(sa.exc.DBAPIError.instance("", {}, error, driver.Error)) == outcome(error)
    return error.args[0], outcome(error)


@pytest.mark.parametrize("number", ANSWERS)
def test_an_error_about_one_statement_is_an_answer(connect, driver, number):
    with connect() as connection:
        error = raised_by(run, connection, TABLE, ANSWERS[number])
    assert judged(error, driver) == (number, "success")
    assert outcome(error, fail_on=driver.Error) == "success"


@pytest.mark.parametrize("number", TROUBLE)
def test_trouble(connect, driver, number):
    with connect() as connection:
        error = raised_by(run, connection, *TROUBLE[number])
    assert judged(error, driver) == (number, "failure")


def test_a_row_that_another_transaction_holds_or_has_changed_is_an_answer(connect, driver):
    with connect() as one, connect() as other:
        run(one, "create or replace table contested select 1 as n")
        run(other, "set innodb_snapshot_isolation = on", "select * from contested")
        run(one, "update contested set n = 2")
        held = raised_by(run, other, "select * from contested for update nowait")
        one.commit()
        changed = raised_by(run, other, "update contested set n = 3")
    assert judged(held, driver) == (1205, "success")
    assert judged(changed, driver) == (1020, "success")


@pytest.mark.parametrize(
    ("options", "number"), [({"database": "nowhere"}, 1049), ({"password": "wrong"}, 1045)]
)
def test_a_refused_login_is_a_failure(connect, driver, options, number):
    assert judged(raised_by(connect, **options), driver) == (number, "failure")


def test_a_dead_server_is_a_failure(connect):
    assert outcome(raised_by(connect, port=free_port())) == "failure"


def test_a_lost_connection_is_a_failure_each_time_it_is_used(connect):
    with connect() as connection:
        raised_by(run, connection, *TROUBLE[1927])
        errors = [raised_by(run, connection, "select 1") for _ in range(2)]
    assert list(map(outcome, errors)) == ["failure"] * 2


def test_a_closed_cursor_is_no_failure(connect):
    with connect() as connection:
        (cursor := connection.cursor()).close()
        assert outcome(raised_by(cursor.execute, "select 1")) != "failure"


@pytest.mark.parametrize(
    ("number", "state", "expected"),
    [
        (1153, "08S01", "success"),  # one statement is too large
        (1213, "40001", "success"),
        (3819, "HY000", "success"),
        (145, "HY000", "failure"),  # a crashed table
        (1040, "08004", "failure"),
        (1047, "08S01", "failure"),
        (1203, "42000", "failure"),
        (1290, "HY000", "failure"),
        (2013, "HY000", "failure"),  # as a proxy passes it on
        (3024, "HY000", "failure"),
        (9001, "HY000", "failure"),
    ],
)
def test_error_packets_that_need_another_server_or_another_state(number, state, expected):
    packet = b"\xff" + struct.pack("<h", number) + f"#{state}no".encode()
    error = raised_by(pymysql.err.raise_mysql_exception, packet)
    assert judged(error, pymysql) == (number, expected)
