"""The WSGI middleware, with each way that an app may answer."""

import contextvars
import io
import queue
import sys
import threading
from functools import wraps
from wsgiref.util import FileWrapper

import flask
import pytest
import webtest
from werkzeug.middleware.proxy_fix import ProxyFix

from recloser import CallTimeoutError, CircuitOpenError
from recloser.flask import Recloser
from recloser.wsgi import CircuitBreakerMiddleware
from tests.web.sites import PATIENCE, Page, as_wsgi, counts, raising, trip
from tests.web.wire import Call, call_wsgi, environ_of

OK = "200 OK", [("Content-Type", "text/plain")]
BROKEN = "500 Internal Server Error", OK[1]
ROUTES = {"/": "db"}


@pytest.fixture(params=["unguarded", "guarded", "timed"])
def wrap(request, registry, db):
    db.configure(call_timeout=60 if request.param == "timed" else None)
    routes = None if request.param == "unguarded" else ROUTES
    return lambda app: CircuitBreakerMiddleware(app, registry, routes=routes)


class Body:
    """An iterable that starts its response only when it is iterated."""

    closed = 0

    def __init__(self, start_response, chunk):
        self._start_response, self._chunk = start_response, chunk

    def __iter__(self):
        self._start_response(*OK)
        yield self._chunk()

    def close(self):
        self.closed += 1


def test_a_rejection_after_start_response_but_before_the_body_is_a_503(wrap, search):
    def eager(environ, start_response):
        start_response(*OK)
        return [search.call(bytes)]

    def lazy(environ, start_response):
        start_response(*OK)
        yield search.call(bytes)

    assert [call_wsgi(wrap(app), Call()).status for app in (eager, lazy)] == [503, 503]


@pytest.mark.parametrize(
    ("chunk", "status"),
    [(lambda: b"ok", 200), (raising(CircuitOpenError("db")), 503), (raising(KeyError()), None)],
)
def test_a_body_is_closed_once_however_it_ends(wrap, chunk, status):
    bodies = []
    app = wrap(lambda environ, start: bodies.append(Body(start, chunk)) or bodies[0])
    assert (call_wsgi(app, Call()).status, bodies[0].closed) == (status, 1)


def test_a_generator_with_no_chunks_is_an_empty_body(wrap):
    result = call_wsgi(wrap(as_wsgi(Page(chunk for chunk in ()))), Call())
    assert (result.status, result.text, result.error) == (200, "", None)


def test_write_passes_and_commits_the_response(wrap, search):
    def app(environ, start_response):
        start_response(*OK)(b"written ")
        return [search.call(bytes) if environ["QUERY_STRING"] else b"returned"]

    assert call_wsgi(wrap(app), Call()).text == "written returned"
    result = call_wsgi(wrap(app), Call("/?rejected"))
    assert (result.status, result.text, type(result.error)) == (200, "written ", CircuitOpenError)


@pytest.mark.parametrize("begun", [False, True])
def test_an_app_may_change_its_mind_until_the_body_begins(wrap, begun):
    def app(environ, start_response):
        start_response(*OK)
        if begun:
            yield b"begun"
        try:
            raise KeyError
        except KeyError:
            start_response(*BROKEN, exc_info=sys.exc_info())
        yield b"sorry"

    result = call_wsgi(wrap(app), Call())
    expected = (200, "begun", KeyError) if begun else (500, "sorry", type(None))
    assert (result.status, result.text, type(result.error)) == expected


def test_an_app_that_never_starts_its_response_is_an_error(wrap):
    assert "did not call start_response" in str(call_wsgi(wrap(lambda *_: []), Call()).error)


@pytest.mark.parametrize("body", [[b"ok"], FileWrapper(io.BytesIO()), io.BytesIO()])
def test_the_server_gets_the_very_list_or_file(wrap, body):
    environ = environ_of(Call()) | {"wsgi.file_wrapper": FileWrapper}
    assert wrap(as_wsgi(Page(body)))(environ, lambda *_: None) is body


def test_a_generator_keeps_its_context_from_first_chunk_to_last(wrap):
    variable = contextvars.ContextVar("variable")

    def app(environ, start_response):
        token = variable.set(b"b")
        start_response(*OK)
        yield b"a"
        yield variable.get()
        variable.reset(token)

    result = call_wsgi(wrap(app), Call())
    assert (result.text, result.error) == ("ab", None)


def test_an_app_that_ends_after_its_timeout_is_closed_and_cannot_write(registry, db):
    answered, closed, refused = threading.Event(), threading.Event(), []

    class Late(list):
        close = closed.set

    def app(environ, start_response):
        answered.wait(PATIENCE)
        try:
            start_response(*OK)(b"late")
        except ConnectionError as error:
            refused.append(error)
        return Late()

    db.configure(call_timeout=0.02)
    result = call_wsgi(CircuitBreakerMiddleware(app, registry, routes=ROUTES), Call())
    answered.set()
    assert closed.wait(PATIENCE)
    assert (result.status, "late" in result.text, len(refused)) == (504, False, 1)


def test_a_timeout_after_write_propagates(registry, db):
    answered = threading.Event()

    def app(environ, start_response):
        start_response(*OK)(b"begun")
        answered.wait(PATIENCE)
        return []

    db.configure(call_timeout=0.5)
    result = call_wsgi(CircuitBreakerMiddleware(app, registry, routes=ROUTES), Call())
    answered.set()
    assert (result.text, type(result.error)) == ("begun", CallTimeoutError)


def test_a_client_that_leaves_during_write_is_ignored(registry, db):
    app = CircuitBreakerMiddleware(lambda _, start: start(*OK)(b"."), registry, routes=ROUTES)
    with pytest.raises(BrokenPipeError):
        app(environ_of(Call()), lambda *_: raising(BrokenPipeError))
    assert counts(registry) == {"ignored": 1}


def test_a_body_that_the_server_drops_frees_the_probes_slot(registry, db, clock):
    trip(db)
    clock.advance(30)
    app = CircuitBreakerMiddleware(as_wsgi(Page(iter([b"."]))), registry, routes=ROUTES)
    app(environ_of(Call()), lambda *_: None)
    assert call_wsgi(app, Call()).status == 200


def test_an_order_with_no_length_and_no_end_is_not_waited_for(registry, db):
    app = CircuitBreakerMiddleware(as_wsgi(Page()), registry, token="t")
    call = Call("/_breakers/db", "POST", {"authorization": "Bearer t"}, b"{}", chunked=True)
    result = call_wsgi(app, call, **{"wsgi.input_terminated": False})
    assert (result.status, call.was_read) == (400, False)


def test_webtest_can_open_a_breaker_and_get_its_fallback(registry, db):
    fallbacks = {"db": lambda environ, error: as_wsgi(Page(environ["PATH_INFO"].encode()))}
    app = CircuitBreakerMiddleware(db(as_wsgi(Page())), registry, fallbacks=fallbacks, token="t")
    client = webtest.TestApp(app)
    client.post_json("/_breakers/db", {"action": "open"}, headers={"Authorization": "Bearer t"})
    assert client.get("/reports").text == "/reports"


@pytest.mark.parametrize(
    "inner",
    [
        lambda app: app,
        lambda app: app.wsgi_app,
        lambda app: ProxyFix(app.wsgi_app),
        lambda app: wraps(app.wsgi_app)(lambda *_: []),
        lambda app: Recloser(app=app) and app.wsgi_app,
    ],
)
def test_around_flask_it_refuses_and_names_the_extension(registry, inner):
    with pytest.raises(TypeError, match=r"recloser\.flask\.Recloser"):
        CircuitBreakerMiddleware(inner(flask.Flask(__name__)), registry)


def test_the_registry_must_be_one(db):
    with pytest.raises(TypeError, match=r"registry takes a recloser\.Registry"):
        CircuitBreakerMiddleware(as_wsgi(Page()), db)


def test_an_app_that_has_timed_out_cannot_read_the_next_request(registry):
    registry.register("dep", call_timeout=0.2)
    answered, seen = threading.Event(), queue.SimpleQueue()

    def app(environ, start_response):
        seen.put(environ["wsgi.input"].read(4))
        answered.wait(30)
        try:
            seen.put(environ["wsgi.input"].read())
        except OSError as error:
            seen.put(type(error))
        start_response("200 OK", [])
        return []

    environ = {"PATH_INFO": "/", "REQUEST_METHOD": "POST", "wsgi.input": io.BytesIO(b"bodyGET /")}
    CircuitBreakerMiddleware(app, registry, routes={"/": "dep"})(environ, lambda *_: None)
    answered.set()
    assert [seen.get(timeout=30) for _ in range(2)] == [b"body", ConnectionAbortedError]
