"""Coming back: the first wait, the end of half-open, and the gradual return after a relapse."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import anyio
import pytest

from recloser import CircuitOpenError
from tests.core.scenes import (
    Call,
    DownError,
    calls,
    down,
    fail,
    ok,
    rejection,
    status,
)


@pytest.fixture
def breaker(registry):
    return registry.register("dep", ignore=KeyError)


@pytest.fixture
def half_open(breaker, clock):
    fail(breaker, 5)
    clock.advance(2)
    return breaker


def traffic(breaker, clock, rate, seconds, work=ok):
    """The share of the calls that were let through."""
    sent, made = [], round(rate * seconds)
    for _ in range(made):
        with suppress(CircuitOpenError, DownError):
            breaker.call(lambda: (sent.append(None), work()))
        clock.advance(1 / rate)
    return len(sent) / made


def begin(breaker):
    with suppress(CircuitOpenError):
        return Call(breaker)


@pytest.mark.parametrize(
    ("rate", "least", "most"), [(100, 0.02, 0.04), (10, 0.2, 0.4), (1, 0.9, 1.1)]
)
def test_the_first_wait_fits_the_traffic(breaker, clock, rate, least, most):
    traffic(breaker, clock, rate, 30)
    fail(breaker, 5)
    assert least <= rejection(breaker).retry_after <= most


def test_a_breaker_that_was_busy_long_ago_waits_a_second(breaker, clock):
    traffic(breaker, clock, 100, 10)
    clock.advance(600)
    fail(breaker, 5)
    assert rejection(breaker).retry_after >= 0.9


def test_blips_cost_a_busy_breaker_few_good_calls(breaker, clock):
    traffic(breaker, clock, 100, 20)
    passed = []
    for _ in range(10):
        traffic(breaker, clock, 100, 0.1, down)
        passed.append(traffic(breaker, clock, 100, 9.9))
    assert min(passed) >= 0.985


def test_an_hour_after_a_trip_calls_that_arrive_together_are_served(registry, half_open, clock):
    clock.advance(3600)
    for call in [Call(half_open) for _ in range(20)]:
        call.succeed()
    assert (half_open.state, calls(registry)["success"]) == ("closed", 20)


def test_an_hour_after_a_trip_a_lone_call_is_still_a_probe(half_open, clock):
    clock.advance(3600)
    fail(half_open)
    assert half_open.state == "open"


def test_half_open_calls_that_is_set_holds_however_long_ago_the_trip_was(half_open, clock):
    half_open.configure(half_open_calls=1)
    clock.advance(3600)
    probe = Call(half_open)
    assert isinstance(rejection(half_open), CircuitOpenError)
    probe.succeed()


def test_a_probe_that_calls_its_breaker_from_a_pools_thread_closes_it(half_open):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(ok).result()  # With no GIL, a thread that a probe starts is inside that probe.
        guarded = half_open(lambda: pool.submit(half_open.call, ok).result())
        for _ in range(3):
            with suppress(CircuitOpenError):
                guarded()
        assert (half_open.state, guarded()) == ("closed", "ok")


def test_probes_that_are_all_ignored_let_traffic_back(registry, half_open):
    fail(half_open, 2, KeyError())
    assert half_open.state == "half_open"
    fail(half_open, 1, KeyError())
    assert half_open.state == "closed"
    assert status(registry)["cause"] == "3 probes in a row said nothing either way"


def test_at_most_three_probes_hang_at_once(half_open, clock):
    running, most = [], 0
    for _ in range(3000):
        while running and running[0][0] + 30 <= clock():
            running.pop(0)[1].fail()
        if probe := begin(half_open):
            running.append((clock(), probe))
        most = max(most, len(running))
        clock.advance(0.1)
    assert most == 3
    for _, probe in running:
        probe.fail()


def test_a_probe_that_never_ends_reopens_it(half_open, clock):
    probe = Call(half_open)
    clock.advance(59)
    assert half_open.state == "half_open"
    clock.advance(1)
    assert half_open.state == "open"
    probe.succeed()


def test_calls_that_always_take_minutes_can_still_close_it(half_open, clock):
    for _ in range(3):
        probe = Call(half_open)
        clock.advance(300)
        probe.succeed()
    assert half_open.state == "closed"


def test_probes_that_stream_for_ever_close_it(half_open, clock):
    streams = []
    for _ in range(2):
        streams.append(half_open(lambda: (yield))())
        next(streams[-1])
        clock.advance(2)
    assert half_open.state == "closed"


# Calls that their callers give up on


@pytest.mark.anyio
async def test_a_hung_call_that_its_caller_gives_up_on_is_ignored(registry, breaker, clock):
    async def hang():
        clock.advance(30)
        await anyio.sleep_forever()

    for _ in range(6):
        with pytest.raises(TimeoutError), anyio.fail_after(0.01):
            await breaker.call(hang)
    assert (breaker.state, calls(registry)) == ("closed", {"ignored": 6})


# Streams


@pytest.mark.parametrize("setting", ["call_timeout", "slow_call"])
def test_a_generators_limit_is_on_each_wait_for_an_item(registry, breaker, clock, setting):
    breaker.configure(**{setting: 2})

    @breaker
    def items(*waits):
        for seconds in waits:
            yield clock.advance(seconds)

    for _ in items(1, 1, 1):
        clock.advance(60)
        assert calls(registry) == {}
    assert calls(registry) == {"success": 1}
    list(items(1, 3, 1))
    assert calls(registry) == {"success": 1, "failure": 1}


# Relapses


def outage(breaker, clock, seconds=2):
    """Fail at 100 calls a second for so long, and then succeed until it closes."""
    while breaker.state == "closed":
        traffic(breaker, clock, 100, 0.01, down)
    traffic(breaker, clock, 100, seconds, down)
    while breaker.state != "closed":
        traffic(breaker, clock, 100, 0.01)


def test_a_clean_recovery_lets_all_traffic_back_at_once(breaker, clock):
    for _ in range(3):
        outage(breaker, clock)
        assert traffic(breaker, clock, 100, 10) == 1


def test_after_each_relapse_traffic_comes_back_more_slowly(breaker, clock):
    outage(breaker, clock)
    outage(breaker, clock)
    first = [traffic(breaker, clock, 100, 2) for _ in range(5)]
    assert first == sorted(first)
    assert (first[0] < 0.2, first[-1]) == (True, 1)
    outage(breaker, clock)
    second = [traffic(breaker, clock, 100, 2) for _ in range(9)]
    assert (second[0] < 0.1, second[4] < 0.5, second[-1]) == (True, True, 1)


def test_blips_after_a_relapse_do_not_keep_traffic_away(breaker, clock):
    traffic(breaker, clock, 100, 20)
    for _ in range(4):
        outage(breaker, clock)
    for _ in range(20):
        traffic(breaker, clock, 100, 0.1, down)
        passed = traffic(breaker, clock, 100, 4.9)
    assert passed > 0.97


def test_quiet_traffic_is_not_thinned(breaker, clock):
    outage(breaker, clock)
    outage(breaker, clock)
    assert traffic(breaker, clock, 1, 8) == 1


@pytest.mark.parametrize("way", ["open_timeout", "reset", "force_closed", "shadow"])
def test_there_is_no_gradual_return_against_orders(breaker, clock, way):
    if way in ("open_timeout", "shadow"):
        breaker.configure(**{way: way == "shadow" or 1})
    outage(breaker, clock)
    outage(breaker, clock)
    if way in ("reset", "force_closed"):
        getattr(breaker, way)()
    assert traffic(breaker, clock, 100, 1) == 1
