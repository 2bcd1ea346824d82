"""What the status route says."""

import math
from datetime import UTC, datetime
from typing import Any

from .._core.rules.circuit import CLOSED, OPEN
from .._core.settings import CHECKS, Retry
from .._core.snapshot import Snapshot
from .._core.stats import OUTCOMES, STEP
from .._sharing.membership import Coverage

Document = dict[str, Any]


def is_down(snapshot: Snapshot) -> bool:
    """Half-open is not down: a replica out of its load balancer would never get a probe."""
    return snapshot.state is OPEN and snapshot.settings.critical and not snapshot.settings.shadow


def overall(snapshots: list[Snapshot]) -> str:
    if any(map(is_down, snapshots)):
        return "down"
    everyone = [each for snapshot in snapshots for each in (snapshot, *snapshot.members)]
    return "ok" if all(each.state is CLOSED for each in everyone) else "degraded"


def covering(coverage: Coverage) -> Document:
    store = {"kind": coverage.store, "healthy": coverage.healthy}
    return {"scope": coverage.scope, "workers": coverage.workers, "store": store}


def describe(snapshot: Snapshot, *, trusted: bool, detail: bool = False) -> Document:
    """One breaker. Only a reader with the token is `trusted` with text that users wrote."""
    stats, now = snapshot.stats, snapshot.now
    error = stats.total.last_error
    document: Document = _state(snapshot, trusted=trusted) | {
        "calls": {outcome: snapshot.calls(outcome) for outcome in OUTCOMES},
        "failure_rate": _rounded(stats.failure_rate(now), 4),
        "latency": {name: _rounded(seconds, 6) for name, seconds in snapshot.latency.items()},
        "last_error": error and error[0],
    }
    if snapshot.hosts is not None:
        document["hosts"] = snapshot.hosts
    if trusted:
        document["last_error_text"] = error and error[1]
    if snapshot.settings.shadow:
        document |= {"shadow": True, "would_reject": snapshot.calls("would_reject")}
    if snapshot.keys is not None:
        document["family"] = {"keys": snapshot.keys, "tripped": snapshot.tripped}
        if trusted:
            members = {each.key: _state(each, trusted=True) for each in snapshot.members}
            document["family"]["members"] = members
    if detail:
        document |= {
            "threshold": snapshot.threshold,
            "settings": {name: _shown(getattr(snapshot.settings, name)) for name in CHECKS},
            "changes": [
                {"at": _moment(at), "state": state, "cause": str(cause)}
                for at, state, cause, _ in snapshot.changes
            ],
            "timeline": {"step": STEP, **stats.timeline(now)},
        }
    return document


def _state(snapshot: Snapshot, *, trusted: bool) -> Document:
    override = snapshot.override
    document: Document = {
        "state": snapshot.state,
        "override": override and override.state,
        "retry_after": _rounded(snapshot.retry_after, 3),
        "since": _moment(snapshot.since),
        "cause": snapshot.cause,
    }
    if override:
        document["override_ends_in"] = _rounded(override.until, 3)
        if trusted:
            document["reason"] = override.reason
    return document


def _shown(setting: object) -> object:
    if isinstance(setting, tuple):
        return [kind.__name__ for kind in setting]
    if isinstance(setting, Retry):
        return {name: getattr(setting, name) for name in Retry.__slots__}
    if setting == math.inf:
        return "off"
    return "custom" if callable(setting) else setting


def _moment(unix: float) -> str:
    return datetime.fromtimestamp(unix, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _rounded(figure: float | None, places: int) -> float | None:
    return None if figure is None else round(figure, places)
