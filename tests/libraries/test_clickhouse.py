"""ClickHouse's two clients, against servers that send one exception."""

import struct
from contextlib import closing

import clickhouse_connect
import clickhouse_driver
import pytest
from clickhouse_driver import dbapi
from clickhouse_driver.errors import ErrorCodes, TypeMismatchError

from harness.servers import HOST, free_port
from tests.errors.verdicts import outcome
from tests.libraries.own_errors import raised_by

ANSWERS = "SYNTAX_ERROR UNKNOWN_TABLE UNKNOWN_IDENTIFIER CANNOT_PARSE_DATE TOO_MANY_ROWS"
TROUBLE = (
    "UNKNOWN_DATABASE WRONG_PASSWORD ALL_CONNECTION_TRIES_FAILED MEMORY_LIMIT_EXCEEDED "
    "TOO_MANY_PARTS TOO_MANY_SIMULTANEOUS_QUERIES TIMEOUT_EXCEEDED QUERY_WAS_CANCELLED "
    "CORRUPTED_DATA TABLE_IS_READ_ONLY KEEPER_EXCEPTION"
)
CASES = dict.fromkeys(ANSWERS.split(), "success") | dict.fromkeys(TROUBLE.split(), "failure")


def by_http(port):
    clickhouse_connect.get_client(host=HOST, port=port, query_retries=0)


def by_client(port):
    with clickhouse_driver.Client(HOST, port) as client:
        client.execute("select 1")


def by_pep_249(port):
    with closing(dbapi.connect(host=HOST, port=port)) as connection:
        connection.cursor().execute("select 1")


@pytest.mark.parametrize(("name", "expected"), CASES.items())
def test_over_http_the_code_decides_and_not_the_status(api, name, expected):
    code = getattr(ErrorCodes, name)
    api.answer(500, f"Code: {code}. no ({name})", {"X-ClickHouse-Exception-Code": code})
    error = raised_by(by_http, api.server_port)
    assert (error.code, outcome(error)) == (code, expected)


def test_a_proxys_error_is_a_failure(api):
    api.answer(502, "Bad Gateway")
    assert outcome(raised_by(by_http, api.server_port)) == "failure"


@pytest.mark.parametrize("ask", [by_client, by_pep_249])
@pytest.mark.parametrize(("name", "expected"), CASES.items())
def test_the_native_protocol(serve, ask, name, expected):
    code = getattr(ErrorCodes, name)

    def talk(peer):
        # An exception, with an empty name, message and trace, and no other inside it
        peer.wfile.write(struct.pack("<Bi4x", 2, code))
        peer.rfile.read()

    error = raised_by(ask, serve(talk))
    assert f"Code: {code}." in str(error)
    assert outcome(error) == expected


@pytest.mark.parametrize("ask", [by_http, by_client, by_pep_249])
def test_a_dead_server_is_a_failure(serve, ask):
    assert outcome(raised_by(ask, free_port())) == "failure"
    assert outcome(raised_by(ask, serve(lambda peer: None))) == "failure"


def test_a_value_that_does_not_fit_its_column_is_ignored():
    assert outcome(TypeMismatchError("not a number")) == "ignored"
