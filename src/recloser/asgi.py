"""Middleware for any ASGI app."""

import sys
from collections.abc import Mapping
from traceback import walk_stack
from typing import Any, Unpack

from ._errors.errors import breaker_error
from ._http.asgi.guarded_route import GuardedRoute
from ._http.asgi.refusals import Fallback, refuse
from ._http.asgi.response_tracker import App, Receive, ResponseTracker, Send, mark_send_as_async
from ._http.options import AdapterKeywords, AdapterOptions
from ._registry.registry import Registry
from ._runtime import event_loops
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
        private: Whether reading the status takes the token too. Left out, `RECLOSER_PRIVATE`.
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
        self.app = app
        self._mistake: Exception | None = None
        self._is_serving = False
        try:
            self._options = AdapterOptions(registry, fallbacks, **keywords)
            self._status = status_route(self._options)
        except (TypeError, ValueError) as mistake:
            # Starlette builds middleware inside the first call, where uvicorn takes an exception
            # for "no lifespan support" and starts anyway. So there it fails the lifespan instead.
            if not _is_starlette_building():
                raise
            self._mistake = mistake

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if (kind := scope["type"]) not in ("http", "websocket") or not self._is_serving:
            if self._mistake or kind not in ("http", "websocket"):
                return await self._pass_on(scope, receive, send)
            ResponseTracker.follow_loop()
            self._is_serving = True
        path = _path_within(scope) if scope.get("root_path") else scope["path"]
        options, status = self._options, self._status
        if status and status.path in path and status.owns(path) and kind == "http":
            return await serve_status(status, path, scope, receive, send)
        tracker = ResponseTracker(scope, receive, send)
        try:
            if options.routes and (gate := options.routes.match(path)):
                route = await GuardedRoute.admit(gate, tracker)
                await route.run(self.app, scope, options)
            else:
                await self.app(scope, tracker.receive, tracker.send)
            if tracker.held is not None:
                await tracker.release()
        except Exception as raised:
            if (error := breaker_error(raised)) is None or tracker.committed:
                await tracker.release()
                raise
            await refuse(options, raised, error, scope, tracker)
        finally:
            if tracker.held is not None:
                tracker.drop_held()
            tracker.end()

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
        registry._start_sharing()

        async def send_lifespan(message: Any) -> None:
            # uvicorn ends a worker by a signal, which skips the exit handlers.
            if message["type"].startswith("lifespan.shutdown"):
                await event_loops.in_thread(registry.close)
            await send(message)

        return send_lifespan


def _path_within(scope: Any) -> str:
    """The path within the app. Some servers put `root_path` in front of it, and some do not."""
    path: str = scope["path"]
    for prefix in (scope["root_path"], scope["root_path"].rstrip("/")):
        if f"{path}/".startswith(f"{prefix}/"):
            return path[len(prefix) :]
    return path


def _is_starlette_building() -> bool:
    frames = walk_stack(sys._getframe())
    return any(frame.f_code.co_name == "build_middleware_stack" for frame, _line in frames)
