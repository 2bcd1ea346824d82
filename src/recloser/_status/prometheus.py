"""The status in Prometheus's terms."""

import math
import os
from collections.abc import Iterator
from typing import Any

from .._breaker.stats import BOUNDS, Counts
from .._extras import needs
from .._registry.registry import RegistrySnapshot
from .metrics import METRICS, Metric

with needs("prometheus"):
    from prometheus_client import CollectorRegistry
    from prometheus_client.core import Metric as Family
    from prometheus_client.exposition import choose_encoder
    from prometheus_client.utils import floatToGoString

# Each bound is a series for every breaker. Each is a bound in the stats too, so its count is exact.
BUCKETS = (0.001, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, math.inf)
_LAST_OF = {floatToGoString(le): (*BOUNDS, math.inf).index(le) for le in BUCKETS}  # type: ignore[no-untyped-call]
_SUFFIXES = {"counter": "_total", "info": "_info"}


class Exposition:
    """A collector for one snapshot.

    With no scope it only lists names, so empty metrics are kept.
    """

    def __init__(self, snapshot: RegistrySnapshot) -> None:
        self._snapshot = snapshot

    def collect(self) -> Iterator[Family]:
        families = (_family(metric, self._snapshot) for metric in METRICS if metric.prometheus)
        return (each for each in families if each.samples or not self._snapshot.coverage.scope)


def expose(snapshot: RegistrySnapshot, accept: str) -> tuple[str, bytes]:
    """The content type and the body in this media type.

    Never pass a client's own Accept header, which the library would copy into the content type.
    """
    registry = CollectorRegistry()
    registry.register(Exposition(snapshot))
    encode, content_type = choose_encoder(accept)
    return content_type, encode(registry)


def _family(metric: Metric, snapshot: RegistrySnapshot) -> Any:
    name, whose = str(metric.prometheus), {}
    # Without the store's latest totals each worker has its own. In one series they would go up and
    # down with whichever worker answered, and Prometheus would take each fall for a restart.
    if metric.kind in ("counter", "histogram") and not snapshot.has_latest_totals:
        whose = {"worker": str(os.getpid())}
    family = Family(name, metric.description, metric.kind)
    for value, labels in metric.collect(snapshot):
        labels = whose | labels
        if metric.kind == "histogram":
            for le, calls in (buckets := _buckets(value)):
                family.add_sample(f"{name}_bucket", labels | {"le": le}, calls)
            family.add_sample(f"{name}_count", labels, buckets[-1][1])
            family.add_sample(f"{name}_sum", labels, value.seconds)
        else:
            family.add_sample(name + _SUFFIXES.get(metric.kind, ""), labels, value)
    return family


def _buckets(total: Counts) -> list[tuple[str, float]]:
    return [
        (le, sum(calls for bucket, calls in total.latency.items() if bucket <= last))
        for le, last in _LAST_OF.items()
    ]
