"""The shop's dependency. It answers in 200 ms, or in 10 s once you break it.

    uvicorn examples.recommendations:app --port 8001

Break and mend it with the buttons at http://127.0.0.1:8001, or with a POST to /break or /mend.
"""

import asyncio
from dataclasses import asdict, dataclass

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.routing import Route

HEALTHY_SECONDS, BROKEN_SECONDS = 0.2, 10.0

PANEL = """<!doctype html>
<title>Recommendations</title>
<h1>The recommendations service is {state}</h1>
<form method="post">
  <button formaction="/break">Break it</button> <button formaction="/mend">Mend it</button>
</form>
"""


@dataclass
class Health:
    broken: bool = False
    calls_while_broken: int = 0


health = Health()


async def recommend(request: Request) -> Response:
    health.calls_while_broken += health.broken
    await asyncio.sleep(BROKEN_SECONDS if health.broken else HEALTHY_SECONDS)
    return JSONResponse(["mugs", "tea towels", "biscuits"])


async def panel(request: Request) -> Response:
    return HTMLResponse(PANEL.format(state="broken" if health.broken else "healthy"))


async def switch(request: Request) -> Response:
    health.broken = request.url.path == "/break"
    return RedirectResponse("/", 303)


async def report(request: Request) -> Response:
    return JSONResponse(asdict(health))


app = Starlette(
    routes=[
        Route("/recommendations/{product}", recommend),
        Route("/", panel),
        Route("/break", switch, methods=["POST"]),
        Route("/mend", switch, methods=["POST"]),
        Route("/health", report),
    ]
)
