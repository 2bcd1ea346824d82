"""An operator's order to open, close, reset or configure a breaker."""

import json
from typing import Any, NamedTuple

from .._breaker import Controls
from .._breaker.reporting.snapshot import Snapshot
from .._registry import config
from .._rules.circuit import CLOSED, OPEN
from .._runtime.log import log
from .._settings import checks
from .._sharing.membership import Coverage
from .document import is_down

LARGEST_BODY = 16 * 1024
ACTIONS = ("open", "close", "reset", "configure")
SETTINGS_LAST = 3600.0  # An order to configure lasts this many seconds, unless it says otherwise.


class Order(NamedTuple):
    action: str
    reason: str | None
    duration: float | None
    settings: dict[str, Any]


def parse(body: bytes) -> Order:
    """Read a request's body, or raise a ValueError that says what is wrong with it."""
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the body is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ValueError('the body must be a JSON object, such as {"action": "open"}')
    for field in fields:
        if field not in Order._fields:
            raise ValueError(f"there is no field {field!r}; {checks.nearest(field, Order._fields)}")
    action = str(fields.get("action")).strip().lower()
    if action not in ACTIONS:
        raise ValueError(
            f"action takes open, close, reset or configure, not {fields.get('action')!r}"
        )
    duration = fields.get("duration")
    typed = "" if duration is None else str(duration).strip()
    seconds = config.seconds("duration", typed) if typed else None
    if action == "reset" and seconds is not None:
        raise ValueError("reset takes no duration; it lifts an override at once")
    if action != "configure" and "settings" in fields:
        raise ValueError(f"{action} takes no settings; the action for those is configure")
    settings = config.from_order(fields.get("settings")) if action == "configure" else {}
    try:
        return Order(action, checks.reason(fields.get("reason")) or None, seconds, settings)
    except TypeError as error:
        raise ValueError(str(error)) from None


def carry_out(order: Order, breaker: Controls) -> None:
    """Raises a ValueError, and changes nothing, if the order's settings contradict others."""
    action, reason, duration, settings = order
    if action == "configure":
        duration = (duration or SETTINGS_LAST) if settings else None
        breaker._order_settings(settings, duration or 0.0, reason)
        action = f"configure {settings}"
    else:
        breaker._force({"open": OPEN, "close": CLOSED, "reset": None}[action], reason, duration)
    line = "Operator's order for breaker %r: %s, duration %s, reason %r"
    log.warning(line, breaker.name, action, duration, reason)


def consequences(order: Order, snapshot: Snapshot, coverage: Coverage, *, is_shared: bool) -> str:
    """What an operator should know of an order that has been carried out."""
    said = []
    if order.settings.get("call_timeout"):
        said.append(
            "With call_timeout, a blocking function that the breaker wraps runs on another thread. "
            "Calls that are already waiting are not cut short."
        )
    if snapshot.state == "open" and snapshot.settings.shadow:
        said.append("Nothing is rejected: the breaker is in shadow mode.")
    if is_down(snapshot):
        said.append(
            "It is critical, so the status route answers 503 and a health check on it fails."
        )
    if is_shared:
        said.append("The store has it, and so every worker will in a moment.")
    elif coverage.store == "memory":
        said.append("It holds in this process, which shares with no other.")
    else:
        said.append("It did not reach the other workers: the store cannot be used. It holds here.")
    lasts = snapshot.order if order.action == "configure" else snapshot.override
    if lasts and not coverage.outlives_restart:
        said.append("A restart of the server ends it.")
    return " ".join(said)
