import asyncio
import io

import pytest

from recloser import CallTimeoutError, Retry
from tests.clients.counts import counted, only

RETRY = Retry(attempts=3, backoff=0.001)


@pytest.mark.parametrize("method", ["GET", "PUT", "DELETE", "OPTIONS"])
def test_an_idempotent_request_is_repeated_with_its_body(http, guarded, server, method):
    breaker, server.script = guarded(retry=RETRY), ["/503", "/garbage", "/200"]
    assert http.request(method, f"{server.url}/script", body=b"again") == (200, b"hello")
    assert server.seen == [(method, "/script", b"again")] * 3
    assert counted(breaker) == {"failure": 2, "success": 1}


@pytest.mark.needs("json")
def test_a_json_body_is_repeated_and_the_last_response_can_be_read(http, guarded, server):
    guarded(retry=RETRY)
    assert http.request("PUT", f"{server.url}/503", json=[1]) == (503, b"hello")
    assert server.seen == [("PUT", "/503", b"[1]")] * 3


@pytest.mark.parametrize(
    ("method", "path"),
    [("POST", "503"), ("PATCH", "503"), ("GET", "404"), ("GET", "503?Retry-After=3600")],
)
def test_what_is_unsafe_answered_or_put_off_is_not_repeated(http, guarded, server, method, path):
    guarded(retry=RETRY)
    assert http.request(method, f"{server.url}/{path}").body == b"hello"
    assert len(server.seen) == 1


def test_a_streamed_body_is_not_repeated(http, guarded, server):
    guarded(retry=RETRY)
    assert http.request("PUT", f"{server.url}/503", body=http.upload(b"on", b"ce")).status == 503
    assert server.seen == [("PUT", "/503", b"once")]


@only("httpx", "httpx2", "requests", "aiohttp")
def test_a_file_is_not_repeated(http, guarded, server):
    guarded(retry=RETRY)
    assert http.request("PUT", f"{server.url}/503", body=io.BytesIO(b"once")).status == 503
    assert server.seen == [("PUT", "/503", b"once")]


@only("aiohttp")
@pytest.mark.parametrize(("value", "sent"), [(lambda: "text", 3), (lambda: io.BytesIO(b"x"), 1)])
def test_an_aiohttp_form_is_repeated_unless_it_holds_a_file(http, guarded, server, value, sent):
    guarded(retry=RETRY)
    http.request("PUT", f"{server.url}/503", body={"field": value()})
    assert len(server.seen) == sent


def test_retries_stop_when_the_circuit_opens(http, guarded, server):
    guarded(retry=RETRY, failure_threshold=2)
    assert http.get(f"{server.url}/503") == (503, b"hello")
    assert len(server.seen) == 2


def test_each_attempt_has_its_own_deadline(http, guarded, server):
    breaker = guarded(retry=Retry(attempts=2, backoff=0.001), call_timeout=0.1)
    with pytest.raises(CallTimeoutError):
        http.get(f"{server.url}/hang")
    assert counted(breaker) == {"failure": 2}


@pytest.mark.needs("pool")
def test_the_response_of_a_discarded_attempt_is_closed(http, guarded, server):
    breaker = guarded({"pool": 1}, retry=RETRY, call_timeout=20)
    server.script = ["/stall?status=503", "/stall?status=503", "/200"]
    assert http.drain(http.open(f"{server.url}/script")) == b"hello"
    assert server.hung_up.wait(20)
    assert counted(breaker) == {"failure": 2, "success": 1}


@only("aiohttp")
def test_a_caller_cancelled_between_attempts_leaves_no_connection(http, guarded, server):
    breaker = guarded({"pool": 1}, retry=Retry(backoff=60, max_wait=60))

    async def cancel():
        task = asyncio.create_task(http.fetch("GET", f"{server.url}/stall?status=503"))
        breaker.on("failure", lambda event: task.cancel())
        await asyncio.wait([task])
        return task.cancelled()

    assert http.run(cancel())
    assert http.get(f"{server.url}/200", timeout=20.0).status == 200
