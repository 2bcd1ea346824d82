"""The Flask extension."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import cache
from typing import Any, TypeVar, Unpack
from weakref import WeakSet
from wsgiref.types import StartResponse, WSGIEnvironment

from ._breaker import Call
from ._calling.helper_thread import run_blocking
from ._errors.errors import BreakerError, breaker_error
from ._errors.outcomes import IGNORED, SUCCESS
from ._extras import needs
from ._http import app_settings, route_outcomes
from ._http.options import AdapterKeywords, AdapterOptions, as_dict
from ._http.replies import fallback_headers
from ._http.routes import Routes
from ._http.wsgi.environ import lend
from ._http.wsgi.guarded_route import GuardedBody
from ._http.wsgi.request import BlockingRequest
from ._registry.registry import Registry
from ._status.route import StatusRoute, status_route
from ._status.wsgi import path_of, serve_status
from ._threads.serving import join_pool_early
from .clients._app_settings import ADDRESS_KEYS, guard_addresses

with needs("flask"):
    from flask import Flask, Response, has_request_context, request
    from flask.typing import ResponseReturnValue
    from werkzeug.exceptions import ClientDisconnected
    from werkzeug.wrappers import Response as BaseResponse

__all__ = ["Recloser"]

Fallback = Callable[[BreakerError], ResponseReturnValue | Awaitable[ResponseReturnValue]]
F = TypeVar("F", bound=Fallback)

_CALL, _ERROR = "recloser.call", "recloser.error"


class Recloser:
    """Turns breaker errors into responses, guards routes, and serves the status route.

    An option that is left out is read from `app.config`, as `RECLOSER_` and its name in capitals.

    Args:
        registry: Left out, the extension makes its own.
        fallbacks: For a breaker's name, or `"*"` for the rest, a function of the error that
            gives whatever a view may return.
        routes: For a path such as `"/reports/<id>"`, the breaker that its requests go through.
        status_path: Where the status is served, or None. Left out, it is `RECLOSER_STATUS_PATH`.
        token: Turns the controls on. Left out, it is `RECLOSER_TOKEN`.
        private: Whether reading the status takes the token too. Left out, `RECLOSER_PRIVATE`.
    """

    def __init__(
        self,
        registry: Registry | None = None,
        *,
        app: Flask | None = None,
        fallbacks: Mapping[str, Fallback] | None = None,
        **keywords: Unpack[AdapterKeywords],
    ) -> None:
        if isinstance(registry, Flask):
            raise TypeError("the first argument is the registry; pass the app as Recloser(app=app)")
        self.registry = Registry() if registry is None else registry
        self._fallbacks, self._keywords = as_dict("fallbacks", fallbacks), keywords
        self._app_options: WeakSet[AdapterOptions] = WeakSet()
        if app is not None:
            self.init_app(app)

    def init_app(self, app: Flask) -> None:
        """Protect an app. The breakers that the fallbacks and routes name must exist by now."""
        if "recloser" in app.extensions:
            raise RuntimeError("this app has a Recloser already; give it one, once")
        keywords = app_settings.load(self.registry, app.config, *ADDRESS_KEYS)
        addresses, is_observing = (keywords.pop(key, None) for key in ADDRESS_KEYS)
        for option, given in self._keywords.items():
            if given is not None or option == "status_path":  # For `status_path`, None means off.
                keywords[option] = given
        fallbacks = as_dict("RECLOSER_FALLBACKS", keywords.pop("fallbacks", None)) | self._fallbacks
        options = AdapterOptions(self.registry, fallbacks, False, **keywords)
        guard_addresses(self.registry, addresses, is_observing)
        self._app_options.add(options)
        app.extensions["recloser"] = self
        report_unmatched = _at_first_request(app, self.registry._report_unmatched_overrides)
        _answer_errors(app, options)
        if options.routes:
            _guard_routes(app, options.routes)
        _wrap_requests(app, status_route(options), report_unmatched)
        join_pool_early()

    def fallback(self, name: str) -> Callable[[F], F]:
        """Decorate the function that answers for this breaker, or with `"*"` for the rest."""
        if not isinstance(name, str):
            raise TypeError('fallback takes a breaker\'s name, as in @breakers.fallback("search")')

        def register(fallback: F) -> F:
            for options in self._app_options:
                options.add_fallback(name, fallback)
            self._fallbacks[name] = fallback
            return fallback

        return register


def _at_first_request(app: Flask, action: Callable[[], None]) -> Callable[[], None]:
    """Do something once the app is fully set up, with a hook that then takes itself out."""
    hooks = app.before_request_funcs

    @cache
    def once() -> None:
        # Make a new list, because Flask is iterating over the old one.
        hooks[None] = [hook for hook in hooks[None] if hook is not once]
        action()

    hooks.setdefault(None, []).insert(0, once)
    return once


def _answer_errors(app: Flask, options: AdapterOptions) -> None:
    """Step in ahead of the handlers, since a blueprint's catch-all would beat one of ours."""
    handle, handle_last = app.handle_user_exception, app.handle_exception

    def handle_user_exception(raised: Exception) -> Any:
        if (error := breaker_error(raised)) is None or _handles_wrapper(app, raised):
            return handle(raised)
        if handler := _handler_for(app, error, lambda kind: issubclass(kind, BreakerError)):
            return app.ensure_sync(handler)(error)
        return _refuse(app, options, raised, error)

    def handle_exception(raised: Exception) -> Response:
        """Handle errors that skip the handlers: from the session, `after_request`, or a handler."""
        if (error := breaker_error(raised)) is None:
            return handle_last(raised)
        return app.finalize_request(_refuse(app, options, raised, error), from_error_handler=True)

    app.handle_user_exception = handle_user_exception  # type: ignore[method-assign,assignment]
    app.handle_exception = handle_exception  # type: ignore[method-assign,assignment]


def _refuse(
    app: Flask, options: AdapterOptions, raised: Exception, error: BreakerError
) -> Response:
    accept = request.headers.get("Accept", "")
    with options.fallback_or_refusal(raised, error, accept) as (fallback, reply):
        if fallback:
            response = app.make_response(app.ensure_sync(fallback)(error))
            names = response.headers.keys()
            response.headers.extend(fallback_headers(error, response.status_code, names))
            return response
    return app.response_class(reply.body, reply.status, reply.headers)


def _handles_wrapper(app: Flask, raised: Exception) -> bool:
    """Whether this was raised `from` a breaker's error, and has a handler that is no catch-all."""
    if isinstance(raised, BreakerError | ExceptionGroup):
        return False
    return _handler_for(app, raised, lambda kind: kind is not Exception) is not None


def _handler_for(
    app: Flask, error: Exception, wanted: Callable[[type], bool]
) -> Callable[..., Any] | None:
    """The app's handler for one of the error's classes that is wanted, found in Flask's order."""
    for blueprint in (*request.blueprints, None):
        handlers = app.error_handler_spec[blueprint][None]
        for kind in type(error).__mro__:
            if kind in handlers and wanted(kind):
                return handlers[kind]
    return None


def _guard_routes(app: Flask, routes: Routes) -> None:
    """Admit around the view, and judge the response that the handlers make of it."""
    dispatch, dispatch_fully = app.dispatch_request, app.full_dispatch_request

    def dispatch_request() -> ResponseReturnValue:
        current = request._get_current_object()  # type: ignore[attr-defined]
        if (gate := routes.match(current.path)) is None:
            return dispatch()
        call = current.environ[_CALL] = gate.admit(route_outcomes.OPERATION)
        if call.settings.call_timeout is not None:
            lend(current.environ)
        try:
            return run_blocking(gate, call, dispatch, discard=_close_unsent)
        except ClientDisconnected:
            call.settle(IGNORED)
            raise
        except Exception as error:
            if breaker_error(error):
                # Settle now, so that a fallback's time does not count as the call's.
                call.raised(error)
            current.environ[_ERROR] = error
            raise

    def full_dispatch_request() -> Response:
        environ = request._get_current_object().environ  # type: ignore[attr-defined]
        try:
            response = dispatch_fully()
        except BaseException as error:
            if call := environ.get(_CALL):
                call.raised(error)
            raise
        finally:
            call, handled = environ.pop(_CALL, None), environ.pop(_ERROR, None)
        if call is not None:
            _judge(call, response, handled)
        return response

    app.dispatch_request = dispatch_request  # type: ignore[method-assign]
    app.full_dispatch_request = full_dispatch_request  # type: ignore[method-assign]


def _close_unsent(returned: ResponseReturnValue) -> None:
    """Close what a view returns after its timeout, which may hold a file."""
    response = returned[0] if isinstance(returned, tuple) else returned
    if isinstance(response, BaseResponse):
        response.close()


def _judge(call: Call, response: Response, handled: Exception | None) -> None:
    route_outcomes.responded(call, response.status_code, handled)
    if response.is_streamed and not response.direct_passthrough and not call.done:
        response.response = GuardedBody(response.response, call, response.content_type or "")
    else:
        call.settle(SUCCESS)


class _FlaskRequest(BlockingRequest):
    @staticmethod
    def pattern_of(source: Any) -> str | None:
        if not has_request_context():
            return None
        # Reading an attribute through Flask's proxy would add a tenth to a request's first call.
        rule = request._get_current_object().url_rule  # type: ignore[attr-defined]
        pattern: str | None = None if rule is None else rule.rule
        return pattern


def _wrap_requests(app: Flask, route: StatusRoute | None, before: Callable[[], None]) -> None:
    """Mark each request, and serve the status ahead of Flask's sessions, logins and CSRF checks."""
    wsgi_app = app.wsgi_app

    def wrapped(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        path = path_of(environ)
        if route and route.owns(path):
            before()
            return serve_status(route, environ, start_response)
        serving = _FlaskRequest(environ.get("REQUEST_METHOD", "GET"), path)
        try:
            return wsgi_app(environ, start_response)
        finally:
            serving.end()

    wrapped.app = app  # type: ignore[attr-defined]
    app.wsgi_app = wrapped  # type: ignore[method-assign]
