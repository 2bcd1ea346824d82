"""A shop that stays up when its recommendations service does not.

`make demo` and `make serve` run it for you. By hand, in two terminals:

    uvicorn examples.recommendations:app --port 8001
    gunicorn examples.shop:app --threads 12

The threads are the shop's bounded pool. With BREAKER=off, product pages that wait for a slow
service take all of them, and the home page has none left. With BREAKER=default the breaker has no
settings.
"""

import os

import httpx
from flask import Flask, render_template

from recloser import Registry
from recloser.clients import guard
from recloser.flask import Recloser

SERVICE_URL = os.environ.get("RECOMMENDATIONS_URL", "http://127.0.0.1:8001")
PRODUCTS = ["kettle", "teapot", "toaster"]

app = Flask(__name__)
service = httpx.Client(base_url=SERVICE_URL, timeout=30)

if os.environ.get("BREAKER") != "off":
    registry = Registry()
    breaker = registry.register("recommendations")
    if os.environ.get("BREAKER") != "default":
        breaker.configure(failure_threshold=3, call_timeout=2)
    service = guard(service, breaker)
    Recloser(registry, app=app)  # serves the status and the dashboard at /_breakers


def recommendations_for(product: str) -> list[str]:
    try:
        return service.get(f"/recommendations/{product}").raise_for_status().json()
    except httpx.HTTPError:  # the breaker's rejections and timeouts are httpx errors too
        return []


@app.get("/")
def home() -> str:
    return render_template("home.html", products=PRODUCTS)


@app.get("/products/<name>")
def product(name: str) -> str:
    return render_template("product.html", name=name, recommended=recommendations_for(name))
