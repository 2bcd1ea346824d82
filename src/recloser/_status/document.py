"""What the status route says."""

from .._breaker.reporting.snapshot import Snapshot
from .._breaker.reporting.status import Document, describe, moment
from .._registry.registry import RegistrySnapshot
from .._rules.circuit import CLOSED, OPEN
from .._rules.incidents import INCIDENTS_KEPT
from .._sharing.membership import Coverage


def is_down(snapshot: Snapshot) -> bool:
    """Half-open is not down: a replica out of its load balancer would never get a probe."""
    return snapshot.state is OPEN and snapshot.settings.critical and not snapshot.settings.shadow


def overall(snapshots: list[Snapshot]) -> str:
    if any(map(is_down, snapshots)):
        return "down"
    return "degraded" if any(map(_holds_calls_back, snapshots)) else "ok"


def _holds_calls_back(snapshot: Snapshot) -> bool:
    is_limited = snapshot.activity.limit is not None or snapshot.share < 1
    return snapshot.state is not CLOSED or bool(snapshot.tripped) or is_limited


def covering(coverage: Coverage) -> Document:
    store = {"kind": coverage.store, "healthy": coverage.healthy}
    return {"scope": coverage.scope, "workers": coverage.workers, "store": store}


def _incidents_since(snapshots: list[Snapshot]) -> str | None:
    """How far back the whole list goes.

    A breaker that nobody calls has no record, and knows only when this worker started. So only one
    that has had to drop incidents shortens the list's reach.
    """
    if not snapshots:
        return None
    full = [each.incidents_since for each in snapshots if len(each.incidents) >= INCIDENTS_KEPT]
    return moment(max([min(each.incidents_since for each in snapshots), *full]))


def whole(registry: RegistrySnapshot, name: str, *, trusted: bool, detail: bool) -> Document:
    """The status of every breaker, or of the named one."""
    coverage, snapshots = registry.coverage, registry.snapshots
    breakers = {each.name: describe(each, trusted=trusted, detail=detail) for each in snapshots}
    document = {"status": overall(snapshots), **covering(coverage)}
    if detail:
        document["orders_outlive_restart"] = coverage.outlives_restart
        document["incidents_since"] = _incidents_since(snapshots)
    return document | ({"name": name, **breakers[name]} if name else {"breakers": breakers})
