"""The apps that the soak mistreats. Each page is a different way to use a breaker.

A page answers with its worker's pid: 200 if the dependency served it, and otherwise 502, or the
middleware's 503 or 504. SABOTAGE plants a fault for each of the soak's checks to find.
"""

import asyncio
import os
import threading
import time

import httpx
from flask import Flask
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from recloser import BreakerError, Registry
from recloser.clients import guard
from recloser.flask import Recloser
from recloser.starlette import CircuitBreakerMiddleware

BREAKERS = "client", "function", "route"
READY = "A worker is ready:"
# With no idle connections, a worker at rest has the same descriptors every time.
CLIENT = {"timeout": 5, "limits": httpx.Limits(max_keepalive_connections=0)}

hoard: list[object] = []


def make_registry() -> Registry:
    registry = Registry()
    for name in BREAKERS:  # with a bulkhead, permits that leak end as a breaker that sticks
        registry.register(
            name, failure_threshold=3, open_timeout=1, call_timeout=0.5, max_concurrency=8
        )
    if os.environ.get("SABOTAGE"):
        registry.on("failure", lambda event: leak())
        registry["route"].on("open", lambda event: registry["route"].force_open())
    return registry


def leak() -> None:
    hoard.extend([os.open(os.devnull, os.O_RDONLY), b"x" * 2**20])
    threading.Thread(target=time.sleep, args=(3600,), daemon=True).start()


def answer(error: Exception | None = None) -> tuple[str, int]:
    if isinstance(error, BreakerError) or (error and os.environ.get("SABOTAGE")):
        raise error
    return str(os.getpid()), 502 if error else 200


def threaded() -> Flask:
    registry, url, app = make_registry(), os.environ["DEPENDENCY_URL"], Flask(__name__)
    plain, guarded = httpx.Client(**CLIENT), guard(httpx.Client(**CLIENT), registry["client"])
    calls = {
        "client": lambda: guarded.get(url).raise_for_status(),
        "function": registry["function"](lambda: plain.get(url).raise_for_status()),
        "route": lambda: plain.get(url).raise_for_status(),
    }

    @app.get("/<name>")
    def page(name: str) -> tuple[str, int]:
        try:
            calls[name]()
        except httpx.HTTPError as error:
            return answer(error)
        return answer()

    @app.get("/nap")
    def nap() -> tuple[str, int]:
        time.sleep(0.5)
        return answer()

    Recloser(registry, app=app, routes={"/route": "route"})
    print(f"{READY} {os.getpid()} ")
    return app


def asynchronous() -> Starlette:
    registry, url = make_registry(), os.environ["DEPENDENCY_URL"]
    plain = httpx.AsyncClient(**CLIENT)
    guarded = guard(httpx.AsyncClient(**CLIENT), registry["client"])

    async def fetch(client: httpx.AsyncClient = plain) -> None:
        (await client.get(url)).raise_for_status()

    calls = {
        "client": lambda: fetch(guarded),
        "function": registry["function"](fetch),
        "route": fetch,
    }

    async def page(request: Request) -> Response:
        """Starlette runs on when a visitor hangs up, so `?cancel=` cancels the call itself."""
        cancel = request.query_params.get("cancel")
        try:
            async with asyncio.timeout(float(cancel) if cancel else None) as limit:
                await calls[request.path_params["name"]]()
        except httpx.HTTPError as error:
            return PlainTextResponse(*answer(error))
        except TimeoutError:
            if not limit.expired():
                raise
            return Response(status_code=204)
        return PlainTextResponse(*answer())

    app = Starlette(routes=[Route("/{name}", page)])
    app.add_middleware(CircuitBreakerMiddleware, registry=registry, routes={"/route": "route"})
    print(f"{READY} {os.getpid()} ")
    return app


def dependency() -> Starlette:
    """Answers in 50 ms, until a POST to /failing, /hanging or /healthy changes its ways."""
    mood = "healthy"

    async def respond(request: Request) -> Response:
        await asyncio.sleep(2 if mood == "hanging" else 0.05)
        return Response(status_code=500 if mood == "failing" else 200)

    async def change(request: Request) -> Response:
        nonlocal mood
        mood = request.path_params["mood"]
        return Response()

    return Starlette(routes=[Route("/", respond), Route("/{mood}", change, methods=["POST"])])
