"""A guarded HTTP client beside caches, mocks and other releases."""

import threading
from http.client import HTTPConnection
from unittest import mock

import aiohttp
import pytest
import requests

from recloser import CircuitOpenError
from recloser.clients import guard
from tests.clients.counts import counted, only


@only("requests")
@pytest.mark.slow
def test_the_connect_timeout_is_not_the_read_timeout(http, guarded, server, monkeypatch):
    respond = HTTPConnection.getresponse

    def as_in_urllib3_1_26(connection):
        connection.timeout = 0.2  # the read timeout is only on the socket
        return respond(connection)

    monkeypatch.setattr(HTTPConnection, "getresponse", as_in_urllib3_1_26)
    guarded(call_timeout=10)
    threading.Timer(0.4, server.go_on.set).start()
    assert http.get(f"{server.url}/hang", timeout=(0.2, 30)) == (200, b"hello")


def test_a_caches_hits_neither_count_nor_are_refused(registry, server):
    requests_cache = pytest.importorskip("requests_cache")
    breaker = registry.register("api", failure_threshold=3, call_timeout=30)
    with guard(requests_cache.CachedSession(backend="memory"), breaker) as session:
        session.get(f"{server.url}/200")
        for _ in range(3):
            session.get(f"{server.url}/500")
            assert session.get(f"{server.url}/200").from_cache
        with pytest.raises(CircuitOpenError):
            session.get(f"{server.url}/500")
        assert isinstance(session, requests_cache.CachedSession)
    assert counted(breaker) == {"success": 1, "failure": 3, "rejected": 1}


def test_vcr_records_and_replays_through_it(registry, server, tmp_path):
    vcr = pytest.importorskip("vcr")
    breaker = registry.register("api", call_timeout=30)
    with guard(requests.Session(), breaker) as session:
        for _record_and_then_replay in range(2):
            with vcr.use_cassette(str(tmp_path / "tape.yaml")):
                assert session.post(f"{server.url}/200", data=b"sent").content == b"hello"
        assert session.get(f"{server.url}/200").content == b"hello"
    assert server.seen == [("POST", "/200", b"sent"), ("GET", "/200", b"")]
    assert counted(breaker) == {"success": 3}


@only("httpx", "httpx-async")
def test_a_mock_on_the_class_gets_no_self(http, guarded, server):
    guarded()
    answer = http.library.Response(200, content=b"mocked")
    with mock.patch.object(type(http.client), "send", return_value=answer) as send:
        assert http.get(server.url).body == b"mocked"
    assert [type(each) for each in send.call_args.args] == [http.library.Request]


@only("aiohttp")
def test_an_old_aiohttp_is_an_error_that_names_the_version_needed(http, guarded, monkeypatch):
    monkeypatch.setattr(aiohttp, "__version__", "3.10.10")
    with pytest.raises(RuntimeError, match=r"needs aiohttp 3\.10\.11 or later, not 3\.10\.10"):
        guarded()
