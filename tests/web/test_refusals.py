"""Every adapter: what a breaker's error becomes."""

import pytest
from django.core.exceptions import PermissionDenied
from django.http import Http404
from starlette.exceptions import HTTPException
from werkzeug.exceptions import default_exceptions

from recloser import BulkheadFullError, CallTimeoutError, CircuitBreaker, CircuitOpenError
from recloser.testing import collect_events
from tests.core.scenes import chained
from tests.web.django_sites import DjangoSite
from tests.web.sites import FlaskSite, Page, StarletteSite, WsgiSite, counts, raising


def test_a_healthy_response_is_untouched(site):
    site.view = lambda: Page(b"made", 201, (("content-type", "text/csv"), ("x-own", "1")))
    site.start()
    result = site.get()
    assert (result.status, result.text, result.headers["x-own"]) == (201, "made", "1")
    assert "cache-control" not in result.headers


def test_a_rejection_is_a_503_problem(site, search):
    site.view = search(lambda: Page())
    site.start()
    result = site.get()
    assert (result.status, result.error) == (503, None)
    assert result.json == {
        "type": "about:blank",
        "title": "Service Unavailable",
        "status": 503,
        "detail": "A dependency is unavailable.",
        "breaker": "search",
    }
    assert result.headers == {
        "content-type": "application/problem+json",
        "content-length": str(len(result.text)),
        "cache-control": "no-store",
        "x-content-type-options": "nosniff",
        "retry-after": "30",
    }


@pytest.mark.parametrize(
    ("error", "status", "wait"),
    [
        (CircuitOpenError("db", 27.01), 503, "28"),
        (CircuitOpenError("db", 30.000000000000004), 503, "30"),
        (CircuitOpenError("db", 0), 503, "1"),
        (BulkheadFullError("db"), 503, "1"),
        (CallTimeoutError("db", 2), 504, None),
        (ExceptionGroup("", [ExceptionGroup("", [CircuitOpenError("db", 3)])] * 2), 503, "3"),
    ],
)
def test_each_error_has_its_status_and_a_wait_rounded_up(site, error, status, wait):
    site.view = raising(error)
    site.start()
    result = site.get()
    assert (result.status, result.headers.get("retry-after")) == (status, wait)
    assert result.json["breaker"] == "db"


@pytest.mark.parametrize(
    "error", [KeyError(), TimeoutError(), ExceptionGroup("", [CircuitOpenError("db"), KeyError()])]
)
def test_any_other_exception_passes_through(site, error):
    site.view = raising(error)
    site.start(fallbacks={"*": lambda error: Page()})
    result = site.get()
    assert result.status in (None, 500)
    assert result.error is (None if site.hides_errors else error)


class SdkError(Exception):
    pass


@pytest.mark.parametrize(
    ("error", "status"), [(CircuitOpenError("db", 3), 503), (CallTimeoutError("db"), 504)]
)
def test_an_error_raised_from_a_breakers_gets_its_refusal(site, error, status):
    site.view = raising(chained(KeyError(), SdkError(), error))
    site.start()
    result = site.get()
    assert (result.status, result.json["breaker"], result.error) == (status, "db", None)


def test_an_error_raised_from_a_rejection_gets_its_fallback_and_spares_the_route(
    site, registry, db, search
):
    site.view = raising(chained(SdkError(), CircuitOpenError("search")))
    site.start(routes={"/": "db"}, fallbacks={"search": lambda error: Page(error.name.encode())})
    assert (site.get().text, counts(registry)) == ("search", {"ignored": 1})


def test_an_error_raised_while_handling_a_rejection_passes_through(site):
    error = SdkError()
    error.__context__ = CircuitOpenError("db")
    site.view = raising(error)
    site.start()
    assert site.get().status in (None, 500)


@pytest.mark.parametrize("status", [404, 503])
def test_a_response_raised_from_a_rejection_is_left_alone(site, status):
    is_wsgi = isinstance(site, WsgiSite)
    response = default_exceptions[status]() if is_wsgi else HTTPException(status)
    if isinstance(site, DjangoSite):  # which has no exception for a 503
        status, response = (404, Http404()) if status == 404 else (403, PermissionDenied())
    site.view = raising(chained(response, CircuitOpenError("db")))
    site.start(fallbacks={"*": lambda error: Page()})
    result = site.get()
    if isinstance(site, FlaskSite | StarletteSite | DjangoSite):
        assert result.status == status
    else:  # whatever is around the middleware makes the response
        assert result.error is response


def test_a_refusal_to_head_has_no_body(site, search):
    site.view = search(lambda: Page())
    site.start()
    result = site.get(method="HEAD")
    assert (result.status, result.text) == (503, "")
    assert result.headers == site.get().headers


def test_a_refusal_shows_no_key_and_no_reason(site, registry):
    tenants = registry.family("tenants")
    tenants["acme"].force_open("unpaid")
    site.view = tenants["acme"](lambda: Page())
    site.start()
    result = site.get()
    assert (result.status, result.json["breaker"]) == (503, "tenants")
    assert not any(word in str(result) for word in ("acme", "unpaid"))


def test_a_rejection_after_the_body_began_propagates(site, search):
    def body():
        yield b"first"
        yield search.call(bytes)

    site.view = lambda: Page(body())
    site.start(fallbacks={"*": lambda error: Page()})
    result = site.get()
    assert (result.status, result.text) == (200, "first")
    assert isinstance(result.error, CircuitOpenError)


def test_a_stream_goes_at_the_pace_of_its_reader(site):
    numbers = iter(range(1000))
    site.view = lambda: Page(b"%d" % number for number in numbers)
    site.start()
    assert site.get(leave_after=2).chunks == [b"0", b"1"]
    assert next(numbers) <= 3


def test_a_named_fallback_comes_before_the_one_for_the_rest(site, db, search):
    site.start(fallbacks={"*": lambda error: Page(error.name.encode()), "db": lambda _: Page(b"1")})
    db.force_open()
    site.view = db(lambda: Page())
    assert site.get().text == "1"
    site.view = search(lambda: Page())
    assert site.get().text == "search"


def test_a_breaker_without_a_fallback_gets_the_plain_refusal(site, db, search):
    site.view = search(lambda: Page())
    site.start(fallbacks={"db": lambda error: Page()})
    assert site.get().status == 503


@pytest.mark.parametrize("error", [CallTimeoutError("db"), BulkheadFullError("db")])
def test_a_fallback_gets_each_kind_of_error(site, db, error):
    seen = []
    site.view = raising(error)
    site.start(fallbacks={"db": lambda error: seen.append(error) or Page()})
    assert (site.get().status, seen) == (200, [error])


def test_a_fallback_is_an_event_and_no_success(site, registry, search):
    site.view = search(lambda: Page())
    site.start(fallbacks={"search": lambda error: Page(iter([b"a", b"b"]))})
    with collect_events(registry, "fallback") as events:
        assert site.get().chunks == [b"a", b"b"]
    assert [event.name for event in events] == ["search"]
    assert counts(registry, "search") == {"failure": 1, "rejected": 1}


def test_a_familys_fallback_goes_by_its_name(site, registry):
    tenants = registry.family("tenants")
    tenants["acme"].force_open()
    site.view = tenants["acme"](lambda: Page())
    site.start(fallbacks={"tenants": lambda error: Page(error.key.encode())})
    assert site.get().text == "acme"


def test_the_fallback_for_the_rest_covers_a_breaker_outside_the_registry(site):
    alone = CircuitBreaker("alone")
    alone.force_open()
    site.view = alone(lambda: Page())
    site.start(fallbacks={"*": lambda error: Page(b"spare")})
    assert site.get().text == "spare"


@pytest.mark.parametrize(
    ("status", "own", "wait"),
    [(503, (), "30"), (503, (("Retry-After", "7"),), "7"), (200, (), None)],
)
def test_a_fallbacks_503_says_when_to_come_back(site, search, status, own, wait):
    site.view = search(lambda: Page())
    site.start(fallbacks={"*": lambda error: Page(b"sorry", status, Page().headers + own)})
    result = site.get()
    assert (result.text, result.headers.get("retry-after")) == ("sorry", wait)


@pytest.mark.parametrize("broken", [raising(KeyError()), raising(CircuitOpenError("db")), str])
def test_a_broken_fallback_is_logged_and_the_plain_503_is_sent(site, search, caplog, broken):
    site.view = search(lambda: Page())
    site.start(fallbacks={"search": broken})
    caplog.clear()
    result = site.get()
    assert (result.status, result.json["breaker"], result.error) == (503, "search", None)
    [record] = caplog.records
    assert "fallback for breaker 'search'" in record.message
    assert record.exc_info


def test_a_fallback_that_breaks_after_its_body_began_propagates(site, search):
    site.view = search(lambda: Page())
    site.start(fallbacks={"*": lambda error: Page(b"%d" % (1 // n) for n in (1, 0))})
    result = site.get()
    assert (result.status, result.text, type(result.error)) == (200, "1", ZeroDivisionError)


# A setting goes by its own name, and its value may be text.
AS_SETTINGS = {
    "fallbacks takes a dict": ({"fallbacks": [str]}, "RECLOSER_FALLBACKS takes a dict"),
    "routes takes a dict": ({"routes": ["/"]}, "RECLOSER_ROUTES takes a dict"),
    "no option 'route'; did you mean 'routes'": ({"route": {}}, "did you mean 'RECLOSER_ROUTES'"),
    "status_path takes a path": ({"status_path": "/"}, "RECLOSER_STATUS_PATH takes a path"),
    "private takes True or False": ({"private": "ture"}, "RECLOSER_PRIVATE takes true or false"),
}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fallbacks": {"bd": str}}, "fallbacks: no breaker is registered as 'bd'"),
        ({"fallbacks": {"db": "sorry"}}, "fallback for 'db' must be a function"),
        ({"fallbacks": [str]}, "fallbacks takes a dict"),
        ({"routes": {"/": "dbs"}}, "routes: .* 'dbs'; did you mean 'db'"),
        ({"routes": {"/": ["db"]}}, "routes takes a breaker's name"),
        ({"routes": {"/": "tenants"}}, "'tenants' is a family"),
        ({"routes": ["/"]}, "routes takes a dict"),
        ({"routes": {"reports": "db"}}, "routes takes paths such as"),
        ({"routes": {"/reports/*": "db"}}, "routes takes paths such as"),
        ({"routes": {"/{id:itn}": "db"}}, "did you mean 'int'"),
        ({"route": {"/": "db"}}, "no option 'route'; did you mean 'routes'"),
        ({"status_path": "_breakers"}, "status_path takes a path"),
        ({"status_path": "/"}, "status_path takes a path"),
        ({"token": b"bytes"}, "token takes text"),
        ({"private": True}, "needs a token"),
        ({"private": "no", "token": "t"}, "private takes True or False"),
    ],
)
def test_a_mistake_in_the_options_stops_start_up(site, registry, db, options, message):
    registry.family("tenants")
    if site.has_settings:
        options, message = AS_SETTINGS.get(message, (options, message))
    with pytest.raises(site.mistake, match=message):
        site.start(**options)
