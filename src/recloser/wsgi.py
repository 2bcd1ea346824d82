"""Middleware for any WSGI app. Flask has its own extension, in `recloser.flask`."""

import sys
from collections.abc import Iterable, Mapping
from typing import Unpack
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from ._errors.errors import breaker_error
from ._http.options import AdapterKeywords, AdapterOptions
from ._http.wsgi.guarded_route import GuardedRoute
from ._http.wsgi.refusals import Fallback, refuse
from ._http.wsgi.request import BlockingRequest
from ._http.wsgi.response_tracker import ResponseTracker
from ._registry.registry import Registry
from ._status.route import status_route
from ._status.wsgi import path_of, serve_status
from ._threads.serving import join_pool_early

__all__ = ["CircuitBreakerMiddleware"]


class CircuitBreakerMiddleware:
    """Turns breaker errors into responses, guards routes, and serves the status route.

    Args:
        fallbacks: For a breaker's name, or `"*"` for the rest, a function of the environ and the
            error that gives the WSGI app to answer with.
        routes: For a path such as `"/reports/{id}"`, the breaker that its requests go through.
        status_path: Where the status is served, or None. Left out, it is `RECLOSER_STATUS_PATH`.
        token: Turns the controls on. Left out, it is `RECLOSER_TOKEN`.
        private: Whether reading the status takes the token too. Left out, `RECLOSER_PRIVATE`.
    """

    def __init__(
        self,
        app: WSGIApplication,
        registry: Registry,
        *,
        fallbacks: Mapping[str, Fallback] | None = None,
        **keywords: Unpack[AdapterKeywords],
    ) -> None:
        if _is_flask(app):
            raise TypeError(
                "Flask turns errors into 500s before WSGI middleware sees them; "
                "use the extension, recloser.flask.Recloser, instead"
            )
        self.app = app
        self._options = AdapterOptions(registry, fallbacks, **keywords)
        self._status = status_route(self._options)
        join_pool_early()

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        options, path = self._options, path_of(environ)
        if self._status and self._status.owns(path):
            return serve_status(self._status, environ, start_response)
        if options.routes and (gate := options.routes.match(path)):
            tracker: ResponseTracker = GuardedRoute(environ, start_response, gate)
        else:
            tracker = ResponseTracker(environ, start_response)
        request = BlockingRequest(environ.get("REQUEST_METHOD", "GET"), path)
        try:
            return tracker.run(self.app)
        except Exception as raised:
            if (error := breaker_error(raised)) is None or tracker.committed:
                raise
            return refuse(options, raised, error, environ, start_response)
        finally:
            request.end()


def _is_flask(app: object) -> bool:
    """Whether this is a Flask app or its `wsgi_app`, even under such middleware as `ProxyFix`."""
    if (flask := sys.modules.get("flask")) is None:
        return False
    for _ in range(10):
        if isinstance(getattr(app, "__self__", app), flask.Flask):
            return True
        inner = (getattr(app, name, None) for name in ("app", "application", "__wrapped__"))
        app = next(filter(callable, inner), None)
    return False
