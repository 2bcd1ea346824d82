"""A flaky API for `flask_app.py`: it tells five jokes, then fails for ten seconds.

gunicorn examples.joke_api:app --bind 127.0.0.1:8002
"""

import itertools
import time

from flask import Flask, abort

JOKES = [
    "There are two hard problems: cache invalidation, naming things, and off-by-one errors.",
    "I would tell you a UDP joke, but you might not get it.",
    "A SQL query walks up to two tables and asks: may I join you?",
    "It works on my machine, so we are shipping my machine.",
    "Knock knock. Race condition. Who's there?",
]

app = Flask(__name__)
repertoire = itertools.cycle(JOKES)
back_at = 0.0


@app.get("/joke")
def joke() -> dict[str, str]:
    global back_at
    if time.monotonic() < back_at:
        abort(500)
    if (told := next(repertoire)) == JOKES[-1]:
        back_at = time.monotonic() + 10
    return {"joke": told}
