"""Every adapter: a timeout is logged with the app's own line, and a browser gets a page."""

import threading
import time

import anyio
import pytest
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import Response
from starlette.routing import Route

from recloser import BulkheadFullError, CallTimeoutError, CircuitOpenError, asgi
from recloser.starlette import CircuitBreakerMiddleware
from tests.core.scenes import chained, run_program
from tests.web.sites import PATIENCE, Page, Pause, raising
from tests.web.wire import Call, call_asgi, scope_of

BROWSER = "text/html,application/xhtml+xml,application/xml;q=0.9,image/avif,*/*;q=0.8"


@pytest.fixture
def over():
    yield (over := threading.Event())
    over.set()


def the_traceback(caplog):
    [record] = (each for each in caplog.records if each.levelname == "ERROR")
    assert record.name == "recloser.errors"
    return record.exc_text


@pytest.mark.parametrize("fallbacks", [None, {"db": lambda error: Page(status=504)}])
def test_a_timeout_in_a_view_is_logged_down_to_the_line_that_hung(
    site, db, over, caplog, fallbacks
):
    @db
    def query():
        over.wait(PATIENCE)

    def orders():
        query()

    db.configure(call_timeout=0.1)
    site.view = orders
    site.start(fallbacks=fallbacks)
    assert site.get().status == 504
    assert "in orders\n    query()" in the_traceback(caplog)
    assert "in query\n    over.wait(PATIENCE)" in the_traceback(caplog)


def test_a_timed_route_is_logged_down_to_the_line_that_hung(site, db, caplog):
    db.configure(call_timeout=PATIENCE)
    site.start(routes={"/": "db"})
    site.get()  # so that no import takes up the time
    db.configure(call_timeout=0.2)
    site.pause = Pause()
    assert site.get().status == 504
    site.pause.over.set()
    assert "self.pause." in the_traceback(caplog)


def test_repeats_are_counted_and_rejections_stay_quiet(site, db, caplog):
    site.start()
    for kind in [CallTimeoutError, CircuitOpenError, BulkheadFullError] * 4:
        site.view = raising(kind("db"))
        site.get()
    site.registry.close()
    first, rest = caplog.messages
    assert first.startswith("A request timed out at breaker 'db': CallTimeoutError at ")
    assert rest == f"{first} (3 more in the last minute)"


@pytest.mark.parametrize(
    "make",
    [
        lambda: chained(KeyError("theirs"), CallTimeoutError("db")),
        lambda: ExceptionGroup("theirs", [CircuitOpenError("db"), CallTimeoutError("db")]),
    ],
    ids=["wrapped", "beside a rejection"],
)
def test_a_timeout_inside_another_error_is_logged_with_it(site, caplog, make):
    site.view = raising(make())
    site.start()
    assert site.get().status in (503, 504)
    assert "theirs" in the_traceback(caplog)


def test_a_broken_fallback_floods_nothing(site, search, caplog):
    site.view = search(lambda: Page())
    site.start(fallbacks={"search": lambda error: {}["misspelt"]})
    assert [site.get().status for _ in range(3)] == [503] * 3
    assert "KeyError: 'misspelt'" in the_traceback(caplog)


def timed_app(registry, endpoint, layers=0):
    registry.register("db", call_timeout=0.2)
    ours = Middleware(CircuitBreakerMiddleware, registry=registry, routes={"/": "db"})
    theirs = Middleware(BaseHTTPMiddleware, dispatch=lambda request, go_on: go_on(request))
    return Starlette(routes=[Route("/", endpoint)], middleware=[ours, *[theirs] * layers])


@pytest.mark.parametrize(("backend", "layers"), [("asyncio", 0), ("asyncio", 2), ("trio", 0)])
def test_a_def_endpoint_is_found_on_its_thread(registry, over, caplog, backend, layers):
    def report(request):
        over.wait(PATIENCE)
        return Response()

    async def visit():
        async def end_the_hang():
            with anyio.move_on_after(PATIENCE):
                while not caplog.records:
                    await anyio.sleep(0.01)
            over.set()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(end_the_hang)
            return await call_asgi(timed_app(registry, report, layers), Call())

    assert anyio.run(visit, backend=backend).status == 504
    assert "in report\n    over.wait(PATIENCE)" in the_traceback(caplog)


def test_an_async_endpoint_is_found_behind_other_middleware(registry, caplog):
    async def report(request):
        await anyio.sleep(PATIENCE)

    assert anyio.run(call_asgi, timed_app(registry, report, 2), Call()).status == 504
    assert "in report\n    await anyio.sleep(PATIENCE)" in the_traceback(caplog)


def test_an_endpoint_that_blocks_the_loop_is_named(registry, caplog):
    async def report(request):
        time.sleep(0.21)
        return Response()

    assert anyio.run(call_asgi, timed_app(registry, report), Call()).status == 504
    assert f"The endpoint is {report.__qualname__}, at {__file__}" in the_traceback(caplog)


def test_a_websockets_timeout_is_logged(registry, caplog):
    async def chat(scope, receive, send):
        raise CallTimeoutError("db")

    app = asgi.CircuitBreakerMiddleware(chat, registry)
    anyio.run(app, scope_of(Call(), "websocket"), None, lambda _: anyio.sleep(0))
    assert "in chat" in the_traceback(caplog)


@pytest.mark.slow
def test_sentry_gets_one_event_for_each_sort_with_no_set_up():
    program = """
        import logging, threading, flask, sentry_sdk
        from sentry_sdk.integrations.logging import LoggingIntegration
        from recloser.flask import Recloser

        class Transport(sentry_sdk.transport.Transport):
            def capture_envelope(self, envelope):
                if event := envelope.get_event():
                    error = event["exception"]["values"][-1]
                    frames = error["stacktrace"]["frames"]
                    own = [each["function"] for each in frames if each["module"] == "__main__"]
                    print(error["type"], *own[-2:])

        def visit(**options):
            sentry_sdk.init("http://key@127.0.0.1/1", transport=Transport, **options)
            app = flask.Flask("shop")
            registry = Recloser(app=app).registry
            db = registry.register("db", call_timeout=0.1, failure_threshold=100)

            @db
            def query():
                threading.Event().wait(5)

            @db(fallback=str)
            def price():
                return {}["misspelt"]

            @app.get("/")
            def orders():
                return price() + query()

            assert [app.test_client().get("/").status_code for _ in range(2)] == [504] * 2

        logging.getLogger().addHandler(logging.NullHandler())
        visit()
        visit(integrations=[LoggingIntegration(event_level=logging.ERROR)])  # as in its version 2
    """
    events = run_program(program).splitlines()
    assert events == ["KeyError orders price", "CallTimeoutError orders query"] * 2


# Browsers


@pytest.mark.parametrize(
    ("error", "status", "wait", "words"),
    [
        (CircuitOpenError("<b>", 30), 503, "30", "Temporarily unavailable"),
        (BulkheadFullError("<b>"), 503, "1", "Temporarily unavailable"),
        (CallTimeoutError("<b>"), 504, None, "This took too long"),
    ],
)
def test_a_browser_gets_a_page(site, error, status, wait, words):
    site.view = raising(error)
    site.start()
    result = site.get(headers={"accept": BROWSER})
    assert (result.status, result.headers.get("retry-after")) == (status, wait)
    assert result.headers["content-type"] == "text/html; charset=utf-8"
    assert result.headers["cache-control"] == "no-store"
    assert (f"<h1>{words}</h1>" in result.text, "<b>" in result.text) == (True, False)


def test_other_clients_get_json(site, search):
    site.start(routes={"/": "search"})
    for accept in ["*/*", "application/json, text/html", "text/html;q=0.1, */*", "text/html;q=x"]:
        assert site.get(headers={"accept": accept}).json["breaker"] == "search"
    assert site.get(headers={"accept": BROWSER}).text.startswith("<!doctype html>")
