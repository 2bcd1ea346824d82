"""ldap3 and paramiko, against servers that let nobody in."""

import socket
import threading

import ldap3
import paramiko
import pytest
from ldap3.core import results
from ldap3.core.exceptions import LDAPInvalidCredentialsResult, LDAPOperationResult

from harness.servers import HOST, free_port
from tests.core.scenes import PATIENCE
from tests.errors.verdicts import outcome
from tests.libraries.own_errors import raised_by


def answering_a_bind_with(result):
    def talk(peer):
        _tag, size = peer.rfile.read(2)
        request = peer.rfile.read(size)
        message_id = request[: 2 + request[1]]
        reply = message_id + bytes([0x61, 7, 0x0A, 1, result, 4, 0, 4, 0])
        peer.wfile.write(bytes([0x30, len(reply)]) + reply)
        peer.rfile.read()

    return talk


def bind(port, password="wrong", **options):
    server = ldap3.Server(HOST, port, get_info=ldap3.NONE)
    connection = ldap3.Connection(server, "cn=ann", password, **options)
    try:
        connection.bind()
    finally:
        if connection.socket:
            connection.socket.close()


@pytest.mark.parametrize("option", ["auto_bind", "raise_exceptions"])
@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (results.RESULT_INVALID_CREDENTIALS, "success"),
        (results.RESULT_INVALID_DN_SYNTAX, "success"),
        (results.RESULT_UNWILLING_TO_PERFORM, "success"),
        (results.RESULT_ADMIN_LIMIT_EXCEEDED, "failure"),
        (results.RESULT_BUSY, "failure"),
        (results.RESULT_UNAVAILABLE, "failure"),
        (results.RESULT_OTHER, "failure"),
    ],
)
def test_ldap(serve, option, result, expected):
    error = raised_by(bind, serve(answering_a_bind_with(result)), **{option: True})
    assert results.RESULT_CODES[result] in str(error)
    assert outcome(error) == expected


def test_fail_on_can_name_ldap3s_class_for_a_result(serve):
    port = serve(answering_a_bind_with(results.RESULT_INVALID_CREDENTIALS))
    error = raised_by(bind, port, raise_exceptions=True)
    assert outcome(error, fail_on=LDAPInvalidCredentialsResult) == "failure"
    assert outcome(error, fail_on=LDAPOperationResult) == "success"


def test_an_empty_password_is_ignored(serve):
    assert outcome(raised_by(bind, serve(lambda peer: peer.rfile.read()), "")) == "ignored"


def test_a_bad_filter_is_ignored(serve):
    server = ldap3.Server(HOST, serve(answering_a_bind_with(0)), get_info=ldap3.NONE)
    connection = ldap3.Connection(server, auto_bind=True)
    assert outcome(raised_by(connection.search, "dc=example", "(cn=ann")) == "ignored"
    connection.unbind()


def test_a_dead_directory_is_a_failure(serve):
    assert outcome(raised_by(bind, free_port())) == "failure"
    assert outcome(raised_by(bind, serve(lambda peer: None))) == "failure"


class Doorman(paramiko.ServerInterface):
    """It refuses every password, unless the password tells it to stall or to hang up."""

    def __init__(self, transport, released):
        self.transport, self.released = transport, released

    def check_auth_password(self, username, password):
        if password == "stall":
            self.released.wait(PATIENCE)
        elif password == "hang up":
            self.transport.sock.shutdown(socket.SHUT_RDWR)
        return paramiko.AUTH_FAILED


@pytest.fixture
def ssh_port(serve):
    released = threading.Event()

    def talk(peer):
        with paramiko.Transport(peer.request) as transport:
            transport.add_server_key(paramiko.ECDSAKey.generate())
            transport.start_server(server=Doorman(transport, released))
            released.wait(PATIENCE)

    yield serve(talk)
    released.set()


def log_in(port, password, **options):
    with paramiko.SSHClient() as client:
        client.set_missing_host_key_policy(paramiko.AutoAddPolicy())
        client.connect(
            HOST, port, "ann", password, allow_agent=False, look_for_keys=False, **options
        )


@pytest.mark.parametrize(
    ("password", "patience", "expected"),
    [("wrong", PATIENCE, "success"), ("hang up", PATIENCE, "failure"), ("stall", 0.1, "failure")],
)
def test_ssh_has_one_class_for_a_wrong_password_and_for_no_verdict(
    ssh_port, password, patience, expected
):
    error = raised_by(log_in, ssh_port, password, auth_timeout=patience)
    assert (type(error), outcome(error)) == (paramiko.AuthenticationException, expected)


def test_a_server_that_does_not_speak_ssh_is_a_failure(serve):
    assert outcome(raised_by(log_in, serve(lambda peer: None), "any")) == "failure"
