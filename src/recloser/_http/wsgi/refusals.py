"""What the middleware sends in the app's place: a refusal or a fallback."""

from collections.abc import Callable, Iterable
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from ..._errors.errors import BreakerError
from ..options import AdapterOptions
from ..replies import Reply, fallback_headers
from .response_tracker import Headers, ResponseTracker

Fallback = Callable[[WSGIEnvironment, BreakerError], WSGIApplication]


def refuse(
    options: AdapterOptions,
    raised: Exception,
    error: BreakerError,
    environ: WSGIEnvironment,
    start_response: StartResponse,
) -> Iterable[bytes]:
    def start(status: str, headers: Headers, exc_info: Any = None) -> Callable[[bytes], object]:
        more = fallback_headers(error, int(status[:3]), [name for name, _ in headers])
        return start_response(status, [*headers, *more], *((exc_info,) if exc_info else ()))

    tracker = ResponseTracker(environ, start)
    accept = environ.get("HTTP_ACCEPT", "")
    answer = options.fallback_or_refusal(raised, error, accept, lambda: tracker.committed)
    with answer as (fallback, reply):
        if fallback:
            return tracker.run(fallback(environ, error))
    return send_reply(reply.to(environ["REQUEST_METHOD"]), start_response)


def send_reply(reply: Reply, start_response: StartResponse) -> Iterable[bytes]:
    start_response(reply.status_line, reply.headers)
    return [reply.body]
