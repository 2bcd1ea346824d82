"""Records as JSON. docs/record.md describes the format.

Nothing that is read is trusted: its values end up on the path of every call.
"""

import json
import math
from collections.abc import Callable
from typing import Any, TypeVar

from .._breaker.configuration import SettingsOrder
from .._breaker.stats import BOUNDS, PLOTTED, Counts, Stats
from .._rules.causes import Cause, Reason
from .._rules.circuit import Change, Circuit, Override, State
from .._rules.fleet import Fleet
from .._rules.incidents import GivenOrder, Incident
from .._rules.ramp import MOST_RELAPSES, Ramp
from .._rules.trip import MEMORIES, Evidence
from .orders import Orders
from .record import FleetRecord, HostRecord, Logbook

T = TypeVar("T")

VERSION = 2
LARGEST = 256 * 1024


class DamagedRecordError(ValueError):
    pass


class NewerRecordError(ValueError):
    pass


# Writing


def encode(record: HostRecord | FleetRecord) -> bytes:
    document = {"version": VERSION, "key": record.key, "written": record.written}
    document |= _of_host(record) if isinstance(record, HostRecord) else _of_fleet(record)
    document["receipts"] = record.receipts  # type: ignore[assignment]
    return json.dumps(document, separators=(",", ":"), allow_nan=False).encode()


def encode_logbook(record: Logbook) -> bytes:
    """If long reasons make it too large to read, its oldest incidents are dropped from it."""
    *earlier, order = [_of_settings_order(each) for each in record.orders] or [None]
    incidents = [x._asdict() | {"troubles": sorted(x.troubles)} for x in record.incidents]
    document = {"version": VERSION, "key": None, "written": record.written, "since": record.since}
    whole = document | {"receipts": record.receipts, "order": order, "incidents": incidents}
    whole |= {"earlier_orders": earlier} if earlier else {}
    encoded = json.dumps(whole, separators=(",", ":"), allow_nan=False).encode()
    if len(encoded) <= LARGEST or len(incidents) < 2:
        return encoded
    record.incidents = record.incidents[1:]
    record.since = record.incidents[0].began
    return encode_logbook(record)


def _of_settings_order(order: SettingsOrder) -> object:
    settings = {name: "off" if x == math.inf else x for name, x in order.settings.items()}
    return order._asdict() | {"settings": settings}


def _of_host(record: HostRecord) -> dict[str, Any]:
    # Nothing reads `usual` and `learning` here, but a record of version 2 is damaged without them.
    unused = {"usual": [{}, {}, {}], "learning": [0, 0]}
    return _of_circuit(record.circuit) | {"obeyed": record.obeyed} | unused


def _of_fleet(record: FleetRecord) -> dict[str, Any]:
    orders, stats = record.orders, record.stats
    optional = {
        "slow_ms": stats.slow_ms,
        "in_a_row": max(0, stats.total.successes_in_a_row),
        "watched_since": record.watched_since,
    }
    return _of_circuit(record.fleet.circuit) | {
        "failing": record.fleet.failing,
        "orders": orders._asdict() | {"override": orders.override and orders.override._asdict()},
        "permanent": record.permanent,
        "born": record.born,
        **_of_counts(stats.total),
        "carried": _of_counts(record.carried),
        "last_error": stats.total.last_error,
        "steps": stats.steps,
        "spans": stats.spans,
        **{name: value for name, value in optional.items() if value},
    }


def _of_circuit(circuit: Circuit) -> dict[str, Any]:
    evidence, ramp = circuit.evidence, circuit.ramp
    return {
        "state": circuit.state,
        "since": circuit.since,
        "override": circuit.override and circuit.override._asdict(),
        "tripped_by": circuit.tripped_by and str(circuit.tripped_by),
        "tripped_at": circuit.tripped_at,
        "error": circuit.error,
        "operation": circuit.operation,
        "only_throttled": circuit.is_only_throttled,
        "outage_began": circuit.outage_began,
        "probe_at": circuit.probe_at,
        "probes_passed": circuit.probes_passed,
        "probes_ignored": circuit.probes_ignored,
        "leases": circuit.leases,
        "changes": [(*each[:2], str(each.cause), each.probes) for each in circuit.changes],
        "ramp": [ramp.relapses, _time(ramp.began), _time(ramp.closed_at), ramp.watch],
        "run": evidence.run,
        "run_began": evidence.run_began,
        "last_failure": _time(evidence.last_failure),
        "last_success": _time(evidence.last_success),
        "successes": evidence.successes,
        "error_rates": evidence.error_rates,
        "window": evidence.window,
    }


def _of_counts(counts: Counts) -> dict[str, object]:
    return {"calls": counts.calls, "latency": counts.latency, "seconds": counts.seconds}


def _time(at: float) -> float:
    """JSON has no infinity, so 0 stands for "never"."""
    return at if math.isfinite(at) else 0


# Reading


def decode_host(stored: bytes) -> HostRecord:
    return _decode(stored, VERSION, _host)


def decode_fleet(stored: bytes) -> FleetRecord:
    return _decode(stored, VERSION, _fleet)


def decode_logbook(stored: bytes) -> Logbook:
    return _decode(stored, VERSION, _logbook)


def decode_version_1(stored: bytes) -> tuple[HostRecord, FleetRecord]:
    """Split a version 1 record into a host record and a fleet record."""
    return _decode(stored, 1, _split)


def key_in(stored: bytes) -> tuple[str | None, bool]:
    """The family key that a record is for, and whether it is closed with no override."""

    def read(fields: Any) -> tuple[str | None, bool]:
        override = fields["override"] or fields.get("orders", {}).get("override")
        return _optional(_text, fields["key"]), fields["state"] == State.CLOSED and not override

    return _decode(stored, None, read)


def _decode(stored: bytes, wanted: int | None, read: Callable[[Any], T]) -> T:
    if len(stored) > LARGEST:
        raise NewerRecordError(f"it is larger than the {LARGEST} bytes that this Recloser reads")
    try:
        document = json.loads(stored)
        if (version := _count(document["version"])) == (wanted or min(version, VERSION)):
            return read(document)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise DamagedRecordError(type(error).__name__) from None
    if version <= VERSION:
        raise DamagedRecordError(f"version {version} does not belong there")
    raise NewerRecordError(f"it has version {version}, and this Recloser reads {VERSION}")


def _split(fields: Any) -> tuple[HostRecord, FleetRecord]:
    override, changes = fields["override"], fields["changes"]
    given = [at for at, _, why in changes if why in ("forced open", "forced closed", "reset")]
    number = max(given, default=fields["since"] if override else 0)
    reset = max((at for at, _, why in changes if why == "reset"), default=0)
    fields = fields | {
        "changes": [[*each, 0] for each in changes],
        "tripped_at": fields["outage_began"],
        "error": fields["last_error"] and fields["last_error"][0],
        "probes_ignored": 0,
        "ramp": [0, 0, 0, 0],
        "successes": 0,
        "obeyed": number,
        "failing": {},
        "orders": {"number": number, "override": override, "reset": reset},
        "permanent": bool(override) and override["until"] is None,
        "receipts": {},
    }
    host, fleet = _host(fields), _fleet(fields)
    fleet.fleet = Fleet(Circuit(since=fleet.born))
    return host, fleet


def _common(fields: Any) -> dict[str, Any]:
    receipts = {worker: _count(batch) for worker, batch in fields["receipts"].items()}
    return {
        "key": _optional(_text, fields["key"]),
        "written": _number(fields["written"]),
        "receipts": receipts,
    }


def _host(fields: Any) -> HostRecord:
    return HostRecord(**_common(fields), circuit=_circuit(fields), obeyed=_number(fields["obeyed"]))


def _fleet(fields: Any) -> FleetRecord:
    total = _counts(fields)
    error = fields["last_error"]
    orders = fields["orders"]
    total.last_error = None if error is None else (_text(error[0]), _text(error[1]))
    steps = {
        int(slot): [_count(step[column]) for column in range(len(PLOTTED))]
        for slot, step in fields["steps"].items()
    }
    spans = {int(slot): _buckets(span) for slot, span in fields["spans"].items()}
    override = _optional(_override, orders["override"])
    # A worker of an older release writes the record without these three fields.
    slow_ms = {int(slot): _buckets(span) for slot, span in fields.get("slow_ms", {}).items()}
    in_a_row = _count(fields.get("in_a_row", 0))
    watched_since = _optional(_number, fields.get("watched_since"))
    total.successes_before_error = total.calls.get("success", 0) - in_a_row
    return FleetRecord(
        **_common(fields),
        born=_number(fields["born"]),
        fleet=Fleet(
            _circuit(fields), {host: _number(at) for host, at in fields["failing"].items()}
        ),
        orders=Orders(_number(orders["number"]), override, _number(orders["reset"])),
        stats=Stats(total, steps, spans, slow_ms, since=_number(fields["born"])),
        carried=_counts(fields["carried"]),
        permanent=fields["permanent"] is True,
        watched_since=watched_since,
    )


def _logbook(fields: Any) -> Logbook:
    orders = [] if fields["order"] is None else [*fields.get("earlier_orders", ()), fields["order"]]
    return Logbook(
        **_common(fields),
        since=_number(fields["since"]),
        incidents=tuple(map(_incident, fields["incidents"])),
        orders=tuple(map(_settings_order, orders)),
    )


def _incident(fields: Any) -> Incident:
    return Incident(
        began=_number(fields["began"]),
        last_seen=_number(fields["last_seen"]),
        troubles=frozenset(map(_text, fields["troubles"])),
        failed=_count(fields["failed"]),
        refused=_count(fields["refused"]),
        last_error=_optional(_text, fields["last_error"]),
        hosts=tuple(map(_text, fields["hosts"])),
        operations=tuple(map(_text, fields["operations"])),
        keys=tuple(map(_text, fields["keys"])),
        orders=tuple(
            GivenOrder(_number(at), _text(action), _optional(_text, reason))
            for at, action, reason in fields["orders"]
        ),
    )


def _settings_order(fields: Any) -> SettingsOrder:
    """Each worker checks the values against its own settings before it uses them."""
    settings = {name: _setting(value) for name, value in fields["settings"].items()}
    reason = _optional(_text, fields["reason"])
    return SettingsOrder(_number(fields["at"]), _number(fields["until"]), settings, reason)


def _setting(value: Any) -> object:
    if value == "off":
        return math.inf
    if value is not None and not 0 <= value < math.inf:
        raise ValueError(value)
    return value


def _circuit(fields: Any) -> Circuit:
    relapses, began, closed_at, watch = fields["ramp"]
    return Circuit(
        state=State(fields["state"]),
        since=_number(fields["since"]),
        override=_optional(_override, fields["override"]),
        tripped_by=_optional(_cause, fields["tripped_by"]),
        tripped_at=_number(fields["tripped_at"]),
        error=_optional(_text, fields["error"]),
        operation=_optional(_text, fields.get("operation")),
        is_only_throttled=fields.get("only_throttled") is True,
        outage_began=_number(fields["outage_began"]),
        probe_at=_number(fields["probe_at"]),
        probes_passed=_count(fields["probes_passed"]),
        probes_ignored=_count(fields["probes_ignored"]),
        leases={lease: _number(expiry) for lease, expiry in fields["leases"].items()},
        changes=tuple(
            Change(_number(at), State(to), _cause(why), _count(probes))
            for at, to, why, probes in fields["changes"]
        ),
        ramp=Ramp(
            min(_count(relapses), MOST_RELAPSES), _moment(began), _moment(closed_at), _weight(watch)
        ),
        evidence=Evidence(
            run=_count(fields["run"]),
            run_began=_number(fields["run_began"]),
            last_failure=_moment(fields["last_failure"]),
            last_success=_moment(fields["last_success"]),
            successes=_weight(fields["successes"]),
            error_rates=tuple(
                _weight(fields["error_rates"][each], 1) for each in range(len(MEMORIES))
            ),
            window=[
                [_number(at), _count(calls), _count(bad)] for at, calls, bad in fields["window"]
            ],
        ),
    )


def _cause(words: object) -> Cause:
    return Cause(Reason.RECORDED, (_text(words),))


def _override(fields: Any) -> Override:
    if (state := State(fields["state"])) is State.HALF_OPEN:
        raise ValueError(state)
    return Override(state, _optional(_number, fields["until"]), _optional(_text, fields["reason"]))


def _counts(fields: Any) -> Counts:
    calls = {outcome: _count(calls) for outcome, calls in fields["calls"].items()}
    return Counts(calls, _buckets(fields["latency"]), _weight(fields["seconds"]))


def _buckets(fields: Any) -> dict[int, int]:
    buckets = {int(bucket): _count(calls) for bucket, calls in fields.items()}
    if not all(0 <= bucket <= len(BOUNDS) for bucket in buckets):
        raise ValueError(buckets)
    return {bucket: calls for bucket, calls in buckets.items() if calls}


def _optional(read: Callable[[Any], T], value: object) -> T | None:
    return None if value is None else read(value)


def _count(value: object) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(value)
    return value


def _number(value: Any) -> float:
    if not abs(value) < 1e11:  # NaN fails this test too.
        raise ValueError(value)
    return float(value)


def _moment(value: Any) -> float:
    return _number(value) or -math.inf


def _weight(value: Any, most: float = 1e15) -> float:
    if not 0 <= value <= most:
        raise ValueError(value)
    return float(value)


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(value)
    return value
