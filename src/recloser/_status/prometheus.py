"""The status in Prometheus's terms."""

import math
import os
from collections.abc import Iterator

from .._core.rules.circuit import State
from .._core.snapshot import Snapshot
from .._core.stats import BOUNDS, OUTCOMES, Counts
from .._extras import needs
from .._registry.registry import RegistrySnapshot
from .._sharing.membership import Coverage

with needs("prometheus"):
    from prometheus_client import CollectorRegistry
    from prometheus_client.core import (
        CounterMetricFamily,
        GaugeMetricFamily,
        HistogramMetricFamily,
        InfoMetricFamily,
        Metric,
    )
    from prometheus_client.exposition import choose_encoder
    from prometheus_client.utils import floatToGoString

# Each bound is a series for every breaker. Each is a bound in the stats too, so its count is exact.
BUCKETS = (0.001, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, math.inf)
_LAST_OF = {floatToGoString(le): (*BOUNDS, math.inf).index(le) for le in BUCKETS}  # type: ignore[no-untyped-call]
_OPENMETRICS = "application/openmetrics-text"


class Exposition:
    """One snapshot, as a collector. One with no scope is for the names, and keeps empty metrics."""

    def __init__(self, snapshot: RegistrySnapshot) -> None:
        self._snapshot = snapshot

    def collect(self) -> Iterator[Metric]:
        coverage, snapshots = self._snapshot
        for metric in (*_totals(coverage, snapshots), *_states(snapshots), *_sharing(coverage)):
            if metric.samples or not coverage.scope:
                yield metric


def expose(snapshot: RegistrySnapshot, accept: str) -> tuple[str, bytes]:
    """The content type and the body for a scraper with this Accept header."""
    registry = CollectorRegistry()
    registry.register(Exposition(snapshot))
    # Given the header itself, the library would copy the client's text into the content type.
    encode, content_type = choose_encoder(_OPENMETRICS if _OPENMETRICS in accept.lower() else "")
    return content_type, encode(registry)


def _totals(coverage: Coverage, snapshots: list[Snapshot]) -> Iterator[Metric]:
    # Without the store each worker has totals of its own. In one series they would go up and down
    # with whichever worker answered, and Prometheus would take each fall for a restart.
    own = {} if coverage.healthy else {"worker": str(os.getpid())}
    labels = [*own, "breaker"]
    calls = CounterMetricFamily("recloser_calls", "Calls, by outcome.", labels=[*labels, "outcome"])
    spared = CounterMetricFamily(
        "recloser_would_reject", "Calls that only shadow mode let through.", labels=labels
    )
    durations = HistogramMetricFamily(
        "recloser_call_duration_seconds", "How long calls took to succeed or fail.", labels=labels
    )
    for snapshot in snapshots:
        who, total = [*own.values(), snapshot.name], snapshot.stats.total
        for outcome in OUTCOMES:
            calls.add_metric([*who, outcome], total.calls.get(outcome, 0))
        if snapshot.settings.shadow:
            spared.add_metric(who, total.calls.get("would_reject", 0))
        durations.add_metric(who, _buckets(total), total.seconds)
    yield from (calls, spared, durations)


def _buckets(total: Counts) -> list[tuple[str, float]]:
    return [
        (le, sum(calls for bucket, calls in total.latency.items() if bucket <= last))
        for le, last in _LAST_OF.items()
    ]


def _states(snapshots: list[Snapshot]) -> Iterator[Metric]:
    states = _gauge("state", "1 for the state that the breaker is in.", "state")
    forced = _gauge("forced", "1 while an override sets the state.")
    shadow = _gauge("shadow", "1 if the breaker rejects nothing, whatever its state.")
    keys = _gauge("family_keys", "The family's keys in the worker that answered.")
    tripped = _gauge("family_tripped", "The family's keys that are open or half-open.")
    for snapshot in snapshots:
        who = [snapshot.name]
        for state in State:
            states.add_metric([*who, state.value], snapshot.state is state)
        forced.add_metric(who, snapshot.override is not None)
        shadow.add_metric(who, snapshot.settings.shadow)
        if snapshot.keys is not None:
            keys.add_metric(who, snapshot.keys)
            tripped.add_metric(
                who, sum(each.state is not State.CLOSED for each in snapshot.members)
            )
    yield from (states, forced, shadow, keys, tripped)


def _gauge(name: str, documentation: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"recloser_{name}", documentation, labels=["breaker", *labels])


def _sharing(coverage: Coverage) -> Iterator[Metric]:
    covered = {"scope": coverage.scope, "store": coverage.store}
    yield InfoMetricFamily("recloser_sharing", "Whose calls the figures take in.", covered)
    yield GaugeMetricFamily("recloser_workers", "The workers that they take in.", coverage.workers)
    yield GaugeMetricFamily(
        "recloser_store_healthy", "0 while the store cannot be used.", coverage.healthy
    )
