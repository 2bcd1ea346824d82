"""A stream counts by how it ends."""

import asyncio
import gc
import time

import pytest

from recloser import BreakerError, BulkheadFullError
from tests.clients.counts import counted
from tests.clients.services.checks import at_the_deadline, only
from tests.clients.services.drivers import GRPC, LLMS, OPENAI
from tests.clients.services.fakes import PARTS, PAUSE
from tests.versions import is_before

pytestmark = pytest.mark.slow

WITH_EVENTS = ("boto3-events", *GRPC, *LLMS)
every_stream = only("boto3", *WITH_EVENTS)


def breaks(service, stream):
    with pytest.raises(Exception) as caught:  # noqa: PT011
        service.read(stream)
    assert not isinstance(caught.value, BreakerError)
    return caught.value


@every_stream
def test_it_keeps_its_place_until_it_is_read(service, guarded):
    breaker = guarded(max_concurrency=1)
    stream = service.open("slow")
    with pytest.raises(BulkheadFullError):
        service.read(service.open("ok"))
    assert counted(breaker) == {"rejected": 1}
    service.read(stream, 1)
    service.close_stream(stream)
    assert counted(breaker) == {"rejected": 1, "success": 1}
    assert len(service.read(service.open("ok"))) == PARTS
    assert counted(breaker) == {"rejected": 1, "success": 2}


@every_stream
def test_one_that_breaks_off_is_a_failure(service, guarded):
    breaker = guarded()
    breaks(service, service.open("cut"))
    assert counted(breaker) == {"failure": 1}


@only(*WITH_EVENTS)
def test_an_error_inside_it_is_a_failure_unless_it_blames_the_request(service, guarded):
    breaker = guarded()
    breaks(service, service.open("refusal"))
    assert counted(breaker) == {"success": 1}
    breaks(service, service.open("error"))
    assert counted(breaker) == {"success": 1, "failure": 1}


@every_stream
def test_the_limit_is_on_each_wait(service, guarded, clock):
    breaker = guarded()
    service.read(service.open("ok"))
    breaker.configure(call_timeout=4 * PAUSE, slow_call=3 * PAUSE)
    stream = service.open("slow")
    if not service.is_async:  # a slow reader, too
        next(stream := iter(stream))
        clock.advance(5)
        time.sleep(5 * PAUSE)
    assert len(service.read(stream)) >= PARTS - 1
    stream = service.open("stall")
    with at_the_deadline(service, 4 * PAUSE):
        service.read(stream)
    assert counted(breaker) == {"success": 2, "failure": 1}


@every_stream
@pytest.mark.filterwarnings("ignore:unclosed <socket:ResourceWarning")  # botocore's events leave it
# With no guard too, the collector may close their file before their response. Python 3.13 says so.
@pytest.mark.filterwarnings("ignore:Exception ignored.*<http.client.HTTPResponse")
def test_one_that_is_dropped_gives_back_its_place(service, guarded):
    breaker = guarded(max_concurrency=1)
    service.open("stall")
    service.opened = None
    service.run(asyncio.sleep(0.01))
    gc.collect()
    service.run(asyncio.sleep(0.01))
    assert counted(breaker) == {"ignored": 1}


@only(*LLMS)
def test_ignore_takes_the_error_that_the_reader_sees(service, guarded):
    breaker = guarded()
    breaker.configure(ignore=type(breaks(service, service.open("error"))))
    breaks(service, service.open("error"))
    assert counted(breaker) == {"failure": 1, "ignored": 1}


@only(*LLMS)
def test_an_error_counts_through_a_raw_response(service, guarded):
    breaker = guarded()
    raw = service.create(service.resource().with_raw_response, "error", stream=True)
    breaks(service, service.run(raw.parse()))
    assert counted(breaker) == {"failure": 1}


@only(*OPENAI)
@pytest.mark.skipif(is_before("openai", "1.66"), reason="it has no Responses API")
def test_a_failed_response_event_counts_though_it_is_not_raised(service, guarded):
    breaker = guarded()
    for act in ("refusal", "error"):
        stream = service.run(service.client.responses.create(model=act, input="", stream=True))
        assert service.read(stream, 3)[-1].type == "response.failed"
        service.close_stream(stream)
    assert counted(breaker) == {"success": 1, "failure": 1}


@only("openai", "anthropic")
def test_an_error_of_its_readers_other_call_is_not_the_streams(service, guarded):
    breaker = guarded()
    with pytest.raises(service.sdk.InternalServerError), service.open("ok"):
        service.write("trouble")
    assert counted(breaker) == {"success": 1, "failure": 1}


@only("openai")
def test_reading_it_leaves_the_reader_inside_its_own_call(service, guarded, registry):
    guarded()
    stream, outer = service.open("ok"), registry.register("outer", max_concurrency=1)
    outer.call(lambda: service.read(stream, 1) and outer.call(int))
    stream.close()
    assert counted(outer) == {"success": 1}
