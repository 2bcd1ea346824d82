"""What the middleware sends in the app's place: a refusal, a fallback, or the status."""

from collections.abc import Callable, Iterable
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from ..._core.errors import BreakerError
from ..._core.link import Wait
from ..endpoint import Endpoint, Request
from ..policy import Policy, log_broken_fallback
from ..replies import Reply, fallback_headers, refusal
from .exchange import Exchange, Headers

Fallback = Callable[[WSGIEnvironment, BreakerError], WSGIApplication]


def refuse(
    policy: Policy, error: BreakerError, environ: WSGIEnvironment, start_response: StartResponse
) -> Iterable[bytes]:
    def start(status: str, headers: Headers, exc_info: Any = None) -> Callable[[bytes], object]:
        more = fallback_headers(error, int(status[:3]), [name for name, _ in headers])
        return start_response(status, [*headers, *more], *((exc_info,) if exc_info else ()))

    if fallback := policy.take_fallback(error):
        exchange = Exchange(environ, start)
        try:
            return exchange.run(fallback(environ, error))
        except Exception:
            if exchange.committed:
                raise
            log_broken_fallback(error)
    return _send_reply(refusal(error).to(environ["REQUEST_METHOD"]), start_response)


def path_of(environ: WSGIEnvironment) -> str:
    """The path within the app, as text. WSGI gives its UTF-8 bytes as latin-1."""
    path: str = environ.get("PATH_INFO", "")
    return path if path.isascii() else path.encode("latin-1", "replace").decode(errors="replace")


def serve_status(
    endpoint: Endpoint, environ: WSGIEnvironment, start_response: StartResponse
) -> Iterable[bytes]:
    request = Request(
        method=environ["REQUEST_METHOD"],
        path=path_of(environ),
        query=environ.get("QUERY_STRING", ""),
        accept=environ.get("HTTP_ACCEPT", ""),
        authorization=environ.get("HTTP_AUTHORIZATION", ""),
        content_length=environ.get("CONTENT_LENGTH", ""),
    )
    # With neither, a read would wait for ever for a body that has no end.
    can_read = request.content_length.strip() or environ.get("wsgi.input_terminated")
    conversation = endpoint.answer(request)
    try:
        need = next(conversation)
        while True:
            if isinstance(need, Wait):
                need.block()
                need = conversation.send(b"")
            else:
                need = conversation.send(environ["wsgi.input"].read(need) if can_read else b"")
    except StopIteration as stop:
        reply = stop.value
    return _send_reply(reply, start_response)


def _send_reply(reply: Reply, start_response: StartResponse) -> Iterable[bytes]:
    start_response(reply.status_line, reply.headers)
    return [reply.body]
