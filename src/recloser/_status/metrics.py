"""Every metric, for Prometheus and for OpenTelemetry."""

from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from .._breaker.reporting.snapshot import Snapshot
from .._breaker.stats import OUTCOMES
from .._registry.registry import RegistrySnapshot
from .._rules.circuit import State

Labels = dict[str, str]
# A value of None is left out.
Series = list[tuple[Any, Labels]]


class Metric(NamedTuple):
    """One metric. It has a name in each system that gets it.

    Attributes:
        series: Takes a breaker's snapshot, or the coverage if it is not `by_breaker`.
    """

    kind: Literal["counter", "gauge", "histogram", "info"]
    prometheus: str | None
    otel: str | None
    unit: str
    description: str
    series: Callable[[Any], Series]
    by_breaker: bool = True

    def collect(self, registry: RegistrySnapshot) -> Iterator[tuple[Any, Labels]]:
        for subject in registry.snapshots if self.by_breaker else [registry.coverage]:
            whose = {"breaker": subject.name} if isinstance(subject, Snapshot) else {}
            for value, labels in self.series(subject):
                if value is not None:
                    yield value, whose | labels


def _one(figure: Callable[[Any], object]) -> Callable[[Any], Series]:
    return lambda subject: [(figure(subject), {})]


def _covering(figure: Callable[[Any], object]) -> Callable[[Any], Series]:
    return lambda coverage: [(figure(coverage), {"scope": coverage.scope, "store": coverage.store})]


_WORKERS = "The workers that the figures take in."

# fmt: off
METRICS = (
    Metric("counter", "recloser_calls", "recloser.calls", "{call}", "Calls, by outcome.",
           lambda breaker: [(breaker.calls(each), {"outcome": each}) for each in OUTCOMES]),
    Metric("counter", "recloser_would_reject", "recloser.would_reject", "{call}",
           "Calls that only shadow mode let through.",
           _one(lambda breaker: breaker.calls("would_reject")
                if breaker.settings.shadow else None)),
    # OpenTelemetry's SDK cannot take a histogram ready-made, so it gets percentiles.
    Metric("histogram", "recloser_call_duration_seconds", None, "s",
           "How long calls took to succeed or fail.", _one(lambda breaker: breaker.stats.total)),
    Metric("gauge", None, "recloser.latency", "s", "Percentiles of recent calls' latency.",
           lambda breaker: [(seconds, {"percentile": at})
                            for at, seconds in breaker.latency.items()]),
    Metric("gauge", "recloser_state", "recloser.state", "",
           "1 for the state that the breaker is in, on this host.",
           lambda breaker: [(int(breaker.state is each), {"state": each.value}) for each in State]),
    Metric("gauge", "recloser_hosts", "recloser.hosts", "{host}", "The hosts in each state.",
           lambda breaker: [(hosts, {"state": at.value})
                            for at, hosts in (breaker.hosts or {}).items()]),
    Metric("gauge", "recloser_in_flight", "recloser.in_flight", "{call}",
           "Calls that are running on this host.",
           _one(lambda breaker: breaker.activity.in_flight)),
    Metric("gauge", "recloser_oldest_call_seconds", "recloser.oldest_call", "s",
           "How long the oldest of them has waited for an answer.",
           _one(lambda breaker: (breaker.activity.oldest or 0) / 1000)),
    Metric("gauge", "recloser_limit", "recloser.limit", "{call}",
           "The highest limit on calls at a time that binds in a worker of this host.",
           _one(lambda breaker: breaker.activity.limit)),
    Metric("gauge", "recloser_forced", "recloser.forced", "", "1 while an override sets the state.",
           _one(lambda breaker: int(breaker.override is not None))),
    Metric("gauge", "recloser_shadow", None, "",
           "1 if the breaker rejects nothing, whatever its state.",
           _one(lambda breaker: int(breaker.settings.shadow))),
    Metric("gauge", "recloser_family_keys", None, "{key}",
           "The most keys that any of this host's workers holds.",
           _one(lambda breaker: breaker.keys)),
    Metric("gauge", "recloser_family_tripped", "recloser.family.tripped", "{key}",
           "The family's keys that are open or half-open.", _one(lambda breaker: breaker.tripped)),
    Metric("info", "recloser_sharing", None, "", "Whose calls the figures take in.",
           _covering(lambda _coverage: 1), by_breaker=False),
    Metric("gauge", "recloser_workers", None, "{worker}", _WORKERS,
           _one(lambda coverage: coverage.workers), by_breaker=False),
    Metric("gauge", None, "recloser.workers", "{worker}", _WORKERS,
           _covering(lambda coverage: coverage.workers), by_breaker=False),
    Metric("gauge", "recloser_store_healthy", "recloser.store.healthy", "",
           "0 while the store cannot be used.",
           _one(lambda coverage: int(coverage.healthy)), by_breaker=False),
)
# fmt: on
