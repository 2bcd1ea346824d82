"""The apps that the real servers run."""

import asyncio
import os
import threading
import time
from contextlib import asynccontextmanager

import flask
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.middleware import Middleware
from starlette.responses import FileResponse, PlainTextResponse, StreamingResponse
from starlette.routing import Mount, Route, WebSocketRoute

import recloser.flask
import recloser.starlette
import recloser.wsgi
from recloser import Registry
from tests.web.sites import Page, as_wsgi

registry = Registry("memory://")
shut = registry.register("shut")
shut.force_open()
registry.register("hang", call_timeout=0.05)
registry.register("café")
ROUTES = {"/hang": "hang", "/shut": "shut"}
for name in ("file", "endless", "upload", "background"):
    ROUTES[f"/{name}"] = registry.register(name, call_timeout=30).name
OPTIONS = {"routes": ROUTES, "token": "s3cret"}


released, ended = threading.Event(), threading.Event()


def hang(*_):
    released.wait(20)
    ended.set()
    return "late"


def release():
    answer = "it had ended" if ended.is_set() else "it was still hanging"
    released.set()
    return answer


def endless():
    while True:
        yield b"." * 10_000
        time.sleep(0.005)


def cut_short():
    yield b"first"
    time.sleep(0.05)  # or a server that buffers would send nothing at all
    yield shut.call(bytes)


async def upload(request):
    print("reading the upload")
    return PlainTextResponse(await request.body())


async def echo(socket):
    await socket.accept()
    await socket.send_text(await socket.receive_text())
    shut.call(str)


@asynccontextmanager
async def lifespan(app):
    yield {"greeting": "started"}


starlette_app = Starlette(
    routes=[
        Route("/", lambda request: PlainTextResponse(request.state.greeting)),
        Route("/rejected", shut(lambda _: None)),
        Route("/hang", hang),
        Route("/release", lambda _: PlainTextResponse(release())),
        Route("/file", lambda _: FileResponse(__file__)),
        Route("/endless", lambda _: StreamingResponse(endless())),
        Route("/cut", lambda _: StreamingResponse(cut_short())),
        Route("/upload", upload, methods=["POST"]),
        Route(
            "/background",
            lambda _: PlainTextResponse("", background=BackgroundTask(asyncio.sleep, 1)),
        ),
        WebSocketRoute("/echo", echo),
        WebSocketRoute("/shut", echo),
        Mount("/mounted", Starlette(routes=[Route("/", shut(lambda _: None))])),
    ],
    middleware=[Middleware(recloser.starlette.CircuitBreakerMiddleware, registry, **OPTIONS)],
    lifespan=lifespan,
)

mistaken_app = Starlette()
mistaken_app.add_middleware(
    recloser.starlette.CircuitBreakerMiddleware, registry, routes={"/": "typo"}
)

flask_app = flask.Flask(__name__)
recloser.flask.Recloser(registry, app=flask_app, **OPTIONS)
for path, view in {
    "/": lambda: "started",
    "/rejected": shut(lambda: ""),
    "/hang": hang,
    "/release": release,
    "/file": lambda: flask.send_file(__file__),
    "/endless": endless,
    "/cut": cut_short,
}.items():
    flask_app.add_url_rule(path, path, view)


def plain(environ, start_response):
    path = environ["PATH_INFO"]
    if path == "/hang":
        hang()
    if path == "/file":
        start_response("200 OK", [("Content-Length", str(os.path.getsize(__file__)))])
        return environ.get("wsgi.file_wrapper", iter)(open(__file__, "rb"))
    body = {
        "/endless": endless,
        "/cut": cut_short,
        "/rejected": shut(endless),
        "/release": lambda: release().encode(),
    }.get(path)
    return as_wsgi(Page(body() if body else b"started"))(environ, start_response)


wsgi_app = recloser.wsgi.CircuitBreakerMiddleware(plain, registry, **OPTIONS)


def announce_sendfile(sendfile=os.sendfile):
    os.sendfile = lambda *arguments: print("used sendfile") or sendfile(*arguments)


announce_sendfile()
