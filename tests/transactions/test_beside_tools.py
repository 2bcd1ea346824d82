"""Both guards beside the tools that wrap, replace or drive the same objects."""

import gc
import json
import weakref

import flask_migrate
import pytest
from flask import Flask
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import create_engine, text

from recloser import CallTimeoutError
from recloser.clients import guard

pytestmark = pytest.mark.slow

MIGRATION = """
from alembic import op
from flask import current_app
from sqlalchemy import text

revision, down_revision = "1", None

def upgrade():
    op.execute("INSERT INTO item (name) SELECT 'by op' FROM pg_sleep(0.35)")
    session = current_app.extensions["sqlalchemy"].session
    session.execute(text("INSERT INTO item (name) SELECT 'by session' FROM pg_sleep(0.35)"))
    session.commit()
"""


@pytest.mark.instrumentors
@pytest.mark.parametrize("order", ["tracers first", "guards first"])
def test_opentelemetry_and_sentry_see_each_query_once(run_program, postgres, order):
    assert run_program("beside_tracers", order, postgres.port) == {
        "django": {"statuses": [200, 504, 503], "sentry": 1, "otel": ["psycopg"]},
        "engine": {"statuses": [200, 504, 503], "sentry": 1, "otel": ["psycopg", "sqlalchemy"]},
        "requests": 6,
    }


def test_pages_work_under_the_debug_toolbar_and_stay_guarded(run_program, postgres):
    seen = run_program("under_debug_toolbar", postgres.port)
    assert seen["statuses"] == [200, 504, 503]
    assert "[(6,), (7,)]" in seen["page"]
    assert "2 queries in" in seen["page"]


@pytest.mark.filterwarnings("ignore:'get_engine' is deprecated")  # in Flask-Migrate's env.py
def test_a_migration_has_no_deadline(database, registry, tmp_path, monkeypatch):
    monkeypatch.setattr("logging.config.fileConfig", lambda *_: None)  # which disables loggers
    app, breaker = Flask(__name__), registry.register("db")
    app.config["SQLALCHEMY_DATABASE_URI"] = database.url
    app.config["SQLALCHEMY_ENGINE_OPTIONS"] = {"connect_args": {"options": database.options}}
    db = SQLAlchemy(app)
    flask_migrate.Migrate(app, db, directory=str(tmp_path))
    with app.app_context():
        engine = guard(db.engine, breaker)
        flask_migrate.init()
        (tmp_path / "versions" / "1.py").write_text(MIGRATION)
        engine.connect().close()
        breaker.configure(call_timeout=0.25)
        flask_migrate.upgrade()
        with pytest.raises(CallTimeoutError):
            db.session.execute(text("SELECT pg_sleep(20)"))
    engine.dispose()
    assert database.rows == ["by op", "by session"]


def test_a_connections_info_holds_only_what_the_program_put_there(registry):
    engine = guard(create_engine("sqlite://"), registry.register("db", call_timeout=30))
    with engine.connect() as connection:
        connection.info["tenant"] = 7
        assert json.dumps(connection.info) == '{"tenant": 7}'
        connection.execute(text("SELECT 1"))
        assert json.dumps(connection.info) == '{"tenant": 7}'
    engine.dispose()


def test_nothing_of_ours_is_put_on_an_engine_or_keeps_it_alive(registry, tmp_path):
    def parts():
        return engine, engine.dialect, engine.pool, engine.pool._pool

    def ours():
        values = [value for part in parts() for value in vars(part).values()]
        return [each for each in values if hasattr(each, "__wrapped__")]

    engine = create_engine(f"sqlite:///{tmp_path}/shop.db")
    guard(engine, registry.register("db", call_timeout=30))
    with engine.connect() as connection:
        connection.execute(text("SELECT 1"))
    assert ours() == []
    references = [weakref.ref(part) for part in parts()]
    engine.dispose()
    engine = connection = None
    gc.collect()
    assert [each() for each in references] == [None] * 4


def test_an_engine_that_is_not_guarded_is_left_alone(registry, tmp_path):
    guarded, other = (create_engine(f"sqlite:///{tmp_path}/shop.db") for _ in range(2))
    guard(guarded, breaker := registry.register("db"))
    breaker.force_open()
    with other.connect() as connection:
        assert connection.scalar(text("SELECT 1")) == 1
    other.dispose()
