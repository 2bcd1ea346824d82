"""WSGI with no framework: whole routes go through a breaker, and the app knows nothing of it.

    gunicorn examples.wsgi_app:app

http://127.0.0.1:8000/ answers at once. /slow gives a 504 after 1 s, and after three of those /
gives a 503, until the breaker closes. Watch http://127.0.0.1:8000/_breakers.
"""

import time
from wsgiref.types import StartResponse, WSGIEnvironment

from recloser import Registry
from recloser.wsgi import CircuitBreakerMiddleware

registry = Registry()
registry.register("warehouse", failure_threshold=3, open_timeout=30, call_timeout=1)


def stock(environ: WSGIEnvironment, start_response: StartResponse) -> list[bytes]:
    time.sleep(10 if environ["PATH_INFO"] == "/slow" else 0)  # a call over the network
    start_response("200 OK", [("Content-Type", "text/plain")])
    return [b"In stock"]


app = CircuitBreakerMiddleware(stock, registry, routes={"/": "warehouse", "/slow": "warehouse"})
