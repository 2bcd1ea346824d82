import gc
import random
import sys
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

from recloser import CircuitBreaker
from tests.core.scenes import Call, HTTPError, calls, down, fail, ok, rejection, status, succeed


def run_that_opens(breaker):
    for run in range(1, 100):
        fail(breaker)
        if breaker.state == "open":
            return run
    return None


def brownout(breaker, one_in):
    for _ in range(200):
        fail(breaker)
        succeed(breaker, one_in - 1)


def waits(breaker, clock, probes):
    """The age of an outage at each failed probe, and the wait that follows."""
    began = clock()
    for _ in range(probes):
        wait = rejection(breaker).retry_after
        yield clock() - began, wait
        clock.advance(wait + 1e-6)
        fail(breaker)


@pytest.mark.parametrize("successes", [0, 1, 1000])
def test_five_failures_open_it_on_a_clean_record(registry, successes):
    breaker = registry.register("dep")
    succeed(breaker, successes)
    assert run_that_opens(breaker) == 5
    assert status(registry)["cause"] == "5 failures in a row"


def test_the_higher_the_error_rate_the_longer_the_run_it_takes(registry):
    runs = []
    for one_in in (100, 5, 3):
        brownout(breaker := registry.register(f"1 in {one_in}"), one_in)
        announced = status(registry, breaker.name)["threshold"]
        runs.append(run_that_opens(breaker))
        assert runs[-1] == announced
    assert 5 == runs[0] < runs[1] < runs[2] <= 20


def test_a_record_becomes_clean_again(registry):
    brownout(breaker := registry.register("dep"), 3)
    succeed(breaker, 1000)
    assert run_that_opens(breaker) == 5


def test_an_outage_does_not_raise_the_threshold(registry, clock):
    breaker = registry.register("dep")
    for _ in range(3):
        assert run_that_opens(breaker) == 5
        list(waits(breaker, clock, 20))
        clock.advance(60)
        succeed(breaker, 2)
        clock.advance(60)


def test_random_errors_cost_few_good_calls(registry, clock):
    breaker, chance = registry.register("dep"), random.Random(1)
    guarded = [breaker(down, fallback=ok), breaker(ok, fallback=ok)]
    for _ in range(6000):
        guarded[chance.random() > 0.3]()
        clock.advance(0.1)
    assert calls(registry).get("rejected", 0) <= 120


def test_a_threshold_that_is_set_stays_exact_in_a_brownout(registry):
    brownout(breaker := registry.register("dep", failure_threshold=4), 3)
    assert run_that_opens(breaker) == 4


def test_the_wait_starts_near_a_second_and_grows_with_the_outage_to_a_minute(registry, clock):
    fail(breaker := registry.register("dep"), 5)
    seen = list(waits(breaker, clock, 200))
    assert 0.8 <= seen[0][1] <= 1.2
    assert all(wait <= min(60 + 1e-6, 2 + age / 3) for age, wait in seen)
    assert seen[-1][1] > 50


def test_the_next_outage_starts_with_a_short_wait(registry, clock):
    fail(breaker := registry.register("dep"), 5)
    list(waits(breaker, clock, 50))
    clock.advance(60)
    succeed(breaker, 2)
    fail(breaker, 5)
    assert rejection(breaker).retry_after <= 1.2


def test_breakers_that_open_together_probe_apart(clock):
    breakers = [CircuitBreaker("dep", clock=clock, failure_threshold=1) for _ in range(10)]
    for breaker in breakers:
        fail(breaker)
    assert len({rejection(breaker).retry_after for breaker in breakers}) > 1


def test_a_wait_that_is_set_stays_exact(registry, clock):
    fail(
        breaker := registry.register("dep", open_timeout=7),
        5,
        HTTPError(503, {"Retry-After": "30"}),
    )
    assert [wait for _, wait in waits(breaker, clock, 30)] == pytest.approx([7] * 30)


@pytest.mark.parametrize(
    ("header", "wait"), [("30", 30), (30, 30), (" 2.5 ", 2.5), ("0", 1), ("9" * 400, 60)]
)
def test_the_dependencys_retry_after_sets_a_wait_that_is_left_out(registry, header, wait):
    fail(breaker := registry.register("dep"), 5, HTTPError(503, {"retry-after": header}))
    assert rejection(breaker).retry_after == wait


def test_retry_after_may_be_a_date(registry):
    header = format_datetime(datetime.now(UTC) + timedelta(hours=1), usegmt=True)
    fail(breaker := registry.register("dep"), 5, HTTPError(503, {"Retry-After": header}))
    assert rejection(breaker).retry_after == 60


@pytest.mark.parametrize("header", ["", "soon", "-5", "nan", "inf"])
def test_a_malformed_retry_after_asks_for_nothing(registry, header):
    fail(breaker := registry.register("dep"), 5, HTTPError(503, {"Retry-After": header}))
    assert 0.8 <= rejection(breaker).retry_after <= 1.2


# failure_rate


def test_a_rate_set_alone_is_the_only_rule_and_waits_for_twenty_calls(registry):
    assert run_that_opens(registry.register("dep", failure_rate=0.5)) == 20
    assert status(registry)["cause"] == "20 of 20 calls failed within 30 s"


@pytest.mark.parametrize(("rate", "failures"), [(0.07, 7), (0.29, 29), (0.5, 50), (1, 100)])
def test_it_opens_at_exactly_the_rate(registry, rate, failures):
    breaker = registry.register("dep", failure_rate=rate)
    succeed(breaker, 100 - failures)
    assert run_that_opens(breaker) == (20 if rate == 1 else failures)


def test_the_success_that_makes_up_the_minimum_opens_it(registry):
    breaker = registry.register("dep", failure_rate=0.5, minimum_calls=4)
    fail(breaker, 2)
    succeed(breaker, 2)
    assert breaker.state == "open"


@pytest.mark.parametrize(("age", "state"), [(9.5, "open"), (10.5, "closed")])
def test_calls_leave_the_window(registry, clock, age, state):
    breaker = registry.register("dep", failure_rate=1, minimum_calls=4, window=10)
    fail(breaker, 3)
    clock.advance(age)
    fail(breaker)
    assert breaker.state == state


def test_old_successes_do_not_dilute_the_rate(registry, clock):
    breaker = registry.register("dep", failure_rate=0.5, minimum_calls=4)
    succeed(breaker, 400)
    clock.advance(31)
    assert run_that_opens(breaker) == 4


def test_the_window_is_empty_after_an_outage(registry, clock):
    breaker = registry.register("dep", failure_rate=0.5, minimum_calls=4, open_timeout=1)
    fail(breaker, 4)
    clock.advance(1)
    succeed(breaker, 2)
    assert run_that_opens(breaker) == 4


def test_with_both_rules_the_first_opens_it(registry):
    both = {"failure_threshold": 3, "failure_rate": 0.5, "minimum_calls": 6}
    assert run_that_opens(registry.register("run", **both)) == 3
    breaker = registry.register("rate", **both)
    for _ in range(3):
        succeed(breaker)
        fail(breaker)
    assert breaker.state == "open"


def test_the_window_takes_constant_memory(clock):
    breaker = CircuitBreaker("dep", clock=clock, failure_rate=0.9, window=3600)
    works = [breaker(ok), breaker(down, fallback=ok)]

    def blocks_after_more_calls():
        for turn in range(4000):
            works[turn % 2]()
            clock.advance(0.001)
        gc.collect()
        return sys.getallocatedblocks()

    warm = blocks_after_more_calls()
    assert blocks_after_more_calls() - warm < 200


# shadow


def test_a_shadow_breaker_changes_state_and_rejects_nothing(registry, clock):
    breaker = registry.register("dep", shadow=True, failure_threshold=2, open_timeout=10)
    fail(breaker, 5)
    succeed(breaker, 3)
    assert breaker.state == "open"
    clock.advance(10)
    succeed(breaker, 2)
    assert breaker.state == "closed"
    assert calls(registry) == {"failure": 5, "success": 5}
    assert status(registry)["would_reject"] == 6


def test_in_shadow_a_full_bulkhead_and_an_override_reject_nothing(registry):
    breaker = registry.register("dep", shadow=True, max_concurrency=1, critical=True)
    running = Call(breaker)
    succeed(breaker)
    running.succeed()
    breaker.force_open()
    succeed(breaker)
    assert (status(registry)["would_reject"], status(registry)["status"]) == (2, "degraded")


def test_leaving_shadow_takes_effect_at_once(registry):
    fail(breaker := registry.register("dep", shadow=True, open_timeout=10), 6)
    breaker.configure(shadow=False)
    assert rejection(breaker).retry_after == 10
