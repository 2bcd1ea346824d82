"""What the status says in each kind of trouble: in code, as JSON, in the command and as metrics."""

import json
import threading
import time
from datetime import datetime

import httpx
import pytest
import sqlalchemy
from click.testing import CliRunner

from examples.serve import news
from examples.stage import Stage
from harness.servers import wait_for
from recloser import CallTimeoutError, CircuitBreaker, cli
from recloser.clients import guard
from tests.operations.scenes import TOKEN, brown_out, fail, hang, relapse, samples, succeed


def age(status):
    """Of its trouble. A moment is given to the second."""
    return pytest.approx(
        time.time() - datetime.fromisoformat(status["trouble_since"]).timestamp(), abs=2
    )


def read(site, **headers):
    return httpx.get(f"{site.url}/_breakers", headers=headers).json()


def printed(site):
    return " ".join(CliRunner().invoke(cli.main, ["status", site.url]).output.split())


def scrape(site):
    return samples(httpx.get(f"{site.url}/_breakers?format=prometheus").text)


def test_status_in_code_is_the_routes_entry_with_the_tokens_fields(registry, site):
    fail(search := registry.register("search", failure_threshold=1), text="for the operator")
    fail((hooks := registry.family("hooks", failure_threshold=1))["customer"])
    served = read(site, Authorization=f"Bearer {TOKEN}")["breakers"]

    def timeless(status):
        text = json.dumps(status)
        return json.loads(text, object_hook=lambda it: it | {"since": 0, "trouble_since": 0})

    assert timeless(search.status()) == timeless(served["search"])
    assert timeless(hooks.status()) == timeless(served["hooks"])
    assert "for the operator" in search.status()["last_error_text"]
    assert list(hooks.status()["family"]["members"]) == ["customer"]
    assert [hooks[key].status()["state"] for key in ("customer", "other")] == ["open", "closed"]


def test_a_breaker_with_no_registry_has_a_status():
    succeed(breaker := CircuitBreaker("alone"), 2)
    status = breaker.status()
    assert (status["calls"]["success"], status["trouble"], status["trouble_since"]) == (
        2,
        None,
        None,
    )


def test_an_outage_keeps_its_start_through_all_its_probes(registry, site, clock):
    search = registry.register("search", failure_threshold=1, open_timeout=10, success_threshold=1)
    fail(search)
    for _ in range(50):
        clock.advance(10)
        fail(search)
    assert (search.status()["trouble"], age(search.status())) == ("rejecting", 500)
    changes = httpx.get(f"{site.url}/_breakers/search?detail").json()["changes"]
    assert [change["probes"] for change in changes] == [0, 50]
    clock.advance(10)
    succeed(search)
    status = search.status()  # its recent calls are nearly all failures, but those are over
    assert (status["trouble"], status["trouble_since"]) == (None, None)


def test_half_open_is_rejecting_only_while_callers_are_refused(registry, clock):
    fail(search := registry.register("search", failure_threshold=1, open_timeout=5), 2)
    clock.advance(5)
    assert search.status()["trouble"] == "rejecting"
    clock.advance(60)
    assert (search.status()["trouble"], age(search.status())) == ("untried", 65)


def test_a_hang_shows_its_calls_and_their_age(registry, site, clock):
    with hang(search := registry.register("search"), 3):
        clock.advance(1)
        assert search.status()["trouble"] is None
        clock.advance(41)
        status = read(site)["breakers"]["search"]
        assert (status["in_flight"], status["oldest_call"]) == (3, 42)
        assert (status["trouble"], age(status)) == ("hanging", 42)
        assert "1 of 1 in trouble" in (text := printed(site))
        assert "3 in flight, the oldest for 42 s" in text
        found = scrape(site)
        assert found["recloser_in_flight", "search"] == 3
        assert found["recloser_oldest_call_seconds", "search"] == 42
    assert (search.status()["in_flight"], search.status()["oldest_call"]) == (0, None)


def activity(breaker):
    status = breaker.status()
    return status["in_flight"], status["oldest_call"], status["trouble"]


@pytest.mark.parametrize("earlier_statements", [0, 1])
def test_any_statement_of_a_transaction_can_be_a_hang(registry, clock, earlier_statements):
    engine, seen = guard(sqlalchemy.create_engine("sqlite://"), db := registry.register("db")), []

    def stall():
        clock.advance(120)
        seen.append(activity(db))

    with engine.begin() as connection:
        connection.connection.create_function("stall", 0, stall)
        for _ in range(earlier_statements):
            connection.exec_driver_sql("SELECT 1")
        connection.exec_driver_sql("SELECT stall()")
    engine.dispose()
    assert (seen, activity(db)) == ([(1, 120, "hanging")], (0, None, None))


def test_a_call_that_only_shadow_mode_lets_through_is_in_flight(registry, clock):
    with hang(search := registry.register("search", shadow=True, max_concurrency=1), 3):
        clock.advance(2)
        assert activity(search)[:2] == (3, 2)


def test_a_call_inside_another_is_neither_a_second_call_nor_a_hang(registry, clock):
    succeed(reports := registry.register("reports"), 10)

    @reports
    def query():
        clock.advance(8)
        return activity(reports)

    @reports
    def report():
        return query()

    report()  # It has no record yet, so this one is compared with the quick calls.
    clock.advance(600)
    assert [report() for _ in range(3)] == [(1, 8, None)] * 3
    assert len(reports.status(detail=True)["incidents"]) == 1


def test_nor_is_it_a_second_call_once_another_inside_has_failed(registry):
    with (search := registry.register("search")):
        fail(search)
        assert search.call(activity, search) == (1, 0, None)


def test_nor_once_the_caller_of_the_outer_one_has_left(registry):
    search, may_end = registry.register("search", call_timeout=0.05), threading.Event()
    is_inside = threading.Event()

    def work():
        with search:
            is_inside.set()
            may_end.wait(30)

    with pytest.raises(CallTimeoutError):
        search.call(work)
    assert is_inside.wait(30)
    in_flight = search.status()["in_flight"]
    may_end.set()
    assert in_flight == 1


def test_a_call_within_its_timeout_is_no_hang(registry, clock):
    with hang(report := registry.register("report", slow_call=60)):
        clock.advance(42)
        assert report.status()["trouble"] is None


def test_slow_answers_neither_hide_a_hang_nor_move_its_start(registry, clock):
    search = registry.register("search")
    for _ in range(200):
        search.call(clock.advance, 0.02)
    clock.advance(3600)
    succeed(search)
    older = hang(search)
    clock.advance(10)
    for _ in range(3):  # each call takes 20 s
        newer = hang(search)
        clock.advance(10)
        assert search.status()["trouble"] == "hanging"
        older.close()
        older = newer
    with search:  # and this one is answered
        for _ in range(2):
            clock.advance(10)
            search.status()
    assert (search.status()["trouble"], age(search.status())) == ("hanging", 60)
    older.close()
    assert search.status()["trouble"] is None
    with hang(search):  # a relapse
        clock.advance(6)
        assert age(search.status()) == 66
    clock.advance(60)
    with hang(search):
        clock.advance(6)
        assert age(search.status()) == 6


def test_a_call_as_slow_as_usual_is_no_hang_in_a_family(registry, clock):
    models = registry.family("models")
    for _ in range(10):
        models["known"].call(clock.advance, 7)
    with hang(models["known"]), hang(models["new"]):
        clock.advance(8)
        assert models.status()["trouble"] is None
        clock.advance(30)
        assert (models.status()["trouble"], age(models.status())) == ("hanging", 38)


def test_a_limit_that_binds_is_degraded_until_it_ends(registry, site, clock):
    with hang(search := registry.register("search", max_concurrency=2), 2):
        assert (read(site)["status"], search.status()["limit"]) == ("ok", None)
        fail(search)
        clock.advance(4)
        assert (read(site)["status"], search.status()["limit"]) == ("degraded", 2)
        assert (search.status()["trouble"], age(search.status())) == ("limiting", 4)
        assert "limited to 2 at a time: that is its max_concurrency" in printed(site)
        assert scrape(site)["recloser_limit", "search"] == 2
    clock.advance(60)
    assert read(site)["status"] == "ok"
    assert ("recloser_limit", "search") not in scrape(site)


def test_a_ramp_is_degraded_until_it_ends(registry, site, clock):
    relapse(search := registry.register("search"), clock)
    assert (read(site)["status"], search.status()["trouble"]) == ("degraded", "ramping")
    assert "letting 10% of calls through, and all in 8 s" in printed(site)
    clock.advance(8)
    assert (read(site)["status"], search.status()["trouble"]) == ("ok", None)


def test_relapses_during_a_ramp_keep_the_troubles_start(registry, clock):
    began = clock()
    relapse(search := registry.register("search"), clock)
    for _ in range(3):
        clock.advance(6)
        while search.state == "closed":
            fail(search)
        assert (search.status()["trouble"], age(search.status())) == ("rejecting", clock() - began)
        clock.advance(60)
        while search.state != "closed":
            succeed(search)
        assert (search.status()["trouble"], age(search.status())) == ("ramping", clock() - began)
    clock.advance(600)
    while search.state == "closed":
        fail(search)
    assert age(search.status()) == 0


def test_the_command_claims_no_limit_ramp_or_probe_that_is_not_there(registry, site, clock):
    fail(registry.register("idle", failure_threshold=1, open_timeout=1))
    clock.advance(1)
    relapse(registry.register("stock", shadow=True), clock)
    with hang(registry.register("search", shadow=True, max_concurrency=1), 2):
        text = printed(site)
    assert "idle: 1 failure; last error OSError; the next call is a probe" in text
    assert "stock: would be letting 10% of calls through" in text
    assert "search: would be limited to 1 at a time" in text


def test_a_brownout_keeps_its_start_for_longer_than_the_timeline(registry, site, clock):
    search = registry.register("search", failure_threshold=5)
    for _ in range(60):
        brown_out(search, 1)
        clock.advance(10)
    assert (search.status()["trouble"], age(search.status())) == ("failing", 600)
    assert "search: 67% of recent calls failed; last error OSError; since" in printed(site)
    clock.advance(100)
    assert search.status()["trouble"] is None
    brown_out(search)
    assert age(search.status()) == 0


def test_a_brownout_that_trips_now_and_then_is_trouble_in_between(registry, clock):
    search = registry.register("search", failure_threshold=5, open_timeout=1, success_threshold=1)
    fail(search, 5)
    clock.advance(1)
    succeed(search)
    clock.advance(0.1)
    assert search.status()["trouble"] is None
    fail(search)
    assert (search.state, search.status()["trouble"]) == ("closed", "failing")


@pytest.mark.slow
@pytest.mark.parametrize(("tripped", "keys"), [(25, 79), (90, 100)], ids=["few", "sharing slots"])
def test_a_family_has_one_figure_whichever_worker_answers(workers, tmp_path, tripped, keys):
    store = f"sqlite:///{tmp_path}/store.db"
    busy, quiet = (
        workers(store).family("hooks", max_keys=100, failure_threshold=1) for _ in range(2)
    )
    quiet.status()
    for number in range(keys):
        (fail if number < tripped else succeed)(busy[f"{number * 7919}.example"])

    def figures(family):
        return tuple(map(family.status()["family"].get, ("tripped", "keys")))

    wait_for(lambda: figures(busy) == figures(quiet) == (tripped, keys))
    assert len(quiet) <= tripped
    quiet.reset()
    assert figures(quiet) == (0, keys)


@pytest.mark.parametrize("name", ["..", ".", "a/../b", "../admin"])
def test_a_name_whose_url_would_lead_elsewhere_is_refused(registry, name):
    for make in (registry.register, registry.family):
        with pytest.raises(ValueError, match="part of a URL's path"):
            make(name)
    assert registry.register(name.replace(".", "x.")).name in registry


def test_serve_carries_on_after_a_failed_poll(site, registry):
    with httpx.Client() as client:
        running = Stage(site, site, client)
        assert news(running) == []  # a 404
        registry.register("recommendations").force_open()
        assert news(running) == ["The breaker is OPEN: forced open"]


# Last, since a page brings an event loop to the tests' thread for the rest of the module.
@pytest.mark.slow
def test_one_sick_host_is_told_of_by_the_others(workers, redis_server, publish, page):
    hosts = [workers(redis_server.url, host=f"web-{number}") for number in range(12)]
    breakers = [host.register("search", failure_threshold=1, open_timeout=600) for host in hosts]
    for breaker in breakers:
        succeed(breaker)
    fail(breakers[0])
    for host in hosts[:2]:
        site = publish(host)
        wait_for(lambda site=site: "open on 1 of 12 hosts" in printed(site))
        page.goto(f"{site.url}/_breakers")
        wait_for(lambda: page.title() == "search is open on 1 of 12 hosts · Recloser")
    assert read(site)["status"] == "ok"
    found = wait_for(lambda: ("recloser_hosts", "search", "open") in (it := scrape(site)) and it)
    assert found["recloser_state", "search", "closed"] == 1
    assert [found["recloser_hosts", "search", state] for state in ("open", "closed")] == [1, 11]
