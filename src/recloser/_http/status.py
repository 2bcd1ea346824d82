"""What the status route says."""

from datetime import UTC, datetime
from typing import Any

from .._core.circuit import CLOSED, OPEN
from .._core.reading import Reading
from .._core.retry import Retry
from .._core.settings import CHECKS
from .._core.tally import OUTCOMES, STEP
from .._sharing.sharer import Coverage

Document = dict[str, Any]


def is_down(reading: Reading) -> bool:
    """Half-open is not down: a replica out of its load balancer would never get a probe."""
    return reading.settings.critical and reading.state is OPEN and not reading.settings.shadow


def overall(readings: list[Reading]) -> str:
    if any(map(is_down, readings)):
        return "down"
    everyone = [each for reading in readings for each in (reading, *reading.members)]
    return "ok" if all(each.state is CLOSED for each in everyone) else "degraded"


def covering(coverage: Coverage) -> Document:
    store = {"kind": coverage.store, "healthy": coverage.healthy}
    return {"scope": coverage.scope, "workers": coverage.workers, "store": store}


def describe(reading: Reading, *, trusted: bool, detail: bool = False) -> Document:
    """One breaker. Only a reader with the token is `trusted` with text that users wrote."""
    tally, now = reading.tally, reading.now
    calls, error = tally.total.calls, tally.total.last_error
    document: Document = _state(reading, trusted=trusted) | {
        "calls": {outcome: calls.get(outcome, 0) for outcome in OUTCOMES},
        "failure_rate": _rounded(tally.failure_rate(now), 4),
        "latency": {
            "p50": _rounded(tally.percentile(now, 0.5), 6),
            "p99": _rounded(tally.percentile(now, 0.99), 6),
        },
        "last_error": error and error[0],
    }
    if trusted:
        document["last_error_text"] = error and error[1]
    if reading.settings.shadow:
        document |= {"shadow": True, "would_reject": calls.get("would_reject", 0)}
    if reading.keys is not None:
        tripped = sum(member.state is not CLOSED for member in reading.members)
        document["family"] = {"keys": reading.keys, "tripped": tripped}
        if trusted:
            members = {each.key: _state(each, trusted=True) for each in reading.members}
            document["family"]["members"] = members
    if detail:
        document |= {
            "threshold": reading.threshold,
            "settings": {name: _shown(getattr(reading.settings, name)) for name in CHECKS},
            "changes": [
                {"at": _moment(at), "state": state, "cause": cause}
                for at, state, cause in reading.changes
            ],
            "timeline": {"step": STEP, **tally.timeline(now)},
        }
    return document


def _state(reading: Reading, *, trusted: bool) -> Document:
    override = reading.override
    document: Document = {
        "state": reading.state,
        "override": override and override.state,
        "retry_after": _rounded(reading.retry_after, 3),
        "since": _moment(reading.since),
        "cause": reading.cause,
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
    return "custom" if callable(setting) else setting


def _moment(unix: float) -> str:
    return datetime.fromtimestamp(unix, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _rounded(figure: float | None, places: int) -> float | None:
    return None if figure is None else round(figure, places)
