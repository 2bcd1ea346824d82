"""What depends on the server, on real ones."""

import socket
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from harness.servers import HOST, serve, wait_for

pytestmark = pytest.mark.slow

ASGI = [(kind, "starlette_app") for kind in ("uvicorn", "hypercorn", "granian-asgi")]
WSGI = [
    ("gunicorn", "flask_app"),
    ("gunicorn-threads", "wsgi_app"),
    ("gunicorn-gevent", "flask_app"),
    ("granian-wsgi", "wsgi_app"),
]
DJANGO = [("gunicorn-threads", "wsgi_app"), ("uvicorn", "asgi_app")]
# Each is served under a prefix. A proxy takes it off for ASGI, and leaves it on for gunicorn.
PREFIXES = {
    "uvicorn": {"arguments": ["--root-path", "/shop"]},
    "hypercorn": {"arguments": ["--root-path", "/shop"]},
    "granian": {"arguments": ["--url-path-prefix", "/shop"]},
    "gunicorn": {"env": {"SCRIPT_NAME": "/shop"}},
}


class Served:
    module = "tests.web.served"

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, kind_and_app):
        kind, app = kind_and_app
        with serve(kind, f"{cls.module}:{app}", **PREFIXES[kind.partition("-")[0]]) as server:
            server.kind = kind
            server.prefix = "" if kind in ("uvicorn", "hypercorn", "granian-asgi") else "/shop"
            yield server

    @pytest.fixture
    def client(self, server):
        url = server.url + server.prefix
        with httpx.Client(base_url=url, timeout=30) as client:
            yield client

    def test_the_app_starts(self, client):
        assert client.get("/").text == "started"

    @pytest.mark.parametrize("path", ["/rejected", "/shut"])
    def test_a_rejection_is_one_503(self, client, path):
        response = client.get(path)
        assert (response.status_code, response.json()["breaker"]) == (503, "shut")
        assert response.headers.get_list("content-type") == ["application/problem+json"]
        assert client.head(path).headers["retry-after"] == response.headers["retry-after"]

    def test_a_blocked_route_is_a_504(self, client):
        assert (client.get("/hang").status_code, counts(client, "hang")) == (504, {"failure": 1})
        assert client.get("/release").text == "it was still hanging"

    def test_a_file_passes(self, client, server):
        assert client.get("/file").content == Path(__file__).with_name("served.py").read_bytes()
        assert counts(client, "file") == {"success": 1}
        if server.kind in ("gunicorn", "gunicorn-threads"):
            assert "used sendfile" in server.log

    def test_a_client_that_leaves_a_stream_is_ignored(self, client):
        with client.stream("GET", "/endless") as response:
            assert next(response.iter_bytes())
        assert counts(client, "endless") == {"ignored": 1}

    def test_a_rejection_after_the_body_began_reaches_the_servers_log(self, client, server):
        body = b""
        with suppress(httpx.RemoteProtocolError), client.stream("GET", "/cut") as response:
            for chunk in response.iter_bytes():
                body += chunk
        assert (response.status_code, body) == (200, b"first")
        wait_for(lambda: "circuit 'shut' is open" in server.log)

    def test_an_order_is_carried_out_whole_or_in_chunks(self, client):
        def order(body):
            return client.post(
                "/_breakers/café", content=body, headers={"authorization": "Bearer s3cret"}
            )

        assert order(b'{"action": "open"}').json()["state"] == "open"
        assert order(iter([b'{"action":', b'"reset"}'])).json()["state"] == "closed"
        assert order(b" " * 17_000).status_code == 413


class TestWsgi(Served):
    @pytest.fixture(scope="class", params=WSGI, ids="-".join)
    @classmethod
    def kind_and_app(cls, request):
        return request.param


class TestDjango(Served):
    module = "tests.web.served_django"

    @pytest.fixture(scope="class", params=DJANGO, ids="-".join)
    @classmethod
    def kind_and_app(cls, request):
        return request.param


class TestAsgi(Served):
    @pytest.fixture(scope="class", params=ASGI, ids="-".join)
    @classmethod
    def kind_and_app(cls, request):
        return request.param

    def test_a_rejection_in_a_mounted_app_is_a_503(self, client, server):
        # Starlette finds a mount only if the path has the prefix, which only uvicorn puts back.
        path = "/mounted/" if server.kind == "uvicorn" else "/shop/mounted/"
        assert client.get(path).status_code == 503

    def test_a_route_with_a_background_task_is_a_success(self, client):
        assert client.get("/background").status_code == 200
        assert counts(client, "background") == {"success": 1}

    def test_a_client_that_leaves_during_its_upload_is_ignored(self, client, server):
        with socket.create_connection((HOST, server.port)) as connection:
            connection.sendall(b"POST /upload HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\nhalf")
            wait_for(lambda: "reading the upload" in server.log)
        assert counts(client, "upload") == {"ignored": 1}

    def test_a_websocket_is_denied_with_503_before_accept(self, server):
        with pytest.raises(InvalidStatus) as denied:
            connect(f"ws://{HOST}:{server.port}/shut")
        assert denied.value.response.status_code == 503

    def test_a_websocket_is_closed_with_1013_after_accept(self, server):
        with connect(f"ws://{HOST}:{server.port}/echo") as websocket:
            websocket.send("hello")
            assert websocket.recv(30) == "hello"
            with pytest.raises(ConnectionClosed) as closed:
                websocket.recv(30)
        assert closed.value.rcvd.code == 1013


@pytest.mark.parametrize("kind", [kind for kind, _ in ASGI])
def test_an_unknown_name_stops_the_server(kind):
    try:
        # Some listen before their app has started, and so end a moment later.
        with serve(kind, "tests.web.served:mistaken_app") as server:
            server.process.wait(30)
            output = server.log
    except RuntimeError as did_not_start:
        output = str(did_not_start)
    assert "no breaker is registered as 'typo'" in output


def counts(client, name):
    """A breaker's totals, once it has any."""

    def read():
        calls = client.get(f"/_breakers/{name}").json()["calls"]
        return {outcome: count for outcome, count in calls.items() if count}

    return wait_for(read)
