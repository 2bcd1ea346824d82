import time
from datetime import timedelta

import pytest

from recloser import CircuitOpenError, Retry
from recloser.testing import ManualClock, collect_events, held_open, renew, skip_retry_waits
from tests.core.scenes import Call, calls, down, fail, ok, rejection, settings, status, succeed


def test_a_manual_clock_moves_only_when_told():
    clock = ManualClock(100)
    for step in (0, 1.5, timedelta(minutes=1), timedelta(0)):
        clock.advance(step)
    assert clock() == clock() == 161.5


@pytest.mark.parametrize("step", [-1, float("nan"), "1"])
def test_a_manual_clock_never_goes_back(clock, step):
    with pytest.raises((TypeError, ValueError), match="advance takes"):
        clock.advance(step)


def test_a_breaker_is_held_open_for_the_block_even_if_it_raises(registry):
    succeed(breaker := registry.register("dep"))
    with pytest.raises(CircuitOpenError), held_open(breaker):
        breaker.call(ok)
    assert (breaker.state, status(registry)["override"]) == ("closed", None)


@pytest.mark.parametrize(
    "prepare",
    [lambda breaker: fail(breaker, 5), lambda breaker: breaker.force_closed("why", 9)],
    ids=["open", "forced"],
)
def test_after_being_held_open_it_is_as_it_was(registry, prepare):
    def look():
        shown = status(registry, trusted=True)
        return [shown.get(field) for field in ("state", "override", "reason", "retry_after")]

    prepare(breaker := registry.register("dep"))
    before = look()
    with held_open(breaker), held_open(breaker):
        rejection(breaker)
    assert look() == before


def test_a_family_or_one_key_can_be_held_open(registry):
    family = registry.family("dep")
    with held_open(family):
        assert [family[key].state for key in "ab"] == ["open", "open"]
    with held_open(family["a"]):
        assert [family[key].state for key in "ab"] == ["open", "closed"]


def test_events_are_collected_by_kind_and_only_in_the_block(registry):
    breaker = registry.register("dep", failure_threshold=1)
    with collect_events(breaker) as everything, collect_events(registry, "open") as opened:
        fail(breaker)
    breaker.reset()
    fail(breaker)
    assert [event.kind for event in everything + opened] == ["failure", "open", "open"]


@pytest.mark.parametrize("scope", ["registry", "family", "key"])
def test_retry_waits_are_skipped_only_in_the_block(registry, monkeypatch, scope):
    monkeypatch.setattr(time, "sleep", (waits := []).append)
    family = registry.family("dep", retry=Retry(2))
    with skip_retry_waits({"registry": registry, "family": family, "key": family["a"]}[scope]):
        fail(family["a"])
    assert (sum(waits), calls(registry)) == (0, {"failure": 2})
    fail(family["a"])
    assert sum(waits) > 0


def test_retry_waits_are_skipped_for_a_breaker_registered_in_the_block(registry, monkeypatch):
    monkeypatch.setattr(time, "sleep", (waits := []).append)
    with skip_retry_waits(registry):
        fail(breaker := registry.register("dep", retry=Retry(2)))
    assert sum(waits) == 0
    fail(breaker)
    fail(registry.register("later", retry=Retry(2)))
    assert sum(wait > 0 for wait in waits) == 2


def test_renew_undoes_everything_but_registration_and_listeners(registry):
    breaker = registry.register("dep", failure_threshold=2)
    guarded, new = breaker(down, fallback=ok), settings(registry)
    fail(breaker, 2)
    rejection(breaker)
    breaker.force_closed()
    breaker.configure(failure_threshold=9, shadow=True)
    with collect_events(registry, "open", "close") as events:
        renew(registry)
        assert (breaker.state, calls(registry), settings(registry)) == ("closed", {}, new)
        guarded(), guarded()
    assert [event.kind for event in events] == ["open"]


def test_renew_forgets_healthy_calls_and_frees_the_bulkhead(registry):
    breaker = registry.register("dep", max_concurrency=1, failure_threshold=1)
    succeed(breaker, 3)
    left_over = Call(breaker)
    renew(registry)
    succeed(breaker)
    assert calls(registry) == {"success": 1}
    left_over.fail()
    assert breaker.state == "closed"


def test_renew_refills_the_retry_budget(registry):
    breaker = registry.register("dep", retry=Retry(3), failure_threshold=999)
    with skip_retry_waits(registry):
        fail(breaker, 20)
        renew(registry)
        fail(breaker)
    assert calls(registry) == {"failure": 3}


def test_renew_empties_a_family_and_closes_the_keys_that_are_still_in_use(registry):
    family = registry.family("dep", failure_threshold=1)
    fail(kept := family["a"])
    fail(family["b"])
    renew(registry)
    assert (len(family), kept.state, calls(registry)) == (0, "closed", {})


def test_renew_reads_the_environment_again(registry, monkeypatch):
    registry.register("dep")
    monkeypatch.setenv("RECLOSER_BREAKERS__DEP__SHADOW", "on")
    renew(registry)
    assert settings(registry)["shadow"] is True
