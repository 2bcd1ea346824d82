"""The record of incidents, in one process with no store and with nobody watching."""

import random
from datetime import datetime

import httpx
import pytest
from click.testing import CliRunner

from recloser import cli
from recloser.testing import renew
from tests.operations.scenes import TOKEN, brown_out, fail, hang, relapse, succeed


def incidents(breaker):
    return breaker.status(detail=True)["incidents"]


def seconds(began, ended):
    """Moments are given to the second."""
    length = datetime.fromisoformat(ended) - datetime.fromisoformat(began)
    return pytest.approx(length.total_seconds(), abs=1)


def length(incident):
    return seconds(incident["began"], incident["ended"])


def test_a_healthy_breaker_with_stray_failures_has_none(registry, clock):
    search = registry.register("search")
    for _ in range(100):
        succeed(search, 60)
        fail(search)
        clock.advance(3)
    assert incidents(search) == []


def test_two_hangs_are_two_incidents(registry, clock):
    succeed(search := registry.register("search"), 10)
    for lasts in (70, 200):
        with hang(search, 3):
            clock.advance(lasts)
        succeed(search)
        clock.advance(300)
    found = [(each["trouble"], length(each)) for each in incidents(search)]
    assert found == [("hanging", 70), ("hanging", 200)]


def test_a_hang_in_which_no_call_ends_is_one_from_its_first_call(registry, clock):
    with hang(search := registry.register("search")):
        clock.advance(900)
        status = search.status(detail=True)
    [incident] = status["incidents"]
    assert (incident["began"], incident["ended"]) == (status["trouble_since"], None)
    assert seconds(status["counting_since"], incident["began"]) == 0
    assert incident["operations"] == ["tests.operations.scenes._running"]


def test_the_start_stays_when_the_first_calls_of_a_hang_return(registry, clock):
    def age():
        status = search.status(detail=True)
        return seconds(status["counting_since"], status["trouble_since"])

    search = registry.register("search", max_concurrency=2)
    with hang(search, 2):
        clock.advance(30)
        fail(search)
        assert age() == 0
    clock.advance(20)
    with hang(search, 2):
        clock.advance(6)
        assert age() == 0


def test_a_brownout_is_one_incident_of_its_whole_length(registry, clock):
    succeed(search := registry.register("search"), 500)
    for _ in range(84):
        succeed(search, 7)
        fail(search, 1)
        succeed(search, 3)
        fail(search, 2)
        clock.advance(1)
    for _ in range(100):
        succeed(search, 10)
        clock.advance(1)
    [incident] = incidents(search)
    assert (incident["trouble"], length(incident)) == ("failing", 83)
    assert (incident["failed"], incident["refused"], incident["last_error"]) == (252, 0, "OSError")


def test_a_key_that_is_open_for_three_minutes_is_one_incident(registry, clock):
    hooks = registry.family("hooks", failure_threshold=1, open_timeout=180)
    fail(hooks["acme"], 5)
    clock.advance(180)
    succeed(hooks["acme"], 2)
    clock.advance(600)
    [incident] = incidents(hooks)
    assert (incident["trouble"], length(incident), incident["keys"]) == ("keys", 180, ["acme"])
    assert (incident["failed"], incident["refused"]) == (1, 4)


def test_an_outage_with_six_relapses_is_one_and_pushes_none_out(registry, clock):
    fail(search := registry.register("search"), 5)
    search.reset()
    clock.advance(600)
    for _ in range(4):
        relapse(search, clock)
    clock.advance(600)
    _, outage = incidents(search)
    assert outage["troubles"][:2] == ["rejecting", "ramping"]
    calls = search.status()["calls"]
    for ours, total in (("failed", "failure"), ("refused", "rejected")):
        assert sum(each[ours] for each in incidents(search)) == calls[total]


def test_it_keeps_twenty_and_says_how_far_back_that_is(registry, clock):
    search = registry.register("search")
    for number in range(25):
        search.force_open(f"drill {number}", 10)
        clock.advance(100)
    status = search.status(detail=True)
    reasons = [each["orders"][0]["reason"] for each in status["incidents"]]
    assert reasons == [f"drill {number}" for number in range(5, 25)]
    assert status["incidents_since"] == status["incidents"][0]["began"]
    assert length(status["incidents"][0]) == 10


def test_small_scares_push_out_no_outage(registry, clock):
    fail(search := registry.register("search", failure_threshold=1), 8)
    search.reset()
    for _ in range(25):
        clock.advance(100)
        succeed(search, 100)
        with hang(search):
            clock.advance(6)
    status = search.status(detail=True)
    assert [each["refused"] for each in status["incidents"]] == [7] + [0] * 20
    assert status["incidents_since"] == status["incidents"][1]["began"]


def test_a_busy_breaker_with_a_steady_few_errors_has_none(registry, clock):
    search, dice = registry.register("search"), random.Random(1)
    succeed(search, 200)
    for _ in range(6000):
        (fail if dice.random() < 0.05 else succeed)(search)
        clock.advance(0.1)
    assert incidents(search) == []


def test_a_circuit_that_nobody_tries_again_is_no_incident_for_the_whole_night(registry, clock):
    fail(search := registry.register("search", failure_threshold=1, open_timeout=30))
    clock.advance(8 * 3600)
    succeed(search, 2)
    assert [length(each) for each in incidents(search)] == [630]


@pytest.mark.parametrize("is_watched", [False, True])
def test_a_key_that_is_left_tripped_does_not_swallow_later_incidents(registry, clock, is_watched):
    hooks = registry.family("hooks", failure_threshold=1, open_timeout=30)
    for key in ("gone", "acme"):
        fail(hooks[key])
        for _ in range(120):
            clock.advance(30)
            if is_watched:
                hooks.status()
    found = [(each["keys"], length(each)) for each in incidents(hooks)]
    assert found == [(["gone"], 630), (["acme"], 630)]


def test_a_forced_key_that_nobody_calls_again_has_its_length_and_refusals(registry, clock):
    (hooks := registry.family("hooks"))["acme"].force_open(duration=10)
    fail(hooks["acme"], 7)
    clock.advance(1000)
    assert [(each["refused"], length(each)) for each in incidents(hooks)] == [(7, 10)]


@pytest.mark.parametrize("recover", [lambda it: succeed(it, 400), lambda it: it.reset()])
def test_successes_in_a_row_or_a_reset_are_a_recovery(registry, clock, recover):
    search = registry.register("search", failure_threshold=5)
    for _ in range(30):
        brown_out(search)
        clock.advance(1)
    assert search.status()["trouble"] == "failing"
    recover(search)
    status = search.status(detail=True)
    assert (status["trouble"], status["trouble_since"]) == (None, None)
    assert not status["unanswered"]


@pytest.mark.parametrize("rate", [1, 50])
def test_thirty_seconds_into_an_outage_nobody_gets_an_answer(registry, clock, rate):
    search = registry.register("search")
    for act, lasts in ((succeed, 62), (fail, 30)):
        for _ in range(lasts):
            act(search, rate)
            clock.advance(1)
    assert search.status(detail=True)["unanswered"] == 1


def test_answers_from_before_a_hang_say_nothing_of_its_callers(registry, clock):
    succeed(search := registry.register("search"), 10)
    clock.advance(1)
    with hang(search):
        clock.advance(30)
        assert search.status(detail=True)["unanswered"] is None


@pytest.mark.parametrize("takes", [20, 20.004, 22, 100])
def test_the_median_of_slow_calls_is_their_time(registry, clock, takes):
    with hang(search := registry.register("search")):
        pass
    clock.advance(100)
    for _ in range(3):
        search.call(clock.advance, takes)
    assert search.status()["latency"]["p50"] == pytest.approx(takes, abs=0.01)


def test_after_a_restart_it_says_since_when_it_has_been_counting(registry, clock):
    (search := registry.register("search")).force_open()
    clock.advance(500)
    before = search.status(detail=True)["counting_since"]
    renew(registry)
    status = search.status(detail=True)
    assert (status["override"], status["incidents"]) == (None, [])
    assert round(seconds(before, status["counting_since"]).expected, -2) == 500


def test_the_list_reaches_back_until_some_breaker_has_dropped_one(registry, site, clock):
    def reach():
        status = httpx.get(f"{site.url}/_breakers?detail").json()
        return seconds(status["breakers"]["search"]["counting_since"], status["incidents_since"])

    search = registry.register("search")
    clock.advance(1000)
    registry.register("new")
    assert reach() == 0
    for _ in range(21):
        search.force_open(duration=1)
        clock.advance(100)
    assert reach() == 1100


def test_a_family_shows_its_keys_operations_together(registry, clock):
    hooks = registry.family("hooks")
    for key, takes in {"a": 1, "b": 3}.items():
        hooks[key].call(clock.advance, takes)
    fail(hooks["a"])
    figures = ("success", "failing", "usual", "longest")
    shown = [tuple(map(each.get, figures)) for each in hooks.status(detail=True)["operations"]]
    assert shown == [(2, False, 2, 3), (0, True, None, None)]


def test_hosts_operations_keys_and_orders_take_the_token(registry, site):
    fail((hooks := registry.family("hooks", failure_threshold=1))["secret-key"])
    hooks.force_open("secret-reason")
    answer = httpx.get(f"{site.url}/_breakers/hooks?detail")
    public = {"began", "ended", "trouble", "troubles", "failed", "refused", "last_error"}
    assert set(answer.json()["incidents"][0]) == public
    assert "secret" not in answer.text


def test_without_the_store_the_command_does_not_call_the_list_complete(storeless, publish):
    storeless["search"].force_open()
    listed = CliRunner().invoke(cli.main, ["incidents", publish(storeless).url]).output
    assert "some may be missing" in listed
    assert "complete" not in listed
    assert "still going on" in listed


def test_the_command_lists_them_and_keeps_users_text_as_text(registry, site, clock):
    def run(*words):
        return CliRunner(env={"RECLOSER_TOKEN": TOKEN}).invoke(cli.main, words).output

    search = registry.register("search", failure_threshold=1)
    assert "No incidents since" in run("status", site.url)
    fail(search, 4)
    clock.advance(90)
    run("reset", site.url, "search", "--reason", "[bold]fixed\x1b[2J")
    clock.advance(600)
    line = "search  rejecting; lasted 90 s; 1 failed, 3 refused; last error OSError"
    assert line in run("status", site.url)
    assert "scenes.fail (failing)" in run("status", site.url, "search")
    listed = run("incidents", site.url)
    assert line in listed
    assert r": reset ([bold]fixed\x1b[2J)" in listed


@pytest.mark.parametrize(
    ("draw", "most"),
    [
        (lambda dice: 0.3 if dice.random() < 0.9 else dice.uniform(6, 8), 0),
        (lambda dice: dice.lognormvariate(0.7, 0.8), 6),  # It has no longest answer.
        (lambda dice: dice.lognormvariate(3, 0.8), 6),
    ],
    ids=["one in ten is long", "a long tail", "the same, but ten times as slow"],
)
def test_times_that_are_always_uneven_are_seldom_an_incident(registry, clock, draw, most):
    dice, ask = random.Random(1), (model := registry.register("model"))(clock.advance)
    for _ in range(200):
        ask(draw(dice))
    while_learning = len(incidents(model))
    for _ in range(3000):
        ask(draw(dice))
    assert len(found := incidents(model)) <= while_learning + most <= 5 + most
    ask(3600)
    assert len(incidents(model)) == len(found) + 1


def test_long_answers_in_a_row_are_not_taken_for_uneven_times(registry, clock):
    @(search := registry.register("search"))
    def ask(seconds):
        clock.advance(seconds)
        return search.status()["trouble"]

    for _ in range(500):
        ask(0.02)
    assert {ask(20) for _ in range(50)} == {"hanging"}


@pytest.mark.parametrize(
    ("scares", "apart", "hung_after"),
    [([[30]] * 5, 7 * 24 * 3600, 6), ([[30] * 3] * 5, 60, 6), ([[6]] * 4 + [[600]], 60, 19)],
    ids=["a week apart", "slowdowns", "one of them was a hang"],
)
def test_earlier_scares_do_not_hide_a_hang(registry, clock, scares, apart, hung_after):
    @(search := registry.register("search"))
    def ask(seconds):
        clock.advance(seconds)
        return search.status()["trouble"]

    for scare in scares:
        for seconds in [0.05] * 150 + scare:
            ask(seconds)
        clock.advance(apart)
    assert ask(hung_after) == "hanging"
