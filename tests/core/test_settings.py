import math
from datetime import timedelta
from enum import Enum

import anyio
import pytest

from recloser import BulkheadFullError, CircuitBreaker, Retry
from tests.core.scenes import Call, calls, fail, rejection, settings, succeed

COUNTS = "failure_threshold minimum_calls success_threshold half_open_calls max_concurrency"
DURATIONS = "window open_timeout call_timeout slow_call"
NEVER = [0, -1, math.nan, math.inf, True, "3", [1]]
BAD = [
    *((setting, value) for setting in COUNTS.split() for value in [*NEVER, 1.5]),
    *((setting, value) for setting in DURATIONS.split() for value in [*NEVER, timedelta(0), 1e99]),
    *(("failure_rate", value) for value in [*NEVER, 50, 1.01]),
    *(("fail_on", value) for value in ["OSError", OSError(), int, (OSError, 1), anyio.sleep]),
    ("ignore", 404),
    ("fail_if", True),
    ("fail_if", OSError),
    ("fail_if", anyio.sleep),
    ("retry", 3),
    ("retry", Retry),
    ("shadow", "false"),
    ("critical", 1),
]
BAD.remove(("max_concurrency", math.inf))
DEFAULTS = {
    **dict.fromkeys(f"{COUNTS} {DURATIONS} failure_rate fail_if retry".split()),
    "window": 30,
    "minimum_calls": 20,
    "success_threshold": 2,
    "half_open_calls": 1,
    "fail_on": ["Exception"],
    "ignore": [],
    "shadow": False,
    "critical": False,
}


@pytest.mark.parametrize(("setting", "value"), BAD)
def test_a_bad_value_is_refused_with_the_setting_and_what_it_takes(registry, setting, value):
    makers = CircuitBreaker, registry.register, registry.family
    for make in (*makers, lambda name, **given: CircuitBreaker(name).configure(**given)):
        with pytest.raises((TypeError, ValueError), match=f"'dep': {setting} takes .+, not "):
            make("dep", **{setting: value})
    assert "dep" not in registry


@pytest.mark.parametrize("value", [3, None])
def test_a_misspelt_setting_is_refused_with_the_nearest(value):
    with pytest.raises(TypeError, match="'failure_treshold'; did you mean 'failure_threshold'"):
        CircuitBreaker("dep", failure_treshold=value)


@pytest.mark.parametrize(
    "given",
    [
        {"window": 10},
        {"minimum_calls": 5},
        {"failure_rate": None, "window": 10},
        {"slow_call": 2, "call_timeout": 2},
        {"half_open_calls": 3, "max_concurrency": 2},
        {"fail_on": KeyError, "ignore": LookupError},
    ],
    ids="+".join,
)
def test_settings_that_contradict_each_other_are_refused_by_name(given):
    with pytest.raises(ValueError, match="'dep'") as caught:
        CircuitBreaker("dep", **given)
    assert all(setting in str(caught.value) for setting in given)


@pytest.mark.parametrize("given", [{}, dict.fromkeys(DEFAULTS)], ids=["left out", "None"])
def test_the_defaults_are_as_documented(registry, given):
    registry.register("dep", **given)
    assert settings(registry) == DEFAULTS


@pytest.mark.parametrize("name", ["", " ", "*", "x" * 201, None, len])
def test_a_bad_name_is_refused(name):
    with pytest.raises((TypeError, ValueError), match="name takes"):
        CircuitBreaker(name)


def test_a_str_enum_names_a_breaker_by_its_value(registry):
    service = Enum("Service", {"SEARCH": "search"}, type=str).SEARCH
    assert f"{registry.register(service).name}" == registry[service].name == "search"


@pytest.mark.parametrize("clock", [0, lambda: "noon"])
def test_a_bad_clock_is_refused(clock):
    with pytest.raises(TypeError, match="clock takes"):
        CircuitBreaker("dep", clock=clock)


# configure


def test_configure_keeps_the_state_the_wait_and_the_other_settings(registry, clock):
    breaker = registry.register("dep", failure_threshold=1, open_timeout=10)
    fail(breaker)
    breaker.configure(open_timeout=99)
    assert rejection(breaker).retry_after == 10
    clock.advance(10)
    fail(breaker)
    assert rejection(breaker).retry_after == 99
    assert (settings(registry)["failure_threshold"], calls(registry)["failure"]) == (1, 2)


def test_configure_keeps_the_run(registry):
    fail(breaker := registry.register("dep", failure_threshold=9), 2)
    breaker.configure(failure_threshold=3)
    fail(breaker)
    assert breaker.state == "open"


def test_configure_reaches_functions_that_are_already_decorated(registry):
    breaker = registry.register("dep")
    guarded = breaker(bool)
    guarded(1), guarded(1)
    breaker.configure(fail_if=bool)
    guarded(1)
    assert calls(registry) == {"success": 2, "failure": 1}


def test_a_lowered_limit_counts_the_calls_in_flight(registry):
    breaker = registry.register("dep", max_concurrency=5)
    running = Call(breaker)
    breaker.configure(max_concurrency=1)
    assert isinstance(rejection(breaker), BulkheadFullError)
    running.succeed()
    succeed(breaker)


def test_none_restores_a_default_and_a_rule_takes_its_details_with_it(registry):
    breaker = registry.register("dep", failure_rate=0.5, window=9, success_threshold=9)
    breaker.configure(failure_rate=None, success_threshold=None)
    assert settings(registry) == DEFAULTS


def test_a_refused_change_changes_nothing(registry):
    breaker = registry.register("dep", call_timeout=1)
    with pytest.raises(ValueError, match="slow_call"):
        breaker.configure(shadow=True, slow_call=2)
    assert settings(registry) == DEFAULTS | {"call_timeout": 1}


@pytest.mark.parametrize("wrong", ["timeout", "time_out", "timout", "request_timeout"])
def test_a_plain_timeout_is_taken_for_call_timeout_first(wrong):
    with pytest.raises(TypeError, match=r"did you mean 'call_timeout' .* or 'open_timeout'"):
        CircuitBreaker("dep", **{wrong: 2})


@pytest.mark.parametrize("setting", ["fail_on", "ignore", "fail_if"])
@pytest.mark.parametrize("predicate", [lambda kind, error: True, lambda: True])
def test_a_predicate_takes_one_argument(registry, setting, predicate):
    with pytest.raises(TypeError, match=f"{setting} takes a function of the .* alone"):
        registry.register("dep", **{setting: predicate})
