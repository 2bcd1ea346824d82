"""What HTTP clients make of a 403 and of a redirect, guarded or not."""

import asyncio
import urllib.request
from contextlib import nullcontext, suppress

import aiohttp
import httpx
import pytest
import requests

from recloser import CircuitOpenError
from recloser.clients import guard
from tests.core.scenes import calls
from tests.errors.verdicts import outcome, raised_by, wait_after
from tests.versions import is_before

COME_BACK = {"Retry-After": "17"}


def by_aiohttp(url, breaker=None, **options):
    async def send():
        async with aiohttp.ClientSession() as session:
            if breaker:
                guard(session, breaker)
            async with session.post(url, **options) as response:
                return response

    return asyncio.run(send())


def by_urllib(url):
    with raised_by(urllib.request.urlopen, url) as error:
        raise error


def by_httpx(url, breaker):
    with guard(httpx.Client(), breaker) as client:
        return client.get(url)


def by_requests(url, breaker):
    with guard(requests.Session(), breaker) as session:
        return session.get(url)


RAISERS = {
    "httpx": lambda url: httpx.get(url).raise_for_status(),
    "requests": lambda url: requests.get(url).raise_for_status(),
    "aiohttp": lambda url: by_aiohttp(url, raise_for_status=True),
    "urllib": by_urllib,
}


@pytest.mark.parametrize("client", RAISERS)
def test_a_raised_403_is_a_failure_only_with_retry_after(api, client):
    def error_for(status, headers):
        api.answer(status, "", headers)
        return raised_by(RAISERS[client], api.url)

    assert outcome(error_for(403, COME_BACK)) == "failure"
    assert wait_after(error_for(403, COME_BACK)) == 17
    assert outcome(error_for(403, {})) == outcome(error_for(404, COME_BACK)) == "success"


@pytest.mark.parametrize("send", [by_httpx, by_requests, by_aiohttp])
def test_a_guarded_clients_403_is_a_failure_only_with_retry_after(api, registry, send):
    breaker = registry.register("dep", failure_threshold=1)
    for reply in ((403, "", {}), (404, "", COME_BACK), (403, "", COME_BACK)):
        api.answer(*reply)
        send(api.url, breaker)
    assert calls(registry) == {"success": 2, "failure": 1}
    with pytest.raises(CircuitOpenError) as refusal:
        send(api.url, breaker)
    assert refusal.value.retry_after == 17


@pytest.mark.parametrize(("status", "is_spared"), [(403, True), (429, True), (503, False)])
@pytest.mark.parametrize("is_raised", [False, True])
def test_one_paths_403_spares_the_others_as_a_429_does(api, registry, status, is_spared, is_raised):
    api.answer(status, "", COME_BACK)
    breaker = registry.register("dep")
    hooks = {"response": [httpx.Response.raise_for_status] if is_raised else []}
    with guard(httpx.Client(base_url=api.url, event_hooks=hooks), breaker) as client:
        for _ in range(5):
            with suppress(httpx.HTTPStatusError):
                client.get("/search")
        assert breaker.state == "open"
        api.answer(200)
        with nullcontext() if is_spared else pytest.raises(CircuitOpenError):
            client.get("/users")


@pytest.mark.skipif(is_before("aiohttp", "3.14"), reason="it sends an empty body instead")
def test_aiohttps_redirect_of_a_body_that_can_be_sent_once_is_ignored(api, registry):
    async def body():
        yield b"once"

    api.answer(307, "", {"Location": "/there"})
    error = raised_by(by_aiohttp, api.url, data=body())
    assert (type(error), outcome(error)) == (aiohttp.ClientPayloadError, "ignored")
    raised_by(by_aiohttp, api.url, registry.register("dep"), data=body())
    assert calls(registry) == {"ignored": 1}


def test_httpxs_redirect_of_a_body_that_can_be_sent_once_is_ignored(api):
    api.answer(307, "", {"Location": "/there"})
    body = (part for part in [b"once"])
    error = raised_by(httpx.post, api.url, content=body, follow_redirects=True)
    assert (type(error), outcome(error)) == (httpx.StreamConsumed, "ignored")
