"""Changing settings by an order, in one process."""

import threading

import httpx
import pytest
from click.testing import CliRunner

from recloser import CallTimeoutError, cli
from tests.operations.scenes import TOKEN, fail


@pytest.fixture
def configure(site):
    def send(settings, name="search", **fields):
        order = {"action": "configure", "settings": settings, **fields}
        headers = {"Authorization": f"Bearer {TOKEN}"}
        return httpx.post(f"{site.url}/_breakers/{name}", json=order, headers=headers)

    return send


def setting(breaker, name):
    return breaker.status(detail=True)["settings"][name]


def test_it_frees_callers_at_once(registry, configure):
    search, never = registry.register("search"), threading.Event()
    assert "another thread" in configure({"call_timeout": "20ms"}).json()["detail"]
    with pytest.raises(CallTimeoutError):
        search.call(never.wait, 30)
    never.set()


def test_it_outranks_the_environment_for_an_hour(registry, configure, clock, monkeypatch):
    monkeypatch.setenv("RECLOSER_BREAKERS__SEARCH__CALL_TIMEOUT", "9")
    search = registry.register("search", call_timeout=30)
    shown = configure({"call_timeout": 2}, reason="it hangs").json()["configured"]
    assert (shown["settings"], shown["ends_in"]) == ({"call_timeout": 2}, 3600)
    clock.advance(3599)
    assert setting(search, "call_timeout") == 2
    clock.advance(1)
    assert (setting(search, "call_timeout"), "configured" in search.status()) == (9, False)


def test_the_first_call_after_its_end_goes_by_the_apps_settings(registry, configure, clock):
    search = registry.register("search")
    configure({"call_timeout": 2})
    assert search.call(threading.get_ident) != threading.get_ident()
    clock.advance(3600)
    assert search.call(threading.get_ident) == threading.get_ident()


def test_a_second_order_keeps_the_reason_and_can_turn_a_rate_off(registry, configure):
    registry.register("search")
    configure({"failure_rate": "50%", "window": "10s"}, reason="brownout")
    shown = configure({"failure_rate": "off"}).json()["configured"]
    assert (shown["settings"], shown["reason"]) == ({"failure_rate": None}, "brownout")


def test_orders_add_up_outlast_a_reset_and_are_lifted_together(registry, configure):
    search = registry.register("search")
    configure({"call_timeout": 2})
    shown = configure({"max_concurrency": "off"}, duration="5m").json()["configured"]
    assert shown["settings"] == {"call_timeout": 2, "max_concurrency": "off"}
    assert shown["ends_in"] == 300
    search.reset()
    search.configure(open_timeout=7, call_timeout=4)
    assert setting(search, "call_timeout") == 2
    assert "configured" not in configure({}).json()
    assert (setting(search, "call_timeout"), setting(search, "open_timeout")) == (4, 7)


@pytest.mark.parametrize(
    "typed", [{"call_timeout": 1.5}, {" CALL-TIMEOUT ": ' "1500 ms" '}, {"Call_Timeout": "1.5s"}]
)
def test_values_are_taken_as_people_type_them(registry, configure, typed):
    search = registry.register("search")
    configure(typed | {"failure_rate": "50%", "shadow": "ON"})
    assert [setting(search, x) for x in ("call_timeout", "failure_rate", "shadow")] == [1.5, 0.5, 1]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"retry": "on"}, "cannot set retry"),
        ({"Critical": True}, "cannot set critical"),
        ({"fail_on": "this.Error"}, "cannot set fail_on"),
        ({"ignore": "OSError"}, "cannot set ignore"),
        ({"fail_if": "os.system"}, "cannot set fail_if"),
        ({"max_keys": 5}, "cannot set max_keys"),
        ({"timeout": 2}, "did you mean 'call_timeout'"),
        ({"call_timeout": "soon"}, "call_timeout takes a duration"),
        ({"call_timeout": [2]}, "call_timeout takes seconds"),
        ({"call_timeout": " "}, "call_timeout has no value"),
        ({"max_concurrency": 0}, "max_concurrency takes a whole number"),
        ({"call_timeout": 1}, "slow_call (3 s) must be shorter than call_timeout (1 s)"),
        ({"window": 5}, "window has no effect without failure_rate"),
    ],
)
def test_a_bad_value_changes_nothing_and_is_named(registry, configure, settings, cause):
    search = registry.register("search", slow_call=3)
    answer = configure({"open_timeout": 5} | settings)
    assert (answer.status_code, cause in answer.json()["detail"]) == (400, True)
    assert (setting(search, "open_timeout"), "configured" in search.status()) == (None, False)


def test_settings_that_are_left_out_lift_nothing(registry, configure):
    search = registry.register("search")
    configure({"call_timeout": 2})
    assert "settings takes an object" in configure(None).json()["detail"]
    assert setting(search, "call_timeout") == 2


def test_it_holds_for_a_familys_old_and_new_keys(registry, configure, clock):
    hooks = registry.family("hooks")
    old = hooks["old"]
    configure({"failure_threshold": 1}, "hooks", duration=10)
    for key in (old, new := hooks["new"]):
        fail(key)
        assert key.state == "open"
    clock.advance(10)
    assert [setting(key, "failure_threshold") for key in (old, new)] == [None, None]


def test_the_reason_takes_the_token_and_goes_into_the_incident(registry, configure, site):
    fail(search := registry.register("search", failure_threshold=1))
    configure({"call_timeout": "2s"}, reason="secret")
    assert "secret" not in httpx.get(f"{site.url}/_breakers?detail").text
    [order] = search.status(detail=True)["incidents"][0]["orders"]
    assert (order["action"], order["reason"]) == ("configure call_timeout=2", "secret")


def test_the_command(registry, site):
    def run(command, *words):
        runner = CliRunner(env={"RECLOSER_TOKEN": TOKEN})
        result = runner.invoke(cli.main, [command, site.url, "search", *words])
        return result.exit_code, result.output

    search = registry.register("search")
    told = "configured with call_timeout=2, shadow=on for another 15 min (why)"
    assert told in run("configure", "call_timeout=2s", "shadow=yes", "--for", "15m", "-r", "why")[1]
    assert told in run("status")[1]
    for mistake in (
        [],
        ["call_timeout"],
        ["retry=on"],
        ["shadow=on", "--lift"],
        ["shadow=on", "shadow=off"],
    ):
        assert run("configure", *mistake)[0] == 2
    assert setting(search, "call_timeout") == 2
    assert "search is back on its own settings" in run("configure", "--lift")[1]
    assert setting(search, "call_timeout") is None
