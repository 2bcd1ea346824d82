"""Sites with no settings. Their dependency answers in 30 ms until the file `HANG` is there."""

import asyncio
import os
import time

from flask import Flask
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from recloser import Registry
from recloser._http.asgi.request import AsyncRequest
from recloser._threads.serving import servers_pool
from recloser.flask import Recloser
from recloser.starlette import CircuitBreakerMiddleware

USUAL = 0.03

registry = Registry()
recs = registry.register("recs")


def ask():
    time.sleep(USUAL)
    while os.path.exists(os.environ["HANG"]):
        time.sleep(0.1)
    return "recommended"


@recs
async def ask_async():
    await asyncio.sleep(USUAL)
    while os.path.exists(os.environ["HANG"]):
        await asyncio.sleep(0.1)
    return "recommended"


def queued(pool):
    ask()
    return str(pool.queued())


flask = Flask(__name__)
flask.add_url_rule("/", "home", lambda: "home")
flask.add_url_rule("/def", "product", recs(ask))
flask.add_url_rule("/queue", "queue", lambda: queued(servers_pool()))
Recloser(registry, app=flask)


async def awaiting(request):
    return PlainTextResponse(await ask_async())


starlette = Starlette(
    routes=[
        Route("/", lambda request: PlainTextResponse("home")),
        Route("/def", lambda request: PlainTextResponse(recs.call(ask))),
        Route("/route", lambda request: PlainTextResponse(ask())),
        Route("/async", awaiting),
        Route("/queue", lambda request: PlainTextResponse(queued(AsyncRequest._pool))),
    ]
)
starlette.add_middleware(CircuitBreakerMiddleware, registry=registry, routes={"/route": "recs"})
