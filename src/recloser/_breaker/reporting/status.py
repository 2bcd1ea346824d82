"""One breaker's status, as `status()` and the status route give it."""

import math
from datetime import UTC, datetime
from typing import Any

from ..._rules.circuit import HALF_OPEN
from ..._rules.incidents import MOST_LISTED, Incident, worst_first
from ..._rules.operations import Operation
from ..._settings.settings import CHECKS, Retry
from ..stats import OUTCOMES, STEP
from .snapshot import Snapshot
from .trouble import began, unanswered, worst

Document = dict[str, Any]


def describe(snapshot: Snapshot, *, trusted: bool, detail: bool = False) -> Document:
    """One breaker. Only a reader with the token is `trusted` with text that users wrote."""
    stats, now = snapshot.stats, snapshot.now
    error, activity = stats.total.last_error, snapshot.activity
    document: Document = _state(snapshot, trusted=trusted) | {
        "calls": {outcome: snapshot.calls(outcome) for outcome in OUTCOMES},
        "failure_rate": _rounded(stats.failure_rate(now), 4),
        "latency": {name: _rounded(seconds, 6) for name, seconds in snapshot.latency.items()},
        "last_error": error and error[0],
        "in_flight": activity.in_flight,
        "oldest_call": None if activity.oldest is None else activity.oldest / 1000,
        "limit": activity.limit,
    }
    if activity.limit is not None:
        document["limit_cause"] = activity.why
    if snapshot.share < 1:
        document["ramp"] = {
            "share": round(snapshot.share, 3),
            "ends_in": round(snapshot.ramp_ends_in, 3),
        }
    if snapshot.hosts is not None:
        document["hosts"] = {state.value: hosts for state, hosts in snapshot.hosts.items()}
    if snapshot.elsewhere:
        document["elsewhere"] = _elsewhere(snapshot, trusted=trusted)
    if order := snapshot.order:
        document["configured"] = {
            "settings": {name: _shown(value) for name, value in order.settings.items()},
            "ends_in": round(order.until, 3),
            "workers_in_conflict": len(snapshot.conflicts),
            "conflict": min(snapshot.conflicts, default=None),
        } | ({"reason": order.reason} if trusted else {})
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
        share = unanswered(snapshot, has_trouble=document["trouble"] is not None)
        document |= {
            "unanswered": _rounded(share, 4),
            "counting_since": moment(snapshot.counting_since),
            "incidents_since": moment(snapshot.incidents_since),
            "incidents": [_incident(x, snapshot, trusted=trusted) for x in snapshot.incidents],
            "threshold": snapshot.threshold,
            "settings": {name: _shown(getattr(snapshot.settings, name)) for name in CHECKS},
            "changes": [
                {"at": moment(at), "state": state, "cause": str(cause), "probes": probes}
                for at, state, cause, probes in snapshot.changes
            ],
            "timeline": {"step": STEP, **stats.timeline(now)},
        }
    if detail and trusted:
        document["operations"] = [_operation(each) for each in snapshot.operations]
    return document


def _state(snapshot: Snapshot, *, trusted: bool) -> Document:
    override, trouble = snapshot.override, worst(snapshot)
    since = began(snapshot) if trouble else None
    document: Document = {
        "state": snapshot.state.value,
        "override": override and override.state.value,
        "retry_after": _rounded(snapshot.retry_after, 3),
        "since": moment(snapshot.since),
        "cause": snapshot.cause,
        "trouble": trouble and trouble.value,
        "trouble_since": None if since is None else moment(since),
    }
    if snapshot.state is HALF_OPEN:
        document["probing"] = snapshot.is_probing
    if override:
        document["override_ends_in"] = _rounded(override.until, 3)
        if trusted:
            document["reason"] = override.reason
    return document


def _elsewhere(snapshot: Snapshot, *, trusted: bool) -> list[Document]:
    """The other hosts that are in trouble, by its kind."""
    kinds = []
    for kind in worst_first(snapshot.elsewhere.values()):
        hosts = sorted(host for host, trouble in snapshot.elsewhere.items() if trouble is kind)
        names = {"names": hosts[:MOST_LISTED]} if trusted else {}
        kinds.append({"trouble": kind.value, "hosts": len(hosts), **names})
    return kinds


def _incident(incident: Incident, snapshot: Snapshot, *, trusted: bool) -> Document:
    incident = incident.shifted(snapshot.to_unix)
    troubles = [kind.value for kind in worst_first(incident.troubles)]
    document: Document = {
        "began": moment(incident.began),
        "ended": moment(incident.last_seen) if incident.is_over(snapshot.at) else None,
        "trouble": troubles[0] if troubles else None,
        "troubles": troubles,
        "failed": incident.failed,
        "refused": incident.refused,
        "last_error": incident.last_error,
    }
    if trusted:
        document |= {
            "hosts": list(incident.hosts),
            "operations": list(incident.operations),
            "keys": list(incident.keys),
            "orders": [order._asdict() | {"at": moment(order.at)} for order in incident.orders],
        }
    return document


def _operation(operation: Operation) -> Document:
    timing = operation.timing
    return {
        "name": operation.name,
        "success": operation.successes,
        "failure": operation.failures,
        "failing": operation.failures > 0 and operation.streak == 0,
        "usual": round(timing.usual, 6) if timing.answers else None,
        "longest": round(timing.longest, 6) if timing.answers else None,
    }


def _shown(setting: object) -> object:
    if isinstance(setting, tuple):
        return [kind.__name__ for kind in setting]
    if isinstance(setting, Retry):
        return {name: getattr(setting, name) for name in Retry.__slots__}
    if setting == math.inf:
        return "off"
    return "custom" if callable(setting) else setting


def as_typed(name: str, setting: object) -> str:
    """The value of a setting that can be ordered, as the environment would spell it."""
    if setting is None:
        return "auto" if name == "max_concurrency" else "off"
    if isinstance(setting, bool):
        return "on" if setting else "off"
    if isinstance(shown := _shown(setting), float):
        return f"{shown:g}"
    return str(shown)


def moment(unix: float) -> str:
    return datetime.fromtimestamp(unix, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _rounded(figure: float | None, places: int) -> float | None:
    return None if figure is None else round(figure, places)
