"""A collector for an app's own Prometheus registry."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from .._registry.registry import Registry, RegistrySnapshot
from .._runtime.event_loops import on_event_loop
from .._sharing.membership import Coverage
from .._status.prometheus import Exposition

if TYPE_CHECKING:
    from prometheus_client.core import Metric

__all__ = ["BreakerCollector"]


class BreakerCollector:
    """The status route's metrics, across workers: `REGISTRY.register(BreakerCollector(registry))`.

    A scrape waits for one exchange with the store, 0.3 s at most. Calls cost nothing more.
    """

    def __init__(self, registry: Registry) -> None:
        if not isinstance(registry, Registry):
            raise TypeError(f"BreakerCollector takes a recloser.Registry, not {registry!r}")
        self._registry = registry

    def collect(self) -> Iterator["Metric"]:
        return Exposition(self._snapshot()).collect()

    def describe(self) -> Iterator["Metric"]:
        """The names alone. Without this, registering at import would connect to the store."""
        nothing = RegistrySnapshot(Coverage("", 0, "", healthy=True), [], has_latest_totals=True)
        return Exposition(nothing).collect()

    def _snapshot(self) -> RegistrySnapshot:
        if not on_event_loop():
            return self._registry._snapshot()
        # prometheus_client's ASGI app collects on the loop, where a snapshot does not wait. A
        # worker that answered from memory could give lower totals than the last one did.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(self._registry._snapshot).result()
