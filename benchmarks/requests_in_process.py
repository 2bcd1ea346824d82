"""The smallest request, sent straight to the app with no server or test client in between."""

import asyncio
import os
from collections.abc import Callable
from enum import StrEnum
from typing import Any

from flask import Flask
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route
from werkzeug.test import create_environ

from recloser import Registry
from recloser._threads import serving
from recloser._threads.pool import Pool
from recloser.flask import Recloser
from recloser.starlette import CircuitBreakerMiddleware

from .timing import Batch, awaiting


class Use(StrEnum):
    """What the app has besides the middleware. With None in its place there is no Recloser."""

    MIDDLEWARE = ""
    CALL = " that makes a guarded call"
    POOLED = " that makes one on a thread of a server's pool"
    ROUTE = " on a guarded route"


def _parts(use: Use | None) -> tuple[Callable[[], str], dict[str, Any]]:
    registry = Registry()
    breaker = registry.register("bench")
    options = {"registry": registry, "routes": {"/": "bench"} if use is Use.ROUTE else None}
    return breaker(lambda: "ok") if use in (Use.CALL, Use.POOLED) else lambda: "ok", options


def _starlette(runner: asyncio.Runner, use: Use | None) -> Batch:
    fetch, options = _parts(use)

    async def view(_request: object) -> PlainTextResponse:
        return PlainTextResponse(fetch())

    async def receive() -> dict[str, Any]:
        return {"type": "http.request"}

    async def send(message: dict[str, Any]) -> None:
        if message.get("status", 200) != 200:
            raise RuntimeError(message)

    app = Starlette(routes=[Route("/", view)])
    if use is not None:
        app.add_middleware(CircuitBreakerMiddleware, **options)
    scope = {"type": "http", "method": "GET", "path": "/", "root_path": "", "headers": []}
    return awaiting(runner, lambda: app(dict(scope), receive, send))


def _flask(runner: asyncio.Runner, use: Use | None) -> Batch:
    fetch, options = _parts(use)
    pool = Pool(8, lambda: 0) if use is Use.POOLED else None
    app, environ = Flask(__name__), create_environ()
    app.add_url_rule("/", "view", lambda: fetch())
    if use is not None:
        Recloser(app=app, **options)

    def batch(calls: int) -> None:
        serving._pools[os.getpid()] = pool
        for _ in range(calls):
            body = app(dict(environ), lambda status, headers: None)
            if list(body) != [b"ok"]:
                raise RuntimeError("the request failed")
            body.close()

    return batch


BUILDERS = {"Starlette": _starlette, "Flask": _flask}
