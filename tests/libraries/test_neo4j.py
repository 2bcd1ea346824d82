"""Neo4j's driver, against a server that speaks just enough Bolt to fail a query."""

import struct

import neo4j
import pytest
from neo4j.exceptions import CypherSyntaxError, GqlError

from harness.servers import HOST, free_port
from tests.errors.verdicts import outcome
from tests.libraries.own_errors import raised_by

RUN, PULL, SUCCESS, IGNORED, FAILURE = 0x10, 0x3F, 0x70, 0x7E, 0x7F


def message(tag, **fields):
    texts = [text.encode() for pair in fields.items() for text in pair]
    body = bytes([0xB1, tag, 0xA0 + len(fields)])
    body += b"".join(bytes([0xD0, len(text)]) + text for text in texts)
    return struct.pack(">H", len(body)) + body + bytes(2)


def failing_with(code):
    def talk(peer):
        peer.rfile.read(20)
        peer.wfile.write(bytes([0, 0, 4, 4]))  # the version
        while size := int.from_bytes(peer.rfile.read(2)):
            tag = peer.rfile.read(size + 2)[1]
            replies = {RUN: message(FAILURE, code=code, message="no"), PULL: message(IGNORED)}
            peer.wfile.write(replies.get(tag) or message(SUCCESS, server="Neo4j/4.4.0"))

    return talk


def connect(port, **options):
    return neo4j.GraphDatabase.driver(f"bolt://{HOST}:{port}", **options)


def ask(port, **options):
    with connect(port, **options) as driver, driver.session() as session:
        session.run("return 1").consume()


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("ClientError.Statement.SyntaxError", "success"),
        ("ClientError.Statement.ParameterMissing", "success"),
        ("ClientError.Schema.ConstraintValidationFailed", "success"),
        ("ClientError.Security.Forbidden", "success"),
        ("TransientError.Transaction.DeadlockDetected", "success"),
        ("ClientError.Security.Unauthorized", "failure"),
        ("ClientError.Cluster.NotALeader", "failure"),
        ("ClientError.General.ForbiddenOnReadOnlyDatabase", "failure"),
        ("ClientError.Database.DatabaseNotFound", "failure"),
        ("ClientError.Transaction.TransactionTimedOutClientConfiguration", "failure"),
        ("ClientError.Transaction.Terminated", "failure"),
        ("TransientError.General.DatabaseUnavailable", "failure"),
        ("TransientError.General.MemoryPoolOutOfMemoryError", "failure"),
        ("DatabaseError.General.UnknownError", "failure"),
    ],
)
def test_the_servers_errors(serve, code, expected):
    error = raised_by(ask, serve(failing_with(f"Neo.{code}")))
    assert outcome(error) == outcome(error, fail_on=GqlError) == expected


def test_fail_on_can_name_an_answers_own_type(serve):
    error = raised_by(ask, serve(failing_with("Neo.ClientError.Statement.SyntaxError")))
    assert outcome(error, fail_on=CypherSyntaxError) == "failure"


def test_a_full_pool_and_a_misused_session_are_ignored(serve):
    pool = {"max_connection_pool_size": 1, "connection_acquisition_timeout": 1}
    with connect(serve(failing_with("")), **pool) as driver, driver.session() as session:
        session.begin_transaction()
        assert outcome(raised_by(session.begin_transaction)) == "ignored"
        assert outcome(raised_by(driver.verify_connectivity)) == "ignored"


def test_a_dead_or_silent_server_is_a_failure(serve):
    assert outcome(raised_by(ask, free_port())) == "failure"
    silent = serve(lambda peer: peer.rfile.read())
    assert outcome(raised_by(ask, silent, connection_acquisition_timeout=0.1)) == "failure"
