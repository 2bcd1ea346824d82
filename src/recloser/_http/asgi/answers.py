"""What the middleware sends in the app's place: a refusal, a fallback, or the status."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from ..._core.errors import BreakerError
from ..._core.link import Wait
from ..endpoint import Endpoint, Request
from ..policy import Policy, log_broken_fallback
from ..replies import Reply, fallback_headers, refusal
from .exchange import PRELUDES, App, Receive, Relay, Send

Fallback = Callable[[Any, BreakerError], App | Awaitable[App]]

TRY_AGAIN_LATER = 1013


async def refuse(policy: Policy, error: BreakerError, scope: Any, exchange: Relay) -> None:
    if scope["type"] == "websocket":
        return await _refuse_websocket(error, scope, exchange)
    fallback = policy.take_fallback(error)
    if not (fallback and await _fall_back(fallback, error, scope, exchange)):
        await _send_reply(refusal(error).to(scope["method"]), exchange.deliver)


async def _refuse_websocket(error: BreakerError, scope: Any, exchange: Relay) -> None:
    if exchange.client_left:
        return
    if exchange.accepted or "websocket.http.response" not in (scope.get("extensions") or {}):
        await exchange.deliver({"type": "websocket.close", "code": TRY_AGAIN_LATER, "reason": ""})
    else:
        await _send_reply(refusal(error), exchange.deliver, "websocket.")


async def _fall_back(fallback: Fallback, error: BreakerError, scope: Any, exchange: Relay) -> bool:
    """Run a fallback, and say whether it has answered."""
    began = False

    async def send(message: Any) -> None:
        nonlocal began
        began = began or message["type"] not in PRELUDES
        if message["type"] == "http.response.start":
            headers = list(message.get("headers", ()))
            names = [name.decode("latin-1") for name, _ in headers]
            more = fallback_headers(error, message["status"], names)
            message = {**message, "headers": headers + _encoded(more)}
        await exchange.deliver(message)

    try:
        app = fallback(scope, error)
        app = await app if inspect.isawaitable(app) else app
        await app(scope, exchange.receive_again, send)
        if not (began or exchange.client_left):
            raise RuntimeError("the fallback's app sent no response")
    except Exception:
        if began:
            raise
        log_broken_fallback(error)
    return began


async def serve_status(
    endpoint: Endpoint, path: str, scope: Any, receive: Receive, send: Send
) -> None:
    headers = {name.lower(): value.decode("latin-1") for name, value in scope.get("headers", ())}
    request = Request(
        method=scope["method"],
        path=path,
        query=scope.get("query_string", b"").decode("latin-1"),
        accept=headers.get(b"accept", ""),
        authorization=headers.get(b"authorization", ""),
        content_length=headers.get(b"content-length", ""),
    )
    conversation = endpoint.answer(request)
    try:
        need = next(conversation)
        while True:
            if isinstance(need, Wait):
                await need.sleep()
                need = conversation.send(b"")
            else:
                need = conversation.send(await _read(receive, need))
    except StopIteration as stop:
        reply = stop.value
    await _send_reply(reply, send)


async def _read(receive: Receive, size: int) -> bytes:
    body, more = b"", True
    while more and len(body) < size:
        message = await receive()
        body, more = body + message.get("body", b""), message.get("more_body")
    return body


async def _send_reply(reply: Reply, send: Send, prefix: str = "") -> None:
    headers = _encoded(reply.headers)
    await send({"type": f"{prefix}http.response.start", "status": reply.status, "headers": headers})
    await send({"type": f"{prefix}http.response.body", "body": reply.body})


def _encoded(headers: list[tuple[str, str]]) -> list[tuple[bytes, bytes]]:
    return [(name.lower().encode(), value.encode()) for name, value in headers]
