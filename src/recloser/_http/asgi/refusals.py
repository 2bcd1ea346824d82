"""What the middleware sends in the app's place: a refusal or a fallback."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from ..._errors.errors import BreakerError
from ..options import AdapterOptions
from ..replies import Reply, fallback_headers, refusal
from .response_tracker import PRELUDES, App, ResponseTracker, Send

Fallback = Callable[[Any, BreakerError], App | Awaitable[App]]

TRY_AGAIN_LATER = 1013


async def refuse(
    options: AdapterOptions,
    raised: Exception,
    error: BreakerError,
    scope: Any,
    tracker: ResponseTracker,
) -> None:
    tracker.drop_held()
    if scope["type"] == "websocket":
        options.log_timeout(raised, error)
        return await _refuse_websocket(error, scope, tracker)
    accept = dict(scope.get("headers", ())).get(b"accept", b"").decode("latin-1")
    began = False

    async def send(message: Any) -> None:
        nonlocal began
        began = began or message["type"] not in PRELUDES
        if message["type"] == "http.response.start":
            headers = list(message.get("headers", ()))
            names = [name.decode("latin-1") for name, _ in headers]
            more = fallback_headers(error, message["status"], names)
            message = {**message, "headers": headers + _encoded(more)}
        await tracker.deliver(message)

    with options.fallback_or_refusal(raised, error, accept, lambda: began) as (fallback, reply):
        if fallback:
            app = fallback(scope, error)
            app = await app if inspect.isawaitable(app) else app
            await app(scope, tracker.receive_again, send)
            if not (began or tracker.client_left):
                raise RuntimeError("the fallback's app sent no response")
    if not began:
        await send_reply(reply.to(scope["method"]), tracker.deliver)


async def _refuse_websocket(error: BreakerError, scope: Any, tracker: ResponseTracker) -> None:
    if tracker.client_left:
        return
    if tracker.accepted or "websocket.http.response" not in (scope.get("extensions") or {}):
        await tracker.deliver({"type": "websocket.close", "code": TRY_AGAIN_LATER, "reason": ""})
    else:
        await send_reply(refusal(error), tracker.deliver, "websocket.")


async def send_reply(reply: Reply, send: Send, prefix: str = "") -> None:
    headers = _encoded(reply.headers)
    await send({"type": f"{prefix}http.response.start", "status": reply.status, "headers": headers})
    await send({"type": f"{prefix}http.response.body", "body": reply.body})


def _encoded(headers: list[tuple[str, str]]) -> list[tuple[bytes, bytes]]:
    return [(name.lower().encode(), value.encode()) for name, value in headers]
