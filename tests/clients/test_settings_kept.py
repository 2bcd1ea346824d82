import aiohttp
import pytest
from requests.adapters import HTTPAdapter

from recloser import CallTimeoutError, CircuitOpenError
from tests.clients.counts import counted, only
from tests.clients.drivers import HTTPX, trusting
from tests.versions import is_before


@pytest.mark.parametrize(
    "given", ["argument", pytest.param("environment", marks=pytest.mark.needs("proxy-variables"))]
)
def test_a_proxy_is_kept_and_guarded(http, guarded, other, refusing, monkeypatch, given):
    if given == "environment":
        monkeypatch.setenv("http_proxy", other.url)
    client = {"proxy": other.url} if given == "argument" else {}
    guarded(client, failure_threshold=1, call_timeout=30)
    assert http.get(f"{refusing}/500").status == 500
    with pytest.raises(CircuitOpenError):
        http.get(f"{refusing}/200")
    assert other.seen == [("GET", f"{refusing}/500", b"")]


@pytest.mark.parametrize("tunnel", [False, True], ids=["direct", "tunnel"])
def test_own_tls_settings_are_kept_and_guarded(
    http, guarded, tls_server, certificate, other, tunnel
):
    client = {"certificate": certificate, "proxy": other.url if tunnel else None}
    breaker = guarded(client, call_timeout=30)
    assert http.get(f"{tls_server.url}/500") == (500, b"hello")
    assert counted(breaker) == {"failure": 1}
    assert [method for method, *_ in other.seen] == ["CONNECT"] * tunnel


def test_an_untrusted_certificate_is_still_refused(http, guarded, tls_server):
    breaker = guarded(call_timeout=30)
    with pytest.raises(http.transport_error, match=r"(?i)certificate"):
        http.get(f"{tls_server.url}/200")
    assert counted(breaker) == {"failure": 1}


@pytest.mark.needs("pool")
def test_connections_are_reused(http, guarded, server):
    guarded(call_timeout=30)
    assert [http.get(f"{server.url}/200").status for _ in range(3)] == [200] * 3
    assert len(server.peers) == 1


@pytest.mark.needs("pool")
def test_a_deadline_that_passes_in_the_clients_own_pool_is_ignored(http, guarded, server):
    breaker = guarded({"pool": 1}, failure_threshold=1)
    holder = http.open(f"{server.url}/stall")
    breaker.configure(call_timeout=0.15)
    with pytest.raises(CallTimeoutError):
        http.get(f"{server.url}/200")
    assert (counted(breaker), len(server.seen)) == ({"ignored": 1}, 1)
    http.close(holder)


@only(*HTTPX, "aiohttp")
@pytest.mark.parametrize("call_timeout", [None, 30])
def test_the_clients_own_pool_timeout_is_ignored(http, guarded, server, call_timeout):
    breaker = guarded({"pool": 1}, failure_threshold=1, call_timeout=call_timeout)
    holder = http.open(f"{server.url}/stall")
    with pytest.raises(http.timeout_error) as caught:
        http.get(f"{server.url}/200", timeout=0.05)
    assert not isinstance(caught.value, CallTimeoutError)
    assert (counted(breaker), len(server.seen)) == ({"ignored": 1}, 1)
    http.close(holder)


@only(*HTTPX)
def test_httpx_mounts_and_base_url_are_kept_and_guarded(http, guarded, refusing, other):
    kind = http.library.AsyncHTTPTransport if http.is_async else http.library.HTTPTransport
    mounts = {refusing: kind(proxy=other.url, verify=trusting()), "https://": None}
    breaker = guarded({"mounts": mounts, "base_url": refusing}, call_timeout=30)
    assert http.get("/500").status == 500
    assert counted(breaker) == {"failure": 1}


@only("requests")
def test_an_adapter_mounted_later_is_used_and_guarded(http, guarded, server):
    class Rewriting(HTTPAdapter):
        def request_url(self, request, proxies):
            return "/500"

    breaker = guarded(call_timeout=30)
    http.client.mount(server.url, Rewriting())
    assert http.get(f"{server.url}/200").status == 500
    assert counted(breaker) == {"failure": 1}


@only("aiohttp")
@pytest.mark.skipif(is_before("aiohttp", "3.12"), reason="it has no middlewares")
def test_aiohttp_middlewares_and_base_url_are_kept_and_guarded(http, guarded, server):
    ran = []

    def noting(name):
        async def middleware(request, handler):
            ran.append(name)
            return await handler(request)

        return middleware

    breaker = guarded({"middlewares": [noting("session")], "base_url": server.url})
    http.get("/500")
    http.get("/500", middlewares=[noting("request")])
    assert (ran, counted(breaker)) == (["session", "request"], {"failure": 2})


@only("aiohttp")
def test_aiohttps_raise_for_status_can_be_a_function_or_be_turned_off(http, guarded, server):
    async def check(response: aiohttp.ClientResponse):
        raise LookupError(response.status)

    breaker = guarded({"strict": check})
    with pytest.raises(LookupError, match="500"):
        http.get(f"{server.url}/500")
    assert http.get(f"{server.url}/500", raise_for_status=False).status == 500
    assert counted(breaker) == {"failure": 2}
