"""Middleware for any WSGI app. Flask has its own extension, in `recloser.flask`."""

import contextvars
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import GeneratorType
from typing import Any, Unpack
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from ._core.deadlines import run_blocking
from ._core.errors import BreakerError
from ._core.gate import Gate
from ._core.link import Wait
from ._core.nesting import innermost
from ._core.permit import Permit
from ._core.verdicts import IGNORED, SUCCESS
from ._http.endpoint import Endpoint, Request
from ._http.policy import AdapterOptions, Policy, log_broken_fallback
from ._http.replies import Reply, breaker_error, refusal
from ._http.routes import responded
from ._registry.registry import Registry

__all__ = ["CircuitBreakerMiddleware"]

Fallback = Callable[[WSGIEnvironment, BreakerError], WSGIApplication]


class CircuitBreakerMiddleware:
    """Turns breaker errors into responses, guards routes, and serves the status route.

    Args:
        fallbacks: For a breaker's name, or `"*"` for the rest, a function of the environ and the
            error that gives the WSGI app to answer with.
        routes: For a path such as `"/reports/{id}"`, the breaker that its requests go through.
        status_path: Where the status is served. None turns it off.
        token: Turns the controls on. Left out, it is `RECLOSER_TOKEN`.
        private: Whether reading the status takes the token too.
    """

    def __init__(
        self,
        app: WSGIApplication,
        registry: Registry,
        *,
        fallbacks: Mapping[str, Fallback] | None = None,
        **options: Unpack[AdapterOptions],
    ) -> None:
        if _is_flask(app):
            raise TypeError(
                "Flask turns errors into 500s before WSGI middleware sees them; "
                "use the extension, recloser.flask.Recloser, instead"
            )
        self.app = app
        self._policy = Policy(registry, fallbacks, **options)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        policy, path = self._policy, path_of(environ)
        if policy.endpoint and policy.endpoint.owns(path):
            return serve_status(policy.endpoint, environ, start_response)
        exchange = _Exchange(environ, start_response)
        try:
            if policy.routes and (gate := policy.routes.match(path)):
                return exchange.guard(gate, self.app)
            return exchange.relay(self.app)
        except Exception as raised:
            if (error := breaker_error(raised)) is None or exchange.committed:
                raise
            if fallback := policy.take_fallback(error):
                answer = _Exchange(environ, start_response)
                try:
                    return answer.relay(fallback(environ, error))
                except Exception:
                    if answer.committed:
                        raise
                    log_broken_fallback(error)
            return _send_reply(refusal(error), start_response)


class _Exchange:
    """Keeps an app's status and headers back until its body begins.

    Servers disagree about a second `start_response`, so the real one is called once.
    """

    _head: tuple[str, list[tuple[str, str]]] | None = None
    _write: Callable[[bytes], object]
    committed = False
    _given_up = False

    def __init__(self, environ: WSGIEnvironment, start_response: StartResponse) -> None:
        self._environ, self._start_response = environ, start_response

    def relay(self, app: WSGIApplication) -> Iterable[bytes]:
        body = self._begin(app)
        self._commit(body)
        return body

    def guard(self, gate: Gate, app: WSGIApplication) -> Iterable[bytes]:
        """Run the app as one call through the gate. The call ends with the response's body."""
        permit = gate.admit()
        # A generator that began in the helper thread's context has to go on in it.
        context = contextvars.copy_context() if permit.settings.call_timeout else None
        try:
            body = run_blocking(permit, lambda: self._begin(app), discard=_close, context=context)
            status = self._commit(body)
        except BaseException as error:
            self._given_up = True
            permit.raised(error)
            raise
        responded(permit, int(status[:3]))
        wrapper = self._environ.get("wsgi.file_wrapper")
        is_file = hasattr(body, "filelike") or (
            isinstance(wrapper, type) and isinstance(body, wrapper)
        )
        if is_file or isinstance(body, list | tuple):
            permit.settle(SUCCESS)
            return body
        return GuardedBody(body, permit, context)

    def _begin(self, app: WSGIApplication) -> Iterable[bytes]:
        body = app(self._environ, self._capture)
        if self._head is not None and not isinstance(body, GeneratorType):
            return body
        try:
            chunks = iter(body)
            return _Resumed(itertools.chain(list(itertools.islice(chunks, 1)), chunks), body)
        except BaseException:
            _close(body)
            raise

    def _capture(
        self, status: str, headers: list[tuple[str, str]], exc_info: Any = None, /
    ) -> Callable[[bytes], object]:
        if self.committed and not self._given_up:
            return self._start_response(status, headers, exc_info)
        self._head = status, headers
        return self._write_now

    def _write_now(self, data: bytes) -> None:
        if self._given_up:
            raise ConnectionAbortedError("the request has timed out")
        self._commit(())
        self._write(data)

    def _commit(self, body: Iterable[bytes]) -> str:
        try:
            if self._head is None:
                raise RuntimeError("the WSGI app did not call start_response")
            if not self.committed:
                self._write, self.committed = self._start_response(*self._head), True
        except BaseException:
            _close(body)
            raise
        return self._head[0]


class _Resumed:
    """A body whose first chunk has been taken and put back."""

    def __init__(self, chunks: Iterator[bytes], body: Iterable[bytes]) -> None:
        self._chunks, self._body = chunks, body

    def __iter__(self) -> Iterator[bytes]:
        return self._chunks

    def close(self) -> None:
        _close(self._body)


class GuardedBody:
    """A streamed body that settles its route's permit. One that is left unfinished is ignored."""

    def __init__(
        self, body: Iterable[Any], permit: Permit, context: contextvars.Context | None = None
    ) -> None:
        self._body, self._permit, self._context = body, permit, context
        self._chunks: Iterator[bytes] | None = None

    def __iter__(self) -> Iterator[bytes]:
        return self

    def __next__(self) -> bytes:
        return self._context.run(self._pull) if self._context else self._pull()

    def _pull(self) -> bytes:
        token = innermost.set(self._permit)
        try:
            if self._chunks is None:
                self._chunks = iter(self._body)
            return next(self._chunks)
        except StopIteration:
            self._permit.settle(SUCCESS)
            raise
        except BaseException as error:
            self._permit.raised(error)
            raise
        finally:
            innermost.reset(token)

    def close(self) -> None:
        self._permit.settle(IGNORED)
        self._context.run(_close, self._body) if self._context else _close(self._body)

    def __del__(self) -> None:
        self._permit.settle(IGNORED)


def path_of(environ: WSGIEnvironment) -> str:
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
    conversation = endpoint.answer(request)
    try:
        need = next(conversation)
        while True:
            body = b""
            if isinstance(need, Wait):
                need.block()
            elif request.content_length.strip():
                body = environ["wsgi.input"].read(int(request.content_length))
            elif environ.get("wsgi.input_terminated"):  # or a read would wait for more, for ever
                body = environ["wsgi.input"].read(need)
            need = conversation.send(body)
    except StopIteration as stop:
        return _send_reply(stop.value, start_response)


def _send_reply(reply: Reply, start_response: StartResponse) -> Iterable[bytes]:
    start_response(reply.status_line, reply.headers)
    return [reply.body]


def _close(body: Iterable[bytes]) -> None:
    if close := getattr(body, "close", None):
        close()


def _is_flask(app: object) -> bool:
    """Whether this is a Flask app or its `wsgi_app`, even under such middleware as `ProxyFix`."""
    if (flask := sys.modules.get("flask")) is None:
        return False
    for _ in range(10):
        if isinstance(getattr(app, "__self__", app), flask.Flask):
            return True
        app = getattr(app, "app", None)
    return False
