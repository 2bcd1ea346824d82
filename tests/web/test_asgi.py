"""The ASGI middleware, message by message."""

import asyncio
import contextvars
from contextlib import suppress

import anyio
import pytest
from asgiref.testing import ApplicationCommunicator
from asgiref.wsgi import WsgiToAsgi

from recloser import CircuitOpenError, Registry
from recloser.asgi import CircuitBreakerMiddleware
from tests.web.sites import PATIENCE, Page, as_asgi, as_wsgi, counts, trip
from tests.web.wire import Call, call_asgi, scope_of

pytestmark = pytest.mark.anyio
# asgiref runs on asyncio alone.
on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])

START = {"type": "http.response.start", "status": 200, "headers": []}
ERROR = START | {"status": 500}
MORE = {"type": "http.response.body", "body": b".", "more_body": True}
END = {"type": "http.response.body"}
HINT = {"type": "http.response.early_hint", "links": []}
ACCEPT = {"type": "websocket.accept"}
TEXT = {"type": "websocket.send", "text": "hello"}
CLOSE = {"type": "websocket.close", "code": 1000}
TRY_LATER = {"type": "websocket.close", "code": 1013, "reason": ""}
HTTP, SOCKET = scope_of(Call()), scope_of(Call(), "websocket")
DENIABLE = SOCKET | {"extensions": {"websocket.http.response": {}}}
ROUTES = {"/": "db"}


def script(*steps):
    """An app that sends each message, raises each error, and for `...` receives."""

    async def app(scope, receive, send):
        for step in steps:
            if isinstance(step, Exception):
                raise step
            await (receive() if step is ... else send(step))

    return app


async def converse(app, scope, *inputs):
    """All that the app sends, and the exception that it ends with."""
    talk = ApplicationCommunicator(app, dict(scope))
    for message in inputs:
        talk.input_queue.put_nowait(message)
    ending = []
    try:
        await talk.wait(PATIENCE)
    except Exception as error:
        ending = [error]
    return [talk.output_queue.get_nowait() for _ in range(talk.output_queue.qsize())] + ending


@on_asyncio
@pytest.mark.parametrize("routes", [None, ROUTES])
@pytest.mark.parametrize(
    ("scope", "messages"),
    [
        (HTTP, [HINT, START, MORE, END]),
        (HTTP, [START | {"trailers": True}, END, {"type": "http.response.trailers"}]),
        (HTTP, [START, {"type": "http.response.pathsend", "path": "/report.pdf"}]),
        (HTTP, [START, {"type": "http.response.zerocopysend", "file": None}]),
        (SOCKET, [ACCEPT, TEXT, CLOSE]),
        (SOCKET, [CLOSE]),
    ],
)
async def test_messages_pass_unchanged(registry, db, routes, scope, messages):
    app = CircuitBreakerMiddleware(script(*messages), registry, routes=routes)
    assert await converse(app, scope) == messages
    assert counts(registry) == ({"success": 1} if routes else {})


@on_asyncio
async def test_a_scope_of_an_unknown_kind_passes(registry):
    app = CircuitBreakerMiddleware(script({"type": "mqtt.publish"}), registry)
    assert await converse(app, {"type": "mqtt"}) == [{"type": "mqtt.publish"}]


@on_asyncio
async def test_lifespan_passes_and_its_end_sends_the_last_counts(tmp_path):
    ending, other = (Registry(f"sqlite:///{tmp_path}/breakers.db") for _ in range(2))
    ending.register("db").call(str)
    replies = [{"type": f"lifespan.{stage}.complete"} for stage in ("startup", "shutdown")]
    app = CircuitBreakerMiddleware(script(..., replies[0], ..., replies[1]), ending)
    events = [{"type": f"lifespan.{stage}"} for stage in ("startup", "shutdown")]
    try:
        assert await converse(app, {"type": "lifespan"}, *events) == replies
        other.register("db")
        with anyio.fail_after(PATIENCE):
            while (seen := counts(other)) == {}:
                await anyio.sleep(0.01)
        assert seen == {"success": 1}
    finally:
        other.close()


@on_asyncio
async def test_an_early_hint_does_not_stand_in_the_way_of_a_refusal(registry):
    app = CircuitBreakerMiddleware(script(HINT, CircuitOpenError("db")), registry)
    hint, start, _ = await converse(app, HTTP)
    assert (hint, start["status"]) == (HINT, 503)


@on_asyncio
async def test_an_early_hint_does_not_lift_the_deadline(registry, db):
    db.configure(call_timeout=0.02)
    app = CircuitBreakerMiddleware(script(HINT, ...), registry, routes=ROUTES)
    assert (await converse(app, HTTP))[1]["status"] == 504


@on_asyncio
@pytest.mark.parametrize(
    ("scope", "messages"), [(HTTP, [START]), (HTTP, [START, END]), (SOCKET, [ACCEPT, CLOSE])]
)
async def test_a_rejection_that_comes_too_late_propagates(registry, scope, messages):
    steps = [*messages, CircuitOpenError("db")]
    assert await converse(CircuitBreakerMiddleware(script(*steps), registry), scope) == steps


@on_asyncio
async def test_a_websocket_is_denied_with_503_where_the_server_can(registry, db):
    db.force_open(duration=5)
    app = CircuitBreakerMiddleware(script(ACCEPT), registry, routes=ROUTES, fallbacks={"*": print})
    start, body = await converse(app, DENIABLE)
    assert (start["type"], start["status"]) == ("websocket.http.response.start", 503)
    assert (b"retry-after", b"5") in start["headers"]
    assert (body["type"], b'"db"' in body["body"]) == ("websocket.http.response.body", True)


@on_asyncio
@pytest.mark.parametrize(("scope", "messages"), [(SOCKET, []), (DENIABLE, [ACCEPT, TEXT])])
async def test_a_websocket_is_otherwise_closed_with_1013(registry, scope, messages):
    app = CircuitBreakerMiddleware(script(*messages, CircuitOpenError("db")), registry)
    assert await converse(app, scope) == [*messages, TRY_LATER]


@on_asyncio
async def test_a_websocket_whose_client_has_left_is_sent_nothing(registry):
    app = CircuitBreakerMiddleware(script(ACCEPT, ..., CircuitOpenError("db")), registry)
    assert await converse(app, SOCKET, {"type": "websocket.disconnect"}) == [ACCEPT]


@on_asyncio
async def test_a_guarded_websocket_is_a_success_once_it_is_accepted(registry, db):
    db.configure(max_concurrency=1, call_timeout=60)
    app = CircuitBreakerMiddleware(script(ACCEPT, ...), registry, routes=ROUTES)
    talk = ApplicationCommunicator(app, dict(SOCKET))
    assert await talk.receive_output(PATIENCE) == ACCEPT
    assert counts(registry) == {"success": 1}
    assert await converse(app, SOCKET, {"type": "websocket.disconnect"}) == [ACCEPT]
    await talk.send_input({"type": "websocket.disconnect"})
    await talk.wait(PATIENCE)


@on_asyncio
async def test_a_websocket_at_the_status_path_is_the_apps(registry):
    app = CircuitBreakerMiddleware(script(ACCEPT), registry)
    assert await converse(app, SOCKET | {"path": "/_breakers"}) == [ACCEPT]


@on_asyncio
@pytest.mark.parametrize("then", [[], [OSError()], [ERROR, END], [START, END]])
async def test_whatever_follows_a_disconnect_is_ignored(registry, db, then):
    app = CircuitBreakerMiddleware(script(..., *then), registry, routes=ROUTES)
    assert await converse(app, HTTP, {"type": "http.disconnect"}) == then
    assert counts(registry) == {"ignored": 1}


async def test_an_app_that_says_nothing_is_a_failure(registry, db):
    await call_asgi(CircuitBreakerMiddleware(script(), registry, routes=ROUTES), Call())
    assert counts(registry) == {"failure": 1}


async def test_a_cancelled_probe_frees_its_slot(registry, db, clock):
    trip(db)
    clock.advance(30)
    app = CircuitBreakerMiddleware(script(..., ...), registry, routes=ROUTES)
    with anyio.CancelScope() as scope:
        scope.cancel()
        await call_asgi(app, Call())
    assert counts(registry) == {"failure": 2, "ignored": 1}
    assert db.call(int) == 0


@on_asyncio
async def test_an_app_that_swallows_its_cancellation_is_a_504(registry, db):
    async def stubborn(scope, receive, send):
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(PATIENCE)
        await as_asgi(Page())(scope, receive, send)

    db.configure(call_timeout=0.02)
    result = await call_asgi(CircuitBreakerMiddleware(stubborn, registry, routes=ROUTES), Call())
    assert (result.status, result.error, counts(registry)) == (504, None, {"failure": 1})


async def test_a_fallback_that_answers_for_a_stuck_app_is_waited_for(registry, db):
    began = anyio.Event()

    async def stuck(scope, receive, send):
        while not began.is_set():
            with suppress(asyncio.CancelledError), anyio.CancelScope(shield=True):
                await began.wait()

    async def spare(scope, receive, send):
        began.set()
        await anyio.wait_all_tasks_blocked()
        await script(START, MORE, error)(scope, receive, send)

    error = CircuitOpenError("search")
    db.configure(call_timeout=0.01)
    app = CircuitBreakerMiddleware(
        stuck, registry, routes=ROUTES, fallbacks={"db": lambda *_: spare}
    )
    result = await call_asgi(app, Call())
    assert (result.status, result.text, result.error) == (200, ".", error)


@on_asyncio
@pytest.mark.parametrize("steps", [[ERROR, END], [ERROR, END, KeyError()]])
async def test_a_500_that_follows_a_handled_rejection_is_still_sent(registry, search, steps):
    async def app(scope, receive, send):
        search(str, fallback=str)()
        await script(*steps)(scope, receive, send)

    assert await converse(CircuitBreakerMiddleware(app, registry), HTTP) == steps


@on_asyncio
async def test_a_long_500_is_not_kept_back(registry, search):
    async def app(scope, receive, send):
        search(str, fallback=str)()
        await script(ERROR, *[MORE] * 20, ...)(scope, receive, send)

    talk = ApplicationCommunicator(CircuitBreakerMiddleware(app, registry), dict(HTTP))
    assert [await talk.receive_output(PATIENCE) for _ in range(21)] == [ERROR, *[MORE] * 20]
    await talk.send_input({"type": "http.disconnect"})
    await talk.wait(PATIENCE)


async def test_a_fallback_may_be_async_and_gets_the_scope(registry, db):
    async def fallback(scope, error):
        return as_asgi(Page(scope["query_string"]))

    app = CircuitBreakerMiddleware(
        script(CircuitOpenError("db")), registry, fallbacks={"db": fallback}
    )
    assert (await call_asgi(app, Call("/?a=1"))).text == "a=1"


async def test_a_fallback_that_says_nothing_gives_way_to_the_503(registry, caplog):
    fallbacks = {"*": lambda scope, error: script()}
    app = CircuitBreakerMiddleware(script(CircuitOpenError("db")), registry, fallbacks=fallbacks)
    assert (await call_asgi(app, Call())).status == 503
    assert "sent no response" in caplog.text


@pytest.mark.parametrize(
    ("root", "path"),
    [("/api", "/api/"), ("/api", "/api"), ("/api", "/"), ("/api/", "/api//"), ("/", "/")],
)
async def test_root_path_is_taken_off_whether_or_not_the_server_puts_it_on(
    registry, db, root, path
):
    db.force_open()
    app = CircuitBreakerMiddleware(script(START, END), registry, routes=ROUTES)
    assert (await call_asgi(app, Call(), root_path=root, path=path)).status == 503
    status = await call_asgi(
        app, Call(), root_path=root, path=f"{path.removesuffix('/')}/_breakers"
    )
    assert status.json["status"] == "degraded"


async def test_one_middleware_inside_another_counts_a_request_once(registry, db, search):
    db.configure(max_concurrency=1)
    inner = CircuitBreakerMiddleware(script(START, END), registry, routes=ROUTES | {"/s": "search"})
    outer = CircuitBreakerMiddleware(inner, registry, routes={"/{rest:path}": "db"})
    assert [(await call_asgi(outer, Call(path))).status for path in ("/", "/s")] == [200, 503]
    assert counts(registry) == {"success": 1, "ignored": 1}


async def test_a_request_leaves_the_callers_context_as_it_was(registry, db):
    app = CircuitBreakerMiddleware(script(START, END), registry, routes=ROUTES)
    before = dict(contextvars.copy_context())
    await call_asgi(app, Call())
    await call_asgi(app, Call("/other"))
    assert dict(contextvars.copy_context()) == before


@on_asyncio
async def test_asgirefs_wsgi_bridge_runs_inside_without_a_warning(registry):
    result = await call_asgi(
        CircuitBreakerMiddleware(WsgiToAsgi(as_wsgi(Page())), registry), Call()
    )
    assert (result.text, result.error) == ("ok", None)


@pytest.mark.parametrize(
    ("length", "status"),
    [("many", 400), ("-1", 400), ("9" * 5000, 413)],
    ids=["text", "negative", "huge"],
)
async def test_an_order_with_an_odd_content_length_is_not_read(registry, db, length, status):
    call = Call("/_breakers/db", "POST", {"authorization": "Bearer t", "content-length": length})
    result = await call_asgi(CircuitBreakerMiddleware(script(), registry, token="t"), call)
    assert (result.status, call.was_read) == (status, False)
