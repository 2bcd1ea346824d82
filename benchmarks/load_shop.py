"""The demo's shop for the load test: async and threaded, with each contender's protection.

The factories run in a server's workers, and read CONTENDER, RECOMMENDATIONS_URL and REDIS_URL.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable
from typing import Any

import httpx
import interlock
import redis
import redis.asyncio
from flask import Flask
from interlock.integrations.redis import AsyncRedisStorage, RedisStorage
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from examples.stage import HOME, PRODUCT, THREADS
from recloser import CircuitBreaker, Registry
from recloser.clients import guard
from recloser.flask import Recloser
from recloser.starlette import CircuitBreakerMiddleware

NONE, PEER, PEER_ON_REDIS, RECLOSER, DEFAULTS = CONTENDERS = (
    "No breaker",
    "interlock-cb",
    "interlock-cb with Redis",
    "Recloser",
    "Recloser, no settings",
)
FAILURES, CALL_TIMEOUT, OPEN_TIMEOUT = 3, 2.0, 3.0
READY = "This worker is ready."

ERRORS = httpx.HTTPError, interlock.InterlockError
PATH = "/recommendations/kettle"


def ours(contender: str, registry: Registry) -> CircuitBreaker:
    if contender == DEFAULTS:
        return registry.register("recommendations")
    # The peer judges a round of probes together, so only with one probe are the two rules the same.
    return registry.register(
        "recommendations",
        failure_threshold=FAILURES,
        call_timeout=CALL_TIMEOUT,
        open_timeout=OPEN_TIMEOUT,
        success_threshold=1,
    )


def peer(contender: str, storage: Any, client: Any) -> interlock.CircuitBreaker:
    """It has no rule for failures in a row, but all of a window that long is the same thing."""
    config = interlock.Config(
        failure_rate_threshold=1.0,
        window_size=FAILURES,
        minimum_number_of_calls=FAILURES,
        wait_duration_in_open=OPEN_TIMEOUT,
        permitted_calls_in_half_open=1,
    )
    shared = None
    if contender == PEER_ON_REDIS:  # at its default of 1 s it would hear of a trip later than we do
        shared = storage(client.from_url(os.environ["REDIS_URL"]), poll_interval=0.1)
    return interlock.CircuitBreaker(name="recommendations", config=config, storage=shared)


def product_page(recommended: list[str]) -> str:
    return f"Kettle. You may also like: {', '.join(recommended)}." if recommended else "Kettle."


def threaded() -> Flask:
    """Flask, whose pool is gunicorn's threads."""
    contender, app = os.environ["CONTENDER"], Flask(__name__)
    service = httpx.Client(base_url=os.environ["RECOMMENDATIONS_URL"], timeout=30)

    def fetch() -> list[str]:
        return service.get(PATH).raise_for_status().json()

    call: Callable[[], list[str]] = fetch
    if contender in (RECLOSER, DEFAULTS):
        service = guard(service, ours(contender, Recloser(app=app).registry))
    elif contender != NONE:
        service.timeout = CALL_TIMEOUT  # cheaper than its `sync_timeout`, which takes a thread
        call = peer(contender, RedisStorage, redis.Redis)(fetch)

    @app.get(HOME)
    def home() -> str:
        return "The shop"

    @app.get(PRODUCT)
    def product() -> str:
        try:
            return product_page(call())
        except ERRORS:
            return product_page([])

    print(READY)
    return app


def asynchronous() -> Starlette:
    """Starlette, where each page holds one of a pool of database connections."""
    contender, pool = os.environ["CONTENDER"], asyncio.Semaphore(THREADS)
    service = httpx.AsyncClient(base_url=os.environ["RECOMMENDATIONS_URL"], timeout=30)

    async def fetch() -> list[str]:
        return (await service.get(PATH)).raise_for_status().json()

    async def fetch_in_time() -> list[str]:
        async with interlock.timeout(CALL_TIMEOUT):
            return await fetch()

    async def home(request: Request) -> Response:
        async with pool:
            return PlainTextResponse("The shop")

    async def product(request: Request) -> Response:
        async with pool:
            try:
                return PlainTextResponse(product_page(await call()))
            except ERRORS:
                return PlainTextResponse(product_page([]))

    app = Starlette(routes=[Route(HOME, home), Route(PRODUCT, product)])
    call: Callable[[], Awaitable[list[str]]] = fetch
    if contender in (RECLOSER, DEFAULTS):
        registry = Registry()
        service = guard(service, ours(contender, registry))
        app.add_middleware(CircuitBreakerMiddleware, registry=registry)
    elif contender != NONE:
        call = peer(contender, AsyncRedisStorage, redis.asyncio.Redis)(fetch_in_time)
    print(READY)
    return app
