import gc
import json
import sys
from enum import Enum
from uuid import UUID

import pytest

from recloser import BulkheadFullError, CircuitBreaker, Family
from recloser.testing import collect_events
from tests.core.scenes import Call, calls, down, fail, ok, on_threads, rejection, status, succeed


@pytest.fixture
def family(registry):
    return registry.family("dep", max_keys=3, failure_threshold=1, open_timeout=10)


def held(family, keys="abcdefgh"):
    return "".join(key for key in keys if key in family)


def use(family, keys):
    for key in keys:
        succeed(family[key])


def test_each_key_has_a_breaker_of_its_own_and_the_totals_are_shared(registry, family, clock):
    assert isinstance(family, Family)
    assert isinstance(family["a"], CircuitBreaker)
    assert family["a"] is family["a"]
    fail(family["a"])
    succeed(family["b"])
    error = rejection(family["a"])
    assert (error.name, error.key, error.retry_after) == ("dep", "a", 10)
    clock.advance(10)
    succeed(family["a"], 2)
    assert (family["a"].state, family["a"].name, family["a"].key) == ("closed", "dep", "a")
    assert calls(registry) == {"success": 3, "failure": 1, "rejected": 1}


@pytest.mark.parametrize(
    ("key", "text"),
    [(7, "7"), (UUID(int=7), str(UUID(int=7))), (Enum("E", {"A": "a"}, type=str).A, "a"), ("", "")],
)
def test_a_key_is_the_same_as_its_text(family, key, text):
    assert key not in family
    assert family[key] is family[text]
    assert key in family


@pytest.mark.parametrize("key", [None, b"a", 1.5, ("a", 1), "x" * 513])
def test_a_bad_key_is_refused(family, key):
    with pytest.raises((TypeError, ValueError), match="a key of family 'dep'"):
        family[key]
    assert len(family) == 0


@pytest.mark.parametrize("max_keys", [0, None, 1.5])
def test_a_bad_max_keys_is_refused(registry, max_keys):
    with pytest.raises((TypeError, ValueError), match="max_keys takes"):
        registry.family("dep", max_keys=max_keys)


def test_an_empty_family_is_true_and_cannot_be_iterated(family):
    assert family
    with pytest.raises(TypeError):
        list(family)


def test_the_least_recently_used_idle_key_goes_first(family):
    use(family, "abcad")
    assert held(family) == "acd"


def test_idle_keys_go_before_busy_before_tripped_before_forced(registry):
    family = registry.family("dep", max_keys=4, failure_threshold=1, open_timeout=10)
    family["a"].force_closed()
    fail(family["b"])
    running = Call(family["c"])
    succeed(family["d"])
    survivors = []
    for key in "efgh":
        family[key].force_open()
        survivors.append(held(family, "abcd"))
    running.succeed()
    assert survivors == ["abc", "ab", "a", ""]


def test_an_open_key_outlasts_a_flood_of_new_ones(family):
    fail(family["a"])
    use(family, range(100))
    assert family["a"].state == "open"


def test_a_tripped_key_that_nobody_calls_comes_to_count_as_idle(family, clock):
    fail(family["a"])
    use(family, "bcd")
    assert held(family) == "acd"
    clock.advance(10 + 600)
    use(family, "e")
    assert held(family) == "cde"


def test_an_evicted_breaker_that_is_still_in_use_stays_its_keys_one_breaker(family):
    guarded = family["a"](down, fallback=ok)
    use(family, "bcd")
    assert "a" not in family
    guarded()
    assert family["a"].state == "open"


@pytest.mark.parametrize("work", [ok, down])
@pytest.mark.slow
def test_endless_keys_leave_memory_bounded(registry, work, caplog):
    caplog.set_level("ERROR", "recloser")
    family = registry.family("dep", failure_threshold=1)

    def blocks_after(keys):
        for key in keys:
            family[key](work, fallback=ok)()
        gc.collect()
        return sys.getallocatedblocks()

    full = blocks_after(range(2000))
    assert blocks_after(range(2000, 8000)) - full < 2000
    assert (len(family), sum(calls(registry).values())) == (1000, 8000)


def test_threads_that_churn_keys_keep_the_bound_and_exact_totals(registry, family):
    assert on_threads(8, lambda: use(family, range(200))) == [None] * 8
    assert (len(family), calls(registry)) == (3, {"success": 1600})


def test_a_key_that_is_dropped_loses_none_of_its_counts(registry, family):
    for key in range(10):
        use(family, [key] * 5)
    assert calls(registry) == {"success": 50}


def test_a_keys_status_has_the_latest_calls_of_the_other_keys(family):
    use(family, "a" * 20)
    assert family["b"].status()["calls"]["success"] == 20


def test_each_key_has_a_bulkhead_of_its_own(family):
    family.configure(max_concurrency=1)
    running = Call(family["a"])
    assert isinstance(rejection(family["a"]), BulkheadFullError)
    succeed(family["b"])
    running.succeed()


def test_an_override_on_the_family_holds_for_every_key_without_its_own(family, clock):
    succeed(family["a"])
    family["b"].force_closed()
    family.force_open(duration=5)
    assert [family[key].state for key in "abc"] == ["open", "closed", "open"]
    assert rejection(family["c"]).retry_after == 5
    clock.advance(5)
    use(family, "abc")


def test_a_family_forced_closed_trips_no_key(family):
    fail(family["a"])
    family.force_closed()
    for key in "ab":
        fail(family[key], 3)
    assert [family[key].state for key in "ab"] == ["closed"] * 2


def test_reset_closes_every_key(family):
    fail(family["a"])
    family["b"].force_open()
    family.force_open()
    family.reset()
    assert [family[key].state for key in "abc"] == ["closed"] * 3


def test_configure_reaches_old_and_new_keys(family):
    succeed(family["a"])
    family.configure(failure_threshold=2)
    for key in "ab":
        fail(family[key], 2)
    assert [family[key].state for key in "ab"] == ["open"] * 2


def test_listeners_of_the_family_and_the_registry_hear_every_key(registry, family, caplog):
    with collect_events(family, "open") as near, collect_events(registry, "open") as far:
        fail(family["a\n"])
    assert [(event.name, event.key) for event in near + far] == [("dep", "a\n")] * 2
    assert caplog.messages == [
        r"Breaker 'dep'['a\n'] opened: 1 failure; last error DownError; "
        "operation 'tests.core.scenes.throw'"
    ]


def test_only_the_token_shows_a_key(registry, family):
    fail(family["customer.example"])
    succeed(family["b"])
    assert status(registry)["family"] == {"keys": 2, "tripped": 1}
    assert "customer" not in json.dumps(status(registry))
    assert list(status(registry, trusted=True)["family"]["members"]) == ["customer.example"]


def test_a_reset_forgets_each_keys_window(registry):
    family = registry.family("dep", failure_rate=0.5, minimum_calls=4)
    fail(family["key"], 2)
    succeed(family["key"])
    family.reset()
    succeed(family["key"])
    assert family["key"].state == "closed"


@pytest.mark.parametrize("rule", [{}, {"failure_rate": 0.5, "minimum_calls": 5}], ids=len)
def test_a_new_key_trips_in_a_family_that_is_full_of_tripped_ones(registry, rule):
    family = registry.family("dep", **rule)
    for key in range(1000):
        fail(family[key], 5)
    for _ in range(5):
        fail(family["new"])
        succeed(family["good"])
    assert family["new"].state == "open"


def test_an_override_reaches_a_key_in_the_middle_of_healthy_calls(registry):
    family = registry.family("dep")
    succeed(family["key"], 3)
    family.force_open()
    assert rejection(family["key"]).key == "key"
    assert calls(registry) == {"success": 3, "rejected": 1}
