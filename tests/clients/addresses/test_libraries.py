"""Clients that libraries make for themselves, and those that have a breaker of their own."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import boto3
import elasticsearch
import httpx
import openai
import pytest
import redis
import requests
import urllib3

from harness.servers import HOST, wait_for
from recloser import CallTimeoutError, CircuitOpenError, Registry
from recloser.clients import guard
from tests.clients.counts import counted


@pytest.fixture
def breaker(registry, server):
    guard(server.url, breaker := registry.register("api"))
    return breaker


def test_a_bare_request_counts_once_though_it_goes_through_urllib3(breaker, server):
    requests.post(f"{server.url}/302?Location=/500")
    assert counted(breaker) == {"failure": 1}


def test_another_address_is_left_alone(breaker, server, other):
    breaker.configure(call_timeout=0.01)
    with requests.Session() as session, ThreadPoolExecutor() as pool:
        answer = pool.submit(session.get, f"{other.url}/hang")
        time.sleep(0.1)
        other.go_on.set()
        assert answer.result().text == "hello"
    assert counted(breaker) == {}


def test_a_proxy_is_not_the_address(http_proxy_clients, breaker, server, refusing):
    for get in http_proxy_clients:
        assert get(f"{refusing}/200") == 200
    assert counted(breaker) == {}


@pytest.fixture
def http_proxy_clients(server):
    with httpx.Client(proxy=server.url) as client, urllib3.ProxyManager(server.url) as manager:
        yield [
            lambda url: client.get(url).status_code,
            lambda url: requests.get(url, proxies={"http": server.url}).status_code,
            lambda url: manager.request("GET", url).status,
        ]


@pytest.mark.parametrize("make", [requests.Session, httpx.Client, urllib3.PoolManager])
def test_a_client_that_was_guarded_by_itself_keeps_its_breaker(registry, breaker, server, make):
    with guard(make(), own := registry.register("own")) as client:
        client.request("GET", f"{server.url}/500")
    assert (counted(own), counted(breaker)) == ({"failure": 1}, {})


@pytest.mark.parametrize("is_async", [False, True])
def test_so_does_an_sdk_on_httpx(registry, breaker, server, is_async):
    kind = openai.AsyncOpenAI if is_async else openai.OpenAI
    client = guard(kind(api_key="x", base_url=server.url, max_retries=0), registry.register("own"))

    async def ask():
        async with client:
            await client.get("/500", cast_to=object)

    def ask_blocking():
        with client:
            client.get("/500", cast_to=object)

    with pytest.raises(openai.InternalServerError):
        asyncio.run(ask()) if is_async else ask_blocking()
    assert (counted(registry["own"]), counted(breaker)) == ({"failure": 1}, {})


@pytest.fixture
def s3(server, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    session = boto3.Session("fake", "fake", region_name="us-east-1")
    yield (client := session.client("s3", endpoint_url=server.url))
    client.close()


def test_and_one_on_urllib3(registry, breaker, server, s3):
    guard(s3, own := registry.register("own"))
    s3.head_bucket(Bucket="200")
    assert (counted(own), counted(breaker)) == ({"success": 1}, {})


def test_botocore_does_not_retry_a_rejection(breaker, s3):
    breaker.force_open()
    with pytest.raises(CircuitOpenError):
        s3.head_bucket(Bucket="200")
    assert counted(breaker) == {"rejected": 1}


def test_a_path_narrows_botocores_calls_too(registry, breaker, server, s3):
    guard(f"{server.url}/201", bucket := registry.register("bucket"))
    for name in ("200", "201"):
        s3.head_bucket(Bucket=name)
    assert (counted(breaker), counted(bucket)) == ({"success": 1}, {"success": 1})


def test_a_call_from_a_hook_to_another_address_is_its_own_call(registry, breaker, server, other):
    guard(other.url, tokens := registry.register("tokens"))
    hooks = {"response": lambda *_, **__: requests.post(f"{other.url}/500") and None}
    requests.get(f"{server.url}/200", hooks=hooks)
    assert counted(tokens) == {"failure": 1}


@pytest.mark.slow
def test_elasticsearch_is_cut_off_and_then_refused(breaker, server):
    breaker.configure(call_timeout=0.1, failure_threshold=1, open_timeout=60)
    with elasticsearch.Elasticsearch(server.url) as client:
        with pytest.raises(elasticsearch.ConnectionTimeout):
            client.perform_request("GET", "/hang")
        with pytest.raises(elasticsearch.ConnectionError):
            client.perform_request("GET", "/hang")
    assert (len(server.seen), breaker.state) == (1, "open")


@pytest.mark.slow
def test_urllib3s_own_retries_and_sleeps_are_part_of_the_call(breaker, server):
    breaker.configure(call_timeout=0.3)
    retries = urllib3.Retry(total=None, status_forcelist=[503], backoff_factor=60)
    with urllib3.HTTPConnectionPool(HOST, server.port) as pool:
        for path in ("/503", "/503?Retry-After=600"):
            with pytest.raises(CallTimeoutError) as caught:
                pool.request("GET", path, retries=retries)
            assert isinstance(caught.value, urllib3.exceptions.MaxRetryError)
    assert counted(breaker) == {"failure": 2}


@pytest.mark.slow
def test_a_request_in_progress_survives_the_first_timed_one_on_its_client(breaker, server, other):
    breaker.configure(call_timeout=30)
    with httpx.Client() as client, ThreadPoolExecutor() as pool:
        waiting = pool.submit(client.get, f"{other.url}/hang")
        wait_for(lambda: other.seen)
        client.get(f"{server.url}/200")
        other.go_on.set()
        assert waiting.result().text == "hello"


def test_a_redis_client_goes_by_itself_then_its_pool_then_its_address(registry, redis_server):
    breakers = [registry.register(name) for name in ("client", "pool", "address")]
    guard(redis_server.url, breakers[2])
    pool = guard(redis.ConnectionPool.from_url(redis_server.url), breakers[1])
    guard(redis.Redis(connection_pool=pool), breakers[0]).ping()
    redis.Redis(connection_pool=pool).pipeline().ping().execute()
    with redis.Redis.from_url(redis_server.url) as client:
        client.ping()
    pool.disconnect()
    assert [counted(each) for each in breakers] == [{"success": 1}] * 3


@pytest.mark.parametrize("by", ["address", "client"])
def test_reclosers_own_store_is_never_guarded(registry, redis_server, by):
    (cache := registry.register("cache")).force_open()
    with redis.Redis.from_url(redis_server.url) as client:
        guard(redis_server.url if by == "address" else client, cache)
        sharing = Registry(client)
        try:
            sharing.register("other").status()
            assert sharing._coverage().healthy
        finally:
            sharing.close()
    assert counted(cache) == {}


# Tools that replace the method that we hook


@pytest.mark.parametrize("by", ["address", "client"])
@pytest.mark.parametrize("is_mocked_first", [False, True])
def test_requests_mock_answers_through_the_breaker(registry, by, is_mocked_first):
    import requests_mock

    breaker, session = registry.register("api", failure_threshold=2), requests.Session()
    url = "https://api.example/items"
    if not is_mocked_first:
        guard(url if by == "address" else session, breaker)
    with requests_mock.Mocker() as mock, session:
        if is_mocked_first:
            guard(url if by == "address" else session, breaker)
        mock.get(url, status_code=500)
        assert [session.get(url).status_code for _ in range(2)] == [500, 500]
        with pytest.raises(CircuitOpenError):
            session.get(url)
    with pytest.raises(CircuitOpenError):
        session.get(url)
    assert (mock.call_count, counted(breaker)) == (2, {"failure": 2, "rejected": 2})


def test_vcr_records_and_replays_aiohttp_through_the_breaker(breaker, server, tmp_path):
    import vcr

    async def get():
        async with aiohttp.ClientSession() as session, session.get(f"{server.url}/500") as answer:
            return answer.status

    for _record_and_then_replay in range(2):
        with vcr.use_cassette(str(tmp_path / "tape.yaml")):
            assert asyncio.run(get()) == 500
    assert asyncio.run(get()) == 500
    assert (len(server.seen), counted(breaker)) == (2, {"failure": 3})
