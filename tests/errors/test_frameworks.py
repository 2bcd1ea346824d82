"""Web frameworks' errors, and their handlers for an error that was raised `from` a rejection."""

import json
import subprocess
import sys
from typing import Annotated

import fastapi
import flask
import pytest
from django.core import exceptions, paginator
from starlette.responses import Response
from werkzeug.exceptions import ServiceUnavailable
from werkzeug.routing import RequestRedirect

from harness.servers import ROOT
from recloser import CircuitOpenError
from recloser.flask import Recloser
from recloser.starlette import CircuitBreakerMiddleware
from tests.core.scenes import calls, chained, throw
from tests.errors.verdicts import outcome
from tests.versions import is_before
from tests.web.wire import Call, call_asgi


@pytest.mark.slow
def test_django_on_postgresql(postgres):
    command = [sys.executable, "-m", "tests.errors.django_scenes", str(postgres.port)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        "duplicate key": "success",
        "bad value": "success",
        "deadlock": "success",
        "no row": "success",
        "two rows": "success",
        "no row to update": "success",
        "404": "success",
        "DRF's 404": "success",
        "invalid": "ignored",
        "not a number": "ignored",
        "broken transaction": "ignored",
        "busy pool": "ignored",
        "throttled": "ignored",
        "dead": "failure",
        "dead pool": "failure",
    }


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (exceptions.PermissionDenied(), "ignored"),
        (exceptions.BadRequest(), "ignored"),
        (exceptions.DisallowedHost(), "ignored"),
        (paginator.EmptyPage(), "success"),
        (paginator.PageNotAnInteger(), "success"),
        (fastapi.HTTPException(307), "success"),
        (RequestRedirect("/there"), "success"),
    ],
)
def test_what_a_view_raises(error, expected):
    assert outcome(error) == expected


@pytest.mark.anyio
async def test_a_bad_request_through_a_dependency_that_holds_the_breaker(registry):
    app, breaker = fastapi.FastAPI(), registry.register("dep")

    async def session():
        async with breaker:
            yield

    @app.get("/")
    async def view(page: int, db: Annotated[None, fastapi.Depends(session)]):
        return page

    assert (await call_asgi(app, Call("/?page=x"))).status == 422
    # Older FastAPI ends its dependencies before it raises, so they see no error.
    assert calls(registry) == {"success" if is_before("fastapi", "0.118") else "ignored": 1}


class SdkError(LookupError):
    pass


def sdk_call(*_):
    raise SdkError from CircuitOpenError("dep")


HANDLERS = [(SdkError, 418), (LookupError, 418), (Exception, 503), (KeyError, 503)]


@pytest.mark.parametrize(("handled", "status"), [*HANDLERS, (CircuitOpenError, 418), (500, 503)])
def test_flasks_handler_for_the_sdks_error_comes_first(handled, status):
    app = flask.Flask(__name__)
    Recloser(app=app)
    app.get("/")(sdk_call)
    app.register_error_handler(handled, lambda error: ("mine", 418))
    assert app.test_client().get("/").status_code == status


@pytest.mark.anyio
@pytest.mark.parametrize(("handled", "status"), HANDLERS)
async def test_starlettes_handler_for_the_sdks_error_comes_first(registry, handled, status):
    app = fastapi.FastAPI(exception_handlers={handled: lambda *_: Response("mine", 418)})
    app.add_middleware(CircuitBreakerMiddleware, registry=registry)
    app.add_route("/", sdk_call)
    assert (await call_asgi(app, Call("/"))).status == status


def test_a_routes_own_503_for_another_breakers_rejection_is_ignored(registry):
    registry.register("dep")
    other = registry.register("other")
    other.force_open()
    app = flask.Flask(__name__)
    Recloser(registry, app=app, routes={"/": "dep"})

    @app.get("/")
    def view():
        try:
            other.call(int)
        except CircuitOpenError as error:
            throw(chained(ServiceUnavailable("mine"), error))

    assert "mine" in app.test_client().get("/").text
    assert calls(registry) == {"ignored": 1}
