import asyncio
import select
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import httpx2
import pytest
import requests
from requests.adapters import HTTPAdapter

from harness.servers import HOST, wait_for
from recloser import BreakerError, BulkheadFullError, CallTimeoutError, CircuitBreaker
from recloser.clients import guard
from tests.clients.counts import counted, only
from tests.clients.drivers import BLOCKING, trusting
from tests.clients.server import PATIENCE

pytestmark = pytest.mark.slow

LIMIT = 0.15


def times_out(http, breaker, server, url, **options):
    """Whether the request ends in our timeout, no sooner than is due, and lets go of the server."""
    started = time.monotonic()
    with pytest.raises(CallTimeoutError) as caught:
        http.get(url, **options)
    assert time.monotonic() - started >= LIMIT
    assert isinstance(caught.value, http.timeout_error)
    assert counted(breaker) == {"failure": 1}
    # On a thread, because an async client needs its loop to run to close a socket.
    return not server.seen or http.run(asyncio.to_thread(server.hung_up.wait, PATIENCE))


def wait_for_hang_up(listener):
    if select.select([listener], [], [], 1)[0]:  # a busy machine may not have connected in time
        with listener.accept()[0] as connection, suppress(ConnectionError):
            connection.settimeout(PATIENCE)
            while connection.recv(4096):
                pass


@pytest.mark.parametrize("path", ["hang", "stall", "drip", "drip-chunks", "drip-headers"])
def test_a_slow_answer_ends_at_the_deadline_with_its_connection(http, guarded, server, path):
    breaker = guarded(call_timeout=LIMIT)
    assert times_out(http, breaker, server, f"{server.url}/{path}", timeout=60.0)


def test_the_deadline_holds_over_tls_through_a_proxy(http, guarded, tls_server, certificate, other):
    breaker = guarded({"certificate": certificate, "proxy": other.url}, call_timeout=LIMIT)
    assert times_out(http, breaker, tls_server, f"{tls_server.url}/drip-headers")


def test_the_deadline_holds_on_a_client_that_was_used_before(http, registry, server):
    client, breaker = http.make(), registry.register("api")
    http.get(f"{server.url}/200")
    server.seen.clear()
    guard(client, breaker)
    breaker.configure(call_timeout=LIMIT)
    assert times_out(http, breaker, server, f"{server.url}/drip-headers")


def test_the_deadline_covers_redirects(http, guarded, server, other):
    breaker = guarded(call_timeout=LIMIT)
    assert times_out(http, breaker, other, f"{server.url}/302?Location={other.url}/drip")


def test_the_deadline_covers_an_upload_that_nobody_reads(http, guarded, server):
    breaker = guarded(call_timeout=LIMIT)
    with pytest.raises(CallTimeoutError):
        http.request("PUT", f"{server.url}/deaf", body=http.upload(*[bytes(2**19)] * 200))
    assert counted(breaker) == {"failure": 1}
    server.go_on.set()  # asyncio closes a socket only once it has sent what it holds
    assert http.run(asyncio.to_thread(server.hung_up.wait, PATIENCE))


def test_the_deadline_covers_a_tls_handshake_that_gets_no_answer(http, guarded):
    with socket.create_server((HOST, 0)) as mute:
        url = f"https://{HOST}:{mute.getsockname()[1]}"
        breaker = guarded(at=url, call_timeout=LIMIT)
        with pytest.raises(CallTimeoutError):
            http.get(url)
        assert counted(breaker) == {"failure": 1}
        http.run(asyncio.to_thread(wait_for_hang_up, mute))


@only(*BLOCKING)
def test_the_deadline_covers_a_name_lookup_that_hangs(http, guarded, server, monkeypatch):
    breaker, released = guarded(call_timeout=LIMIT), threading.Event()

    def hang(*_, **__):
        released.wait(PATIENCE)
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", hang)
    with pytest.raises(CallTimeoutError) as caught:
        http.get(f"{server.url}/200")
    assert breaker._gate.in_flight.abandoned
    released.set()
    assert isinstance(caught.value, http.timeout_error)
    assert counted(breaker) == {"failure": 1}


@only(*BLOCKING)
def test_a_request_that_can_get_no_thread_is_rejected(http, guarded, server, monkeypatch):
    breaker = guarded(call_timeout=30)
    monkeypatch.setattr("recloser._calling.helper_thread.MOST_ABANDONED", 0)
    with pytest.raises(BulkheadFullError) as caught:
        http.get(f"{server.url}/200")
    assert isinstance(caught.value, http.transport_error)
    assert counted(breaker) == {"rejected": 1}


def test_a_shorter_timeout_of_the_users_stays_their_own_error(http, guarded, server):
    breaker = guarded(call_timeout=60)
    with pytest.raises(http.timeout_error) as caught:
        http.get(f"{server.url}/hang", timeout=0.1)
    assert not isinstance(caught.value, BreakerError)
    assert counted(breaker) == {"failure": 1}


def test_a_timeout_counts_whatever_fail_on_says(http, guarded, server):
    breaker = guarded(call_timeout=LIMIT, fail_on=KeyError)
    assert times_out(http, breaker, server, f"{server.url}/drip")


@only(*BLOCKING)
@pytest.mark.needs("pool")
def test_a_kept_connection_does_not_keep_an_old_deadline(http, guarded, server):
    breaker = guarded(call_timeout=1)
    http.get(f"{server.url}/200")
    breaker.configure(call_timeout=None)
    threading.Timer(1.1, server.go_on.set).start()
    assert http.get(f"{server.url}/hang") == (200, b"hello")
    assert len(server.peers) == 1


@only(*BLOCKING)
def test_a_blocking_client_stays_on_the_callers_thread(http, guarded, server):
    guarded(call_timeout=30)

    def body():
        yield threading.current_thread().name.encode()

    http.request("POST", f"{server.url}/200", body=body())
    assert server.seen == [("POST", "/200", b"MainThread")]


@only("httpx", "httpx2")
def test_a_transport_with_no_sockets_is_left_behind_and_its_response_closed(http, guarded, server):
    released, late = threading.Event(), http.library.Response(200, content=iter([b"late"]))

    def hang(request):
        released.wait(PATIENCE)
        return late

    breaker = guarded({"transport": http.library.MockTransport(hang)}, call_timeout=LIMIT)
    with pytest.raises(CallTimeoutError):
        http.open(server.url)
    assert not late.is_closed
    released.set()
    assert wait_for(lambda: late.is_closed)
    assert counted(breaker) == {"failure": 1}


@only("httpx", "httpx2")
def test_a_transport_that_wraps_a_stock_one_lets_go_of_its_connection(http, guarded, server):
    class Wrapping(http.library.BaseTransport):
        def __init__(self):
            self.inner = http.library.HTTPTransport(verify=trusting())

        def handle_request(self, request):
            return self.inner.handle_request(request)

    breaker = guarded({"transport": Wrapping()}, call_timeout=LIMIT)
    assert times_out(http, breaker, server, f"{server.url}/drip-headers")


@only("requests")
def test_an_adapter_that_sleeps_between_its_own_retries_ends_at_the_deadline(http, guarded, server):
    breaker = guarded(call_timeout=LIMIT)
    http.client.mount("http://", HTTPAdapter(max_retries=requests.adapters.Retry(5)))
    with pytest.raises(CallTimeoutError):
        http.get(f"{server.url}/503?Retry-After=1")
    assert wait_for(lambda: not breaker._gate.in_flight.abandoned)
    assert len(server.seen) <= 1


@only("requests")
def test_digest_auth_works_on_an_adapter_of_the_users(http, guarded, server):
    guarded(call_timeout=30)
    http.client.mount("http://", HTTPAdapter(max_retries=2))
    assert http.get(f"{server.url}/private", digest=True).status == 200


@only("requests")
def test_a_timeout_leaves_the_pool_its_size(http, guarded, server):
    breaker = guarded({"pool": 1}, call_timeout=LIMIT)
    with pytest.raises(CallTimeoutError):
        http.get(f"{server.url}/drip")
    breaker.configure(call_timeout=30)
    assert http.get(f"{server.url}/200").status == 200


@pytest.mark.anyio
@pytest.mark.parametrize("library", [httpx, httpx2], ids=lambda library: library.__name__)
async def test_the_deadline_holds_on_asyncio_and_trio(library, server):
    breaker = CircuitBreaker("api", call_timeout=30)
    async with guard(library.AsyncClient(verify=trusting()), breaker) as client:
        async with client.stream("GET", f"{server.url}/200") as response:
            assert await response.aread() == b"hello"
        breaker.configure(call_timeout=LIMIT)
        with pytest.raises(CallTimeoutError):
            await client.get(f"{server.url}/drip")
    assert counted(breaker) == {"success": 1, "failure": 1}


def all_at_once(http, url, count):
    """How each of `count` requests ends."""

    async def gather():
        requests = [http.fetch("GET", url) for _ in range(count)]
        return await asyncio.gather(*requests, return_exceptions=True)

    if http.is_async:
        return http.run(gather())
    with ThreadPoolExecutor(count) as threads:
        return [each.exception() for each in [threads.submit(http.get, url) for _ in range(count)]]


@pytest.mark.needs("pool")
def test_a_queue_for_one_connection_to_a_healthy_server_is_no_failure(http, guarded, server):
    breaker = guarded({"pool": 1}, call_timeout=0.75)
    endings = all_at_once(http, f"{server.url}/slow", 20)
    assert sum(isinstance(each, CallTimeoutError) for each in endings) >= 18
    assert counted(breaker).keys() == {"success", "ignored"}


@only("httpx", "httpx2")
def test_a_request_that_times_out_as_its_turn_comes_leaves_the_pool_its_size(
    http, guarded, server, monkeypatch
):
    breaker = guarded({"pool": 1}, call_timeout=LIMIT)
    pool, first = http.client._transport._pool, http.open(f"{server.url}/stall")
    waiting = type(pool._requests[0])
    wait = waiting.wait_for_connection

    def wait_in_vain(request, timeout):
        try:
            return wait(request, timeout)
        finally:
            first.close()

    with monkeypatch.context() as patch:
        patch.setattr(waiting, "wait_for_connection", wait_in_vain)
        with pytest.raises(CallTimeoutError):
            http.get(f"{server.url}/200")
    breaker.configure(call_timeout=5)
    assert http.get(f"{server.url}/200").status == 200


@pytest.mark.needs("pool")
def test_a_queue_that_times_out_together_leaves_the_pool_its_size(http, guarded, server):
    breaker = guarded({"pool": 1}, call_timeout=LIMIT)
    breaker.force_closed()
    all_at_once(http, f"{server.url}/hang", 20)
    breaker.configure(call_timeout=5)
    assert http.get(f"{server.url}/200").status == 200


@pytest.mark.needs("pool")
def test_a_wait_for_the_pool_makes_no_call_slow(http, guarded, server):
    breaker = guarded({"pool": 1}, slow_call=1)
    all_at_once(http, f"{server.url}/slow", 4)
    assert counted(breaker) == {"success": 4}
