"""The HTTP clients behind one blocking face, so that each test is written once."""

import asyncio
import contextvars
import http.client
import inspect
import ssl
import urllib.error
import urllib.request
from functools import cache, partial
from types import MappingProxyType
from typing import NamedTuple

import aiohttp
import httpx
import httpx2
import pytest
import requests
import urllib3
from requests.adapters import HTTPAdapter

from tests.versions import is_before


class Reply(NamedTuple):
    status: int
    body: bytes


@cache
def trusting(certificate=None):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if certificate:
        context.load_verify_locations(certificate)
    return context


class Driver:
    """Attributes:
    transport_error, timeout_error, status_error: What a user of this client catches.
    """

    is_async = False

    def __init__(self):
        self.runner = asyncio.Runner()

    def run(self, result):
        async def wait():
            return await result

        if not inspect.isawaitable(result):
            return result
        return self.runner.run(wait(), context=contextvars.copy_context())

    def get(self, url, **options):
        return self.request("GET", url, **options)

    def request(self, method, url, **options):
        return self.run(self.fetch(method, url, **options))

    def status(self, response):
        return response.status_code

    def decorated(self, decorator, url):
        """Get `url` in a function of this client's kind."""

        async def wait():
            return await self.fetch("GET", url)

        return self.run(decorator(wait if self.is_async else lambda: self.fetch("GET", url))())

    def upload(self, *pieces):
        def pieces_of():
            for piece in pieces:
                if isinstance(piece, Exception):
                    raise piece
                yield piece

        async def pieces_async():
            for piece in pieces_of():
                yield piece

        return pieces_async() if self.is_async else pieces_of()


class Httpx(Driver):
    def __init__(self, library):
        super().__init__()
        self.library = library
        self.transport_error, self.timeout_error = library.TransportError, library.TimeoutException
        self.status_error = library.HTTPStatusError

    def make(self, certificate=None, proxy=None, pool=None, strict=False, **options):
        async def check(response):
            response.raise_for_status()

        if pool:
            options["limits"] = self.library.Limits(max_connections=pool)
        if strict:
            hook = check if self.is_async else self.library.Response.raise_for_status
            options["event_hooks"] = {"response": [hook]}
        kind = self.library.AsyncClient if self.is_async else self.library.Client
        options |= {"verify": trusting(certificate), "follow_redirects": True, "timeout": None}
        self.client = kind(proxy=proxy, **options)
        return self.client

    def send(self, method, url, body=None, digest=False, **options):
        auth = self.library.DigestAuth("user", "secret") if digest else None
        return self.client.request(method, url, content=body, auth=auth, **options)

    def fetch(self, *args, **options):
        response = self.send(*args, **options)
        return Reply(response.status_code, response.content)

    def open(self, url, **options):
        request = self.client.build_request("GET", url, **options)
        return self.run(self.client.send(request, stream=True))

    def drain(self, response):
        return b"".join(response.iter_bytes())

    def close(self, closable):
        closable.close()


class AsyncHttpx(Httpx):
    is_async = True

    async def fetch(self, *args, **options):
        response = await self.send(*args, **options)
        return Reply(response.status_code, response.content)

    def drain(self, response):
        return self.run(join(response.aiter_bytes()))

    def close(self, closable):
        self.run(closable.aclose())


class Requests(Driver):
    transport_error = (
        requests.ConnectionError,
        requests.Timeout,
        requests.exceptions.ChunkedEncodingError,
    )
    timeout_error, status_error = requests.Timeout, requests.HTTPError

    def make(self, certificate=None, proxy=None, pool=None, strict=False):
        self.client = session = requests.Session()
        session.verify = certificate or True
        session.trust_env = not certificate  # or a CA bundle in the environment would win
        if proxy:
            session.proxies = {"all": proxy}
        if pool:
            session.mount("http://", HTTPAdapter(pool_maxsize=pool, pool_block=True))
        if strict:
            session.hooks["response"].append(self.check)
        return session

    @staticmethod
    def check(response, **_):
        response.content  # noqa: B018  (frees the connection)
        response.raise_for_status()

    def fetch(self, method, url, body=None, digest=False, **options):
        auth = requests.auth.HTTPDigestAuth("user", "secret") if digest else None
        response = self.client.request(method, url, data=body, auth=auth, **options)
        return Reply(response.status_code, response.content)

    def open(self, url, **options):
        return self.client.get(url, stream=True, **options)

    def drain(self, response):
        return b"".join(response.iter_content(1))

    def close(self, closable):
        closable.close()


class Urllib3(Driver):
    transport_error = urllib3.exceptions.HTTPError
    timeout_error = urllib3.exceptions.TimeoutError

    def make(self, certificate=None, proxy=None, pool=None, strict=False):
        assert not strict
        # It follows redirects, and like the other clients repeats nothing by itself.
        retries = urllib3.Retry(
            connect=False, read=False, other=0, respect_retry_after_header=False
        )
        options = {"ssl_context": trusting(certificate), "retries": retries}
        if pool:
            options |= {"maxsize": pool, "block": True}
        make = partial(urllib3.ProxyManager, proxy) if proxy else urllib3.PoolManager
        self.client = make(**options)
        return self.client

    def fetch(self, method, url, body=None, **options):
        response = self.client.request(method, url, body=body, **options)
        return Reply(response.status, response.data)

    def status(self, response):
        return response.status

    def open(self, url, **options):
        return self.client.request("GET", url, preload_content=False, **options)

    def drain(self, response):
        return b"".join(response.stream(1))

    def close(self, closable):
        if isinstance(closable, urllib3.PoolManager):
            for key in closable.pools.keys():  # noqa: SIM118 (it cannot be iterated)
                closable.pools[key].close()
        else:
            closable.close()
            closable.release_conn()


class Urllib(Driver):
    transport_error = (OSError, http.client.HTTPException)
    timeout_error, status_error = TimeoutError, urllib.error.HTTPError

    def make(self, certificate=None, proxy=None, strict=False):
        proxies = urllib.request.ProxyHandler({"http": proxy, "https": proxy} if proxy else None)
        tls = urllib.request.HTTPSHandler(context=trusting(certificate))
        self.client, self._is_strict = urllib.request.build_opener(proxies, tls), strict
        return self.client

    def send(self, method, url, body=None, headers=None, **options):
        request = urllib.request.Request(url, body, headers or {}, method=method)
        try:
            return self.client.open(request, **options)
        except urllib.error.HTTPError as response:
            if not self._is_strict:
                return response
            response.close()
            raise

    def fetch(self, *args, **options):
        with self.send(*args, **options) as response:
            return Reply(response.status, response.read())

    def status(self, response):
        return response.status

    def open(self, url, **options):
        return self.send("GET", url, **options)

    def drain(self, response):
        with response:
            body = b"".join(iter(partial(response.read, 1), b""))
            if response.length:  # which urllib leaves to its caller
                raise http.client.IncompleteRead(body)
            return body

    def close(self, closable):
        closable.close()


class Aiohttp(Driver):
    is_async = True
    transport_error = (aiohttp.ClientError, TimeoutError)
    timeout_error, status_error = aiohttp.ServerTimeoutError, aiohttp.ClientResponseError
    _each_request = MappingProxyType({})

    def make(self, certificate=None, proxy=None, pool=100, strict=False, **options):
        self._uses_tls = certificate is not None

        async def make():
            connector = aiohttp.TCPConnector(ssl=trusting(certificate), limit=pool)
            if proxy and is_before("aiohttp", "3.11"):  # which takes one only with a request
                self._each_request = {"proxy": proxy}
            elif proxy:
                options["proxy"] = proxy
            return aiohttp.ClientSession(
                connector=connector, raise_for_status=strict, trust_env=True, **options
            )

        self.client = self.run(make())
        return self.client

    def send(self, method, url, body=None, digest=False, timeout=None, **options):
        options |= self._each_request
        if digest:
            if is_before("aiohttp", "3.12"):
                pytest.skip("this aiohttp has no digest authentication")
            options["middlewares"] = [aiohttp.DigestAuthMiddleware("user", "secret")]
        if isinstance(timeout, float):
            timeout = aiohttp.ClientTimeout(connect=timeout, sock_read=timeout)
        return self.client.request(method, url, data=body, timeout=timeout, **options)

    async def fetch(self, *args, **options):
        async with self.send(*args, **options) as response:
            return Reply(response.status, await response.read())

    def status(self, response):
        return response.status

    def open(self, url, **options):
        opened = []

        async def keep():  # not as a task's result, which the runner may hold on to
            opened.append(await self.send("GET", url, **options))

        self.run(keep())
        return opened.pop()

    def drain(self, response):
        async def drain():
            async with response:
                return await join(response.content.iter_any())

        return self.run(drain())

    def close(self, closable):
        async def close():
            if inspect.isawaitable(closing := closable.close()):
                await closing
            if closable is self.client and self._uses_tls and is_before("aiohttp", "3.12"):
                await asyncio.sleep(0.25)  # as its docs advise: it does not wait for TLS to end

        self.run(close())


async def join(chunks):
    return b"".join([chunk async for chunk in chunks])


DRIVERS = {
    "httpx": partial(Httpx, httpx),
    "httpx2": partial(Httpx, httpx2),
    "requests": Requests,
    "urllib3": Urllib3,
    "urllib": Urllib,
    "httpx-async": partial(AsyncHttpx, httpx),
    "httpx2-async": partial(AsyncHttpx, httpx2),
    "aiohttp": Aiohttp,
}
BLOCKING, ASYNC = list(DRIVERS)[:5], list(DRIVERS)[5:]
HTTPX = [name for name in DRIVERS if name.startswith("httpx")]
# What some clients do not have, for the marker `needs`. urllib raises an error for each bad status,
# closes a response that is dropped, and speaks FTP.
LACKS = {
    "urllib3": "raise_for_status digest proxy-variables",
    "urllib": "pool digest json returned-status open-when-dropped http-only no-cycles",
}
