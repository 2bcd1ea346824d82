"""Metrics for OpenTelemetry."""

import threading
from collections.abc import Iterator
from functools import partial

from .._breaker.events import Event
from .._extras import needs
from .._registry.registry import Registry, RegistrySnapshot
from .._status.metrics import METRICS, Metric

with needs("otel"):
    from opentelemetry.metrics import Meter, MeterProvider, Observation, get_meter

__all__ = ["instrument"]

# The bounds that OpenTelemetry recommends for the duration of HTTP requests.
BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)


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
    collection = _Collection(registry)
    for metric in METRICS:
        if metric.otel:
            observer = partial(collection.observe, metric)
            create = getattr(meter, f"create_observable_{metric.kind}")
            create(metric.otel, [observer], metric.unit, metric.description)
    if histogram:
        _record_durations(registry, meter)


class _Collection:
    """Shares one snapshot among the instruments, and takes a new one when any is asked again."""

    def __init__(self, registry: Registry) -> None:
        self._registry, self._lock = registry, threading.Lock()
        self._snapshot: RegistrySnapshot | None = None
        self._asked: set[Metric] = set()

    def observe(self, metric: Metric, _options: object) -> Iterator[Observation]:
        with self._lock:
            if self._snapshot is None or metric in self._asked:
                self._snapshot, self._asked = self._take_snapshot(), set()
            self._asked.add(metric)
            found = metric.collect(self._snapshot)
        return (Observation(value, labels) for value, labels in found)

    def _take_snapshot(self) -> RegistrySnapshot:
        if type(threading.Lock()) is type(self._lock):
            return self._registry._snapshot()
        # gevent has patched the process since this was created, so the SDK holds an unpatched lock.
        # If this greenlet waited for the store, the next collection would block every greenlet on
        # that lock for good.
        self._registry._sync()
        return self._registry._last_snapshot()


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
