"""ASGI with no framework: breaker errors become 504 and 503.

    uvicorn examples.asgi_app:app

http://127.0.0.1:8000/ answers at once. /slow gives a 504 after 1 s, and after three of those /
gives a 503, until the breaker closes. Watch http://127.0.0.1:8000/_breakers.
"""

import asyncio
from typing import Any

from recloser import Registry
from recloser.asgi import CircuitBreakerMiddleware

registry = Registry()
warehouse = registry.register("warehouse", failure_threshold=3, open_timeout=30, call_timeout=1)


async def stock(scope: Any, receive: Any, send: Any) -> None:
    if scope["type"] != "http":
        return
    async with warehouse:
        await asyncio.sleep(10 if scope["path"] == "/slow" else 0)  # a call over the network
    headers = [(b"content-type", b"text/plain")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": b"In stock"})


app = CircuitBreakerMiddleware(stock, registry)
