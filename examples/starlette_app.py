"""Starlette, and the same for FastAPI: a fallback response for a slow dependency.

    uvicorn examples.starlette_app:app

http://127.0.0.1:8000/ answers at once. /slow gives the fallback after 1 s, and after three of
those so does /, until the breaker closes. Watch http://127.0.0.1:8000/_breakers.
"""

import asyncio

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from recloser import Registry
from recloser.starlette import CircuitBreakerMiddleware

registry = Registry()
warehouse = registry.register("warehouse", failure_threshold=3, open_timeout=30, call_timeout=1)


@warehouse
async def check_stock(slow: bool) -> str:
    await asyncio.sleep(10 if slow else 0)  # stands in for a call over the network
    return "In stock"


async def stock(request: Request) -> Response:
    return PlainTextResponse(await check_stock(slow=request.url.path == "/slow"))


app = Starlette(routes=[Route("/", stock), Route("/slow", stock)])
app.add_middleware(
    CircuitBreakerMiddleware,
    registry=registry,
    fallbacks={"warehouse": lambda request, error: PlainTextResponse("Ask in store")},
)
