"""The extension among the parts of Flask, and its configuration."""

import asyncio
import io
import threading

import flask
import pytest
from flask import g, request
from flask.sessions import SecureCookieSessionInterface

from recloser import BreakerError, CircuitOpenError
from recloser.flask import Recloser
from tests.web.sites import PATIENCE, counts, raising
from tests.web.wire import Call, call_wsgi

ROUTES = {"/": "db"}


@pytest.fixture(params=[False, True], ids=["production", "testing"])
def app(request):
    app = flask.Flask(__name__)
    app.testing = request.param
    return app


@pytest.fixture(params=[None, 60], ids=["untimed", "timed"])
def guarded(request, app, registry, db):
    db.configure(call_timeout=request.param)
    Recloser(registry, app=app, routes=ROUTES)
    return app


def get(app, target="/", **details):
    return call_wsgi(app, Call(target, **details))


def with_blueprint(app, view, handlers):
    blueprint = flask.Blueprint("part", __name__)
    blueprint.add_url_rule("/", "view", view)
    for kind, handler in handlers.items():
        blueprint.register_error_handler(kind, handler)
    app.register_blueprint(blueprint)


@pytest.mark.parametrize("grouped", [False, True])
def test_catch_all_handlers_do_not_hide_a_rejection(app, registry, grouped):
    error = CircuitOpenError("db")
    Recloser(registry, app=app)
    app.register_error_handler(Exception, lambda _: ("app", 500))
    view = raising(ExceptionGroup("", [error]) if grouped else error)
    app.add_url_rule("/app", "app", view)
    app.add_url_rule("/other", "other", raising(KeyError()))
    with_blueprint(app, view, {Exception: lambda _: ("blueprint", 500)})
    assert [get(app, path).status for path in ("/", "/app")] == [503, 503]
    assert get(app, "/other").text == "app"


@pytest.mark.parametrize("kind", [CircuitOpenError, BreakerError])
def test_the_apps_own_handler_beats_a_fallback_and_a_catch_all(app, registry, search, kind):
    app.register_error_handler(kind, lambda error: (error.name, 418))
    Recloser(registry, app=app, fallbacks={"*": lambda _: "fallback"})
    with_blueprint(app, search(str), {Exception: lambda _: ("blueprint", 500)})
    assert (get(app).status, get(app).text) == (418, "search")


def test_a_blueprints_own_handler_beats_the_apps(guarded, db):
    guarded.register_error_handler(CircuitOpenError, lambda _: "app")
    with_blueprint(guarded, str, {BreakerError: lambda _: "blueprint"})
    db.force_open()
    assert get(guarded).text == "blueprint"


@pytest.mark.parametrize("hook", ["before_request", "after_request", "handler", "session"])
def test_a_rejection_outside_the_view_is_a_503_too(app, registry, search, hook):
    class Sessions(SecureCookieSessionInterface):
        open_session = search(SecureCookieSessionInterface.open_session)

    Recloser(registry, app=app)
    if hook == "session":
        app.session_interface = Sessions()
    else:
        getattr(app, hook, app.errorhandler(404))(search(lambda *_: None))
    result = get(app)
    assert (result.status, result.json["breaker"], result.error) == (503, "search", None)


def test_after_request_sees_a_refusal(guarded, db):
    guarded.after_request(lambda response: response.headers.add("X-Seen", "yes") or response)
    db.force_open()
    result = get(guarded)
    assert (result.status, result.headers["x-seen"]) == (503, "yes")


def test_a_login_check_comes_before_the_route_but_not_the_status(guarded, registry):
    guarded.before_request(lambda: flask.abort(401))
    assert (get(guarded).status, get(guarded, "/_breakers").status) == (401, 200)
    assert counts(registry) == {}


@pytest.mark.parametrize(
    ("error", "status", "outcome"),
    [(KeyError, 500, "ignored"), (OSError, 500, "failure"), (OSError, 404, "success")],
)
def test_a_handled_error_is_judged_by_its_response_and_by_ignore(
    guarded, registry, db, error, status, outcome
):
    db.configure(ignore=KeyError)
    with_blueprint(guarded, raising(error), {Exception: lambda _: ("handled", status)})
    assert (get(guarded).status, counts(registry)) == (status, {outcome: 1})


@pytest.mark.parametrize(("status", "outcome"), [(404, "success"), (502, "failure")])
def test_abort_is_judged_as_its_response(guarded, registry, db, status, outcome):
    db.configure(fail_on=OSError)
    guarded.get("/")(lambda: flask.abort(status))
    assert (get(guarded).status, counts(registry)) == (status, {outcome: 1})


def test_a_client_that_leaves_during_its_upload_is_ignored(guarded, registry):
    guarded.post("/")(lambda: request.get_data())
    call = Call("/", "POST", {"content-length": "100"}, b"half")
    assert call_wsgi(guarded, call, checked=False).status == 400
    assert counts(registry) == {"ignored": 1}


@pytest.mark.parametrize("is_async", [False, True])
def test_a_guarded_view_has_request_g_and_the_session(guarded, registry, db, is_async):
    def view():
        g.seen = flask.session["name"] = db.call(lambda: f"{g.user} {request.args['q']}")
        return "ok"

    async def async_view():
        return view()

    guarded.secret_key = "for the session"
    guarded.before_request(lambda: setattr(g, "user", "ada"))
    guarded.after_request(lambda response: response.set_data(g.seen) or response)
    guarded.get("/")(async_view if is_async else view)
    result = get(guarded, "/?q=tea")
    assert (result.text, "set-cookie" in result.headers) == ("ada tea", True)
    assert counts(registry) == {"success": 1}


def test_an_async_view_times_out_on_each_new_loop_and_has_an_async_fallback(app, registry, db):
    breakers = Recloser(registry, app=app)
    db.configure(call_timeout=0.01)

    @breakers.fallback("db")
    async def spare(error):
        return {"error": type(error).__name__, "path": request.path}

    @app.get("/")
    @db
    async def view():
        await asyncio.sleep(PATIENCE)

    errors = ["CallTimeoutError", "CallTimeoutError", "CircuitOpenError"]
    assert [get(app).json for _ in errors] == [{"error": name, "path": "/"} for name in errors]


@pytest.mark.parametrize(("leave_after", "outcome"), [(None, "success"), (1, "ignored")])
def test_stream_with_context_keeps_the_request(guarded, registry, db, leave_after, outcome):
    @guarded.get("/")
    def view():
        return flask.stream_with_context(db.call(request.args.get, name) for name in "ab")

    result = get(guarded, "/?a=1&b=2", leave_after=leave_after)
    assert (result.text, result.error) == ("12"[:leave_after], None)
    assert (counts(registry), flask.has_request_context()) == ({outcome: 1}, False)


def test_send_file_passes(guarded, registry):
    guarded.get("/")(lambda: flask.send_file(io.BytesIO(b"report"), "text/plain"))
    assert (get(guarded).text, counts(registry)) == ("report", {"success": 1})


def test_a_response_that_comes_after_the_timeout_is_closed(app, registry, db):
    answered, closed = threading.Event(), threading.Event()
    db.configure(call_timeout=0.02)
    Recloser(registry, app=app, routes=ROUTES)

    @app.get("/")
    def view():
        answered.wait(PATIENCE)
        (response := flask.Response()).call_on_close(closed.set)
        return response, 200

    assert get(app).status == 504
    answered.set()
    assert closed.wait(PATIENCE)


def test_one_extension_serves_every_app_of_a_factory(registry, db, search):
    breakers = Recloser(registry, routes=ROUTES)
    breakers.fallback("db")(lambda _: flask.current_app.name)

    def create_app(name):
        app = flask.Flask(name)
        app.config["RECLOSER_STATUS_PATH"] = f"/{name}"
        app.add_url_rule("/search", "search", search(str))
        breakers.init_app(app)
        return app

    apps = [create_app("first"), create_app("second")]
    breakers.fallback("*")(lambda _: "added later")
    db.force_open()
    assert [get(app).text for app in apps] == ["first", "second"]
    assert [get(app, "/search").text for app in apps] == ["added later"] * 2
    assert [get(app, "/first").status for app in apps] == [200, 404]


def test_misuse_is_an_error_that_states_the_fix(app):
    with pytest.raises(TypeError, match=r"Recloser\(app=app\)"):
        Recloser(app)
    breakers = Recloser(app=app)
    assert app.extensions["recloser"] is breakers
    with pytest.raises(RuntimeError, match="has a Recloser already"):
        breakers.init_app(app)
    with pytest.raises(TypeError, match="takes a breaker's name"):
        breakers.fallback(print)
    with pytest.raises(ValueError, match="no breaker is registered as 'nope'"):
        breakers.fallback("nope")(print)


def test_config_declares_breakers_and_gives_the_options(app):
    app.config.update(
        RECLOSER_BREAKERS={"db": {"failure_threshold": "1", "open_timeout": "2m"}},
        RECLOSER_ROUTES=ROUTES,
        RECLOSER_FALLBACKS={"db": lambda error: str(round(error.retry_after, -1))},
        RECLOSER_STATUS_PATH="/health",
        RECLOSER_TOKEN="t",
        RECLOSER_PRIVATE="Yes",
    )
    Recloser(app=app)
    app.get("/")(lambda: ("", 500))
    assert (get(app).status, get(app).text) == (500, "120.0")
    assert get(app, "/health").status == 401
    assert get(app, "/health/db", headers={"authorization": "Bearer t"}).json["state"] == "open"


def test_config_may_come_from_flasks_prefixed_environment(app, registry, db, monkeypatch):
    given = {"BREAKERS__DB__CALL_TIMEOUT": ".5", "BREAKERS__DB__SHADOW": "True", "TOKEN": "1234"}
    for name, value in given.items():
        monkeypatch.setenv(f"FLASK_RECLOSER_{name}", value)
    app.config.from_prefixed_env()
    Recloser(registry, app=app)
    shown = get(app, "/_breakers/db?detail", headers={"authorization": "Bearer 1234"}).json
    wanted = {"call_timeout": 0.5, "shadow": True, "failure_threshold": 2}
    assert (shown["authorized"], wanted.items() <= shown["settings"].items()) == (True, True)


def test_the_environment_beats_config_for_a_setting(app, registry, monkeypatch):
    monkeypatch.setenv("RECLOSER_BREAKERS__DB__FAILURE_THRESHOLD", "9")
    app.config["RECLOSER_BREAKERS"] = {"db": {"failure_threshold": 3}}
    Recloser(registry, app=app)
    assert get(app, "/_breakers/db?detail").json["threshold"] == 9


@pytest.mark.parametrize(("argument", "token"), [("code", "code"), (None, "config")])
def test_an_argument_beats_config_unless_it_is_none(app, registry, argument, token):
    app.config.update(RECLOSER_TOKEN="config", RECLOSER_PRIVATE=True)
    Recloser(registry, app=app, token=argument)
    assert get(app, "/_breakers", headers={"authorization": f"Bearer {token}"}).status == 200


def test_config_can_turn_the_status_off(app):
    app.config["RECLOSER_STATUS_PATH"] = "off"
    Recloser(app=app)
    assert get(app, "/_breakers").status == 404


def test_config_chooses_the_store(app, tmp_path):
    app.config["RECLOSER_STORE"] = f"sqlite:///{tmp_path}/breakers.db"
    breakers = Recloser(app=app)
    try:
        assert get(app, "/_breakers").json["store"]["kind"] == "sqlite"
    finally:
        breakers.registry.close()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"RECLOSER_TOKN": "t"}, "did you mean 'RECLOSER_TOKEN'"),
        ({"RECLOSER_BREAKERS": {"db": {"call_timout": 1}}}, "did you mean 'call_timeout'"),
        ({"RECLOSER_BREAKERS": {"db": {"call_timeout": "soon"}}}, "call_timeout takes"),
        ({"RECLOSER_FALLBACKS": "spare"}, "RECLOSER_FALLBACKS takes a dict"),
        ({"RECLOSER_PRIVATE": "maybe"}, "RECLOSER_PRIVATE takes"),
    ],
)
def test_a_mistake_in_config_stops_start_up(app, config, message):
    app.config.update(config)
    with pytest.raises((TypeError, ValueError), match=message):
        Recloser(app=app)


@pytest.mark.parametrize(("configured", "status"), [(False, 200), (None, 401), ("", 401)])
def test_config_beats_the_environment_for_an_option_it_gives(app, monkeypatch, configured, status):
    monkeypatch.setenv("RECLOSER_PRIVATE", "true")
    app.config.update(RECLOSER_PRIVATE=configured, RECLOSER_TOKEN="t")
    Recloser(app=app)
    assert get(app, "/_breakers").status == status


@pytest.mark.parametrize("path", ["/", "/_breakers"])
def test_stray_overrides_are_reported_at_the_first_request(app, monkeypatch, caplog, path):
    for name in ("JOKES", "JOKS"):
        monkeypatch.setenv(f"RECLOSER_BREAKERS__{name}__CALL_TIMEOUT", "2")
    login = app.before_request(lambda: ("", 401))
    Recloser(app=app).registry.register("jokes")
    assert caplog.messages == []
    assert get(app, path).status == (401 if path == "/" else 200)
    [message] = caplog.messages
    assert message.startswith("RECLOSER_BREAKERS__JOKS__* has no effect")
    assert app.before_request_funcs[None] == [login]
