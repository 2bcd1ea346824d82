"""The middleware among the parts of Starlette and FastAPI."""

import threading
from contextlib import suppress
from typing import Annotated

import anyio
import pytest
from fastapi import Depends, FastAPI, HTTPException
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import FileResponse, PlainTextResponse, Response, StreamingResponse
from starlette.routing import Mount, Route, WebSocketRoute
from starlette.testclient import TestClient, WebSocketDenialResponse
from starlette.websockets import WebSocketDisconnect

from recloser import BulkheadFullError, CircuitOpenError
from recloser.starlette import CircuitBreakerMiddleware
from tests.versions import is_before
from tests.web.sites import PATIENCE, Chunks, counts
from tests.web.wire import Call, Result, call_asgi

pytestmark = pytest.mark.anyio

EVERYTHING = {"/{rest:path}": "db"}
RELAY = Middleware(BaseHTTPMiddleware, dispatch=lambda request, call_next: call_next(request))
INSIDE = {"alone": [], "relayed": [RELAY], "zipped": [Middleware(GZipMiddleware), RELAY, RELAY]}


@pytest.fixture(params=INSIDE)
def inside(request):
    """Other middleware between ours and the routes."""
    return INSIDE[request.param]


@pytest.fixture
def make(registry):
    def make(target, inside=(), handlers=None, **options):
        if not isinstance(target, Mount | WebSocketRoute):
            target = Route("/", target, methods=["GET", "POST"])
        middleware = [Middleware(CircuitBreakerMiddleware, registry=registry, **options), *inside]
        return Starlette(routes=[target], middleware=middleware, exception_handlers=handlers)

    return make


def mounted(endpoint, kind=Starlette, **options):
    return Mount("/", kind(routes=[Route("/", endpoint)], **options))


async def get(app, target="/", **details):
    with anyio.fail_after(PATIENCE):
        return await call_asgi(app, Call(target, **details))


async def hello(request):
    return PlainTextResponse("hello")


async def broken(request):
    raise KeyError


async def hang(request):
    await anyio.sleep_forever()


@pytest.mark.parametrize("kind", [Starlette, FastAPI])
@pytest.mark.parametrize("debug", [False, True])
async def test_a_rejection_in_a_mounted_app_is_a_503(make, search, inside, kind, debug):
    result = await get(make(mounted(search(hello), kind, debug=debug), inside))
    assert (result.status, result.json["breaker"], result.error) == (503, "search", None)


async def test_a_rejection_in_a_mounted_sync_endpoint_gets_the_fallback(make, search, inside):
    fallbacks = {"search": lambda request, error: PlainTextResponse(request.url.path)}
    result = await get(make(mounted(search(lambda _: None)), inside, fallbacks=fallbacks))
    assert (result.status, result.text) == (200, "/")


async def test_a_timeout_in_a_mounted_app_is_a_504(make, db, inside):
    db.configure(call_timeout=0.01)
    assert (await get(make(mounted(db(hang)), inside))).status == 504


async def test_a_guarded_mount_ignores_another_breakers_rejection(
    make, registry, db, search, inside
):
    assert (await get(make(mounted(search(hello)), inside, routes=EVERYTHING))).status == 503
    assert counts(registry) == {"ignored": 1}


async def test_a_mounted_apps_real_500_passes(make, registry, db, inside):
    result = await get(make(mounted(broken), inside, routes=EVERYTHING))
    assert (result.status, type(result.error), counts(registry)) == (500, KeyError, {"failure": 1})


async def test_ignore_holds_in_a_mounted_app(make, registry, db):
    db.configure(ignore=KeyError)
    await get(make(mounted(broken), routes=EVERYTHING))
    assert counts(registry) == {"ignored": 1}


async def test_it_may_be_wrapped_around_the_whole_app(registry, search, inside):
    app = Starlette(routes=[Route("/", search(hello))], middleware=inside)
    result = await get(CircuitBreakerMiddleware(app, registry))
    assert (result.status, result.error) == (503, None)


@pytest.mark.parametrize("status", [200, 500])
async def test_a_response_does_not_wait_for_its_background_task(
    make, registry, db, clock, inside, status
):
    order = []

    async def chore():
        # This BaseHTTPMiddleware starts the task with the last chunk still on its way out to us.
        if inside and is_before("starlette", "1.7"):
            await anyio.wait_all_tasks_blocked()
        order.append(counts(registry))
        clock.advance(10)

    async def endpoint(request):
        return Response(status_code=status, background=BackgroundTask(chore))

    db.configure(slow_call=1)
    result = await get(make(mounted(endpoint), inside, routes=EVERYTHING))
    assert (result.status, result.error) == (status, None)
    assert order == [counts(registry)] == [{"success" if status == 200 else "failure": 1}]


async def test_a_background_task_outlasts_the_routes_timeout(make, registry, db):
    async def endpoint(request):
        return Response(background=BackgroundTask(anyio.sleep, 0.55))

    db.configure(call_timeout=0.5)
    result = await get(make(endpoint, routes=EVERYTHING))
    assert (result.status, result.error, counts(registry)) == (200, None, {"success": 1})


async def test_a_rejection_in_a_background_task_propagates(make, registry, db, search, inside):
    async def endpoint(request):
        return PlainTextResponse("sent", background=BackgroundTask(search(str)))

    result = await get(make(endpoint, inside, routes=EVERYTHING))
    assert (result.text, type(result.error)) == ("sent", CircuitOpenError)
    assert counts(registry) == {"success": 1}


@pytest.mark.parametrize("mixed", [False, True])
async def test_a_task_group_is_a_503_only_if_every_error_is_a_breakers(make, search, inside, mixed):
    async def endpoint(request):
        async with anyio.create_task_group() as group:
            group.start_soon(search(hello), request)
            group.start_soon(broken if mixed else search(hello), request)

    result = await get(make(endpoint, inside))
    expected = (500, ExceptionGroup) if mixed else (503, type(None))
    assert (result.status, type(result.error)) == expected


async def test_a_hung_route_is_cancelled_through_other_middleware(make, registry, db, inside):
    db.configure(call_timeout=0.02)
    result = await get(make(hang, inside, routes=EVERYTHING))
    assert (result.status, result.error, counts(registry)) == (504, None, {"failure": 1})


@pytest.mark.parametrize("fallback", [False, True])
@pytest.mark.slow
async def test_a_hung_sync_endpoint_is_answered_for_and_keeps_its_place_until_it_ends(
    make, registry, db, inside, fallback, anyio_backend
):
    # This anyio lets go of the thread at asyncio's own cancellation, though not at a relay's.
    loses_its_place = anyio_backend == "asyncio" and not inside and is_before("anyio", "4.17")
    freed, result = threading.Event(), Result()

    def endpoint(request):
        freed.wait(PATIENCE)
        return PlainTextResponse("late")

    db.configure(call_timeout=0.3, max_concurrency=1)
    fallbacks = {"db": lambda request, error: PlainTextResponse("spare")} if fallback else None
    app = make(endpoint, inside, routes=EVERYTHING, fallbacks=fallbacks)
    async with anyio.create_task_group() as group:
        group.start_soon(call_asgi, app, Call(), result)
        with anyio.fail_after(PATIENCE / 2):
            while not result.chunks:
                await anyio.sleep(0.01)
        assert counts(registry) == {"failure": 1}
        if loses_its_place:
            assert db.call(str) == ""
        else:
            with pytest.raises(BulkheadFullError):
                db.call(str)
        freed.set()
    assert (result.status, result.error) == (200 if fallback else 504, None)
    assert "late" not in result.text
    assert db.call(int) == 0


async def test_a_catch_all_handler_does_not_hide_a_rejection(make, search):
    handlers = {Exception: lambda request, error: PlainTextResponse("oops", 500)}
    for target in (search(hello), mounted(search(hello), exception_handlers=handlers)):
        assert (await get(make(target, handlers=handlers))).status == 503


async def test_the_apps_own_handler_wins_and_is_no_success(make, registry, db, search):
    handlers = {CircuitOpenError: lambda request, error: PlainTextResponse("own")}
    result = await get(make(search(hello), handlers=handlers, routes=EVERYTHING))
    assert (result.text, counts(registry)) == ("own", {"ignored": 1})


@pytest.mark.parametrize(("status", "outcome"), [(404, "success"), (502, "failure")])
async def test_an_http_exception_is_judged_as_its_response(make, registry, db, status, outcome):
    async def endpoint(request):
        raise HTTPException(status)

    db.configure(fail_on=OSError)
    assert (await get(make(endpoint, routes=EVERYTHING))).status == status
    assert counts(registry) == {outcome: 1}


# An old BaseHTTPMiddleware leaves `Request.stream` unfinished, even without ours, and trio warns.
@pytest.mark.filterwarnings("ignore:Async generator 'starlette.requests.Request.stream")
async def test_a_stream_that_breaks_is_a_failure_if_a_relay_is_outside(make, registry, db):
    app = make(
        lambda _: StreamingResponse(Chunks(b"%d" % (1 // n) for n in (1, 0))), routes=EVERYTHING
    )
    app.user_middleware.insert(0, RELAY)
    assert (type((await get(app)).error), counts(registry)) == (ZeroDivisionError, {"failure": 1})


@pytest.mark.parametrize("spec", ["2.3", "2.4"])
async def test_a_client_that_leaves_a_stream_is_ignored(make, registry, db, spec):
    app = make(lambda _: StreamingResponse(Chunks([b"."] * 100)), routes=EVERYTHING)
    await call_asgi(app, Call(leave_after=1), asgi={"spec_version": spec})
    assert counts(registry) == {"ignored": 1}


async def test_a_file_and_a_range_of_it_pass(make, registry, db, tmp_path):
    (path := tmp_path / "report.txt").write_text("0123456789" * 20_000)
    app = make(lambda _: FileResponse(path), routes=EVERYTHING)
    assert (await get(app)).text == path.read_text()
    assert (await get(app, headers={"range": "bytes=2-4"})).text == "234"
    assert counts(registry) == {"success": 2}


async def test_a_fallback_reads_the_body_that_the_app_has_not(make, db):
    async def echo(request, error):
        return Response(await request.body())

    async def endpoint(request):
        await request.body()
        raise CircuitOpenError("db")

    app = make(endpoint, routes=EVERYTHING, fallbacks={"db": echo})
    result = await get(app, method="POST", body=b"order")
    assert (result.status, result.text) == (200, "")
    db.force_open()
    assert (await get(app, method="POST", body=b"order")).text == "order"


async def test_a_sync_fallback_runs_while_the_apps_threads_are_all_taken(make, search):
    def fallback(request, error):
        return PlainTextResponse(str(threading.current_thread() is threading.main_thread()))

    limiter = anyio.to_thread.current_default_thread_limiter()
    limiter.total_tokens = 1
    await limiter.acquire_on_behalf_of("a hung endpoint")
    assert (await get(make(search(hello), fallbacks={"*": fallback}))).text == "False"


async def test_a_fallback_that_gives_no_response_is_told_so(make, search, caplog):
    assert (await get(make(search(hello), fallbacks={"*": lambda *_: {}}))).status == 503
    assert "a fallback returns a Response, not dict" in caplog.text


async def test_a_refusal_has_cors_headers_if_cors_is_added_after(make, search):
    app = make(search(hello))
    app.add_middleware(CORSMiddleware, allow_origins=["*"])
    result = await get(app, headers={"origin": "https://shop.example"})
    assert (result.status, result.headers["access-control-allow-origin"]) == (503, "*")


async def test_a_mounted_app_may_have_middleware_of_its_own(make, db):
    db.force_open()
    app = Starlette(routes=[Mount("/v1", make(hello, routes={"/": "db"}))])
    assert (await get(app, "/v1/", prefix="/api")).status == 503
    assert (await get(app, "/v1/_breakers/db", prefix="/api")).json["state"] == "open"


async def test_without_a_lifespan_a_mistake_fails_every_request(make):
    app = make(hello, routes={"/": "nope"})
    assert ["'nope'" in str((await get(app)).error) for _ in range(2)] == [True, True]


def test_a_websocket_is_denied_before_accept_and_closed_after(make, db):
    async def echo(socket):
        await socket.accept()
        async for text in socket.iter_text():
            await socket.send_text(db.call(str, text))

    with TestClient(make(WebSocketRoute("/", echo), routes=EVERYTHING)) as client:
        with client.websocket_connect("/") as socket:
            socket.send_text("hello")
            assert socket.receive_text() == "hello"
            db.force_open()
            socket.send_text("again")
            with pytest.raises(WebSocketDisconnect, check=lambda closed: closed.code == 1013):
                socket.receive_text()
        with pytest.raises(WebSocketDenialResponse) as denied, client.websocket_connect("/"):
            pass
    assert denied.value.status_code == 503


@pytest.mark.parametrize("call_timeout", [None, 60])
async def test_fastapi_injects_through_the_decorator(registry, db, call_timeout):
    db.configure(call_timeout=call_timeout)
    app = FastAPI()
    app.add_middleware(CircuitBreakerMiddleware, registry=registry)

    @db
    def user(name: str = "guest"):
        return name

    @app.get("/sync/{n}")
    @db
    def blocking(n: int, who: Annotated[str, Depends(user)]):
        return [n, who]

    @app.get("/async/{n}")
    @db(fallback=lambda n, who: [])
    async def awaiting(n: int, who: Annotated[str, Depends(user)]):
        return [n, who]

    for path in ("/sync", "/async"):
        assert (await get(app, f"{path}/3?name=ada")).json == [3, "ada"]
        assert (await get(app, f"{path}/three")).status == 422
    described = app.openapi()["paths"]["/async/{n}"]["get"]["parameters"]
    assert [each["name"] for each in described] == ["n", "name"]
    db.force_open()
    assert (await get(app, "/sync/3")).status == 503
    assert (await get(app, "/_breakers")).json["status"] == "degraded"


async def test_a_fastapi_dependency_with_yield_sees_the_rejection_and_ends(registry, search):
    app, seen = FastAPI(), []
    app.add_middleware(CircuitBreakerMiddleware, registry=registry)

    async def transaction():
        try:
            yield
        except CircuitOpenError as error:
            seen.append(error.name)
            raise

    app.get("/", dependencies=[Depends(transaction)])(search(lambda: None))
    assert ((await get(app)).status, seen) == (503, ["search"])


@pytest.mark.parametrize("mounts", [[], [Mount("/other", Starlette())]], ids=len)
@pytest.mark.anyio
async def test_a_mount_elsewhere_changes_no_answer(registry, mounts):
    (shut := registry.register("shut")).force_open()
    answered = anyio.Event()

    async def own_500(request):
        with suppress(CircuitOpenError):
            shut.call(int)
        return Response(status_code=500, background=BackgroundTask(answered.wait))

    inner = Starlette(routes=[Route("/inner", lambda request: shut.call(int))])
    app = Starlette(routes=[Route("/own", own_500), Route("/inner", inner), *mounts])
    app.add_middleware(CircuitBreakerMiddleware, registry=registry)

    async def server(scope, receive, send):
        async def sent(message):
            await send(message)
            if message["type"] == "http.response.body":
                answered.set()

        await app(scope, receive, sent)

    with anyio.fail_after(10):
        assert (await call_asgi(server, Call("/own"))).status == 500
    assert (await call_asgi(server, Call("/inner"))).status == 503
