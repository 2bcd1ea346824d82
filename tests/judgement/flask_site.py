"""A site with no settings, whose pages stand for the kinds that real apps have."""

import os
import time

import httpx
from flask import Flask, request
from sqlalchemy import create_engine, text

from recloser import Registry
from recloser.clients import guard
from recloser.flask import Recloser

app = Flask(__name__)
registry = Recloser(app=app).registry
backend, cards = registry.register("backend"), registry.register("cards")
engine = guard(create_engine("postgresql+psycopg://", pool_size=16), registry.register("db"))
api = guard(httpx.Client(base_url=os.environ.get("API", ""), timeout=30), registry.register("api"))
tenants = {name: Registry(namespace=name).register("db") for name in ("slow", "quick")}


@backend
def query(seconds):
    time.sleep(seconds)
    return "answered"


def may_hang():
    time.sleep(0.02)
    while os.path.exists(os.environ["HANG"]):
        time.sleep(0.1)
    return "answered"


@app.get("/")
def home():
    return "home"


@app.get("/login")
def login():
    return query(0.005)


@app.get("/report")
def report():
    return query(float(request.args["seconds"]))


@app.post("/order/<kind>")
def order(kind):
    query(0.005)
    time.sleep(0.01)
    return backend.call(may_hang)


@app.get("/api/<endpoint>")
def forward(endpoint):
    return api.get(f"/{endpoint}").text


@app.get("/tenant")
def either_tenant():
    """One function and one route, so that only its registry tells a call from the other's."""

    def ask():
        return may_hang() if request.args["name"] == "slow" else "quick"

    return tenants[request.args["name"]].call(ask)


@app.get("/buy")
def buy():
    with engine.begin() as locking:
        locking.execute(text("SELECT units FROM stock WHERE id = 1 FOR UPDATE"))
        cards.call(time.sleep, float(request.args["seconds"]))
        with engine.begin() as second:
            second.execute(text("INSERT INTO audit VALUES ('charged')"))
        locking.execute(text("UPDATE stock SET units = units - 1 WHERE id = 1"))
    return "bought"


app.logger.warning("The site is loaded")
