"""What HTTP clients make of a 403 and of a redirect, guarded or not."""

import asyncio
import urllib.request

import aiohttp
import httpx
import pytest
import requests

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


@pytest.mark.skipif(is_before("aiohttp", "3.13.3"), reason="it sends an empty body instead")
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
