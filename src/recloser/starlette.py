"""Middleware for Starlette and FastAPI."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Unpack

from . import asgi
from ._errors.errors import BreakerError
from ._extras import needs
from ._http.options import AdapterKeywords
from ._registry.registry import Registry

with needs("starlette"):
    from anyio import CapacityLimiter, to_thread
    from anyio.lowlevel import RunVar
    from starlette.requests import Request
    from starlette.responses import Response
    from starlette.types import ASGIApp, Receive, Scope, Send

__all__ = ["CircuitBreakerMiddleware"]

Fallback = Callable[[Request, BreakerError], Response | Awaitable[Response]]

FALLBACK_THREADS = 16
# Fallbacks have threads of their own, because the app's are the ones that the outage has filled.
_limiter: RunVar[CapacityLimiter] = RunVar("recloser_fallback_limiter")


class CircuitBreakerMiddleware(asgi.CircuitBreakerMiddleware):
    """`recloser.asgi.CircuitBreakerMiddleware`, with fallbacks in Starlette's terms.

    Args:
        fallbacks: For a breaker's name, or `"*"` for the rest, a function of the request and the
            error that gives the response. One that is not async runs on a thread.
    """

    def __init__(
        self,
        app: ASGIApp,
        registry: Registry,
        *,
        fallbacks: Mapping[str, Fallback] | None = None,
        **options: Unpack[AdapterKeywords],
    ) -> None:
        apps: Any = fallbacks
        if isinstance(fallbacks, Mapping):  # The base class reports any that are invalid.
            apps = {name: _as_app(fn) if callable(fn) else fn for name, fn in fallbacks.items()}
        super().__init__(app, registry, fallbacks=apps, **options)


def _as_app(fallback: Fallback) -> Callable[[Scope, BreakerError], ASGIApp]:
    def make_app(scope: Scope, error: BreakerError) -> ASGIApp:
        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            request = Request(scope, receive)
            response: Any
            if inspect.iscoroutinefunction(fallback):
                response = fallback(request, error)
            else:
                if (limiter := _limiter.get(None)) is None:
                    _limiter.set(limiter := CapacityLimiter(FALLBACK_THREADS))
                response = await to_thread.run_sync(fallback, request, error, limiter=limiter)
            if inspect.isawaitable(response):
                response = await response
            if not callable(response):
                raise TypeError(f"a fallback returns a Response, not {type(response).__name__}")
            await response(scope, receive, send)

        return app

    return make_app
