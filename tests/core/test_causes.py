"""Errors that are raised `from` others, and errors that only look like a library's."""

import asyncio
import sqlite3

import pytest
import werkzeug.exceptions
from werkzeug.exceptions import NotFound

from recloser import CallTimeoutError, CircuitOpenError
from tests.core.scenes import DownError, HTTPError, calls, chained, fail, succeed, throw


class LookupFailedError(Exception):
    pass


def wrapped(*causes):
    return chained(LookupFailedError(), *causes)


def in_a_circle():
    first = wrapped(KeyError())
    return chained(first.__cause__, first)


def from_its_own_group():
    leaf = LookupFailedError()
    return chained(leaf, ExceptionGroup("", [leaf, HTTPError(404)]))


def while_handling(error):
    outer = LookupFailedError()
    outer.__context__ = error
    return outer


def named(name, *bases):
    return type(name, bases or (Exception,), {})


def of_a_driver(name):
    base = named("DatabaseError", named("Error"))
    names = ("DataError", "IntegrityError", "OperationalError", "ProgrammingError")
    family = {each: named(each, base) for each in names}
    base.family = family  # as its module would keep them
    return family[name]()


class Unhashable(type):
    __hash__ = None


@pytest.mark.parametrize(
    ("error", "settings", "expected"),
    [
        (wrapped(KeyError(), HTTPError(404)), {}, "success"),
        (wrapped(HTTPError(302)), {}, "success"),
        (wrapped(HTTPError(503)), {}, "failure"),
        (wrapped(KeyError()), {}, "failure"),
        (wrapped(CircuitOpenError("other")), {}, "ignored"),
        (wrapped(CallTimeoutError("other")), {}, "failure"),
        (wrapped(ExceptionGroup("", [wrapped(HTTPError(404))])), {}, "success"),
        (chained(HTTPError(404), TimeoutError()), {}, "success"),
        (chained(TimeoutError(), HTTPError(404)), {}, "failure"),
        (chained(ConnectionResetError(), HTTPError(404)), {}, "failure"),
        (wrapped(asyncio.CancelledError(), HTTPError(404)), {}, "failure"),
        (while_handling(HTTPError(404)), {}, "failure"),
        (in_a_circle(), {}, "failure"),
        (from_its_own_group(), {}, "failure"),
        (wrapped(*(KeyError() for _ in range(2000)), HTTPError(404)), {}, "failure"),
        (wrapped(KeyError()), {"ignore": KeyError}, "ignored"),
        (wrapped(KeyError()), {"ignore": lambda error: isinstance(error, KeyError)}, "ignored"),
        (wrapped(HTTPError(503)), {"ignore": LookupFailedError}, "ignored"),
        (chained(TimeoutError(), KeyError()), {"ignore": KeyError}, "failure"),
        (sqlite3.IntegrityError(), {"ignore": sqlite3.Error}, "ignored"),
        (wrapped(DownError()), {"fail_on": DownError}, "failure"),
        (wrapped(DownError()), {"fail_on": LookupFailedError}, "failure"),
        (wrapped(DownError()), {"fail_on": KeyError}, "ignored"),
        (wrapped(NotFound()), {"fail_on": NotFound}, "failure"),
        (wrapped(NotFound()), {"fail_on": LookupFailedError}, "success"),
        (wrapped(NotFound()), {"fail_on": lambda error: True}, "failure"),
        (wrapped(CircuitOpenError("other")), {"fail_on": lambda error: True}, "ignored"),
        (wrapped(KeyError()), {"fail_on": lambda e: type(e) is not LookupFailedError}, "ignored"),
        (sqlite3.IntegrityError(), {"fail_on": sqlite3.DatabaseError}, "success"),
        (sqlite3.IntegrityError(), {"fail_on": (Exception, sqlite3.IntegrityError)}, "failure"),
        (of_a_driver("IntegrityError"), {}, "success"),
        (of_a_driver("DataError"), {}, "success"),
        (of_a_driver("OperationalError"), {}, "failure"),
        (named("DataError")(), {}, "failure"),
        (named("DataError", named("DatabaseError", named("Error")))(), {}, "failure"),
        (named("ValidationError")(), {}, "failure"),
        (named("PoolTimeout")(), {}, "failure"),
        (Unhashable("Odd", (sqlite3.IntegrityError,), {})(), {}, "success"),
    ],
)
def test_the_outermost_known_error_decides(registry, error, settings, expected):
    fail(registry.register("dep", **settings), 1, error)
    assert calls(registry) == {expected: 1}


@pytest.mark.parametrize(
    "error",
    [
        sqlite3.IntegrityError(),
        wrapped(HTTPError(404)),
        wrapped(CircuitOpenError("other")),
        chained(NotFound(), CircuitOpenError("dep")),
        chained(HTTPError(404), CircuitOpenError("dep")),
        ExceptionGroup("", [CircuitOpenError("dep"), CircuitOpenError("other")]),
    ],
)
def test_a_value_fallback_hides_no_answer_and_no_other_breakers_rejection(registry, error):
    with pytest.raises(type(error)):
        registry.register("dep")(fallback=lambda error: "spare")(throw)(error)


@pytest.mark.parametrize("cause", [CircuitOpenError("dep"), CallTimeoutError("dep")])
def test_a_value_fallback_covers_an_error_raised_from_its_breakers(registry, cause):
    breaker = registry.register("dep", fail_on=KeyError)
    assert breaker(fallback=lambda error: "spare")(throw)(wrapped(cause)) == "spare"


@pytest.mark.parametrize(
    "error",
    [
        wrapped(HTTPError(503, {"retry-after": "17"})),
        werkzeug.exceptions.ServiceUnavailable(retry_after=17),
        werkzeug.exceptions.TooManyRequests(retry_after=17),
    ],
)
def test_retry_after_is_read_from_a_cause_and_from_werkzeug(registry, error):
    breaker = registry.register("dep", failure_threshold=1)
    fail(breaker, 1, error)
    with pytest.raises(CircuitOpenError) as caught:
        succeed(breaker)
    assert caught.value.retry_after == 17
