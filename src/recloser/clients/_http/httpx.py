"""httpx and httpx2, blocking and async. They have the same names, but share no classes."""

import ssl
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from .._errors import Errors
from .._intercept import intercept
from .httpcore import fit, keeps_time, time_pool_wait
from .httpx_body import follow_body
from .request import Breaker, GuardedRequest


def adapt(client: Any, breaker: Breaker, httpx: Any) -> Any:
    blocking = isinstance(client, httpx.Client)
    fit(client, blocking)

    def send(unguarded: Callable[..., Any], request: Any, **options: Any) -> Any:
        work = partial(unguarded, request, **options)
        guarded = _Request(breaker, request.method, request.url, work)
        guarded.prepare(httpx, client, request, blocking)
        return guarded.call() if blocking else guarded.call_async()

    intercept(client, "send", send)
    return client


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
