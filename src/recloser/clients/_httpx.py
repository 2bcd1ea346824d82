"""httpx and httpx2, blocking and async. They have the same names, but share no classes."""

import ssl
from collections.abc import AsyncIterator, Callable, Iterator
from functools import cache, partial
from typing import Any

from ._httpcore import Timeouts, fit, pools_of
from ._request import Breaker, Errors, GuardedRequest


def adapt(httpx: Any, client: Any, breaker: Breaker) -> Callable[..., Any]:
    blocking = isinstance(client, httpx.Client)
    for transport in (client._transport, *client._mounts.values()):
        for pool in pools_of(transport):
            fit(pool, blocking)

    def send(unguarded: Callable[..., Any], request: Any, **options: Any) -> Any:
        work = partial(unguarded, request, **options)
        guarded = _Request(breaker, request.method, request.url, work)
        guarded.prepare(httpx, client, request, blocking)
        return guarded.call() if blocking else guarded.call_async()

    return send


@cache
def _errors(httpx: Any) -> Errors:
    return Errors(
        refusal=httpx.ConnectError,
        timeout=httpx.ReadTimeout,
        status=httpx.HTTPStatusError,
        faults=(httpx.HTTPError, ssl.SSLError),
    )


class _Request(GuardedRequest):
    def prepare(self, httpx: Any, client: Any, request: Any, blocking: bool) -> None:
        self.httpx, self.errors, self.request = httpx, _errors(httpx), request
        self.replayable, self.blocking = isinstance(request.stream, httpx.ByteStream), blocking
        self.transport = client._transport_for_url(request.url)
        if self.gate.settings.call_timeout is not None and pools_of(self.transport):
            timeouts = Timeouts(request.extensions.get("timeout", client.timeout.as_dict()))
            timeouts.blocking = blocking
            request.extensions = {**request.extensions, "timeout": timeouts}

    def sockets_keep_time(self) -> bool:
        return type(self.transport) is self.httpx.HTTPTransport and bool(pools_of(self.transport))

    async def discard_async(self, response: Any) -> None:
        await response.aclose()

    def follow(self, response: Any) -> Any:
        if response.is_closed:
            self.finish()
        elif not self.permit.done:
            self.permit.answered()
            response.stream = _body_kind(self.httpx, self.blocking)(response.stream, self)
            self.permit.tie_to(response.stream)
        return response


@cache
def _body_kind(httpx: Any, blocking: bool) -> type:
    theirs = httpx.SyncByteStream if blocking else httpx.AsyncByteStream
    return type("GuardedStream", (_Body, theirs), {})


class _Body:
    """The stream of a response, which tells its request how it ends."""

    def __init__(self, stream: Any, guarded: GuardedRequest) -> None:
        self._stream, self._guarded = stream, guarded

    @property
    def elapsed(self) -> Any:
        return self._stream.elapsed  # httpx2 keeps it here

    def __iter__(self) -> Iterator[bytes]:
        try:
            yield from self._stream
        except BaseException as error:
            self._guarded.broke(error)
            raise
        self._guarded.finish()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        chunks = aiter(self._stream)
        try:
            async for chunk in chunks:
                yield chunk
        except BaseException as error:
            self._guarded.broke(error)
            if hasattr(chunks, "aclose"):
                await chunks.aclose()
            raise
        self._guarded.finish()

    def close(self) -> None:
        self._guarded.closed()
        self._stream.close()

    async def aclose(self) -> None:
        self._guarded.closed()
        await self._stream.aclose()
