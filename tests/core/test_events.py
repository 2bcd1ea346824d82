import logging

import anyio
import pytest

from recloser import CallTimeoutError, CircuitOpenError, Event
from recloser.testing import collect_events
from tests.core.scenes import Call, DownError, calls, down, fail, ok, on_threads, rejection, succeed


@pytest.fixture
def breaker(registry):
    return registry.register("dep", failure_threshold=2, open_timeout=10)


def outage(breaker, clock):
    succeed(breaker)
    fail(breaker, 2)
    rejection(breaker)
    breaker(down, fallback=ok)()
    clock.advance(10)
    succeed(breaker, 2)


@pytest.mark.parametrize("on_registry", [False, True])
def test_events_tell_the_story_in_order(registry, breaker, clock, on_registry):
    with collect_events(registry if on_registry else breaker) as events:
        outage(breaker, clock)
    assert " ".join(event.kind for event in events) == (
        "success failure failure open reject reject fallback half_open success success close"
    )
    assert {(type(event), event.name, event.key) for event in events} == {(Event, "dep", None)}


def test_an_event_carries_its_error_duration_or_cause(breaker, clock):
    error = DownError()
    fail(breaker)
    with collect_events(breaker) as events:
        call = Call(breaker)
        clock.advance(2)
        call.fail(error)
    assert events == [
        Event("failure", "dep", error=error, duration=2),
        Event("open", "dep", cause="2 failures in a row"),
    ]


@pytest.mark.anyio
async def test_a_timeout_is_also_a_failure(breaker):
    breaker.configure(call_timeout=0.01)
    with collect_events(breaker) as events, pytest.raises(CallTimeoutError) as caught:
        await breaker.call(anyio.sleep_forever)
    assert [(e.kind, e.error) for e in events] == [
        (k, caught.value) for k in ("timeout", "failure")
    ]


def test_each_change_of_state_is_logged_once(breaker, clock, caplog):
    caplog.set_level(logging.DEBUG, "recloser")
    outage(breaker, clock)
    breaker.reset()
    breaker.force_open("a\nmigration")
    breaker.force_open()
    assert caplog.record_tuples == [
        (
            "recloser",
            logging.WARNING,
            "Breaker 'dep' opened: 2 failures in a row; last error DownError; "
            "operation 'tests.core.scenes.throw'",
        ),
        ("recloser", logging.INFO, "Breaker 'dep' is half-open: the wait is over"),
        ("recloser", logging.INFO, "Breaker 'dep' closed: 2 probes succeeded"),
        ("recloser", logging.WARNING, r"Breaker 'dep' opened: forced open, because 'a\nmigration'"),
    ]


def test_threads_that_read_the_state_together_hear_half_open_once(breaker, clock):
    fail(breaker, 2)
    with collect_events(breaker) as events:
        clock.advance(10)
        assert set(on_threads(16, lambda: breaker.state)) == {"half_open"}
    assert [event.kind for event in events] == ["half_open"]


def test_a_listener_that_raises_is_logged_and_changes_nothing(registry, breaker, clock, caplog):
    for kind in ("open", "half_open", "close", "success", "failure", "reject", "fallback"):
        breaker.on(kind, lambda event: 1 / 0)
    with collect_events(breaker) as events:
        outage(breaker, clock)
    assert breaker.state == "closed"
    assert calls(registry) == {"success": 3, "failure": 2, "rejected": 2}
    assert sum(record.exc_info is not None for record in caplog.records) == len(events) == 11


def test_a_listener_runs_with_no_lock_held_and_sees_the_new_state(breaker):
    seen = []
    breaker.on("open", lambda event: seen.extend(on_threads(1, lambda: breaker.call(ok))))
    fail(breaker, 2)
    assert [type(each) for each in seen] == [CircuitOpenError]


def test_a_listener_may_reset_its_breaker(breaker):
    breaker.on("open", lambda event: breaker.reset())
    fail(breaker, 5)
    assert breaker.state == "closed"


@pytest.mark.parametrize("on_registry", [False, True])
def test_a_listener_hears_from_on_until_off_and_only_once(registry, breaker, on_registry):
    source, heard = registry if on_registry else breaker, []
    succeed(breaker, 3)

    @source.on("success")
    def listener(event):
        heard.append(event)

    source.on("success", listener)
    succeed(breaker, 2)
    source.off("success", listener)
    succeed(breaker)
    assert len(heard) == 2


def test_a_listener_added_in_an_outage_hears_the_next_rejection(registry, breaker):
    fail(breaker, 2)
    rejection(breaker)
    with collect_events(registry) as events:
        error = rejection(breaker)
    assert events == [Event("reject", "dep", error=error)]


def test_a_registrys_listener_hears_breakers_registered_later(registry):
    with collect_events(registry) as events:
        succeed(registry.register("later"))
    assert [event.name for event in events] == ["later"]


def test_an_unknown_event_is_refused_with_the_choices(breaker):
    with pytest.raises(ValueError, match=r"no event 'closed'.*half_open, close, "):
        breaker.on("closed", print)


@pytest.mark.parametrize("listener", ["print", anyio.sleep])
def test_a_listener_that_could_never_run_is_refused(breaker, listener):
    with pytest.raises(TypeError, match="plain function"):
        breaker.on("open", listener)
