"""The status route, served through ASGI."""

from typing import Any

from .._http.asgi.refusals import send_reply
from .._http.asgi.response_tracker import Receive, Send
from .route import Request, StatusRoute


async def serve_status(
    route: StatusRoute, path: str, scope: Any, receive: Receive, send: Send
) -> None:
    headers = {name.lower(): value.decode("latin-1") for name, value in scope.get("headers", ())}
    request = Request(
        method=scope["method"],
        path=path,
        query=scope.get("query_string", b"").decode("latin-1"),
        accept=headers.get(b"accept", ""),
        authorization=headers.get(b"authorization", ""),
        token=headers.get(b"x-recloser-token", ""),
        content_length=headers.get(b"content-length", ""),
    )
    conversation = route.answer(request)
    try:
        need = next(conversation)
        while True:
            if isinstance(need, int):
                need = conversation.send(await _read(receive, need))
            else:
                await need.sleep()
                need = conversation.send(b"")
    except StopIteration as stop:
        reply = stop.value
    await send_reply(reply, send)


async def _read(receive: Receive, size: int) -> bytes:
    body, more = b"", True
    while more and len(body) < size:
        message = await receive()
        body, more = body + message.get("body", b""), message.get("more_body")
    return body
