"""Every adapter: an operator's orders."""

import json

import pytest

from recloser import Registry
from tests.web.sites import trip
from tests.web.wire import Call

OPEN = b'{"action": "open"}'


def order(body=OPEN, name="db", authorization="Bearer s3cret", **details):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = {"authorization": authorization, **details.pop("headers", {})}
    return Call(f"/_breakers/{name}", "POST", headers, body, **details)


@pytest.fixture
def site(site, db):
    site.start(token="s3cret")
    return site


def test_open_holds_for_its_duration_and_is_logged(site, db, clock, caplog):
    result = site.call(order({"action": "open", "reason": "deploy\nfake", "duration": "2m"}))
    shown = result.json
    assert (result.status, shown["state"], shown["override"]) == (200, "open", "open")
    assert (shown["reason"], shown["override_ends_in"]) == ("deploy\nfake", 120)
    assert (shown["shared"], "this process" in shown["detail"]) == (False, True)
    assert "order for breaker 'db': open, duration 120.0, reason 'deploy\\nfake'" in caplog.text
    clock.advance(119)
    assert db.state == "open"
    clock.advance(1)
    assert db.state == "closed"


def test_close_overrides_an_outage_and_reset_lifts_the_override(site, db):
    trip(db)
    assert site.call(order({"action": " Close "})).json["override"] == "closed"
    assert db.state == "closed"
    assert site.call(order({"action": "reset"})).json["override"] is None


def test_an_order_for_a_family_holds_for_every_key(site, registry):
    tenants = registry.family("tenants")
    site.call(order(name="tenants", prefix="/shop"))
    assert tenants["acme"].state == "open"


def test_an_order_says_when_the_store_has_it(site, tmp_path):
    site.registry = Registry(f"sqlite:///{tmp_path}/breakers.db")
    try:
        site.registry.register("db")
        site.start(token="s3cret")
        # The answer does not wait long for the store, and a busy machine can be slower.
        assert any(site.call(order()).json["shared"] for _ in range(50))
        assert "restart" not in site.call(order()).json["detail"]
    finally:
        site.registry.close()


def test_an_order_says_when_it_did_not_reach_the_store(site, tmp_path):
    (tmp_path / "file").touch()
    site.registry = Registry(f"sqlite:///{tmp_path}/file/breakers.db")
    try:
        db = site.registry.register("db")
        site.start(token="s3cret")
        shown = site.call(order()).json
        assert (shown["shared"], db.state) == (False, "open")
        assert "did not reach the other workers" in shown["detail"]
    finally:
        site.registry.close()


@pytest.mark.parametrize("token", [None, "", "  "])
def test_without_a_token_there_are_no_controls(site, db, token):
    site.start(token=token)
    result = site.call(order(authorization="Bearer "))
    assert (result.status, db.state) == (405, "closed")
    assert "no token is set" in result.json["detail"]


def test_the_token_comes_from_the_environment_if_the_code_gives_none(site, monkeypatch):
    monkeypatch.setenv("RECLOSER_TOKEN", "other\n")
    site.start()
    assert site.call(order(authorization="bearer  other")).status == 200
    site.start(token="s3cret")
    assert site.call(order(authorization="Bearer other")).status == 401


def test_a_token_need_not_be_ascii(site):
    site.start(token="voilà")
    assert site.call(order(authorization="Bearer voilà")).status == 200


@pytest.mark.parametrize("given", ["", "s3cret", "Digest s3cret", "Bearer s3cre", "Bearer é"])
def test_a_wrong_token_is_401_before_anything_is_read(site, db, given):
    for call in (order(authorization=given), order(name="nope", authorization=given)):
        result = site.call(call)
        assert (result.status, call.was_read, db.state) == (401, site.reads_body_first, "closed")


def test_beside_a_proxys_login_the_token_has_a_header_of_its_own(site, db):
    for headers in ({}, {"x-recloser-token": "wrong"}):
        result = site.call(call := order(authorization="Basic s3cret", headers=headers))
        assert (result.status, call.was_read, db.state) == (403, site.reads_body_first, "closed")
    site.call(order(authorization="Basic s3cret", headers={"x-recloser-token": "s3cret"}))
    assert db.state == "open"


def test_the_answer_warns_of_the_health_check_and_of_a_restart(site, db):
    assert "health check" not in site.call(order()).json["detail"]
    db.configure(critical=True)
    detail = site.call(order()).json["detail"]
    assert ("health check" in detail, "A restart of the server ends it" in detail) == (True, True)
    assert "restart" not in site.call(order({"action": "reset"})).json["detail"]


def test_an_unknown_name_is_404_and_creates_nothing(site, registry):
    assert (site.call(order(name="nope")).status, list(registry)) == (404, ["db"])


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not JSON"),
        (b"action=open", "not JSON"),
        (b"\xff\xfe\xfd", "not JSON"),
        pytest.param(b"[" * 15000, "not JSON", id="deep"),
        (["open"], "JSON object"),
        ({}, "action takes open, close, reset or configure"),
        ({"action": "shut"}, "not 'shut'"),
        ({"action": "open", "duraton": 5}, "did you mean 'duration'"),
        ({"action": "open", "duration": -1}, "duration takes"),
        ({"action": "open", "duration": 0}, "takes a duration above 0 and up to a year, not '0'"),
        ({"action": "open", "duration": "0s"}, "takes a duration above 0"),
        ({"action": "open", "duration": True}, "duration takes"),
        ({"action": "open", "duration": float("nan")}, "duration takes"),
        ({"action": "open", "duration": "soon"}, "duration takes"),
        ({"action": "reset", "duration": 5}, "reset takes no duration"),
        ({"action": "open", "reason": 5}, "reason takes text"),
        ({"action": "open", "reason": "x" * 501}, "up to 500"),
    ],
)
def test_a_malformed_body_is_400_with_the_cause(site, db, body, cause):
    result = site.call(order(body))
    assert (result.status, db.state) == (400, "closed")
    assert cause in result.json["detail"]


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_may_have_16_kib_and_no_more(site, db, chunked):
    too_long = order(OPEN.ljust(16 * 1024 + 1), chunked=chunked)
    is_read = chunked or site.reads_body_first
    assert (site.call(too_long).status, too_long.was_read, db.state) == (413, is_read, "closed")
    assert site.call(order(OPEN.ljust(16 * 1024), chunked=chunked)).status == 200


def test_opening_a_shadow_breaker_says_that_nothing_is_rejected(site, db):
    assert "shadow" not in site.call(order()).json["detail"]
    db.configure(shadow=True)
    assert site.call(order()).json["detail"].startswith("Nothing is rejected")
    assert "shadow" not in site.call(order({"action": "close"})).json["detail"]
