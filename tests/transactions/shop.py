"""A Flask-SQLAlchemy app for test_servers.py."""

import os

from flask import Flask, request, send_file
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy.exc import IntegrityError

from recloser.flask import Recloser

app = Flask(__name__)
app.config["SQLALCHEMY_DATABASE_URI"] = os.environ["DATABASE_URL"]
db = SQLAlchemy(app)
breakers = Recloser()
database = breakers.registry.register("db", call_timeout=0.5)
breakers.registry.register("files", call_timeout=5)
app.config["RECLOSER_ROUTES"] = {"/file": "files"}
breakers.init_app(app)


class Item(db.Model):
    id = db.Column(db.Integer, primary_key=True)
    name = db.Column(db.Text)


@database(fallback=lambda name: False)
def add_member(name):
    db.session.add(Item(name=name))
    db.session.commit()
    return True


@database(fallback=lambda: "many")
def count_members():
    return db.session.query(Item).count()


@app.post("/sign-up")
def sign_up():
    try:
        return ("Welcome", 201) if add_member(request.form["name"]) else ("Try later", 503)
    except IntegrityError:
        return "That name is taken", 409


@app.get("/")
def home():
    return f"{count_members()} members"


@app.get("/file")
def file():
    return send_file(__file__)
