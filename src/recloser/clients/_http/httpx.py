"""httpx and httpx2, blocking and async. They have the same names, but share no classes."""

import ssl
from functools import cache, partial
from typing import Any

from .._errors import Errors
from .._hooks import Method, guard_copies, hook_client
from .httpcore import RELEASES, fit, keeps_time, time_pool_wait
from .httpx_body import follow_body, httpx_of
from .request import Breaker, GuardedRequest


def adapt(client: Any, _breaker: Breaker, httpx: Any) -> Any:
    fit(client, blocking=isinstance(client, httpx.Client))
    hook_client(client, "send", _send, RELEASES)
    guard_copies(client.__class__)
    return client


def _send(unguarded: Method, client: Any, breaker: Breaker, /, request: Any, **options: Any) -> Any:
    httpx = httpx_of(client)
    blocking = isinstance(client, httpx.Client)
    work = partial(unguarded, request, **options)
    guarded = _Request(breaker, request.method, request.url, work)
    guarded.prepare(httpx, client, request, blocking)
    return guarded.call() if blocking else guarded.call_async()


@cache
def _errors(httpx: Any) -> Errors:
    return Errors(httpx.ConnectError, httpx.ReadTimeout, faults=(httpx.HTTPError, ssl.SSLError))


class _Request(GuardedRequest):
    def prepare(self, httpx: Any, client: Any, request: Any, blocking: bool) -> None:
        self.errors, self.status_error = _errors(httpx), httpx.HTTPStatusError
        self.client, self.request, self.blocking = client, request, blocking
        self.repeatable &= isinstance(request.stream, httpx.ByteStream)
        if self.gate.settings.call_timeout is not None:
            time_pool_wait(client, request, blocking)

    def sockets_keep_time(self) -> bool:
        return keeps_time(self.client, self.request.url)

    async def discard_async(self, result: Any) -> None:
        await result.aclose()

    def follow(self, response: Any) -> Any:
        follow_body(response, self, self.blocking)
        return response
