"""What is particular to gRPC: its shapes of call, and the objects that stand for them."""

import asyncio
import math
import time
from functools import partial

import grpc
import pytest
from google.api_core import exceptions, grpc_helpers, grpc_helpers_async

from harness.servers import wait_for
from recloser import BreakerError, CallTimeoutError, CircuitOpenError
from recloser.clients import guard
from tests.clients.counts import counted
from tests.clients.services.checks import LIMIT, at_the_deadline, only, warmed_up
from tests.clients.services.drivers import GRPC
from tests.clients.services.fakes import PARTS

pytestmark = pytest.mark.slow

both = only(*GRPC)


@both
def test_our_errors_have_a_status(service, guarded):
    breaker = guarded(call_timeout=0.05)
    with pytest.raises(CallTimeoutError) as timed_out:
        service.ask("slow")
    breaker.force_open()
    with pytest.raises(CircuitOpenError) as rejected:
        service.ask()
    assert timed_out.value.code() is grpc.StatusCode.DEADLINE_EXCEEDED
    assert rejected.value.code() is grpc.StatusCode.UNAVAILABLE
    assert "'it' is open" in rejected.value.details()
    assert not rejected.value.trailing_metadata()


@both
def test_a_shorter_timeout_of_the_users_stays_their_own_error(service, guarded):
    breaker = guarded(call_timeout=30)
    one = service.client.unary_unary("/test.Act/One")
    with pytest.raises(grpc.RpcError) as caught:
        service.within_loop(partial(one, b"slow", timeout=0.05))
    assert not isinstance(caught.value, BreakerError)
    assert counted(breaker) == {"failure": 1}


@both
def test_fail_if_sees_the_response(service, guarded):
    breaker = guarded(fail_if=lambda response: response == b"bad")
    assert [service.ask("ok"), service.ask("bad")] == [b"ok", b"bad"]
    assert counted(breaker) == {"success": 1, "failure": 1}


@both
@pytest.mark.parametrize("how", [{"method": "Watch"}, {"timeout": math.inf}], ids=str)
def test_a_subscription_may_be_silent(service, guarded, how):
    breaker = warmed_up(service, guarded())
    assert len(service.read(service.open("quiet", **how))) == PARTS
    assert counted(breaker) == {"success": 2}


@both
@pytest.mark.parametrize(("method", "outcome"), [("Watch", "success"), ("Many", "failure")])
def test_a_subscription_may_end_at_its_callers_timeout(service, guarded, method, outcome):
    breaker = guarded()
    with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
        service.read(service.open("stall", method=method, timeout=3 * LIMIT))
    assert counted(breaker) == {outcome: 1}


@both
def test_a_message_that_is_too_large_is_no_failure(service, guarded):
    breaker = guarded()
    with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
        service.ask("x" * 5_000_000)
    assert counted(breaker) == {"success": 1}


@both
def test_a_stream_of_requests_goes_at_the_callers_pace(service, guarded):
    breaker = warmed_up(service, guarded())

    def slowly(*acts):
        for act in acts:
            yield act
            time.sleep(0.6 * LIMIT)

    add = service.client.stream_unary("/test.Act/Sum")
    chat = service.client.stream_stream("/test.Act/Chat")
    assert service.within_loop(partial(add, slowly(b"o", b"k"))) == b"ok"
    assert service.read(service.within_loop(partial(chat, slowly(b"a", b"b")))) == [b"a", b"b"]
    with pytest.raises(grpc.RpcError):
        service.read(service.within_loop(partial(chat, iter([b"a", b"INTERNAL"]))))
    assert counted(breaker) == {"success": 3, "failure": 1}


@both
def test_a_dropped_stream_is_cancelled_at_the_server(service, guarded):
    guarded()
    service.read(service.open("stall"), 1)
    assert service.run(asyncio.to_thread(service.server.hung_up.wait, 5))


@both
def test_googles_wrappers_take_it_for_a_channel(service, guarded):
    guarded()
    wrap = (grpc_helpers_async if service.is_async else grpc_helpers).wrap_errors
    many = wrap(service.client.unary_stream("/test.Act/Many"))
    assert len(service.read(service.within_loop(partial(many, b"ok")))) == PARTS
    with pytest.raises(exceptions.NotFound):
        service.within_loop(
            partial(wrap(service.client.unary_unary("/test.Act/One")), b"NOT_FOUND")
        )


@only("grpc")
def test_a_future_counts_when_it_ends(service, guarded):
    breaker, ended = warmed_up(service, guarded()), []
    future = service.client.unary_unary("/test.Act/One").future
    good, bad, late = future(b"ok"), future(b"INTERNAL"), future(b"slow")
    late.add_done_callback(ended.append)
    assert wait_for(lambda: ended) == [late]
    assert counted(breaker) == {"success": 2, "failure": 2}
    assert good.result() == b"ok"
    assert bad.exception().code() is grpc.StatusCode.INTERNAL
    with pytest.raises(CallTimeoutError):
        late.result()
    breaker.force_open()
    assert isinstance((rejected := future(b"ok")).exception(), CircuitOpenError)
    assert rejected.done()


@only("grpc")
def test_a_cancelled_future_is_ignored(service, guarded):
    breaker = guarded()
    future = service.client.unary_unary("/test.Act/One").future(b"slow")
    assert future.cancel()
    with pytest.raises(grpc.FutureCancelledError):
        future.result()
    assert counted(breaker) == {"ignored": 1}


@only("grpc-async")
def test_a_hang_that_its_caller_gives_up_on_is_ignored(service, guarded, clock):
    breaker = guarded()
    service.freeze()

    async def give_up():
        asyncio.get_running_loop().call_later(0.05, clock.advance, 2)
        await asyncio.wait_for(service.client.unary_unary("/test.Act/One")(b"ok"), 0.1)

    with pytest.raises(TimeoutError):
        service.run(give_up())
    assert counted(breaker) == {"ignored": 1}


@only("grpc")
def test_an_interceptor_can_go_on_top(service, guarded):
    class Passing(grpc.UnaryUnaryClientInterceptor):
        def intercept_unary_unary(self, continuation, details, request):
            return continuation(details, request)

    breaker = guarded()
    channel = grpc.intercept_channel(service.client, Passing())
    assert service.ask(client=channel) == b"ok"
    breaker.force_open()
    with pytest.raises(CircuitOpenError):
        service.ask(client=channel)


@only("grpc-async")
def test_an_async_call_can_be_written_to_asked_about_and_cancelled(service, guarded):
    breaker = guarded()
    one = service.client.unary_unary("/test.Act/One")

    async def work():
        chat = service.client.stream_stream("/test.Act/Chat")()
        await chat.write(b"a")
        assert await chat.read() == b"a"
        await chat.done_writing()
        assert await chat.read() is grpc.aio.EOF
        assert await one(b"NOT_FOUND").code() is grpc.StatusCode.NOT_FOUND
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(slow := one(b"slow"), 0.05)
        assert slow.cancelled()
        assert (unsent := one(b"ok")).cancel()
        assert unsent.cancelled()
        assert unsent.done()
        assert await unsent.code() is grpc.StatusCode.CANCELLED
        breaker.force_open()
        assert await one(b"ok").code() is grpc.StatusCode.UNAVAILABLE

    service.run(work())
    assert counted(breaker) == {"success": 2, "ignored": 1, "rejected": 1}


@both
def test_the_deadline_covers_a_streams_first_message(service, guarded):
    breaker = warmed_up(service, guarded())
    service.freeze()
    with at_the_deadline(service):
        service.read(service.open("ok"))
    assert counted(breaker) == {"success": 1, "failure": 1}


class Generating(grpc.UnaryStreamClientInterceptor):
    def intercept_unary_stream(self, continuation, details, request):
        yield from continuation(details, request)


@only("grpc")
@pytest.mark.parametrize("ending", ["close", "cancel", "drop"])
def test_a_stream_that_an_interceptor_made_a_generator_can_be_left(service, registry, ending):
    breaker = registry.register("it")
    with guard(grpc.intercept_channel(service.make(), Generating()), breaker) as channel:
        stream = channel.unary_stream("/test.Act/Many")(b"stall")
        assert next(stream) == b"x"
        if ending == "drop":
            del stream
        else:
            getattr(stream, ending)()
        assert service.server.hung_up.wait(10)
    assert counted(breaker) == {"success": 1}
