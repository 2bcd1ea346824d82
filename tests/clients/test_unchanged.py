"""A guard changes nothing else about its HTTP client, and nothing at all about any other."""

import asyncio
import contextvars
import copy
import dataclasses
import gc
import inspect
import weakref
from functools import partial
from unittest import mock

import aiohttp
import httpcore
import httpx
import pytest
import requests
import urllib3
from django.utils.functional import SimpleLazyObject

from recloser import CallTimeoutError
from recloser.clients import guard
from recloser.clients._deadline import shorten
from tests.clients.counts import counted, only
from tests.clients.drivers import BLOCKING, HTTPX


def test_nothing_is_put_on_the_client(http, registry, server):
    client = http.make()
    before = type(client), dict(vars(client)), inspect.signature(type(client).request)
    guard(client, registry.register("api", call_timeout=30))
    assert (type(client), vars(client), inspect.signature(type(client).request)) == before


@only(*HTTPX, "requests")
def test_a_copy_sends_its_own_credentials_and_stays_guarded(http, guarded, server):
    breaker = guarded(call_timeout=30)
    original = http.client
    original.auth = ("original", "secret")
    twin = copy.copy(original)
    twin.auth = None
    replies = [http.run(client.get(f"{server.url}/private")) for client in (original, twin)]
    assert [reply.status_code for reply in replies] == [200, 401]
    assert counted(breaker) == {"success": 2}


@only("httpx", "requests")
@pytest.mark.needs("own-guard")
def test_a_copy_of_an_unguarded_client_is_plain(http, guarded, server):
    breaker = guarded()
    http.close(http.client)
    plain = http.make()
    http.client = copy.copy(plain)
    assert http.client is not plain
    assert vars(http.client) == vars(plain)
    assert http.get(f"{server.url}/500").status == 500
    assert counted(breaker) == {}


@only(*BLOCKING)
@pytest.mark.needs("no-cycles")
def test_a_dropped_client_is_freed_at_once(http, guarded, server):
    guarded(call_timeout=30)
    gc.disable()
    try:
        http.get(f"{server.url}/200")
        http.close(http.client)
        alive = weakref.ref(http.client)
        del http.client
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:unclosed <socket:ResourceWarning")
def test_a_dropped_session_that_keeps_an_unread_response_gives_back_its_place(registry, server):
    breaker = registry.register("api")
    session = guard(requests.Session(), breaker)
    session.last = session.get(f"{server.url}/stall", stream=True)
    del session
    gc.collect()
    assert counted(breaker) == {"ignored": 1}


@pytest.mark.parametrize("library", [httpx, requests], ids=lambda library: library.__name__)
def test_an_unguarded_client_inside_a_guarded_call_has_no_deadline(registry, server, library):
    answers = []

    def ask_elsewhere(request):
        answers.append(library.get(f"{server.url}/slow").status_code)

    breaker = registry.register("api", call_timeout=0.1)
    guard(requests.Session(), breaker)
    client = guard(httpx.Client(event_hooks={"request": [ask_elsewhere]}), breaker)
    with client, pytest.raises(CallTimeoutError):
        client.get(f"{server.url}/200")
    assert answers == [200]


def test_a_subclass_and_its_base_count_a_request_once(registry, server):
    class Own(requests.Session):
        def send(self, request, **options):
            return super().send(request, **options)

    breaker = registry.register("api", max_concurrency=1)
    with guard(requests.Session(), breaker), guard(Own(), breaker) as session:
        session.get(f"{server.url}/500")
    assert counted(breaker) == {"failure": 1}


@pytest.mark.parametrize("is_first_of_its_class", [True, False])
def test_a_method_replaced_on_the_client_is_guarded_once(registry, server, is_first_of_its_class):
    class Fresh(httpx.Client):
        pass

    breaker = registry.register("api", max_concurrency=1, call_timeout=30)
    if not is_first_of_its_class:
        guard(Fresh(), breaker).close()
    client = Fresh()
    client.send = partial(client.send, auth=None)
    with guard(client, breaker):
        client.get(f"{server.url}/500")
        with client.stream("GET", f"{server.url}/200") as response:
            assert response.read() == b"hello"
    assert counted(breaker) == {"failure": 1, "success": 1}


def test_a_client_behind_a_lazy_proxy_is_guarded(registry, server):
    breaker, lazy = registry.register("api"), SimpleLazyObject(requests.Session)
    assert guard(lazy, breaker) is lazy
    lazy.get(f"{server.url}/500")
    lazy.close()
    assert counted(breaker) == {"failure": 1}


def test_a_mock_is_left_alone_and_the_next_guard_puts_the_hook_in(registry, server):
    class Fresh(requests.Session):
        def send(self, request, **options):
            return self.get_adapter(request.url).send(request)

    breaker = registry.register("api")
    with mock.patch.object(Fresh, "send") as send:
        guard(Fresh(), breaker)
        assert Fresh.send is send
    with guard(Fresh(), breaker) as session:
        session.get(f"{server.url}/500").close()
    assert counted(breaker) == {"failure": 1}


def test_a_session_that_is_guarded_inside_a_cassette_keeps_its_deadline(registry, server, tmp_path):
    vcr = pytest.importorskip("vcr")
    breaker = registry.register("api", call_timeout=30)
    with vcr.use_cassette(str(tmp_path / "tape.yaml")):
        session = guard(requests.Session(), breaker)
        session.get(f"{server.url}/200")
    breaker.configure(call_timeout=0.05)
    with session, pytest.raises(CallTimeoutError):
        session.get(f"{server.url}/drip-headers")


@pytest.mark.parametrize(
    ("http", "owner", "name"),
    [
        ("requests", urllib3.HTTPConnectionPool, "_get_conn"),
        ("requests", urllib3.connection.HTTPConnection, "_new_conn"),
        ("requests", urllib3.HTTPResponse, "_error_catcher"),
        ("httpx", httpcore.ConnectionPool, "_assign_requests_to_connections"),
        ("httpx", httpx.Client, "_transport_for_url"),
        ("aiohttp", aiohttp.BaseConnector, "_wait_for_available_connection"),
    ],
    indirect=["http"],
    ids=lambda each: getattr(each, "__name__", each),
)
def test_a_missing_private_name_is_a_clear_error(http, guarded, monkeypatch, owner, name):
    monkeypatch.delattr(owner, name)
    with pytest.raises(RuntimeError, match=rf"guard needs {owner.__name__}\.{name}, .* works with"):
        guarded()


def test_a_dropped_task_does_not_take_away_the_deadline_of_another_call(registry, server):
    """The garbage collector closes a task's coroutine in the middle of whatever else is running."""

    async def answer(_request):
        await asyncio.sleep(0)

    def drop_the_other(_request):
        dropped.close()
        time_for_a_wait.append(shorten(1000))

    other = guard(httpx.AsyncClient(transport=httpx.MockTransport(answer)), registry.register("a"))
    dropped, time_for_a_wait = other.get("http://other/"), []
    contextvars.Context().run(dropped.send, None)
    with httpx.Client(event_hooks={"request": [drop_the_other]}) as client:
        guard(client, registry.register("b", call_timeout=30)).get(f"{server.url}/200")
    assert time_for_a_wait[0] < 31


def test_a_frozen_error_from_the_apps_own_hook_reaches_its_caller(registry, server):
    @dataclasses.dataclass(frozen=True)
    class DeclinedError(Exception):
        code: int

    def decline(response, **_):
        response.close()
        raise DeclinedError(response.status_code)

    with guard(requests.Session(), registry.register("api")) as session:
        session.trust_env = False
        with pytest.raises(DeclinedError):
            session.get(f"{server.url}/402", hooks={"response": decline})
