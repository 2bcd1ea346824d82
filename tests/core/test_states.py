import pickle
import time
from datetime import timedelta

import pytest

from recloser import CircuitBreaker, CircuitOpenError, State
from recloser._breaker import gate_of
from tests.core.scenes import Call, calls, fail, rejection, status, succeed


@pytest.fixture
def breaker(registry):
    return registry.register("dep", failure_threshold=3, open_timeout=10)


@pytest.fixture
def half_open(breaker, clock):
    fail(breaker, 3)
    clock.advance(10)
    return breaker


def test_the_states_are_strings():
    assert [f"{state}" for state in State] == ["closed", "open", "half_open"]


def test_a_breaker_works_with_no_registry(clock):
    breaker = CircuitBreaker("dep", clock=clock, failure_threshold=1, open_timeout=timedelta(1))
    fail(breaker)
    assert rejection(breaker).retry_after == 86400
    assert (breaker.name, breaker.key) == ("dep", None)
    assert repr(breaker) == "<CircuitBreaker 'dep' open>"


def test_only_failures_in_a_row_open_it(breaker):
    for _ in range(10):
        fail(breaker, 2)
        succeed(breaker)
    fail(breaker, 2)
    assert breaker.state is State.CLOSED
    fail(breaker)
    assert breaker.state is State.OPEN


def test_the_wait_counts_down_and_rejections_do_not_lengthen_it(breaker, clock):
    fail(breaker, 3)
    for left in range(10, 0, -1):
        error = rejection(breaker)
        assert (type(error), error.name, error.retry_after) == (CircuitOpenError, "dep", left)
        clock.advance(1)
    assert breaker.state is State.HALF_OPEN


def test_one_failed_probe_reopens_it_and_undoes_the_successes(half_open, clock):
    succeed(half_open)
    fail(half_open)
    assert rejection(half_open).retry_after == 10
    clock.advance(10)
    succeed(half_open)
    assert half_open.state == "half_open"


def test_once_closed_it_takes_a_whole_new_run(half_open):
    succeed(half_open, 2)
    fail(half_open, 2)
    assert half_open.state == "closed"


def test_half_open_calls_probes_go_at_a_time(half_open):
    half_open.configure(half_open_calls=3, success_threshold=4)
    probes = [Call(half_open) for _ in range(3)]
    assert isinstance(rejection(half_open), CircuitOpenError)
    for probe in probes:
        probe.succeed()
    assert half_open.state == "half_open"
    succeed(half_open)
    assert half_open.state == "closed"


@pytest.mark.parametrize(("call_timeout", "term"), [(None, 10), (60, 60)])
def test_the_slot_of_a_probe_that_never_returns_expires(half_open, clock, call_timeout, term):
    half_open.configure(call_timeout=call_timeout)
    hung = half_open(lambda: (yield))()
    next(hung)
    clock.advance(term - 1)
    assert rejection(half_open).retry_after > 0
    clock.advance(1)
    if call_timeout:  # a generator cannot be interrupted, so by now it has failed as late
        clock.advance(10)
    succeed(half_open, 2)
    assert half_open.state == "closed"


def test_probes_slower_than_the_open_wait_still_close_it(half_open, clock):
    probes = []
    for _ in range(3):
        probes.append(Call(half_open))
        clock.advance(10)
    probes[0].succeed()
    probes[1].succeed()
    assert half_open.state == "closed"
    probes[2].fail()
    fail(half_open, 2)
    assert half_open.state == "closed"


@pytest.mark.parametrize("wait", [0, 10])
def test_old_calls_that_succeed_change_no_state(breaker, clock, wait):
    succeed(breaker)
    old = [Call(breaker) for _ in range(5)]
    fail(breaker, 3)
    clock.advance(wait)
    before = breaker.state
    for call in old:
        call.succeed()
    assert breaker.state == before != "closed"


@pytest.mark.parametrize("probes", [0, 2])
def test_old_calls_that_fail_change_no_state_but_are_counted(registry, breaker, clock, probes):
    succeed(breaker)
    old = [Call(breaker) for _ in range(5)]
    fail(breaker, 3)
    clock.advance(10)
    succeed(breaker, probes)
    before = breaker.state
    for call in old:
        call.fail()
    assert breaker.state == before != "open"
    assert calls(registry)["failure"] == 8


def test_an_old_success_does_not_end_a_new_run(breaker, clock):
    succeed(breaker)
    old = Call(breaker)
    fail(breaker, 3)
    clock.advance(10)
    succeed(breaker, 2)
    fail(breaker, 2)
    old.succeed()
    fail(breaker)
    assert breaker.state == "open"


@pytest.mark.parametrize("jump", [-3600, 3600])
def test_a_jump_of_the_wall_clock_has_no_effect(monkeypatch, jump):
    breaker = CircuitBreaker("dep", failure_threshold=1, open_timeout=600)
    fail(breaker)
    wall = time.time
    monkeypatch.setattr(time, "time", lambda: wall() + jump)
    assert 0 < rejection(breaker).retry_after <= 600


# Overrides


def test_force_open_holds_until_reset(registry, breaker, clock):
    succeed(breaker)
    breaker.force_open(reason="migration")
    clock.advance(86400)
    assert (breaker.state, rejection(breaker).retry_after) == ("open", 60)
    shown = status(registry, trusted=True)
    assert (shown["override"], shown["reason"]) == ("open", "migration")
    breaker.reset()
    succeed(breaker)
    assert (breaker.state, status(registry)["override"]) == ("closed", None)


@pytest.mark.parametrize("duration", [30, timedelta(seconds=30)])
def test_an_override_with_a_duration_ends_by_itself(breaker, clock, duration):
    breaker.force_open(duration=duration)
    clock.advance(29)
    assert rejection(breaker).retry_after == 1
    clock.advance(1)
    assert breaker.state == "closed"


def test_force_closed_counts_failures_and_holds_none_against_it(registry, breaker, clock):
    breaker.force_closed(duration=5)
    fail(breaker, 10)
    clock.advance(5)
    fail(breaker, 2)
    assert (breaker.state, calls(registry)) == ("closed", {"failure": 12})


@pytest.mark.parametrize(("duration", "underneath"), [(5, "open"), (15, "half_open")])
def test_an_override_gives_way_to_the_state_underneath(breaker, clock, duration, underneath):
    fail(breaker, 3)
    breaker.force_closed(duration=duration)
    succeed(breaker, 5)
    clock.advance(duration)
    assert breaker.state == underneath


def test_a_probe_in_flight_cannot_undo_an_override(half_open):
    succeed(half_open)
    probe = Call(half_open)
    half_open.force_open()
    probe.succeed()
    assert half_open.state == "open"


def test_reset_forgets_the_run_and_keeps_the_totals(registry, breaker):
    fail(breaker, 2)
    breaker.reset()
    fail(breaker, 2)
    assert (breaker.state, calls(registry)) == ("closed", {"failure": 4})


@pytest.mark.parametrize(
    "given", [{"duration": 0}, {"duration": "5m"}, {"reason": 30}, {"reason": "x" * 501}]
)
def test_a_bad_override_is_refused_and_changes_nothing(breaker, given):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(given))} takes"):
        breaker.force_open(**given)
    assert breaker.state == "closed"


@pytest.mark.parametrize(("critical", "overall"), [(False, "degraded"), (True, "down")])
def test_only_a_critical_breaker_takes_the_status_down(registry, critical, overall):
    registry.register("dep", critical=critical).force_open()
    assert status(registry)["status"] == overall


def test_a_call_that_cannot_be_refused_is_counted_and_changes_no_open_circuit(registry, breaker):
    fail(breaker, 3)
    gate_of(breaker).admit("COMMIT", refusable=False).returned(None)
    assert (breaker.state, calls(registry)) == ("open", {"failure": 3, "success": 1})


def test_a_rejection_and_the_log_say_why_but_not_in_the_errors_words(breaker, caplog):
    fail(breaker, 3, ConnectionError("secret"))
    why = "3 failures in a row; last error ConnectionError"
    for error in (rejection(breaker), pickle.loads(pickle.dumps(rejection(breaker)))):
        assert str(error) == f"circuit 'dep' is open ({why}); try again in 10.0 s"
        assert type(error)(*error.args).retry_after == 10
    assert caplog.messages == [f"Breaker 'dep' opened: {why}; operation 'tests.core.scenes.throw'"]


def test_the_history_folds_failed_probes_into_one_change(registry, half_open, clock):
    for _ in range(30):
        fail(half_open)
        clock.advance(10)
    succeed(half_open, 2)
    states = [change["state"] for change in status(registry)["changes"]]
    assert states == ["open", "open", "half_open", "closed"]
