"""Every adapter: reading the status route."""

import re
from urllib.parse import quote

import pytest

from recloser import Retry
from tests.web.sites import raising, trip

TOKEN = {"authorization": "Bearer s3cret"}
BROWSER = "text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8"
PROMETHEUS = "application/openmetrics-text;version=1.0.0;q=0.5,text/plain;version=0.0.4;q=0.3"


def test_an_unused_breaker_is_listed_with_unknown_figures(site, db):
    site.start()
    result = site.get("/_breakers")
    document = result.json
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ", document["breakers"]["db"].pop("since"))
    assert document == {
        "status": "ok",
        "scope": "process",
        "workers": 1,
        "store": {"kind": "memory", "healthy": True},
        "breakers": {
            "db": {
                "state": "closed",
                "override": None,
                "retry_after": None,
                "cause": None,
                "calls": {"success": 0, "failure": 0, "ignored": 0, "rejected": 0},
                "failure_rate": None,
                "latency": {"p50": None, "p99": None},
                "last_error": None,
                "trouble": None,
                "trouble_since": None,
                "in_flight": 0,
                "oldest_call": None,
                "limit": None,
            }
        },
    }
    assert (result.status, result.headers["content-type"]) == (200, "application/json")
    assert (result.headers["cache-control"], site.visits) == ("no-store", 0)


def test_an_empty_registry_is_ok(site):
    site.start()
    document = site.get("/_breakers/").json
    assert (document["status"], document["breakers"]) == ("ok", {})


def test_an_open_breaker_is_degraded_but_200(site, db, clock):
    site.start()
    db.call(clock.advance, 0.18)
    db.call(clock.advance, 0.18)
    trip(db)
    clock.advance(2.6)
    result = site.get("/_breakers")
    shown = result.json["breakers"]["db"]
    assert (result.status, result.json["status"]) == (200, "degraded")
    assert (shown["state"], shown["retry_after"], shown["failure_rate"]) == ("open", 27.4, 0.5)
    assert (shown["last_error"], "2" in shown["cause"]) == ("ConnectionError", True)
    assert 0.15 <= shown["latency"]["p99"] <= 0.2


def test_one_breaker_has_a_status_of_its_own(site, db, search):
    site.start()
    everything = site.get("/_breakers").json
    listed = everything.pop("breakers")["db"]
    one = site.get("/_breakers/db").json
    assert one == everything | listed | {"name": "db", "status": "ok", "since": one["since"]}


def test_a_breaker_registered_after_start_up_is_listed(site, registry):
    site.start()
    registry.register("late")
    assert site.get("/_breakers/late/").json["name"] == "late"


@pytest.mark.parametrize("name", ["a/b", "end/", "café ☕", "50% ?#", '<b>"\r\n', "_breakers"])
def test_any_name_can_be_looked_up_and_refused(site, registry, name):
    breaker = registry.register(name)
    breaker.force_open()
    site.view = breaker(lambda: "")
    site.start()
    assert site.get(f"/_breakers/{quote(name, safe='')}").json["name"] == name
    assert site.get().json["breaker"] == name


@pytest.mark.parametrize("name", ["nope", "%FF", "db/more"])
def test_an_unknown_name_is_404(site, registry, db, name):
    site.start()
    result = site.get(f"/_breakers/{name}")
    assert (result.status, result.headers["content-type"]) == (404, "application/problem+json")
    assert list(registry) == ["db"]


@pytest.mark.parametrize("path", ["/_breakers", "/_breakers/nope"])
def test_head_is_get_without_the_body(site, db, path):
    site.start()
    head, get = site.get(path, method="HEAD"), site.get(path)
    assert (head.status, head.headers, head.text) == (get.status, get.headers, "")


def test_other_methods_are_405(site, db):
    site.start(token="s3cret")
    listing, one = site.get("/_breakers", method="POST"), site.get("/_breakers/db", method="PUT")
    assert (listing.status, listing.headers["allow"]) == (405, "GET, HEAD")
    assert (one.status, one.headers["allow"]) == (405, "GET, HEAD, POST")


def test_a_critical_breaker_is_503_only_while_it_is_open(site, db, search, clock):
    db.configure(critical=True)
    site.start()
    assert site.get("/_breakers").status == 200
    trip(db)
    result = site.get("/_breakers")
    assert (result.status, result.json["status"]) == (503, "down")
    assert result.headers["retry-after"] == "30"
    assert site.get("/_breakers/db", method="HEAD").status == 503
    assert site.get("/_breakers/search").status == 200
    clock.advance(30)
    assert site.get("/_breakers").status == 200


def test_a_critical_breaker_held_open_is_503_with_a_wait(site, db):
    db.configure(critical=True)
    db.force_open()
    site.start()
    result = site.get("/_breakers")
    assert (result.status, int(result.headers["retry-after"]) >= 1) == (503, True)


def test_a_shadow_breaker_shows_what_it_would_reject_and_is_never_down(site, db):
    db.configure(shadow=True, critical=True)
    trip(db)
    db.call(str)
    site.start()
    result = site.get("/_breakers/db")
    assert (result.status, result.json["shadow"], result.json["would_reject"]) == (200, True, 1)
    assert result.json["calls"]["rejected"] == 0


def test_text_from_users_takes_the_token(site, registry, db):
    tenants = registry.family("tenants", failure_threshold=1)
    for breaker in (db, tenants["key-hidden"]):
        with pytest.raises(OSError, match="hidden"):
            breaker.call(raising(OSError("text-hidden")))
    db.force_open("reason-hidden", 60)
    site.start(token="s3cret")
    for query in ("", "?detail", "/tenants?detail", "?format=prometheus", "?format=html"):
        for headers in ({}, {"authorization": "Bearer wrong"}):
            result = site.get(f"/_breakers{query}", headers=headers)
            assert result.status == 200
            assert not re.search("(key|text|reason)-hidden|s3cret", result.text)
    public = site.get("/_breakers/tenants").json
    assert (public["status"], public["family"]) == ("degraded", {"keys": 1, "tripped": 1})
    shown = site.get("/_breakers", headers=TOKEN).json["breakers"]
    assert (shown["db"]["reason"], shown["db"]["override_ends_in"]) == ("reason-hidden", 60)
    assert "text-hidden" in shown["db"]["last_error_text"]
    assert shown["tenants"]["family"]["members"]["key-hidden"]["state"] == "open"


def test_detail_adds_settings_changes_and_a_timeline(site, db):
    trip(db)
    db.configure(ignore=KeyError, fail_if=lambda _: False, retry=Retry(attempts=4))
    site.start()
    shown = site.get("/_breakers/db?detail").json
    settings = shown["settings"]
    assert (settings["ignore"], settings["fail_if"]) == (["KeyError"], "custom")
    assert (settings["retry"]["attempts"], shown["threshold"]) == (4, 2)
    assert [change["state"] for change in shown["changes"]] == ["open"]
    assert sum(shown["timeline"]["failure"]) == 2
    assert (shown["controls"], shown["authorized"]) == (False, False)


def test_the_route_is_found_under_a_prefix(site, db):
    site.start()
    assert site.get("/_breakers/db", prefix="/shop/v1").json["name"] == "db"


def test_paths_that_only_look_like_it_are_the_apps(site):
    site.start()
    assert {site.get(path).text for path in ("/_breakers2", "/x/_breakers")} == {"ok"}


def test_the_route_can_move(site, db):
    site.start(status_path="/ops/état/")
    assert site.get("/ops/%C3%A9tat/db").json["name"] == "db"
    assert site.get("/_breakers").text == "ok"


def test_the_route_can_be_turned_off(site):
    site.start(status_path=None)
    assert site.get("/_breakers").text == "ok"


def test_a_guarded_route_does_not_cover_it(site, db):
    site.start(routes={"/{rest:path}": "db"})
    db.force_open()
    assert (site.get("/_breakers").status, site.get().status) == (200, 503)


@pytest.mark.parametrize(
    ("query", "accept", "kind"),
    [
        ("", "*/*", "application/json"),
        ("", "application/json, text/plain, */*", "application/json"),
        ("", "text/html;q=0.1, application/json", "application/json"),
        ("", "text/html;q=x;;=,", "application/json"),
        ("", "text/html;q=0.1, */*", "application/json"),
        ("", "*/*, text/html", "text/html"),
        ("", BROWSER, "text/html"),
        ("", PROMETHEUS, "application/openmetrics-text"),
        ("?format=JSON", BROWSER, "application/json"),
        ("?format=prometheus", "", "text/plain"),
        ("?format=xml", "", "application/problem+json"),
    ],
)
def test_the_format_follows_the_query_then_the_accept_header(site, db, query, accept, kind):
    site.start()
    result = site.get(f"/_breakers{query}", headers={"accept": accept})
    assert result.headers["content-type"].partition(";")[0] == kind


def test_a_private_status_takes_the_token(site, db):
    site.start(token="s3cret", private=True)
    for path in ("", "/db", "/nope", "?format=prometheus"):
        result = site.get(f"/_breakers{path}")
        assert (result.status, "db" in result.text) == (401, False)
        assert result.headers["www-authenticate"].startswith("Bearer")
    assert site.get("/_breakers", headers=TOKEN).status == 200
    assert site.get().status == 200


def test_a_private_status_gives_a_browser_the_page_to_type_the_token_in(site):
    site.start(token="s3cret", private=True)
    result = site.get("/_breakers", headers={"accept": BROWSER})
    assert (result.status, result.headers["content-type"][:9]) == (401, "text/html")


def test_the_environment_gives_the_options_that_the_code_leaves_out(site, monkeypatch):
    for name, value in {"PRIVATE": "true", "STATUS_PATH": "/ops", "TOKEN": "s3cret"}.items():
        monkeypatch.setenv(f"RECLOSER_{name}", value)
    site.start()
    assert (site.get("/ops").status, site.get("/ops", headers=TOKEN).status) == (401, 200)
    assert site.get("/_breakers").text == "ok"
    site.start(private=False, status_path="/_breakers")
    assert site.get("/_breakers").json["status"] == "ok"
    site.start(status_path=None)
    assert site.get("/ops").text == "ok"


def test_the_environment_can_turn_the_status_off(site, monkeypatch):
    monkeypatch.setenv("RECLOSER_STATUS_PATH", "Off")
    site.start()
    assert site.get("/_breakers").text == "ok"


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("RECLOSER_PRIVATE", "ture", "RECLOSER_PRIVATE takes true or false"),
        ("RECLOSER_PRIVATE", "true", "needs a token"),
        ("RECLOSER_STATUS_PATH", "ops", "RECLOSER_STATUS_PATH takes a path"),
    ],
)
def test_a_mistake_in_the_environment_stops_start_up(site, monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    with pytest.raises(site.mistake if site.has_settings else ValueError, match=message):
        site.start()
