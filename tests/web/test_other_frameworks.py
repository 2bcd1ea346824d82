"""`refusal`, and the recipes of docs/frameworks.md as they are printed there."""

import json
import sys
from types import ModuleType

import anyio
import pytest

import recloser.wsgi
from harness.servers import ROOT
from recloser import BulkheadFullError, CallTimeoutError, CircuitOpenError, Registry, refusal
from tests.core.scenes import chained
from tests.test_docs import blocks
from tests.web.sites import counts, raising
from tests.web.wire import Call, call_asgi, call_wsgi

ERRORS = [
    CircuitOpenError("db", 2.5),
    BulkheadFullError("db"),
    CallTimeoutError("db"),
    chained(KeyError(), CircuitOpenError("db")),
    ExceptionGroup("", [CallTimeoutError("db")]),
]


@pytest.mark.parametrize("error", ERRORS, ids=repr)
def test_refusal_is_what_an_adapter_sends(registry, error):
    sent = call_wsgi(recloser.wsgi.CircuitBreakerMiddleware(raising(error), registry), Call())
    answer = refusal(error)
    assert (answer.status, json.loads(answer.body)) == (sent.status, sent.json)
    assert {name.lower(): value for name, value in answer.headers.items()} == sent.headers


@pytest.mark.parametrize(
    "error", [TimeoutError(), KeyboardInterrupt(), ExceptionGroup("", [*ERRORS, KeyError()])]
)
def test_any_other_error_has_no_refusal(error):
    assert refusal(error) is None


def test_refusal_takes_an_exception():
    with pytest.raises(TypeError, match="takes an exception, not <class"):
        refusal(CircuitOpenError)
    with pytest.raises(TypeError, match="accept takes the text of an Accept header"):
        refusal(CircuitOpenError("db"), b"text/html")


@pytest.fixture(params=["litestar", "quart"])
def recipe(request, monkeypatch):
    monkeypatch.setenv("RECLOSER_TOKEN", "s3cret")
    [source] = (x for x in blocks(ROOT / "docs/frameworks.md") if f"from {request.param} " in x)
    # Litestar's default logging takes over the root logger of the process.
    source = source.replace("Litestar([results],", "Litestar([results], logging_config=None,")

    def run(routes=None):
        module = ModuleType("recipe")
        module.__file__ = __file__
        monkeypatch.setitem(sys.modules, "recipe", module)
        guarded = f'registry, routes={{"/": registry.register("{routes}").name}})'
        exec(source.replace("registry)", guarded) if routes else source, vars(module))
        module.get = lambda *call: anyio.run(call_asgi, module.app, Call(*call))
        return module

    return run


def test_a_recipe_refuses_and_serves_the_status_with_its_controls(recipe):
    site = recipe()
    assert site.get("/").json == ["teapot"]
    order = ("POST", {"authorization": "Bearer s3cret"}, b'{"action": "open", "duration": 30}')
    assert site.get("/_breakers/search", *order).json["state"] == "open"
    result = site.get("/")
    assert (result.status, result.json["breaker"], result.error) == (503, "search", None)
    assert result.headers["content-type"] == "application/problem+json"
    assert 25 < int(result.headers["retry-after"]) <= 30
    assert site.get("/_breakers").json["status"] == "degraded"
    assert site.get("/nowhere").status == 404


def test_a_recipe_gives_a_browser_a_page(recipe):
    site = recipe()
    site.search.force_open()
    result = site.get("/", "GET", {"accept": "text/html"})
    assert (result.status, result.headers["content-type"]) == (503, "text/html; charset=utf-8")
    assert result.text.startswith("<!doctype html>")


def test_refusal_logs_a_timeout_once_and_no_rejection(caplog):
    timeout = CallTimeoutError("db")
    for error in (CircuitOpenError("db"), timeout, timeout):
        refusal(error)
    Registry().close()
    assert [(each.name, each.exc_info[1]) for each in caplog.records] == [
        ("recloser.errors", timeout)
    ]


def test_a_recipes_route_is_guarded_and_not_blamed_for_another_breaker(recipe):
    site = recipe(routes="page")
    assert site.get("/").status == 200
    site.search.force_open()
    assert site.get("/").json["breaker"] == "search"
    site.registry["page"].force_open()
    assert site.get("/").json["breaker"] == "page"
    assert counts(site.registry, "page") == {"success": 1, "ignored": 1, "rejected": 1}
