"""pymemcache, against a server with one reply."""

from contextlib import closing

import pytest
from pymemcache import Client

from harness.servers import HOST, free_port
from tests.errors.verdicts import outcome
from tests.libraries.own_errors import raised_by


def store(port, key="key"):
    with closing(Client((HOST, port))) as client:
        client.set(key, "value", noreply=False)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (b"SERVER_ERROR object too large for cache\r\n", "success"),
        (b"CLIENT_ERROR bad command line format\r\n", "success"),
        (b"SERVER_ERROR out of memory storing object\r\n", "failure"),
        (b"ERROR Too many open connections\r\n", "failure"),
        (b"", "failure"),
    ],
)
def test_replies(serve, reply, expected):
    def talk(peer):
        peer.rfile.readline()
        peer.rfile.readline()
        peer.wfile.write(reply)

    assert outcome(raised_by(store, serve(talk))) == expected


def test_a_bad_key_is_ignored():
    assert outcome(raised_by(store, free_port(), "two words")) == "ignored"
