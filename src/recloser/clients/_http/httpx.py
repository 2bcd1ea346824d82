"""Guards httpx and httpx2 clients, blocking and async. The two share names but no classes."""

import ssl
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import Any

from ..._runtime.hooks import Method, hook
from .._addresses import addresses
from .._errors import Errors
from .._guarded import Guard, breaker_for, guard_copies, guard_of, hook_client
from .httpcore import RELEASES, hook_pools, obeys_deadline, time_pool_wait
from .httpx_body import follow_body, httpx_of
from .request import GuardedRequest

# This is the client that a guarded SDK call is using. Its address must not guard it a second time.
used_by_sdk: ContextVar[object] = ContextVar("recloser_used_by_sdk", default=None)


def adapt(client: Any, _breaker: Guard, httpx: Any) -> Any:
    hook_pools(client, blocking=isinstance(client, httpx.Client))
    hook_client(client, "send", _send, RELEASES, guard_of)
    guard_copies(client.__class__)
    return client


def hook_library(httpx: Any) -> None:
    for cls in (httpx.Client, httpx.AsyncClient):
        # Hooking a throwaway client reveals a missing private name now, and not in an outage.
        hook_pools(cls(verify=False, trust_env=False), blocking=cls is httpx.Client)
        hook(cls, "send", _send, guard_of, RELEASES)


def _send(unguarded: Method, client: Any, guard: Guard, /, request: Any, **options: Any) -> Any:
    is_by_address = guard is addresses
    if is_by_address and used_by_sdk.get() is client:
        return unguarded(request, **options)
    if (breaker := breaker_for(guard, request.url)) is None:
        return unguarded(request, **options)
    cls = _request_class_for(client.__class__)
    path = request.url.raw_path.partition(b"?")[0].decode("latin-1")
    call = cls(breaker, request.method, path, partial(unguarded, request, **options))
    call.client, call.request = client, request
    settings = call.gate.settings
    if settings.retry is not None:
        call.repeatable &= isinstance(request.stream, cls.httpx.ByteStream)
    if settings.call_timeout is not None:
        if is_by_address:
            hook_pools(client, cls.blocking)
        time_pool_wait(client, request, cls.blocking)
    return call.call() if cls.blocking else call.call_async()


@lru_cache(maxsize=64)
def _request_class_for(client: type) -> type["_Request"]:
    """Return a subclass of `_Request` for this client class's library, blocking or async."""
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

    def sockets_obey_deadline(self) -> bool:
        return obeys_deadline(self.client, self.request.url)

    async def discard_async(self, result: Any) -> None:
        await result.aclose()

    def follow(self, response: Any) -> Any:
        follow_body(response, self, self.blocking)
        return response
