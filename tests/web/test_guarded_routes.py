"""Every adapter: a whole route as one call through a breaker."""

import time
from contextlib import suppress

import pytest

from recloser import BreakerError, CallTimeoutError, Retry
from recloser.testing import collect_events
from tests.web.sites import Page, Pause, counts, raising, trip

LONG = 60
EVENT_STREAM = (("content-type", "text/event-stream"),)


@pytest.fixture
def site(site, db):
    site.start(routes={"/reports/{id}": "db", "/report": "db"})
    return site


@pytest.fixture(params=[None, LONG], ids=["untimed", "timed"])
def any_timeout(request, db):
    """With `call_timeout`, a blocking app runs on another thread."""
    db.configure(call_timeout=request.param)


@pytest.fixture
def half_open(db, clock):
    trip(db)
    clock.advance(30)


def test_a_route_opens_rejects_probes_and_closes(site, db, clock):
    site.view = lambda: Page(status=502)
    assert [site.get(f"/reports/{n}").status for n in range(3)] == [502, 502, 503]
    assert (site.visits, site.get("/report").headers["retry-after"]) == (2, "30")
    clock.advance(30)
    site.view = Page
    assert (site.get("/report").status, db.state) == (200, "closed")


def test_other_routes_are_neither_counted_nor_rejected(site, db, registry):
    db.force_open()
    assert {site.get(path).status for path in ("/", "/reports", "/reports/1/x", "/x/report")} == {
        200
    }
    assert counts(registry) == {}


def test_a_route_matches_under_a_prefix_and_with_a_query(site, db):
    db.force_open()
    assert site.get("/reports/caf%C3%A9?page=2", prefix="/shop").status == 503
    assert site.get("/", prefix="/report").status == 200


@pytest.mark.parametrize(
    ("status", "outcome"),
    [(200, "success"), (302, "success"), (404, "success"), (429, "success")]
    + [(status, "failure") for status in (500, 503, 504)],
)
def test_only_a_5xx_is_a_failure(site, registry, any_timeout, status, outcome):
    site.view = lambda: Page(status=status)
    result = site.get("/report")
    assert (result.status, result.text, counts(registry)) == (status, "ok", {outcome: 1})


def test_an_exception_is_a_failure_and_passes_through(site, registry, any_timeout):
    site.view = raising(error := KeyError())
    assert site.get("/report").error is (None if site.hides_errors else error)
    assert counts(registry) == {"failure": 1}
    assert site.get("/_breakers/db").json["last_error"] == "KeyError"


@pytest.mark.parametrize("settings", [{"ignore": KeyError}, {"fail_on": OSError}])
def test_an_exception_that_the_breaker_ignores_is_ignored(site, db, registry, settings):
    db.configure(**settings)
    site.view = raising(KeyError())
    site.get("/report")
    assert counts(registry) == {"ignored": 1}


def test_a_rejected_route_gets_its_fallback(site, db):
    site.start(routes={"/": "db"}, fallbacks={"db": lambda error: Page(b"spare")})
    db.force_open()
    assert (site.get().text, site.visits) == ("spare", 0)


def test_a_route_is_not_retried(site, db):
    db.configure(retry=Retry(attempts=3))
    site.view = raising(KeyError())
    site.get("/report")
    assert site.visits == 1


def test_a_shadow_breaker_opens_but_rejects_no_route(site, db):
    db.configure(shadow=True)
    site.view = lambda: Page(status=500)
    assert [site.get("/report").status for _ in range(3)] == [500] * 3
    assert site.get("/_breakers/db").json["would_reject"] == 1


def test_a_route_that_hangs_is_a_504(site, db, registry):
    db.configure(call_timeout=0.03)
    site.pause = Pause()
    with collect_events(db, "timeout") as events:
        result = site.get("/report")
    site.pause.over.set()
    assert (result.status, result.json["breaker"], result.error) == (504, "db", None)
    assert (counts(registry), len(events)) == ({"failure": 1}, 1)


@pytest.mark.parametrize("body", [b"late", [b"late"]])
@pytest.mark.slow
def test_a_route_that_blocks_past_its_timeout_is_a_504_too(site, db, registry, body):
    db.configure(call_timeout=0.02)
    site.view = lambda: time.sleep(0.3) or Page(body)
    result = site.get("/report")
    assert (result.status, result.error, counts(registry)) == (504, None, {"failure": 1})


@pytest.mark.slow
def test_a_stream_may_outlast_the_timeout(site, db, registry):
    def body():
        yield b"a"
        time.sleep(0.55)
        yield b"b"
        yield b"c"

    db.configure(call_timeout=0.5)
    site.view = lambda: Page(body())
    assert (site.get("/report").text, counts(registry)) == ("abc", {"success": 1})


def test_a_slow_route_counts_while_it_hangs_and_still_answers(site, db, registry, clock):
    db.configure(slow_call=1, failure_threshold=1)
    with site.paused_request("/report") as slow:
        clock.advance(2)
        assert site.get("/report").status == 503
    assert (slow.result().status, counts(registry)) == (200, {"failure": 1, "rejected": 1})


def test_the_time_that_a_body_takes_is_not_the_dependencys(site, db, registry, clock):
    db.configure(slow_call=1)
    site.view = lambda: Page(clock.advance(seconds) or b"." for seconds in (0, 50))
    clock.advance(1)
    site.get("/report")
    assert counts(registry) == {"success": 1}
    assert site.get("/_breakers/db").json["latency"]["p99"] < 1


def test_a_full_bulkhead_is_a_503_until_the_request_ends(site, db, any_timeout):
    db.configure(max_concurrency=1)
    with site.paused_request("/report"):
        result = site.get("/report")
        assert (result.status, result.headers["retry-after"]) == (503, "1")
    assert site.get("/report").status == 200


def test_one_probe_goes_at_a_time(site, db, half_open):
    with site.paused_request("/report"):
        assert site.get("/report").status == 503
    assert (site.visits, db.state) == (1, "closed")


def test_a_probe_may_call_through_its_own_breaker(site, db, registry, half_open, any_timeout):
    db.configure(max_concurrency=1)
    site.view = db(lambda: Page())
    assert (site.get("/report").status, db.state) == (200, "closed")
    assert counts(registry) == {"failure": 2, "success": 1}


def test_a_probes_stream_may_call_through_its_own_breaker(site, db, half_open, any_timeout):
    site.view = lambda: Page(db.call(bytes, b".") for _ in range(3))
    assert (site.get("/report").text, db.state) == ("...", "closed")


def test_a_failure_through_the_same_breaker_counts_once(site, db, registry, any_timeout):
    site.view = db(raising(KeyError()))
    site.get("/report")
    assert counts(registry) == {"failure": 1}


def test_a_failure_that_the_view_hides_still_counts(site, db, registry):
    site.view = db(raising(KeyError()), fallback=Page)
    assert (site.get("/report").status, counts(registry)) == (200, {"failure": 1})


def test_another_breakers_rejection_is_ignored(site, registry, search, any_timeout):
    site.view = search(lambda: Page())
    assert site.get("/report").json["breaker"] == "search"
    assert counts(registry) == {"ignored": 1}


def test_another_breakers_fallback_is_no_success(site, registry, search):
    site.start(routes={"/": "db"}, fallbacks={"search": lambda error: Page()})
    site.view = search(lambda: Page())
    assert (site.get().status, counts(registry)) == (200, {"ignored": 1})


def test_a_503_made_of_another_breakers_rejection_is_ignored(site, registry, search, any_timeout):
    def view():
        with suppress(BreakerError):
            return search.call(Page)
        return Page(status=503)

    site.view = view
    assert (site.get("/report").status, counts(registry)) == (503, {"ignored": 1})


def test_another_breakers_timeout_is_a_failure(site, registry):
    site.view = raising(CallTimeoutError("search"))
    assert (site.get("/report").status, counts(registry)) == (504, {"failure": 1})


def test_a_stream_counts_when_it_ends(site, registry, any_timeout):
    during = []
    site.view = lambda: Page(during.append(counts(registry)) or b"." for _ in range(2))
    assert site.get("/report").chunks == [b".", b"."]
    assert (during, counts(registry)) == ([{}, {}], {"success": 1})


def test_a_stream_that_breaks_is_a_failure(site, registry, any_timeout):
    site.view = lambda: Page(b"%d" % (1 // n) for n in (1, 0))
    result = site.get("/report")
    assert (result.text, type(result.error)) == ("1", ZeroDivisionError)
    assert counts(registry) == {"failure": 1}


def test_a_client_that_leaves_is_ignored_and_frees_the_probes_slot(
    site, db, registry, half_open, any_timeout
):
    site.view = lambda: Page(iter([b"."] * 100))
    site.get("/report", leave_after=2)
    assert (counts(registry), db.state) == ({"failure": 2, "ignored": 1}, "half_open")
    assert site.get("/report").status == 200


def test_an_event_stream_that_never_ends_can_close_the_breaker(site, db, half_open):
    site.view = lambda: Page(iter(lambda: b"data: 1\n\n", None), headers=EVENT_STREAM)
    site.get("/report", leave_after=2)
    assert db.state == "closed"


def test_an_event_stream_that_breaks_at_once_does_not_close_the_breaker(site, db, half_open):
    site.view = lambda: Page((b"%d" % (1 // n) for n in (0,)), headers=EVENT_STREAM)
    site.get("/report")
    assert db.state == "open"
