import asyncio
import gc
import threading

import aiohttp
import pytest
from aiohttp import test_utils, web

from recloser import BulkheadFullError, CallTimeoutError
from tests.clients.counts import counted, only
from tests.clients.drivers import ASYNC, HTTPX, join

pytestmark = pytest.mark.slow

# The clients warn of the connection that a dropped response leaves open.
leaky = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)


def test_a_stream_is_judged_when_its_body_ends_and_holds_its_slot_until_then(http, guarded, server):
    breaker = guarded(max_concurrency=1)
    response = http.open(f"{server.url}/stall")
    with pytest.raises(BulkheadFullError):
        http.get(f"{server.url}/200")
    assert counted(breaker) == {"rejected": 1}
    server.go_on.set()
    assert http.drain(response) == b"hello"
    assert counted(breaker) == {"rejected": 1, "success": 1}


@pytest.mark.parametrize("path", ["cut", "cut-chunks", "stall"])
def test_a_stream_that_breaks_off_is_a_failure(http, guarded, server, path):
    breaker = guarded(fail_on=http.transport_error)
    with pytest.raises(http.transport_error):
        http.drain(http.open(f"{server.url}/{path}", timeout=0.3 if path == "stall" else None))
    assert counted(breaker) == {"failure": 1}


def test_a_streamed_500_is_a_failure_at_its_headers(http, guarded, server):
    breaker = guarded()
    response = http.open(f"{server.url}/stall?status=500")
    assert counted(breaker) == {"failure": 1}
    server.go_on.set()
    assert http.drain(response) == b"hello"
    assert counted(breaker) == {"failure": 1}


def test_a_stream_that_is_closed_early_is_judged_by_its_status(http, guarded, server):
    breaker = guarded(max_concurrency=1)
    kept = [http.open(f"{server.url}/drip")]
    http.close(kept[0])
    assert http.get(f"{server.url}/200").status == 200
    assert counted(breaker) == {"success": 2}


@leaky
@pytest.mark.parametrize("probe", [False, True], ids=["slot", "probe"])
@pytest.mark.needs("open-when-dropped")
def test_a_stream_that_is_dropped_gives_its_permit_back(http, guarded, server, clock, probe):
    breaker = guarded(max_concurrency=1, failure_threshold=1, open_timeout=30)
    if probe:
        http.get(f"{server.url}/500")
        clock.advance(30)
    http.open(f"{server.url}/stall")
    gc.collect()
    assert counted(breaker)["ignored"] == 1
    assert http.get(f"{server.url}/200").status == 200
    http.close(http.client)
    gc.collect()


def test_call_timeout_covers_a_stream_up_to_its_headers(http, guarded, server):
    breaker = guarded(call_timeout=0.15)
    with pytest.raises(CallTimeoutError):
        http.open(f"{server.url}/drip-headers")
    assert counted(breaker) == {"failure": 1}


def test_a_streamed_body_may_take_longer_than_call_timeout(http, guarded, server):
    breaker = guarded(call_timeout=1)
    response = http.open(f"{server.url}/stall")
    threading.Timer(1.1, server.go_on.set).start()
    assert http.drain(response) == b"hello"
    assert counted(breaker) == {"success": 1}


def test_a_slow_reader_is_not_a_slow_call(http, guarded, server, clock):
    breaker = guarded(slow_call=1)
    response = http.open(f"{server.url}/stall")
    clock.advance(10)
    server.go_on.set()
    assert http.drain(response) == b"hello"
    assert counted(breaker) == {"success": 1}


@only("aiohttp")
def test_a_slow_body_that_aiohttp_reads_whole_is_a_slow_call(http, guarded, server, clock):
    breaker = guarded(slow_call=1)

    async def read():
        async with http.client.get(f"{server.url}/stall") as response:
            loop = asyncio.get_running_loop()
            loop.call_soon(clock.advance, 10)
            loop.call_soon(server.go_on.set)
            return await response.text()

    assert http.run(read()) == "hello"
    assert counted(breaker) == {"failure": 1}


@only(*ASYNC)
def test_a_reader_that_is_cancelled_is_ignored(http, guarded, server):
    breaker = guarded()
    response = http.open(f"{server.url}/stall")

    async def read():
        if not isinstance(response, aiohttp.ClientResponse):
            return await response.aread()
        async with response:
            return await join(response.content.iter_any())

    with pytest.raises(TimeoutError):
        http.run(asyncio.wait_for(read(), 0.05))
    assert counted(breaker) == {"ignored": 1}


@only("aiohttp")
def test_aiohttps_total_timeout_in_a_stream_is_a_failure(http, guarded, server):
    breaker = guarded()
    with pytest.raises(TimeoutError):
        http.drain(http.open(f"{server.url}/drip", timeout=aiohttp.ClientTimeout(total=0.3)))
    assert counted(breaker) == {"failure": 1}


@only("aiohttp")
def test_an_aiohttp_body_can_be_read_after_its_response_is_dropped(http, guarded, server):
    guarded()
    content = http.open(f"{server.url}/stall").content
    gc.collect()
    server.go_on.set()
    assert http.run(content.read()) == b"hello"


@only("aiohttp")
@pytest.mark.needs("own-guard")
def test_an_aiohttp_websocket_counts_once_at_its_handshake(http, guarded):
    async def echo(request):
        await (socket := web.WebSocketResponse()).prepare(request)
        await socket.send_str(await socket.receive_str())
        return socket

    async def talk():
        app = web.Application()
        app.router.add_get("/", echo)
        async with (
            test_utils.TestServer(app) as peer,
            http.client.ws_connect(peer.make_url("/")) as ws,
        ):
            assert counted(breaker) == {"success": 1}
            await ws.send_str("hello")
            return await ws.receive_str()

    breaker = guarded(call_timeout=30)
    assert http.run(talk()) == "hello"
    assert counted(breaker) == {"success": 1}


@only(*HTTPX)
def test_a_streamed_httpx_response_still_knows_how_long_it_took(http, guarded, server):
    guarded()
    response = http.open(f"{server.url}/200")
    http.drain(response)
    assert response.elapsed.total_seconds() > 0


@only("requests")
def test_a_body_read_from_raw_is_judged_too(http, guarded, server):
    breaker = guarded()
    assert http.open(f"{server.url}/200").raw.read() == b"hello"
    with pytest.raises(Exception, match="IncompleteRead"):
        http.open(f"{server.url}/cut").raw.read()
    assert counted(breaker) == {"success": 1, "failure": 1}
