import gc
import sys

import pytest
from flask import Flask

from recloser import CircuitBreaker, Registry
from recloser.flask import Recloser
from tests.core.scenes import fail, on_threads


def test_a_breaker_is_found_by_name(registry):
    breaker, family = registry.register("b"), registry.family("a")
    assert isinstance(breaker, CircuitBreaker)
    assert (registry["b"], registry["a"], list(registry)) == (breaker, family, ["b", "a"])
    assert ("b" in registry, "c" in registry) == (True, False)


def test_an_unknown_name_is_an_error_that_offers_the_nearest(registry):
    registry.register("search")
    with pytest.raises(KeyError, match="'serach'; did you mean 'search'"):
        registry["serach"]


@pytest.mark.parametrize("first", [Registry.register, Registry.family])
@pytest.mark.parametrize("second", [Registry.register, Registry.family])
def test_a_repeated_name_is_an_error_and_the_first_stands(registry, first, second):
    made = first(registry, "dep")
    with pytest.raises(ValueError, match="already registered as 'dep'"):
        second(registry, "dep")
    assert registry["dep"] is made


def test_of_threads_that_register_one_name_one_succeeds(registry):
    results = on_threads(16, lambda: registry.register("dep"))
    assert [each for each in results if not isinstance(each, ValueError)] == [registry["dep"]]


def test_breakers_and_registries_keep_to_themselves(registry):
    others = [registry.register("other"), Registry().register("dep"), CircuitBreaker("dep")]
    fail(registry.register("dep"), 5)
    assert [other.state for other in others] == ["closed"] * 3


@pytest.mark.parametrize("given", [{"clock": 0}, {"namespace": ""}, {"namespace": 1}])
def test_a_bad_option_is_refused(given):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(given))} takes"):
        Registry(**given)


def lines_run_by(work):
    lines = 0

    def count(_frame, event, _argument):
        nonlocal lines
        lines += event == "line"
        return count

    tracer = sys.gettrace()
    gc.disable()  # Otherwise the finalizers of earlier tests' objects may be counted.
    sys.settrace(count)
    try:
        work()
    finally:
        sys.settrace(tracer)
        gc.enable()
    return lines


@pytest.mark.parametrize("way", ["register", "family", "configure", "configure and register"])
def test_the_work_of_adding_a_breaker_does_not_grow_with_the_registry(way, tmp_path):
    def lines_to_add_fifty(already_there):
        registry, app = Registry(f"sqlite:///{tmp_path}/breakers.db"), Flask(__name__)
        for number in range(already_there):
            registry.register(f"old-{number}")
        names = [f"new-{number}" for number in range(50)]
        app.config["RECLOSER_BREAKERS"] = {name: {} for name in names}

        def add():
            if "configure" in way:
                Recloser(registry, app=app)
            if way != "configure":
                for name in names:
                    getattr(registry, way.split()[-1])(name)

        return lines_run_by(add)

    assert lines_to_add_fifty(500) < 1.1 * lines_to_add_fifty(0)
