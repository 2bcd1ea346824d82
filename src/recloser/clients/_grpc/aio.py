"""Guards a `grpc.aio` channel by wrapping it, since interceptors cannot be added afterwards."""

import asyncio
import weakref
from collections.abc import AsyncIterator, Callable, Generator
from contextlib import suppress
from functools import partial
from typing import Any

import grpc  # type: ignore[import-untyped]
from grpc import aio

from ..._breaker import gate_of
from ..._calling.circuit_breaker import CircuitBreaker
from ..._calling.timeouts import Deadline
from ..._errors.errors import CallTimeoutError
from .._errors import Errors
from .channel import GuardedChannel, Status
from .rpc import Rpc, RpcMethod

_tasks: set[asyncio.Task[Any]] = set()  # A loop holds its tasks only weakly.


class _Error(Status, aio.AioRpcError):  # type: ignore[misc]
    def initial_metadata(self) -> Any:
        return aio.Metadata()

    trailing_metadata = initial_metadata


class _Rpc(Rpc):
    """An RPC that runs in a task, because a stub must return at once but admission may wait.

    Attributes:
        begun: A future for gRPC's own call. Its result is None if that call was never made.
        task: The task, which returns the response or raises the call's error.
    """

    errors = Errors(_Error, _Error, faults=(grpc.RpcError,))

    def begin(self) -> None:
        loop = asyncio.get_event_loop()  # As in gRPC itself, the loop need not be running yet.
        self.begun: asyncio.Future[Any] = loop.create_future()
        _tasks.add(task := loop.create_task(self._run_to_end()))
        self.task = task
        task.add_done_callback(self._done)

    def next_wait_deadline(self) -> Deadline:
        """Count a timeout as it expires, or the task might take it for the caller's cancelling."""
        deadline = self.deadline
        return Deadline(self.gate, self.attempt, deadline.seconds, deadline.error, self.timed_out)

    def conclude(self, result: Any) -> Any:
        self.begun.set_result(result)
        return result

    async def _run_to_end(self) -> Any:
        call = await self.call_async()
        try:
            if not self.streamed:
                self.settle_response(response := await call)
                return response
            code = await call.code()
            metadata = await call.initial_metadata(), await call.trailing_metadata()
            error = aio.AioRpcError(code, *metadata, await call.details())
            self.settle_end(None if code is grpc.StatusCode.OK else error)
        except asyncio.CancelledError as error:
            self.settle_cancelled(error)
            call.cancel()
            raise
        except Exception as error:
            if (ours := self.settle_and_map_error(error)) is error:
                raise
            raise ours from error

    def _done(self, task: asyncio.Task[Any]) -> None:
        _tasks.discard(task)
        if not self.begun.done():
            self.begun.set_result(None)
        if not task.cancelled():
            task.exception()  # This keeps asyncio from logging an error that nobody retrieved.

    def cancel(self) -> bool:
        if not self.begun.done() or (call := self.begun.result()) is None:
            return self.task.cancel()
        if not call.done():
            self.settle_cancelled()
        return bool(call.cancel())


def _cancel_dropped(rpc: _Rpc) -> None:
    """Cancel a stream that its caller has dropped, since it would otherwise never end."""
    with suppress(RuntimeError):  # its loop has closed
        rpc.task.get_loop().call_soon_threadsafe(rpc.cancel)


class _Call:
    def __init__(self, rpc: _Rpc) -> None:
        self._rpc = rpc

    async def _grpc_call(self) -> Any:
        """Return gRPC's own call. If it was never made, raise the error that prevented it."""
        try:
            return await asyncio.shield(self._rpc.begun) or await self._rpc.task
        except asyncio.CancelledError:
            self.cancel()
            raise

    def _call_if_begun(self) -> Any:
        return self._rpc.begun.result() if self._rpc.begun.done() else None

    def _was_cancelled_early(self) -> bool:
        """Whether the call was cancelled before it was handed to gRPC."""
        return self._call_if_begun() is None and self._rpc.task.cancelling() > 0

    async def _status(self, part: str) -> Any:
        if self._was_cancelled_early():
            metadata, why = (aio.Metadata(), aio.Metadata()), "Locally cancelled by application!"
            return getattr(aio.AioRpcError(grpc.StatusCode.CANCELLED, *metadata, why), part)()
        try:
            call = await self._grpc_call()
        except _Error as error:
            return getattr(error, part)()
        return await getattr(call, part)()

    async def code(self) -> Any:
        return await self._status("code")

    async def details(self) -> Any:
        return await self._status("details")

    async def debug_error_string(self) -> Any:
        return await self._status("debug_error_string")

    async def initial_metadata(self) -> Any:
        return await self._status("initial_metadata")

    async def trailing_metadata(self) -> Any:
        return await self._status("trailing_metadata")

    async def wait_for_connection(self) -> None:
        await (await self._grpc_call()).wait_for_connection()

    def cancel(self) -> bool:
        return self._rpc.cancel()

    def cancelled(self) -> bool:
        return self._was_cancelled_early() or (self._call_if_begun() or self._rpc.task).cancelled()

    def done(self) -> bool:
        return self._was_cancelled_early() or (self._call_if_begun() or self._rpc.task).done()

    def time_remaining(self) -> float | None:
        call = self._call_if_begun()
        return call.time_remaining() if call else self._rpc.own_timeout

    def add_done_callback(self, callback: Callable[[Any], object]) -> None:
        self._rpc.task.add_done_callback(lambda _task: callback(self))


class _OneResponse(_Call):
    def __await__(self) -> Generator[Any, None, Any]:
        return self._rpc.task.__await__()


class _ManyResponses(_Call):
    def __init__(self, rpc: _Rpc) -> None:
        super().__init__(rpc)
        weakref.finalize(self, _cancel_dropped, rpc).atexit = False

    async def read(self) -> Any:
        call = await self._grpc_call()
        return await self._next(call.read())

    async def __aiter__(self) -> AsyncIterator[Any]:
        messages = aiter(await self._grpc_call())
        while (message := await self._next(anext(messages, aio.EOF))) is not aio.EOF:
            yield message

    async def _next(self, reading: Any) -> Any:
        rpc = self._rpc
        try:
            with rpc.next_wait_deadline():
                message = await reading
        except BaseException as error:
            rpc.settle_end(error)
            raise
        rpc.settle_end(None) if message is aio.EOF else rpc.note_message()
        return message

    async def wait_for_connection(self) -> None:
        call = await self._grpc_call()
        try:
            with self._rpc.next_wait_deadline():
                await call.wait_for_connection()
        except CallTimeoutError:
            call.cancel()
            raise


class _ManyRequests(_Call):
    async def write(self, request: Any) -> None:
        await (await self._grpc_call()).write(request)

    async def done_writing(self) -> None:
        await (await self._grpc_call()).done_writing()


class _MultiCallable:
    call_class: type

    def __init__(self, method: RpcMethod) -> None:
        self._target = method

    def __call__(self, *args: Any, timeout: float | None = None, **options: Any) -> Any:
        rpc = _Rpc(self._target, partial(self._target.original, *args, **options), timeout)
        rpc.begin()
        return self.call_class(rpc)


def _multi_callable_class(shape: str, *parts: type) -> type:
    """Build the class for one shape of RPC on gRPC's base classes, which other libraries check."""
    call = type(f"{shape}Call", (*parts, getattr(aio, f"{shape}Call")), {})
    members = {"call_class": call, "__module__": __name__}
    return type(shape, (_MultiCallable, getattr(aio, f"{shape}MultiCallable")), members)


class _Channel(GuardedChannel, aio.Channel):  # type: ignore[misc]
    method_classes = {  # noqa: RUF012
        "unary_unary": _multi_callable_class("UnaryUnary", _OneResponse),
        "stream_unary": _multi_callable_class("StreamUnary", _OneResponse, _ManyRequests),
        "unary_stream": _multi_callable_class("UnaryStream", _ManyResponses),
        "stream_stream": _multi_callable_class("StreamStream", _ManyResponses, _ManyRequests),
    }

    def get_state(self, try_to_connect: bool = False) -> Any:
        return self._original.get_state(try_to_connect)

    async def wait_for_state_change(self, last_observed_state: Any) -> None:
        await self._original.wait_for_state_change(last_observed_state)

    async def channel_ready(self) -> None:
        await self._original.channel_ready()

    async def close(self, grace: float | None = None) -> None:
        await asyncio.sleep(0)  # Let pending calls begin, so that they get the grace period.
        await self._original.close(grace)

    async def __aenter__(self) -> "_Channel":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def adapt(channel: Any, breaker: CircuitBreaker, _library: object) -> Any:
    return _Channel(gate_of(breaker), channel)
