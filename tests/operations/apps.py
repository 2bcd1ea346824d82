"""The same small app in each of the four adapters, for a real server to run."""

import os
from contextlib import suppress

from flask import Flask
from prometheus_client import CollectorRegistry, make_asgi_app
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Mount, Route

from recloser import BreakerError, Registry, asgi, wsgi
from recloser.flask import Recloser
from recloser.metrics.prometheus import BreakerCollector
from recloser.starlette import CircuitBreakerMiddleware

registry = Registry()
search = registry.register("search")
own_metrics = CollectorRegistry()
own_metrics.register(BreakerCollector(registry))


def work():
    """Makes one call, and says which worker did."""
    with suppress(BreakerError), search:
        pass
    return str(os.getpid())


def make_starlette():
    async def endpoint(request):
        return PlainTextResponse(work())

    return Starlette(routes=[Route("/", endpoint), Mount("/own", make_asgi_app(own_metrics))])


def make_flask():
    app = Flask(__name__)
    app.get("/")(work)
    return app


def plain_wsgi(environ, start_response):
    start_response("200 OK", [("Content-Type", "text/plain")])
    return [work().encode()]


asgi_app = asgi.CircuitBreakerMiddleware(make_starlette(), registry)
wsgi_app = wsgi.CircuitBreakerMiddleware(plain_wsgi, registry)
starlette_app = make_starlette()
starlette_app.add_middleware(CircuitBreakerMiddleware, registry=registry)
flask_app = make_flask()
Recloser(registry, app=flask_app)
