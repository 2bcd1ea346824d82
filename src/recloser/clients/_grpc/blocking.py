"""A blocking gRPC channel.

It is wrapped, since an interceptor cannot tell a blocking call from a future.
"""

import weakref
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Any

import grpc  # type: ignore[import-untyped]

from ..._breaker import gate_of
from ..._calling.circuit_breaker import CircuitBreaker
from ..._errors.errors import REJECTIONS
from ..._runtime import real_time
from ..._runtime.alarm import Alarm
from .._errors import Errors
from .channel import GuardedChannel, Status
from .generated import GeneratedCall, hook_calls
from .rpc import Rpc, RpcMethod


class _EndedCall(Status, grpc.RpcError, grpc.Call, grpc.Future):  # type: ignore[misc]
    """Like gRPC's own errors, it is also the call that ended so."""

    def is_active(self) -> bool:
        return False

    cancel = cancelled = running = is_active

    def done(self) -> bool:
        return True

    def time_remaining(self) -> None:
        return None

    def add_callback(self, callback: object) -> bool:
        return False

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        fn(self)

    def result(self, timeout: float | None = None) -> Any:
        raise self

    def exception(self, timeout: float | None = None) -> Any:
        return self

    def traceback(self, timeout: float | None = None) -> Any:
        return self.__traceback__

    def __iter__(self) -> Any:
        return self

    __next__ = result


_ERRORS = Errors(_EndedCall, _EndedCall, faults=(grpc.RpcError,))


class _Waited(Rpc):
    """A call that blocks until its one response."""

    errors = _ERRORS

    def conclude(self, result: Any) -> Any:
        self.returned(result[0])
        return result


class _Started(Rpc):
    """A future or a stream, which gRPC returns at once."""

    errors = _ERRORS

    def conclude(self, result: Any) -> Any:
        if not self.streamed:
            return _Future(self, result)
        if not hasattr(result, "add_done_callback"):
            return _GeneratedStream(self, GeneratedCall(result))
        result.add_done_callback(partial(_count_stream, self))
        return _Stream(self, result)


class _Call:
    """gRPC's call, with our error in place of its own where the deadline was ours."""

    def __init__(self, rpc: Rpc, call: Any) -> None:
        self._rpc, self._call = rpc, call
        # gRPC cancels a call that is dropped, but no longer sees that once it has our callback.
        weakref.finalize(self, _cancel, rpc, call).atexit = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._call, name)

    def cancel(self) -> bool:
        return _cancel(self._rpc, self._call)

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        self._call.add_done_callback(lambda _call: fn(self))


grpc.Call.register(_Call)
grpc.Future.register(_Call)


def _cancel(rpc: Rpc, call: Any) -> bool:
    if not call.done():
        rpc.cancelled()
    return bool(call.cancel())


class _Future(_Call):
    def __init__(self, rpc: Rpc, call: Any) -> None:
        super().__init__(rpc, call)
        call.add_done_callback(partial(_count_future, rpc))

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._call.exception(timeout)
        return _count_future(self._rpc, self._call)

    def result(self, timeout: float | None = None) -> Any:
        if (error := self.exception(timeout)) is not None:
            raise error
        return self._call.result()


def _count_future(rpc: Rpc, call: Any) -> BaseException | None:
    if call.cancelled():
        rpc.cancelled()
    elif (error := call.exception()) is not None:
        return rpc.error_for(error)
    else:
        rpc.returned(call.result())
    return None


class _Stream(_Call):
    _error: BaseException | None = None

    def __iter__(self) -> "_Stream":
        return self

    def __next__(self) -> Any:
        if self._error is not None:
            raise self._error
        rpc, seconds = self._rpc, self._rpc.deadline.seconds
        alarm = None
        if seconds is not None:
            due = real_time.now() + seconds
            alarm = Alarm(seconds, partial(copy_context().run, self._expire, due))
        try:
            try:
                message = next(self._call)
            finally:
                if alarm is not None:
                    alarm.cancel()
        except StopIteration:
            rpc.ended(None)
            raise
        except grpc.RpcError as error:
            if self._error is not None:
                raise self._error from None
            rpc.ended(error)
            raise
        rpc.heard()
        return message

    next = __next__

    def _expire(self, due: float) -> None:
        self._error = self._rpc.timed_out(real_time.now() - due)
        self._call.cancel()


class _GeneratedStream(_Stream):
    def close(self) -> None:
        self.cancel()
        self._call.close()


def _count_stream(rpc: Rpc, call: Any) -> None:
    rpc.cancelled() if call.cancelled() else rpc.ended(call.exception())


class _MultiCallable:
    def __init__(self, method: RpcMethod) -> None:
        self._target = method

    def _send(
        self,
        kind: type[Rpc],
        own: Callable[..., Any],
        /,
        request: Any = None,
        timeout: float | None = None,
        *rest: Any,
        **options: Any,
    ) -> Any:
        request = options.pop("request_iterator", request)
        rpc = kind(self._target, lambda timeout: own(request, timeout, *rest, **options), timeout)
        return rpc.call()

    def _start(self, own: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        try:
            return self._send(_Started, own, *args, **options)
        except REJECTIONS as error:
            return error  # its caller expects an error only when it asks for the outcome


class _OneResponse(_MultiCallable):
    def __call__(self, *args: Any, **options: Any) -> Any:
        return self.with_call(*args, **options)[0]

    def with_call(self, *args: Any, **options: Any) -> Any:
        return self._send(_Waited, self._target.own.with_call, *args, **options)

    def future(self, *args: Any, **options: Any) -> Any:
        return self._start(self._target.own.future, *args, **options)


class _ManyResponses(_MultiCallable):
    def __call__(self, *args: Any, **options: Any) -> Any:
        return self._start(self._target.own, *args, **options)


class _Channel(GuardedChannel, grpc.Channel):  # type: ignore[misc]
    kinds = {  # noqa: RUF012
        "unary_unary": type("UnaryUnary", (_OneResponse, grpc.UnaryUnaryMultiCallable), {}),
        "stream_unary": type("StreamUnary", (_OneResponse, grpc.StreamUnaryMultiCallable), {}),
        "unary_stream": type("UnaryStream", (_ManyResponses, grpc.UnaryStreamMultiCallable), {}),
        "stream_stream": type("StreamStream", (_ManyResponses, grpc.StreamStreamMultiCallable), {}),
    }

    def subscribe(self, *args: Any, **kwargs: Any) -> None:
        self._own.subscribe(*args, **kwargs)

    def unsubscribe(self, *args: Any, **kwargs: Any) -> None:
        self._own.unsubscribe(*args, **kwargs)

    def close(self) -> None:
        self._own.close()

    def __enter__(self) -> "_Channel":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def adapt(channel: Any, breaker: CircuitBreaker, _library: object) -> Any:
    hook_calls()
    return _Channel(gate_of(breaker), channel)
