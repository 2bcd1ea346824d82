"""An app for real servers. Its dependency's health, and all that happens, go through files."""

import asyncio
import json
import os
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from pathlib import Path

from recloser import Registry
from recloser import asgi as asgi_adapter
from recloser import wsgi as wsgi_adapter

SCENE = Path(os.environ["SCENE"])
TOKEN = "secret"


def note(what):
    line = json.dumps({"what": what, "pid": os.getpid(), "at": time.monotonic()})
    with (SCENE / "diary").open("a") as diary:
        diary.write(line + "\n")


registry = Registry()
for kind in ("open", "close"):  # first, since a worker may hear of a change as it registers
    registry.on(kind, lambda event: note(event.kind))
dependency = registry.register("dependency", failure_threshold=5, open_timeout=1)

if os.environ.get("KILL_SWITCH"):
    dependency.force_open()

# A second registry, with a breaker of the same name that no request touches.
other = Registry(namespace=os.environ.get("RECLOSER_STORE") and "other")
other.on("open", lambda event: note("other opened"))
other.register("dependency")


def visit():
    """Gives how long to take, and notes the call."""
    note("began")
    delay, _, health = (SCENE / "health").read_text().partition(" ")
    health = os.environ.get("HEALTH", health)
    return float(delay), health


def depart(health):
    note("ended")
    if health == "dead":
        raise ConnectionError


@dependency
def call():
    delay, health = visit()
    time.sleep(delay)
    depart(health)


@dependency
async def call_async():
    delay, health = visit()
    await asyncio.sleep(delay)
    depart(health)


if os.environ.get("CALL_AT_IMPORT"):
    call()


@cache
def child():
    return ProcessPoolExecutor(1, get_context("fork"))


def state():
    return dependency.state


def plain_wsgi(environ, start_response):
    if environ["PATH_INFO"] == "/child":
        start_response("200 OK", [])
        return [child().submit(state).result().encode()]
    try:
        call()
    except ConnectionError:
        start_response("502 Bad Gateway", [("Content-Length", "0")])
    else:
        start_response("200 OK", [("Content-Length", "0")])
    return []


async def plain_asgi(scope, receive, send):
    while scope["type"] == "lifespan":
        step = (await receive())["type"]
        await send({"type": f"{step}.complete"})
        if step == "lifespan.shutdown":
            return
    try:
        await call_async()
        status = 200
    except ConnectionError:
        status = 502
    await send({"type": "http.response.start", "status": status, "headers": []})
    await send({"type": "http.response.body", "body": b""})


wsgi = wsgi_adapter.CircuitBreakerMiddleware(plain_wsgi, registry, token=TOKEN)
asgi = asgi_adapter.CircuitBreakerMiddleware(plain_asgi, registry, token=TOKEN)
