"""Which calls an address stands for."""

import httpx
import pytest
import redis
import requests

from recloser import CircuitOpenError, Registry
from recloser.clients import guard
from recloser.testing import forget_addresses
from tests.clients.counts import counted
from tests.core.scenes import run_program


def goes_through(url):
    """The name of the open breaker that refuses a request, if one does. Nothing is sent."""
    with httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(200))) as client:
        try:
            client.get(url)
        except CircuitOpenError as error:
            return error.name
    return None


@pytest.fixture
def refuse(registry):
    def refuse(address, name="api"):
        (breaker := registry.register(name)).force_open()
        return guard(address, breaker)

    return refuse


@pytest.mark.parametrize(
    "address",
    [
        "https://api.example",
        "https://api.example/",
        "https://api.example:443",
        "https://api.example.:443/",
        "HTTPS://API.Example/V1",
        ' "https://api.example/v1/" \n',
        "https://api.example/v1?key=secret#top",
        "https://user:secret@api.example/v1",
        "https://user:se/cr#et?@api.example/v1",
        "https://user:se@cret@api.example?email=ada@example.com",
        "wss://api.example",
    ],
)
def test_an_address_is_read_as_people_write_it(refuse, address):
    refuse(address)
    for url in ("https://api.example/v1", "https://me:pw@API.example:443/v1/items?q=1"):
        assert goes_through(url) == "api"
    for url in ("http://api.example/v1", "https://api.example:8443/v1", "https://x.api.example/v1"):
        assert goes_through(url) is None


@pytest.mark.parametrize(
    ("address", "url"),
    [
        ("http://[::1]:8000", "http://[::1]:8000/x"),
        ("https://Bücher.example", "https://xn--bcher-kva.example/"),
        ("https://xn--bcher-kva.example", "https://bücher.example/"),
        ("https://registry.example/@scope", "https://registry.example/%40scope/package"),
        ("https://api.example/a b", "https://api.example/a%20b/c"),
    ],
)
def test_other_spellings_are_the_same_address(refuse, address, url):
    refuse(address)
    assert goes_through(url) == "api"


def test_the_longest_path_wins_by_whole_segments(refuse):
    refuse("https://api.example/v1/charges", "charges")
    refuse("https://api.example", "rest")
    refuse("https://api.example/v1", "v1")
    paths = ["/v1/charges", "/v1/charges/7", "/v1/charges-old", "/v1", "/v10", "/", "/?x=/v1"]
    found = [goes_through(f"https://api.example{path}") for path in paths]
    assert found == ["charges", "charges", "v1", "v1", "rest", "rest", "rest"]


@pytest.mark.parametrize(
    "address",
    [
        "redis://cache",
        "redis://cache:6379/",
        "REDIS://Cache:6379/3",
        "redis://:pass/w#rd@cache/0?ssl_cert_reqs=none",
        "redis://cache/0?password=p@ssword",
        "rediss://user:secret@cache:6379/1",
        "valkey://cache",
    ],
)
def test_a_redis_address_is_its_server(refuse, address):
    refuse(address)
    with pytest.raises(CircuitOpenError):
        redis.Redis("cache", db=7).get("key")


def test_a_redis_socket_is_an_address(refuse):
    refuse("unix://:secret@/run/no-such@redis.sock?db=2")
    with pytest.raises(CircuitOpenError):
        redis.Redis(unix_socket_path="/run/no-such@redis.sock").get("key")


@pytest.mark.parametrize(
    ("address", "says"),
    [
        ("", "begins with its scheme"),
        ("user:secret@api.example", "begins with its scheme"),
        ("postgres://user:secret@db/shop", "RECLOSER_DATABASES"),
        ("https://user:secret@", "has one host"),
        ("https://user:secret@api.example:http", "port from 1 to 65535"),
        ("redis://:secret@cache:99999", "port from 1 to 65535"),
        ("https://user:123/secret@api.example", "percent-encode its password"),
        ("redis://:p@ss/secret@cache", "percent-encode its password"),
        ("https://*.example", "has one host"),
        ("unix://:secret@", "whole path"),
        ("https://api.example/" + "secret" * 1000, "at most 2000"),
    ],
    ids=range(11),
)
def test_a_bad_address_is_explained_without_its_password(registry, address, says):
    with pytest.raises(ValueError, match=says) as caught:
        guard(address, registry.register("api"))
    assert "secret" not in str(caught.value)
    assert caught.value.__context__ is None


def test_an_address_has_one_breaker(registry, refuse):
    refuse("https://user:secret@api.example/secret")
    with pytest.raises(ValueError, match=r"api\.example is guarded by 'api' already") as caught:
        refuse("https://API.example:443/secret/", "other")
    assert "secret" not in str(caught.value)
    assert goes_through("https://api.example/secret") == "api"


def test_a_breaker_of_the_same_name_takes_over_as_for_an_app_made_anew(refuse):
    first = refuse("https://api.example")
    guard("https://api.example", new := Registry().register("api"))
    first.remove()
    assert (goes_through("https://api.example"), counted(new)) == (None, {"success": 1})


def test_a_test_can_undo_it(refuse):
    with refuse("https://api.example"):
        assert goes_through("https://api.example") == "api"
    assert goes_through("https://api.example") is None
    refuse("https://api.example", "again")
    forget_addresses()
    assert goes_through("https://api.example") is None


def test_a_family_is_for_http_and_a_key_is_for_a_family(registry):
    with pytest.raises(TypeError, match="give guard one breaker"):
        guard("redis://cache", registry.family("caches"))
    with pytest.raises(TypeError, match="needs a family"):
        guard("https://api.example", registry.register("api"), key=str)


@pytest.mark.parametrize("by_address", [False, True])
def test_a_key_tells_one_hosts_endpoints_apart(registry, server, by_address):
    hooks = registry.family("hooks", failure_threshold=1)
    with requests.Session() as session:
        guard(server.url if by_address else session, hooks, key=lambda url: url[-3:])
        session.post(f"{server.url}/500")
        with pytest.raises(CircuitOpenError):
            session.post(f"{server.url}/500")
        assert session.post(f"{server.url}/200").ok
    assert (hooks["500"].state, hooks["200"].state) == ("open", "closed")


@pytest.mark.slow
@pytest.mark.parametrize("is_imported_first", [True, False])
def test_a_library_is_guarded_whenever_it_is_imported(is_imported_first):
    imports = "import aiohttp, httpx, httpx2, redis.asyncio, requests, smtplib, urllib.request"
    output = run_program(f"""
        import asyncio, logging, sys
        logging.disable()
        {imports if is_imported_first else ""}
        from recloser import CircuitOpenError, Registry
        from recloser.clients import guard

        (breaker := Registry().register("all")).force_open()
        before = set(sys.modules)
        for address in ("http://127.0.0.1:9", "redis://127.0.0.1:9", "smtp://127.0.0.1:9"):
            guard(address, breaker)
        new = set(sys.modules) - before
        assert {is_imported_first} or not {{"httpx", "redis", "smtplib"}} & new
        {imports}
        import urllib3

        async def by_aiohttp(url):
            async with aiohttp.ClientSession() as session:
                await session.get(url)

        for call in (
            httpx.get, httpx2.get, requests.get, urllib.request.urlopen,
            lambda url: urllib3.PoolManager().request("GET", url),
            lambda url: asyncio.run(by_aiohttp(url)),
            lambda url: redis.Redis("127.0.0.1", 9).ping(),
            lambda url: asyncio.run(redis.asyncio.Redis(host="127.0.0.1", port=9).get("key")),
            lambda url: smtplib.SMTP("127.0.0.1", 9),
        ):
            try:
                call("http://127.0.0.1:9")
            except CircuitOpenError:
                pass
        print(breaker.status()["calls"]["rejected"], type(requests.__loader__).__name__)
    """)
    assert output == "9 SourceFileLoader"


@pytest.mark.slow
def test_only_what_is_asked_for_is_patched_and_ssl_is_left_for_gevent():
    output = run_program("""
        import sys
        from recloser import Registry
        from recloser.clients import guard

        finders = list(sys.meta_path)
        breaker = Registry().register("api")
        assert sys.meta_path == finders
        guard("https://api.example", breaker)
        print("ssl" in sys.modules)
        import redis, requests, smtplib
        for method in (requests.Session.send, redis.Redis.execute_command, smtplib.SMTP.connect):
            print(hasattr(method, "_recloser_hooks"))
    """)
    assert output.split() == ["False", "True", "False", "False"]
