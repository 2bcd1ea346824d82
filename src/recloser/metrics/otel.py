"""Metrics for OpenTelemetry."""

from collections.abc import Callable, Iterator
from typing import Any

from .._core.events import Event
from .._core.rules.circuit import State
from .._core.stats import OUTCOMES
from .._extras import needs
from .._registry.registry import Registry
from .._status import document

with needs("otel"):
    from opentelemetry.metrics import CallbackT, Meter, MeterProvider, Observation, get_meter

__all__ = ["instrument"]

# The bounds that OpenTelemetry recommends for the duration of HTTP requests.
BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)

# Values, with their attributes, from what the status route says of a breaker without the token.
Values = list[tuple[Any, dict[str, str]]]
Figure = Callable[[document.Document], Values]

_COUNTERS: dict[tuple[str, str, str], Figure] = {
    ("recloser.calls", "{call}", "Calls, by outcome."): lambda breaker: [
        (breaker["calls"][outcome], {"outcome": outcome}) for outcome in OUTCOMES
    ],
    ("recloser.would_reject", "{call}", "Calls that only shadow mode let through."): (
        lambda breaker: [(breaker.get("would_reject"), {})]
    ),
}
_GAUGES: dict[tuple[str, str, str], Figure] = {
    ("recloser.state", "", "1 for the state that the breaker is in."): lambda breaker: [
        (int(breaker["state"] is state), {"state": state.value}) for state in State
    ],
    ("recloser.forced", "", "1 while an override sets the state."): lambda breaker: [
        (int(breaker["override"] is not None), {})
    ],
    ("recloser.latency", "s", "Percentiles of recent calls' latency."): lambda breaker: [
        (seconds, {"percentile": percentile}) for percentile, seconds in breaker["latency"].items()
    ],
    ("recloser.family.tripped", "{key}", "The family's keys that are open or half-open."): (
        lambda breaker: [(breaker.get("family", {}).get("tripped"), {})]
    ),
}


def instrument(
    registry: Registry, *, meter_provider: MeterProvider | None = None, histogram: bool = False
) -> None:
    """Report a registry's breakers, those registered later too. Call it once in each process.

    The figures are read when the SDK collects, and cover all the workers that share a store.

    Args:
        meter_provider: Left out, it is the global one.
        histogram: Also record this process's calls in `recloser.call.duration`. The SDK cannot
            take a histogram ready-made, so this one costs a listener on every call. It needs
            OpenTelemetry 1.30, the first to let an instrument choose buckets that suit seconds.
    """
    if not isinstance(registry, Registry):
        raise TypeError(f"instrument takes a recloser.Registry, not {registry!r}")
    meter = get_meter("recloser", meter_provider=meter_provider)
    for figures, create in (
        (_COUNTERS, meter.create_observable_counter),
        (_GAUGES, meter.create_observable_gauge),
    ):
        for (name, unit, description), figure in figures.items():
            create(name, [_observer(registry, figure)], unit, description)
    _observe_sharing(registry, meter)
    if histogram:
        _record_durations(registry, meter)


def _observer(registry: Registry, figure: Figure) -> CallbackT:
    def observe(_options: object) -> Iterator[Observation]:
        for snapshot in registry._snapshot().snapshots:
            for value, attributes in figure(document.describe(snapshot, trusted=False)):
                if value is not None:
                    yield Observation(value, {"breaker": snapshot.name, **attributes})

    return observe


def _observe_sharing(registry: Registry, meter: Meter) -> None:
    def workers(_options: object) -> Iterator[Observation]:
        coverage = registry._membership.coverage()
        yield Observation(coverage.workers, {"scope": coverage.scope, "store": coverage.store})

    def healthy(_options: object) -> Iterator[Observation]:
        yield Observation(int(registry._membership.coverage().healthy))

    gauge = meter.create_observable_gauge
    gauge("recloser.workers", [workers], "{worker}", "The workers that the figures take in.")
    gauge("recloser.store.healthy", [healthy], "", "0 while the store cannot be used.")


def _record_durations(registry: Registry, meter: Meter) -> None:
    durations = meter.create_histogram(
        "recloser.call.duration",
        "s",
        "How long this process's calls took to succeed or fail.",
        explicit_bucket_boundaries_advisory=BUCKETS,
    )

    def record(event: Event) -> None:
        durations.record(event.duration or 0.0, {"breaker": event.name, "outcome": event.kind})

    registry.on("success", record)
    registry.on("failure", record)
