"""Middleware for any ASGI app."""

import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any, Unpack

from ._core import event_loops
from ._core.errors import breaker_error
from ._core.nesting import innermost
from ._http.asgi.guarded_route import GuardedRoute
from ._http.asgi.refusals import Fallback, refuse
from ._http.asgi.response_tracker import (
    App,
    Receive,
    Relay,
    ResponseTracker,
    Send,
    mark_send_as_async,
)
from ._http.options import AdapterKeywords, AdapterOptions
from ._registry.registry import Registry
from ._status.asgi import serve_status
from ._status.route import status_route

__all__ = ["CircuitBreakerMiddleware"]


class CircuitBreakerMiddleware:
    """Turns breaker errors into responses, guards routes, and serves the status route.

    Args:
        fallbacks: For a breaker's name, or `"*"` for the rest, a function of the scope and the
            error that gives the ASGI app to answer with. It runs on the event loop.
        routes: For a path such as `"/reports/{id}"`, the breaker that its requests go through.
        status_path: Where the status is served, or None. Left out, it is `RECLOSER_STATUS_PATH`.
        token: Turns the controls on. Left out, it is `RECLOSER_TOKEN`.
        private: Whether snapshot the status takes the token too. Left out, `RECLOSER_PRIVATE`.
    """

    def __init__(
        self,
        app: App,
        registry: Registry,
        *,
        fallbacks: Mapping[str, Fallback] | None = None,
        **keywords: Unpack[AdapterKeywords],
    ) -> None:
        mark_send_as_async()
        self.app, self._falls_back = app, bool(fallbacks)
        self._mistake: Exception | None = None
        try:
            self._options = AdapterOptions(registry, fallbacks, **keywords)
            self._status = status_route(self._options)
        except (TypeError, ValueError) as mistake:
            # Starlette builds middleware inside the first call, where uvicorn takes an exception
            # for "no lifespan support" and starts anyway. So there it fails the lifespan instead.
            if not _is_starlette_building():
                raise
            self._mistake = mistake
        # A path that needs care has one of these in it, even under a `root_path`.
        clues = ("",) if self._mistake or self._has_mounts(app) else self._options.prefixes
        self._clue, *self._other_clues = clues or ("\0",)

    @staticmethod
    def _has_mounts(app: object) -> bool:
        """Whether an app inside may send a 500 for a breaker's error."""
        return True

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        # Most requests come this way, and each call of a function here costs them about 1%.
        if (
            scope["type"] != "http"
            or self._clue in scope["path"]
            or (self._other_clues and any(map(scope["path"].__contains__, self._other_clues)))
        ):
            return await self._call_with_care(scope, receive, send)
        app, relay = self.app, Relay()
        relay.collect, relay.deliver = receive, send
        try:
            # Only a fallback needs to know how much of the body has been read.
            await app(scope, relay.receive if self._falls_back else receive, relay.send)
        except Exception as raised:
            if (error := breaker_error(raised)) is None or relay.has_begun:
                raise
            await refuse(self._options, error, scope, relay)

    async def _call_with_care(self, scope: Any, receive: Any, send: Any) -> None:
        if self._mistake or scope["type"] not in ("http", "websocket"):
            return await self._pass_on(scope, receive, send)
        path, endpoint, routes = _path_of(scope), self._status, self._options.routes
        if endpoint and endpoint.owns(path) and scope["type"] == "http":
            return await serve_status(endpoint, path, scope, receive, send)
        tracker = ResponseTracker()
        tracker.collect, tracker.deliver = receive, send
        tracker.outer = innermost.get()
        token = innermost.set(tracker)
        try:
            if routes and (gate := routes.match(path)):
                await GuardedRoute(await gate.admit_async(), tracker).run(
                    self.app, scope, self._options
                )
            else:
                await self.app(scope, tracker.receive, tracker.send)
        except Exception as raised:
            if (error := breaker_error(raised)) is None or tracker.committed:
                await tracker.release()
                raise
            await refuse(self._options, error, scope, tracker)
        else:
            if tracker.held:
                await tracker.release()
        finally:
            tracker.outer = None  # a server may start its next request in this context's copy
            try:  # noqa: SIM105
                innermost.reset(token)
            except ValueError:  # a coroutine is being collected unfinished, somewhere else
                pass

    async def _pass_on(self, scope: Any, receive: Receive, send: Send) -> None:
        is_lifespan = scope["type"] == "lifespan"
        if self._mistake is not None:
            if is_lifespan:
                await receive()
                await send({"type": "lifespan.startup.failed", "message": str(self._mistake)})
            raise self._mistake.with_traceback(None)
        await self.app(scope, receive, self._share_until_shutdown(send) if is_lifespan else send)

    def _share_until_shutdown(self, send: Send) -> Send:
        registry = self._options.registry
        registry._membership.start()

        async def send_lifespan(message: Any) -> None:
            # uvicorn ends a worker by a signal, which skips the exit handlers.
            if message["type"].startswith("lifespan.shutdown"):
                await event_loops.in_thread(registry.close)
            await send(message)

        return send_lifespan


def _path_of(scope: Any) -> str:
    """The path within the app. Some servers put `root_path` in front of it, and some do not."""
    path: str = scope["path"]
    if root := scope.get("root_path"):
        for prefix in (root, root.rstrip("/")):
            if f"{path}/".startswith(f"{prefix}/"):
                return path[len(prefix) :]
    return path


def _is_starlette_building() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "build_middleware_stack":
        frame = frame.f_back
    return frame is not None
