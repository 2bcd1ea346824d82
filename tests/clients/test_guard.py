import pickle
import subprocess
import sys

import httpx
import pytest
from flask import Flask
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from recloser import BulkheadFullError, CallTimeoutError, CircuitOpenError, Retry
from recloser.clients import guard
from recloser.clients._keys import origin
from recloser.flask import Recloser
from recloser.starlette import CircuitBreakerMiddleware
from tests.clients.counts import counted, only


def test_the_same_client_comes_back_and_no_other_is_guarded(http, registry, server):
    breaker, client = registry.register("api"), http.make()
    kind = type(client)
    assert guard(client, breaker) is client
    assert type(client) is kind
    http.close(client)
    http.make()
    http.get(f"{server.url}/500")
    assert counted(breaker) == {}


@pytest.mark.needs("own-guard")
def test_guarding_twice_is_refused(http, guarded, server):
    breaker = guarded()
    with pytest.raises(ValueError, match="guarded by 'api' already"):
        guard(http.client, breaker)
    http.get(f"{server.url}/500")
    assert counted(breaker) == {"failure": 1}


@pytest.mark.parametrize("given", [object(), None, httpx, httpx.Client])
def test_anything_else_is_a_type_error_that_lists_the_clients(registry, given):
    listed = r"httpx\.Client.*httpx2\.AsyncClient.*requests\.Session.*aiohttp\.ClientSession"
    with pytest.raises(TypeError, match=listed):
        guard(given, registry.register("api"))


def test_a_name_in_place_of_a_breaker_is_a_type_error(http):
    with pytest.raises(TypeError, match=r"registry\[name\], not 'api'"):
        guard(http.make(), "api")


def test_importing_it_imports_no_client():
    code = "import sys, recloser.clients; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    libraries = "httpx httpx2 requests urllib3 aiohttp ssl sqlalchemy redis botocore grpc"
    assert not {*libraries.split(), "openai", "anthropic"} & set(loaded)


@only("httpx", "requests")
def test_a_patch_on_the_class_made_later_still_runs(http, guarded, server, monkeypatch):
    breaker, kind, sent = guarded(), type(http.client), []
    send = kind.send
    monkeypatch.setattr(kind, "send", lambda *a, **k: sent.append(1) or send(*a, **k))
    http.get(f"{server.url}/200")
    assert (sent, counted(breaker)) == ([1], {"success": 1})


def test_a_family_has_a_breaker_for_each_port(http, registry, server, refusing):
    hosts = registry.family("hosts", failure_threshold=1)
    guard(http.make(), hosts)
    with pytest.raises(http.transport_error):
        http.get(f"{refusing}/200")
    with pytest.raises(CircuitOpenError):
        http.get(f"{refusing}/elsewhere?q=1")
    assert http.get(f"{server.url}/200").status == 200
    assert (len(hosts), hosts[refusing].state, hosts[server.url].state) == (2, "open", "closed")


@pytest.mark.parametrize(
    ("url", "key"),
    [
        ("https://user:secret@API.example/a?b#c", "https://api.example:443"),
        ("https://api.example:443", "https://api.example:443"),
        ("http://api.example", "http://api.example:80"),
        ("http://[::1]:8000/", "http://[::1]:8000"),
    ],
)
def test_a_key_is_the_scheme_host_and_port(url, key):
    assert origin(url) == key


@pytest.mark.parametrize("kind", [CircuitOpenError, BulkheadFullError, CallTimeoutError])
def test_our_errors_are_the_clients_too_and_pickle_and_hide_the_key(http, registry, server, kind):
    hosts = registry.family("hosts", max_concurrency=1)
    guard(http.make(), hosts)
    holder = http.open(f"{server.url}/stall")
    if kind is CircuitOpenError:
        hosts.force_open(duration=30)
    elif kind is CallTimeoutError:
        http.close(holder)
        hosts.configure(call_timeout=0.05)
    theirs = http.timeout_error if kind is CallTimeoutError else http.transport_error
    with pytest.raises(kind) as caught:
        http.get(f"{server.url}/hang")
    http.close(holder)
    for error in caught.value, pickle.loads(pickle.dumps(caught.value)):
        assert type(error) is caught.type
        assert isinstance(error, theirs)
        assert (error.name, error.key) == ("hosts", server.url)
        assert getattr(error, "retry_after", None) == (30 if kind is CircuitOpenError else None)
        assert getattr(error, "timeout", None) == (0.05 if kind is CallTimeoutError else None)
        assert "hosts" in str(error)
        assert str(server.port) not in f"{error} {error!r} {error.args}"


@only("httpx", "httpx2", "requests")
def test_a_rejection_carries_its_request(http, guarded, server):
    guarded().force_open()
    with pytest.raises(CircuitOpenError) as caught:
        http.get(f"{server.url}/200")
    assert caught.value.request.url == f"{server.url}/200"


@pytest.mark.parametrize("settings", [{}, {"max_concurrency": 1, "call_timeout": 30}], ids=str)
def test_a_request_inside_a_function_of_the_same_breaker_counts_once(
    http, guarded, server, settings
):
    breaker = guarded(**settings)
    http.decorated(breaker, f"{server.url}/200")
    http.decorated(breaker, f"{server.url}/200")
    http.decorated(breaker, f"{server.url}/500")
    with pytest.raises(http.transport_error):
        http.decorated(breaker, f"{server.url}/cut")
    assert counted(breaker) == {"success": 2, "failure": 2}


def test_retries_inside_a_function_of_the_same_breaker_do_not_multiply(http, guarded, server):
    breaker = guarded(retry=Retry(attempts=2, backoff=0.001))
    with pytest.raises(http.transport_error):
        http.decorated(breaker, f"{server.url}/cut")
    assert len(server.seen) == 2


@pytest.fixture
def visit(http, registry, server):
    """Makes an app whose `/{path}` relays to the server, and gives a function to visit it."""

    def flask(**options):
        app = Flask(__name__)
        app.route("/<path>")(lambda path: ("", http.get(f"{server.url}/{path}").status))
        Recloser(registry, app=app, **options)
        return lambda path: app.test_client().get(path, buffered=True)

    def starlette(**options):
        async def relay(request):
            reply = await http.fetch("GET", server.url + request.url.path)
            return Response(status_code=reply.status)

        app = Starlette(routes=[Route("/{path}", relay)])
        app.add_middleware(CircuitBreakerMiddleware, registry=registry, **options)
        visitor = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url=server.url)
        return lambda path: http.run(visitor.get(path))

    return starlette if http.is_async else flask


def test_our_middleware_answers_504_and_then_503(http, registry, server, visit):
    guard(http.make(), registry.family("hosts", failure_threshold=1, call_timeout=0.1))
    get = visit()
    timed_out, rejected = get("/drip"), get("/200")
    assert (timed_out.status_code, rejected.status_code) == (504, 503)
    assert int(rejected.headers["Retry-After"]) >= 1
    assert "hosts" in rejected.text
    assert str(server.port) not in timed_out.text + rejected.text


def test_a_request_on_a_route_of_the_same_breaker_counts_once(guarded, visit):
    breaker = guarded(max_concurrency=1)
    get = visit(routes={"/{path}": "api"})
    assert [get("/200").status_code, get("/500").status_code] == [200, 500]
    assert counted(breaker) == {"success": 1, "failure": 1}
