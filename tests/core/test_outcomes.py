import asyncio
import copy
import multiprocessing
import pickle
import urllib.error
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from http import HTTPStatus

import aiohttp
import httpx
import pytest
import requests
import starlette.exceptions
import werkzeug.exceptions

from recloser import BreakerError, BulkheadFullError, CallTimeoutError, CircuitOpenError
from tests.core.scenes import (
    ASYNC_FUNCTIONS,
    FUNCTIONS,
    DownError,
    HTTPError,
    calls,
    fail,
    status,
    succeed,
    through,
    throw,
)


@pytest.fixture
def outcome(registry):
    def of(error, **settings):
        with pytest.raises(type(error)) as caught:
            registry.register("dep", **settings).call(throw, error)
        assert caught.value is error
        [counted] = calls(registry)
        return counted

    return of


def carrying(**attributes):
    return type("ClientError", (Exception,), attributes)()


def from_requests(code):
    response = requests.Response()
    response.status_code = code
    return requests.HTTPError(response=response)


def from_urllib(code):
    error = urllib.error.HTTPError("", code, "", {}, None)
    error.close()
    return error


CARRIERS = {
    "httpx": lambda code: httpx.HTTPStatusError("", request=None, response=httpx.Response(code)),
    "requests": from_requests,
    "aiohttp": lambda code: aiohttp.ClientResponseError(None, (), status=code),
    "urllib": from_urllib,
    "starlette": starlette.exceptions.HTTPException,
    "werkzeug": lambda code: werkzeug.exceptions.default_exceptions[code](),
    "botocore": lambda code: carrying(response={"ResponseMetadata": {"HTTPStatusCode": code}}),
    "google": lambda code: carrying(code=HTTPStatus(code)),
}


@pytest.mark.parametrize("library", CARRIERS)
@pytest.mark.parametrize(
    ("code", "expected"),
    [(400, "success"), (404, "success"), (408, "failure"), (429, "failure"), (500, "failure")],
)
def test_a_4xx_is_an_answer_unless_it_says_slow_or_swamped(outcome, library, code, expected):
    assert outcome(CARRIERS[library](code)) == expected


@pytest.mark.parametrize(
    "error",
    [
        carrying(code=404),
        carrying(status="404"),
        carrying(status_code=200),
        carrying(response={}),
        carrying(response=property(lambda self: 1 / 0)),
        carrying(__str__=lambda self: 1 / 0),
    ],
    ids=["driver code", "text", "200", "empty", "broken property", "broken str"],
)
def test_an_error_with_no_4xx_status_is_a_failure(outcome, error):
    assert outcome(error) == "failure"


class Interruption(BaseException):
    pass


@pytest.mark.parametrize(
    ("error", "settings", "expected"),
    [
        (KeyError(), {"fail_on": LookupError}, "failure"),
        (KeyError(), {"fail_on": OSError}, "ignored"),
        (KeyError(), {"fail_on": [OSError, KeyError]}, "failure"),
        (KeyError(), {"fail_on": OSError | KeyError}, "failure"),
        (KeyError(), {"fail_on": ()}, "ignored"),
        (KeyError(1), {"fail_on": lambda error: error.args}, "failure"),
        (KeyError(), {"fail_on": lambda error: error.args}, "ignored"),
        (KeyError(), {"ignore": LookupError}, "ignored"),
        (KeyError(), {"fail_on": LookupError, "ignore": KeyError}, "ignored"),
        (KeyError(1), {"ignore": lambda error: error.args}, "ignored"),
        (HTTPError(404), {"fail_on": HTTPError}, "success"),
        (HTTPError(404), {"ignore": HTTPError}, "ignored"),
        (HTTPError(401), {"fail_on": lambda error: True}, "failure"),
        (werkzeug.exceptions.NotFound(), {"fail_on": werkzeug.exceptions.NotFound}, "failure"),
        (asyncio.CancelledError(), {}, "ignored"),
        (asyncio.CancelledError(), {"fail_on": BaseException}, "ignored"),
        (KeyboardInterrupt(), {"fail_on": lambda error: True}, "ignored"),
        (Interruption(), {"fail_on": (Exception, Interruption)}, "failure"),
        (BulkheadFullError("other"), {}, "ignored"),
        (CallTimeoutError("other"), {}, "failure"),
        (ExceptionGroup("", [CircuitOpenError("other"), DownError()]), {}, "failure"),
        (ExceptionGroup("", [ExceptionGroup("", [CircuitOpenError("other")])]), {}, "ignored"),
        (ExceptionGroup("", [KeyError()]), {"ignore": KeyError}, "ignored"),
        (ExceptionGroup("", [OSError()]), {"fail_on": OSError}, "failure"),
        (ExceptionGroup("", [HTTPError(404)]), {}, "success"),
    ],
)
def test_fail_on_and_ignore_decide_what_an_error_counts_as(outcome, error, settings, expected):
    assert outcome(error, **settings) == expected


@pytest.mark.parametrize("setting", ["fail_on", "ignore"])
def test_a_predicate_that_raises_is_logged_and_passed_over(outcome, caplog, setting):
    assert outcome(DownError(), **{setting: lambda error: 1 / 0}) == "failure"
    assert "ZeroDivisionError" in caplog.text


def test_an_ignored_call_neither_ends_a_run_nor_lengthens_it(registry):
    breaker = registry.register("dep", failure_threshold=2, ignore=KeyError)
    fail(breaker)
    fail(breaker, 5, KeyError())
    assert breaker.state == "closed"
    fail(breaker)
    assert breaker.state == "open"


def test_a_404_ends_a_run_of_failures(registry):
    breaker = registry.register("dep", failure_threshold=2)
    fail(breaker)
    fail(breaker, 5, HTTPError(404))
    fail(breaker)
    assert breaker.state == "closed"


@pytest.mark.anyio
@pytest.mark.parametrize("style", FUNCTIONS + ASYNC_FUNCTIONS)
async def test_fail_if_counts_a_result_and_still_returns_it(registry, style):
    breaker = registry.register("dep", failure_threshold=1, fail_if=lambda code: code >= 500)
    assert await through(style, breaker, lambda: 200) == 200
    assert await through(style, breaker, lambda: 503) == 503
    assert (breaker.state, calls(registry)) == ("open", {"success": 1, "failure": 1})


def test_fail_if_is_not_asked_about_a_block_or_a_generator(registry):
    breaker = registry.register("dep", fail_if=lambda result: True)
    with breaker, nullcontext():
        pass
    list(breaker(lambda: (yield))())
    assert calls(registry) == {"success": 2}


def test_a_fail_if_that_raises_is_logged_and_the_call_ignored(registry, caplog):
    succeed(registry.register("dep", fail_if=lambda result: 1 / 0))
    assert calls(registry) == {"ignored": 1}
    assert "fail_if raised" in caplog.text


def test_the_status_names_the_last_error(registry):
    fail(registry.register("dep"))
    assert status(registry)["last_error"] == "DownError"


# Errors

ERRORS = [
    CircuitOpenError("dep", 1.5, key="tenant"),
    CallTimeoutError("dep", 2.0, key="tenant"),
    BulkheadFullError("dep", key="tenant"),
]


def fields(error):
    return type(error), vars(error), str(error)


@pytest.mark.parametrize("error", ERRORS, ids=repr)
def test_an_error_names_its_breaker_and_not_its_key(error):
    assert isinstance(error, BreakerError)
    assert isinstance(error, TimeoutError) == isinstance(error, CallTimeoutError)
    assert "'dep'" in str(error)
    assert "tenant" not in f"{error} {error!r}"


@pytest.mark.parametrize("error", ERRORS, ids=repr)
def test_an_error_is_copied_and_pickled_with_its_fields(error):
    assert fields(copy.copy(error)) == fields(pickle.loads(pickle.dumps(error))) == fields(error)


def test_a_rejection_crosses_a_process_pool(registry):
    breaker = registry.register("dep", failure_threshold=1, open_timeout=30)
    fail(breaker)
    with pytest.raises(CircuitOpenError) as caught:
        succeed(breaker)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        back = pool.submit(copy.copy, caught.value).result()
    assert (type(back), back.name, back.retry_after) == (CircuitOpenError, "dep", 30)
