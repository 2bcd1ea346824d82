"""Follows the body of an httpx or httpx2 response to its end."""

from collections.abc import AsyncIterator, Iterator
from functools import cache
from typing import Any

from .._call import ClientCall
from .._libraries import library_of


def follow_body(response: Any, call: ClientCall, blocking: bool) -> None:
    if getattr(response, "is_closed", True):  # A test's stand-in has no body to follow.
        call.finish()
    elif not call.attempt.done:
        response.stream = _body_class(httpx_of(response), blocking)(response.stream, call)
        call.begin_stream(response.stream)


def httpx_of(thing: object) -> Any:
    """Return the module, httpx or httpx2, that this object or class comes from."""
    return library_of(thing, "httpx", "httpx2")


@cache
def _body_class(httpx: Any, blocking: bool) -> type:
    theirs = httpx.SyncByteStream if blocking else httpx.AsyncByteStream
    return type("GuardedStream", (_Body, theirs), {})


class _Body:
    """Wraps a response's stream, and settles the call when the stream ends."""

    def __init__(self, stream: Any, call: ClientCall) -> None:
        self._stream, self._call = stream, call

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)  # httpx2 and the SDKs keep attributes on the stream.

    def __iter__(self) -> Iterator[bytes]:
        call, chunks = self._call, iter(self._stream)
        try:
            while True:
                with call.deadline:
                    chunk = next(chunks, None)
                if chunk is None:
                    break
                yield chunk
        except BaseException as error:
            try:
                call.settle_and_raise(error)
            finally:
                if hasattr(chunks, "close"):
                    chunks.close()
        call.finish()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        call, chunks = self._call, aiter(self._stream)
        try:
            while True:
                with call.next_wait_deadline():
                    chunk = await anext(chunks, None)
                if chunk is None:
                    break
                yield chunk
        except BaseException as error:
            call.settle_error(error)
            if hasattr(chunks, "aclose"):
                await chunks.aclose()
            raise
        call.finish()

    def close(self) -> None:
        self._call.settle_closed()
        self._stream.close()

    async def aclose(self) -> None:
        self._call.settle_closed()
        await self._stream.aclose()
