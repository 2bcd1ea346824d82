"""Following the body of an httpx or httpx2 response to its end."""

from collections.abc import AsyncIterator, Iterator
from functools import cache
from typing import Any

from .._call import ClientCall
from .._libraries import library_of


def follow_body(response: Any, operation: ClientCall, blocking: bool) -> None:
    if getattr(response, "is_closed", True):  # A test's stand-in has no body to follow.
        operation.finish()
    elif not operation.attempt.done:
        response.stream = _body_kind(httpx_of(response), blocking)(response.stream, operation)
        operation.streams(response.stream)


def httpx_of(thing: object) -> Any:
    """httpx or httpx2, whichever this is from."""
    return library_of(thing, "httpx", "httpx2")


@cache
def _body_kind(httpx: Any, blocking: bool) -> type:
    theirs = httpx.SyncByteStream if blocking else httpx.AsyncByteStream
    return type("GuardedStream", (_Body, theirs), {})


class _Body:
    """The stream of a response, which tells its operation how it ends."""

    def __init__(self, stream: Any, operation: ClientCall) -> None:
        self._stream, self._operation = stream, operation

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)  # httpx2 and the SDKs keep things of their own there

    def __iter__(self) -> Iterator[bytes]:
        operation, chunks = self._operation, iter(self._stream)
        try:
            while True:
                with operation.deadline:
                    chunk = next(chunks, None)
                if chunk is None:
                    break
                yield chunk
        except BaseException as error:
            try:
                operation.fail(error)
            finally:
                if hasattr(chunks, "close"):
                    chunks.close()
        operation.finish()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        operation, chunks = self._operation, aiter(self._stream)
        try:
            while True:
                with operation.next_wait():
                    chunk = await anext(chunks, None)
                if chunk is None:
                    break
                yield chunk
        except BaseException as error:
            operation.broke(error)
            if hasattr(chunks, "aclose"):
                await chunks.aclose()
            raise
        operation.finish()

    def close(self) -> None:
        self._operation.closed()
        self._stream.close()

    async def aclose(self) -> None:
        self._operation.closed()
        await self._stream.aclose()
