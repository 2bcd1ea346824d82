"""The standard library's XML-RPC client, against its own server."""

import builtins
import threading
from xmlrpc.client import Fault, ServerProxy
from xmlrpc.server import SimpleXMLRPCServer

import pytest

from harness.servers import HOST
from tests.errors.verdicts import outcome, raised_by, wait_after


def fault(code):
    raise Fault(code, "no")


def crash(name):
    raise getattr(builtins, name)


@pytest.fixture(scope="module")
def proxy():
    with SimpleXMLRPCServer((HOST, 0), logRequests=False) as server:
        server.register_function(fault)
        server.register_function(crash)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        with ServerProxy(f"http://{HOST}:{server.server_address[1]}") as proxy:
            yield proxy
        server.shutdown()


@pytest.mark.parametrize(
    ("method", "arguments", "expected"),
    [
        ("fault", [-32602], "success"),
        ("fault", [404], "success"),
        ("fault", [], "success"),
        ("nothing", [], "success"),
        ("crash", ["ValueError"], "success"),
        ("fault", [-32603], "failure"),
        ("crash", ["ConnectionError"], "failure"),
    ],
)
def test_faults(proxy, method, arguments, expected):
    error = raised_by(getattr(proxy, method), *arguments)
    assert outcome(error) == outcome(error, fail_on=Fault) == expected


def test_statuses(api):
    with ServerProxy(api.url) as proxy:
        api.answer(404)
        assert outcome(raised_by(proxy.anything)) == "success"
        api.answer(503, "", {"Retry-After": "17"})
        assert wait_after(raised_by(proxy.anything)) == 17
