"""The current span says which breaker refused or timed out, and why."""

import threading
from contextlib import contextmanager, suppress

import anyio
import pytest
from opentelemetry.sdk.trace import TracerProvider

from recloser import BreakerError
from tests.core.scenes import PATIENCE, fail, on_threads, rejection, run_program, succeed


@contextmanager
def traced():
    tracer = TracerProvider(shutdown_on_exit=False).get_tracer("shop")
    with tracer.start_as_current_span("request") as span, suppress(BreakerError):
        yield span


@pytest.fixture
def breaker(registry):
    return registry.family("dep", failure_threshold=1, open_timeout=30)["secret"]


def test_a_rejection_says_why_the_circuit_opened(breaker):
    with traced() as span:
        succeed(breaker)
        fail(breaker)
        assert not span.attributes
        error = rejection(breaker)
    assert span.attributes == {
        "recloser.breaker": "dep",
        "recloser.outcome": "rejected",
        "recloser.reason": str(error),
    }
    assert ("last error DownError" in str(error), "secret" in str(error)) == (True, False)
    assert [(each.name, each.attributes) for each in span.events] == [
        ("recloser.rejected", span.attributes)
    ]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_timeout_says_its_limit(registry, is_async):
    breaker, over = registry.register("dep", call_timeout=0.01), threading.Event()
    with traced() as span:
        if is_async:
            anyio.run(breaker(anyio.sleep_forever))
        else:
            breaker.call(over.wait, PATIENCE)
    over.set()
    assert span.attributes["recloser.reason"] == "call through 'dep' timed out after 0.01 s"
    assert [each.name for each in span.events] == ["recloser.timeout"]


def test_a_tracer_runs_with_no_lock_held_and_its_fault_changes_nothing(breaker):
    seen = []

    def set_attributes(_):
        seen.extend(on_threads(1, lambda: breaker.state))
        raise RuntimeError

    breaker.force_open()
    with traced() as span:
        span.set_attributes = set_attributes
        rejection(breaker)
    assert seen == ["open"]


def test_neither_opentelemetry_nor_sentry_is_imported():
    program = """
        import logging, sys, recloser
        logging.getLogger().addHandler(logging.NullHandler())
        fetch = recloser.CircuitBreaker("dep", failure_threshold=1)(lambda: 1 / 0, fallback=str)
        fetch(), fetch()
        print({"opentelemetry", "sentry_sdk"} & set(sys.modules))
    """
    assert run_program(program) == "set()"
