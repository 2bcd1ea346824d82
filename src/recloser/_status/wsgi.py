"""The status route, served through WSGI."""

from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIEnvironment

from .._http.wsgi.refusals import send_reply
from .route import Request, StatusRoute


def path_of(environ: WSGIEnvironment) -> str:
    """The path within the app, as text. WSGI gives its UTF-8 bytes as latin-1."""
    path: str = environ.get("PATH_INFO", "")
    return path if path.isascii() else path.encode("latin-1", "replace").decode(errors="replace")


def serve_status(
    route: StatusRoute, environ: WSGIEnvironment, start_response: StartResponse
) -> Iterable[bytes]:
    request = Request(
        method=environ["REQUEST_METHOD"],
        path=path_of(environ),
        query=environ.get("QUERY_STRING", ""),
        accept=environ.get("HTTP_ACCEPT", ""),
        authorization=environ.get("HTTP_AUTHORIZATION", ""),
        token=environ.get("HTTP_X_RECLOSER_TOKEN", ""),
        content_length=environ.get("CONTENT_LENGTH", ""),
    )
    # With no length and no terminated input, a read would wait for ever.
    can_read = request.content_length.strip() or environ.get("wsgi.input_terminated")
    conversation = route.answer(request)
    try:
        need = next(conversation)
        while True:
            if isinstance(need, int):
                need = conversation.send(environ["wsgi.input"].read(need) if can_read else b"")
            else:
                need.block()
                need = conversation.send(b"")
    except StopIteration as stop:
        reply = stop.value
    return send_reply(reply, start_response)
