"""Middleware for any ASGI app."""

import inspect
import sys
from collections.abc import Awaitable, Callable, Mapping
from types import FrameType
from typing import TYPE_CHECKING, Any, Unpack

from ._core import loops
from ._core.deadlines import Deadline
from ._core.errors import BreakerError
from ._core.gate import Gate
from ._core.link import Wait
from ._core.nesting import Enclosure, innermost
from ._core.permit import Permit
from ._core.verdicts import FAILURE, IGNORED, SUCCESS
from ._http.endpoint import Endpoint, Request
from ._http.policy import AdapterOptions, Policy, log_broken_fallback
from ._http.replies import Reply, breaker_error, refusal
from ._http.routes import responded
from ._registry.registry import Registry

if TYPE_CHECKING:
    from asgiref.typing import ASGIReceiveCallable, ASGISendCallable, ASGISendEvent, WWWScope

__all__ = ["CircuitBreakerMiddleware"]

# Frameworks type scopes and messages each in their own way, and none accepts another's.
App = Callable[[Any, Any, Any], Awaitable[None]]
Fallback = Callable[[Any, BreakerError], App | Awaitable[App]]

TRY_AGAIN_LATER = 1013
_STARTS = {"http.response.start", "websocket.http.response.start"}
_BODIES = {"http.response.body", "http.response.pathsend", "http.response.zerocopysend"}


class CircuitBreakerMiddleware:
    """Turns breaker errors into responses, guards routes, and serves the status route.

    Args:
        fallbacks: For a breaker's name, or `"*"` for the rest, a function of the scope and the
            error that gives the ASGI app to answer with. It runs on the event loop.
        routes: For a path such as `"/reports/{id}"`, the breaker that its requests go through.
        status_path: Where the status is served. None turns it off.
        token: Turns the controls on. Left out, it is `RECLOSER_TOKEN`.
        private: Whether reading the status takes the token too.
    """

    def __init__(
        self,
        app: App,
        registry: Registry,
        *,
        fallbacks: Mapping[str, Fallback] | None = None,
        **options: Unpack[AdapterOptions],
    ) -> None:
        self.app = app
        self._mistake: Exception | None = None
        try:
            self._policy = Policy(registry, fallbacks, **options)
        except (TypeError, ValueError) as mistake:
            # Starlette builds middleware inside the first call, where uvicorn takes an exception
            # for "no lifespan support" and starts anyway. So there it fails the lifespan instead.
            if not _is_starlette_building():
                raise
            self._mistake = mistake

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if self._mistake or scope["type"] not in ("http", "websocket"):
            return await self._pass_on(scope, receive, send)
        policy, path = self._policy, scope["path"]
        if (root := scope.get("root_path")) and f"{path}/".startswith(f"{root.rstrip('/')}/"):
            path = path[len(root.rstrip("/")) :]
        endpoint = policy.endpoint
        if endpoint and endpoint.path in path and endpoint.owns(path) and scope["type"] == "http":
            return await _serve_status(endpoint, path, scope, receive, send)
        exchange = _Exchange(send)
        innermost.set(exchange)
        try:
            if policy.routes and (gate := policy.routes.match(path)):
                await exchange.guard(gate, self.app, scope, receive)
            else:
                await self.app(scope, receive, exchange.send)
        except Exception as raised:
            if (error := breaker_error(raised)) is None or not exchange.can_refuse:
                await exchange.release()
                raise
            await self._refuse(error, exchange, scope, receive, send)
        else:
            if exchange.held:
                await exchange.release()
        finally:
            exchange.leave()
            exchange.done, exchange.outer = True, None

    async def _pass_on(self, scope: Any, receive: Any, send: Any) -> None:
        if self._mistake:
            if scope["type"] == "lifespan":
                await receive()
                await send({"type": "lifespan.startup.failed", "message": str(self._mistake)})
            raise self._mistake.with_traceback(None)
        registry = self._policy.registry

        async def send_lifespan(message: "ASGISendEvent") -> None:
            # uvicorn ends a worker by a signal, which skips the exit handlers.
            if message["type"].startswith("lifespan.shutdown"):
                await loops.in_thread(registry.close)
            await send(message)

        if scope["type"] == "lifespan":
            registry._sharer.start()
        await self.app(scope, receive, send_lifespan if scope["type"] == "lifespan" else send)

    async def _refuse(
        self,
        error: BreakerError,
        exchange: "_Exchange",
        scope: "WWWScope",
        receive: "ASGIReceiveCallable",
        send: "ASGISendCallable",
    ) -> None:
        if scope["type"] == "websocket":
            if exchange.sent or "websocket.http.response" not in (scope.get("extensions") or {}):
                return await send(
                    {"type": "websocket.close", "code": TRY_AGAIN_LATER, "reason": ""}
                )
            return await _send_reply(refusal(error), send, "websocket.")
        if fallback := self._policy.take_fallback(error):
            answer = _Exchange(send, holds=False)
            try:
                app = fallback(scope, error)
                app = await app if inspect.isawaitable(app) else app
                await app(scope, receive, answer.send)
                return
            except Exception:
                if answer.sent:
                    raise
                log_broken_fallback(error)
        await _send_reply(refusal(error), send)


class _Exchange(Enclosure):
    """What has gone to the client in one request.

    Attributes:
        sent: The type of the last message that went out.
        held: A 500 that is kept back. A mounted Starlette app sends one for any exception and
            then raises it again, and only then is it known whether a breaker was the cause.
    """

    sent: str | None = None
    held: "list[ASGISendEvent] | None" = None
    _permit: Permit | None = None
    _client_left = False

    def __init__(self, send: "ASGISendCallable", *, holds: bool = True) -> None:
        self._send, self._holds = send, holds
        self.outer = innermost.get()

    @property
    def can_refuse(self) -> bool:
        return self.sent in (None, "websocket.accept", "websocket.send")

    async def send(self, message: Any) -> None:
        if self.sent is None and (self.held or self._should_hold(message)):
            self.held = [*(self.held or ()), message]
            if message.get("more_body"):
                await self.release()
            return
        self.sent = message["type"]
        if self._permit is None or self._permit.done:
            return await self._send(message)
        await self._send_guarded(self._permit, message)

    def _should_hold(self, message: Any) -> bool:
        if message.get("status") != 500 or not self._holds:
            return False
        return self.saw_rejection or self.saw_timeout or bool(breaker_error(sys.exception()))

    async def release(self) -> None:
        held, self.held, self._holds = self.held, None, False
        for message in held or ():
            await self.send(message)

    async def guard(self, gate: Gate, app: App, scope: Any, receive: Any) -> None:
        """Run the app as one call through the gate. The call ends with the response's body."""

        async def receive_guarded() -> Any:
            message = await receive()
            self._client_left |= message["type"].endswith(".disconnect")
            return message

        permit = self._permit = await gate.admit_async()
        try:
            with Deadline(permit, permit.settings.call_timeout) as self._deadline:
                permit.enter()
                try:
                    await app(scope, receive_guarded, self.send)
                finally:
                    permit.leave()
            await self.release()
        except BaseException as error:
            if not self._client_left:
                permit.raised(error)
            raise
        else:
            if not (self.sent or self._client_left):
                permit.settle(FAILURE)  # the server answers 500 for an app that says nothing
        finally:
            permit.settle(IGNORED)

    async def _send_guarded(self, permit: Permit, message: Any) -> None:
        self._deadline.lift()
        if self._client_left:
            permit.settle(IGNORED)
        elif message["type"] in _STARTS:
            responded(permit, message["status"])
        try:
            await self._send(message)
        except OSError:
            permit.settle(IGNORED)
            raise
        is_last = message["type"] in _BODIES and not message.get("more_body")
        if is_last or message["type"].startswith("websocket."):
            permit.settle(SUCCESS)


async def _serve_status(endpoint: Endpoint, path: str, scope: Any, receive: Any, send: Any) -> None:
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
            body = b""
            if isinstance(need, Wait):
                await need.sleep()
            else:
                message: dict[str, Any] = {"more_body": True}
                while message.get("more_body") and len(body) < need:
                    message = await receive()
                    body += message.get("body", b"")
            need = conversation.send(body)
    except StopIteration as stop:
        reply = stop.value
    await _send_reply(reply, send)


async def _send_reply(reply: Reply, send: Any, prefix: str = "") -> None:
    headers = [(name.lower().encode(), value.encode()) for name, value in reply.headers]
    await send({"type": f"{prefix}http.response.start", "status": reply.status, "headers": headers})
    await send({"type": f"{prefix}http.response.body", "body": reply.body})


def _is_starlette_building() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "build_middleware_stack":
        frame = frame.f_back
    return frame is not None
