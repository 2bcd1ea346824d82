"""One small app in each adapter's terms, so that a test is written once for them all."""

import threading
from collections.abc import Iterable
from contextlib import contextmanager
from http import HTTPStatus
from typing import NamedTuple

import anyio
import flask
from starlette.applications import Starlette
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

import recloser.asgi
import recloser.flask
import recloser.starlette
import recloser.wsgi
from tests.web.wire import Call, call_asgi, call_wsgi

PATIENCE = 20


class Page(NamedTuple):
    """What a view or a fallback gives. A body that is not bytes is streamed."""

    body: bytes | Iterable[bytes] = b"ok"
    status: int = 200
    headers: tuple = (("content-type", "text/plain"),)


class Pause:
    """Keeps requests waiting ahead of their view, as a slow dependency would."""

    def __init__(self):
        self.reached, self.over = threading.Event(), threading.Event()

    def block(self):
        self.reached.set()
        self.over.wait(PATIENCE)

    async def sleep(self):
        self.reached.set()
        with anyio.move_on_after(PATIENCE):
            while not self.over.is_set():
                await anyio.sleep(0.002)


class Site:
    """Every path leads to `view`, a function that gives a `Page`."""

    view = Page
    pause = None
    hides_errors = has_settings = reads_body_first = False
    mistake = (TypeError, ValueError)

    def __init__(self, registry, pool):
        self.registry, self._pool = registry, pool
        self.visits = 0

    def start(self, fallbacks=None, **options):
        """Build the app, as a server would. A fallback is a function from an error to a `Page`."""
        if isinstance(fallbacks, dict):
            fallbacks = {k: self.fallback(v) if callable(v) else v for k, v in fallbacks.items()}
        self.app = self.build(fallbacks=fallbacks, **options)

    def get(self, target="/", **details):
        return self.call(Call(target, **details))

    @contextmanager
    def paused_request(self, target):
        """A request that is inside the app for the whole block, and the future of its result."""
        pause = self.pause = Pause()
        future = self._pool.submit(self.get, target)
        try:
            assert pause.reached.wait(PATIENCE)
            self.pause = None
            yield future
        finally:
            pause.over.set()
            future.result(PATIENCE)

    def visit(self):
        self.visits += 1
        if self.pause:
            self.pause.block()
        return self.view()

    async def visit_async(self):
        self.visits += 1
        if self.pause:
            await self.pause.sleep()
        return self.view()

    def close(self):
        """Undo whatever `start` did to the process."""


class AsgiSite(Site):
    portal = None

    def build(self, **options):
        async def app(scope, receive, send):
            await as_asgi(await self.visit_async())(scope, receive, send)

        return recloser.asgi.CircuitBreakerMiddleware(app, self.registry, **options)

    def fallback(self, page_for):
        return lambda scope, error: as_asgi(page_for(error))

    def call(self, call):
        return self.portal.call(call_asgi, self.app, call)


class StarletteSite(AsgiSite):
    def build(self, **options):
        async def endpoint(request):
            return as_starlette(await self.visit_async())

        app = Starlette(routes=[Route("/{rest:path}", endpoint, methods=["GET", "POST"])])
        middleware = recloser.starlette.CircuitBreakerMiddleware
        app.add_middleware(middleware, registry=self.registry, **options)
        self.portal.call(start_up, app)
        return app

    def fallback(self, page_for):
        return lambda request, error: as_starlette(page_for(error))


class WsgiSite(Site):
    def build(self, **options):
        def app(environ, start_response):
            return as_wsgi(self.visit())(environ, start_response)

        return recloser.wsgi.CircuitBreakerMiddleware(app, self.registry, **options)

    def fallback(self, page_for):
        return lambda environ, error: as_wsgi(page_for(error))

    def call(self, call):
        return call_wsgi(self.app, call)


class FlaskSite(WsgiSite):
    hides_errors = True

    def build(self, **options):
        app = flask.Flask(__name__)
        app.testing = not self.hides_errors
        for rule in ("/", "/<path:rest>"):
            app.add_url_rule(rule, rule, lambda **_: tuple(self.visit()), methods=["GET", "POST"])
        recloser.flask.Recloser(self.registry, app=app, **options)
        return app

    def fallback(self, page_for):
        return lambda error: tuple(page_for(error))


class FlaskSiteInTesting(FlaskSite):
    hides_errors = False


def as_asgi(page):
    async def app(scope, receive, send):
        headers = [(name.encode(), value.encode()) for name, value in page.headers]
        await send({"type": "http.response.start", "status": page.status, "headers": headers})
        for chunk in [page.body] if isinstance(page.body, bytes) else page.body:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body"})

    return app


def as_starlette(page):
    if isinstance(page.body, bytes):
        return Response(page.body, page.status, dict(page.headers))
    return StreamingResponse(Chunks(page.body), page.status, dict(page.headers))


class Chunks:
    """Not an async generator, of which trio warns when Starlette leaves one unfinished."""

    def __init__(self, chunks):
        self._chunks = iter(chunks)

    def __aiter__(self):
        return self

    async def __anext__(self):
        if (chunk := next(self._chunks, None)) is None:
            raise StopAsyncIteration
        return chunk


def as_wsgi(page):
    def app(environ, start_response):
        start_response(f"{page.status} {HTTPStatus(page.status).phrase}", list(page.headers))
        return [page.body] if isinstance(page.body, bytes) else page.body

    return app


async def start_up(app):
    """Run the lifespan to its end, which is when Starlette builds its middleware."""
    events = iter(["lifespan.startup", "lifespan.shutdown"])

    async def receive():
        return {"type": next(events)}

    await app({"type": "lifespan", "state": {}}, receive, lambda _: anyio.sleep(0))


def raising(error):
    def fail(*_):
        raise error

    return fail


def counts(registry, name="db"):
    """A breaker's totals, without the zeros."""
    app = recloser.wsgi.CircuitBreakerMiddleware(as_wsgi(Page()), registry)
    calls = call_wsgi(app, Call("/_breakers")).json["breakers"][name]["calls"]
    return {outcome: count for outcome, count in calls.items() if count}


def trip(breaker):
    while breaker.state != "open":
        try:
            breaker.call(raising(ConnectionError("down")))
        except ConnectionError:
            continue
