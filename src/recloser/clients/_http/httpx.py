"""httpx and httpx2, blocking and async. They have the same names, but share no classes."""

import ssl
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import Any

from ..._runtime.hooks import Method, hook
from .._addresses import addresses
from .._errors import Errors
from .._guarded import Guard, breaker_for, guard_copies, guard_of, hook_client
from .httpcore import RELEASES, fit, keeps_time, time_pool_wait
from .httpx_body import follow_body, httpx_of
from .request import GuardedRequest

# The client whose requests are part of an SDK's call already, as are OpenAI's when it is guarded.
used_by_sdk: ContextVar[object] = ContextVar("recloser_used_by_sdk", default=None)


def adapt(client: Any, _breaker: Guard, httpx: Any) -> Any:
    fit(client, blocking=isinstance(client, httpx.Client))
    hook_client(client, "send", _send, RELEASES, guard_of)
    guard_copies(client.__class__)
    return client


def hook_library(httpx: Any) -> None:
    for kind in (httpx.Client, httpx.AsyncClient):
        # A client that is never used shows now, and not in an outage, if a private name is missing.
        fit(kind(verify=False, trust_env=False), blocking=kind is httpx.Client)
        hook(kind, "send", _send, guard_of, RELEASES)


def _send(unguarded: Method, client: Any, guard: Guard, /, request: Any, **options: Any) -> Any:
    is_by_address = guard is addresses
    if is_by_address and used_by_sdk.get() is client:
        return unguarded(request, **options)
    if (breaker := breaker_for(guard, request.url)) is None:
        return unguarded(request, **options)
    kind = _kind_of_request(client.__class__)
    path = request.url.raw_path.partition(b"?")[0].decode("latin-1")
    guarded = kind(breaker, request.method, path, partial(unguarded, request, **options))
    guarded.client, guarded.request = client, request
    settings = guarded.gate.settings
    if settings.retry is not None:
        guarded.repeatable &= isinstance(request.stream, kind.httpx.ByteStream)
    if settings.call_timeout is not None:
        if is_by_address:
            fit(client, kind.blocking)
        time_pool_wait(client, request, kind.blocking)
    return guarded.call() if kind.blocking else guarded.call_async()


@lru_cache(maxsize=64)
def _kind_of_request(client: type) -> type["_Request"]:
    """A subclass that knows the library of this class of client, and whether it blocks."""
    library = httpx_of(client)

    class Request(_Request):
        httpx, blocking = library, issubclass(client, library.Client)
        errors = Errors(httpx.ConnectError, httpx.ReadTimeout, (httpx.HTTPError, ssl.SSLError))
        status_error = httpx.HTTPStatusError

    return Request


class _Request(GuardedRequest):
    httpx: Any
    blocking: bool
    client: Any

    def sockets_keep_time(self) -> bool:
        return keeps_time(self.client, self.request.url)

    async def discard_async(self, result: Any) -> None:
        await result.aclose()

    def follow(self, response: Any) -> Any:
        follow_body(response, self, self.blocking)
        return response
