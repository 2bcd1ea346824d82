"""The responses that the middleware gives in a view's place."""

import inspect
from collections.abc import Awaitable
from typing import Any

from asgiref.sync import async_to_sync
from django.http import HttpRequest, HttpResponse, HttpResponseBase

from .._errors.errors import BreakerError
from .._http.options import AdapterOptions
from .._http.replies import fallback_headers
from .._status.route import StatusRoute
from .._status.wsgi import serve_status


def refuse(
    options: AdapterOptions, request: HttpRequest, raised: Exception, error: BreakerError
) -> HttpResponseBase:
    accept = request.META.get("HTTP_ACCEPT", "")
    with options.fallback_or_refusal(raised, error, accept) as (fallback, reply):
        if fallback:
            response = _finished(fallback(request, error))
            for name, value in fallback_headers(error, response.status_code, response.headers):
                response[name] = value
            return unlogged(response)
    status, headers, body = reply.to(request.method)
    return unlogged(HttpResponse(body, status=status, headers=headers))


def _finished(response: Any) -> HttpResponseBase:
    if inspect.isawaitable(response):
        response = async_to_sync(_awaited)(response)
    if not isinstance(response, HttpResponseBase):
        raise TypeError(f"a fallback returns an HttpResponse, not {type(response).__name__}")
    return response.render() if hasattr(response, "render") else response


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


def answer_status(route: StatusRoute, request: HttpRequest) -> HttpResponseBase:
    """Serve the status as WSGI. Under ASGI only the path and the body in `META` need fixing."""
    environ = request.META | {"PATH_INFO": request.path_info.encode().decode("latin-1")}
    # Under WSGI, Django takes a chunked body for an empty one, and leaves it with the server.
    if environ.get("CONTENT_LENGTH") or "wsgi.input" not in environ:
        environ |= {"wsgi.input": request, "wsgi.input_terminated": True}
    head: list[Any] = []
    body = serve_status(route, environ, lambda *given: head.extend(given))  # type: ignore[arg-type]
    return unlogged(HttpResponse(body, status=int(head[0][:3]), headers=head[1]))


def unlogged(response: HttpResponseBase) -> HttpResponseBase:
    """Mark a response as logged, or in an outage Django would mail `ADMINS` for every 5xx."""
    response._has_been_logged = True
    return response
