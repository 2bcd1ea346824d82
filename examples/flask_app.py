"""Flask: a /joke route over a flaky API, with a friendly fallback.

    gunicorn examples.joke_api:app --bind 127.0.0.1:8002
    gunicorn examples.flask_app:app

Keep reloading http://127.0.0.1:8000/joke, and watch http://127.0.0.1:8000/_breakers.
"""

import os

import httpx
from flask import Flask

from recloser.flask import Recloser

api = httpx.Client(base_url=os.environ.get("JOKE_API_URL", "http://127.0.0.1:8002"))

app = Flask(__name__)
breakers = Recloser(app=app)
jokes = breakers.registry.register("jokes", failure_threshold=3, open_timeout=10, call_timeout=2)


@jokes(fallback=lambda: "Our comedian is on a break. Please try again in a moment.")
def fetch_joke() -> str:
    return api.get("/joke").raise_for_status().json()["joke"]


@app.get("/joke")
def joke() -> dict[str, str]:
    return {"joke": fetch_joke()}
