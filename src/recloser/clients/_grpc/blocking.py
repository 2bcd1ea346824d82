"""Guards a blocking gRPC channel.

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
    """The base of our errors. Like gRPC's own errors, it also acts as the call that failed."""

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


class _BlockingRpc(Rpc):
    """A call that blocks until its one response."""

    errors = _ERRORS

    def conclude(self, result: Any) -> Any:
        self.settle_response(result[0])
        return result


class _BackgroundRpc(Rpc):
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
    """Wraps gRPC's call, and raises our timeout instead of gRPC's if our deadline ended it."""

    def __init__(self, rpc: Rpc, call: Any) -> None:
        self._rpc, self._call = rpc, call
        # gRPC cancels a dropped call, but our callback keeps the call alive, so we must cancel it.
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
        rpc.settle_cancelled()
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
        rpc.settle_cancelled()
    elif (error := call.exception()) is not None:
        return rpc.settle_and_map_error(error)
    else:
        rpc.settle_response(call.result())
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
            rpc.settle_end(None)
            raise
        except grpc.RpcError as error:
            if self._error is not None:
                raise self._error from None
            rpc.settle_end(error)
            raise
        rpc.note_message()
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
    rpc.settle_cancelled() if call.cancelled() else rpc.settle_end(call.exception())


class _MultiCallable:
    def __init__(self, method: RpcMethod) -> None:
        self._target = method

    def _send(
        self,
        kind: type[Rpc],
        original: Callable[..., Any],
        /,
        request: Any = None,
        timeout: float | None = None,
        *rest: Any,
        **options: Any,
    ) -> Any:
        request = options.pop("request_iterator", request)
        rpc = kind(
            self._target, lambda timeout: original(request, timeout, *rest, **options), timeout
        )
        return rpc.call()

    def _start(self, original: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        try:
            return self._send(_BackgroundRpc, original, *args, **options)
        except REJECTIONS as error:
            return error  # The caller expects an error only when it asks for the result.


class _OneResponse(_MultiCallable):
    def __call__(self, *args: Any, **options: Any) -> Any:
        return self.with_call(*args, **options)[0]

    def with_call(self, *args: Any, **options: Any) -> Any:
        return self._send(_BlockingRpc, self._target.original.with_call, *args, **options)

    def future(self, *args: Any, **options: Any) -> Any:
        return self._start(self._target.original.future, *args, **options)


class _ManyResponses(_MultiCallable):
    def __call__(self, *args: Any, **options: Any) -> Any:
        return self._start(self._target.original, *args, **options)


class _Channel(GuardedChannel, grpc.Channel):  # type: ignore[misc]
    method_classes = {  # noqa: RUF012
        "unary_unary": type("UnaryUnary", (_OneResponse, grpc.UnaryUnaryMultiCallable), {}),
        "stream_unary": type("StreamUnary", (_OneResponse, grpc.StreamUnaryMultiCallable), {}),
        "unary_stream": type("UnaryStream", (_ManyResponses, grpc.UnaryStreamMultiCallable), {}),
        "stream_stream": type("StreamStream", (_ManyResponses, grpc.StreamStreamMultiCallable), {}),
    }

    def subscribe(self, *args: Any, **kwargs: Any) -> None:
        self._original.subscribe(*args, **kwargs)

    def unsubscribe(self, *args: Any, **kwargs: Any) -> None:
        self._original.unsubscribe(*args, **kwargs)

    def close(self) -> None:
        self._original.close()

    def __enter__(self) -> "_Channel":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def adapt(channel: Any, breaker: CircuitBreaker, _library: object) -> Any:
    hook_calls()
    return _Channel(gate_of(breaker), channel)
