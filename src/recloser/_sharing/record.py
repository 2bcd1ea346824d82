"""One breaker as a store holds it. docs/record.md describes the format."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

from .._core.rules.causes import Cause, Reason
from .._core.rules.circuit import Change, Circuit, Override, State
from .._core.rules.trip import MEMORIES, Evidence
from .._core.stats import BOUNDS, PLOTTED, Counts, Stats

VERSION = 1
LARGEST = 256 * 1024
# A cause is stored in words, and these are the ones that decide anything.
_REASONS = {
    "forced open": Reason.FORCED_OPEN,
    "forced closed": Reason.FORCED_CLOSED,
    "reset": Reason.RESET,
    "another host's calls still succeed": Reason.OVERTURNED,
}


class DamagedRecordError(ValueError):
    pass


class NewerRecordError(ValueError):
    pass


@dataclass(slots=True)
class Record:
    """Every time in it is on the store's clock.

    Attributes:
        carried: The part of its totals that came from an earlier record, which the store lost.
        receipts: For its latest writers, the number of their last batch. A worker that never
            heard the answer to a write looks here, so that it counts nothing twice.
        failing: For the servers that most lately reported a failure, when that was.
    """

    key: str | None
    born: float
    written: float
    circuit: Circuit
    stats: Stats = field(default_factory=Stats)
    carried: Counts = field(default_factory=Counts)
    receipts: dict[str, int] = field(default_factory=dict)
    failing: dict[str, float] = field(default_factory=dict)


def shifted(circuit: Circuit, by: float) -> Circuit:
    """A copy of a circuit for a clock that is `by` seconds ahead."""
    evidence, override = circuit.evidence, circuit.override
    if override and override.until is not None:
        override = override._replace(until=override.until + by)
    return replace(
        circuit,
        since=circuit.since + by,
        override=override,
        outage_began=circuit.outage_began + by,
        probe_at=circuit.probe_at + by,
        leases={lease: expiry + by for lease, expiry in circuit.leases.items()},
        changes=tuple(Change(at + by, state, cause) for at, state, cause in circuit.changes),
        evidence=Evidence(
            evidence.run,
            evidence.run_began + by,
            evidence.last_failure + by,
            evidence.last_success + by,
            evidence.error_rates,
            evidence.successes,
            [[start + by, calls, failures] for start, calls, failures in evidence.window],
        ),
    )


def encode(record: Record) -> bytes:
    circuit, evidence, stats = record.circuit, record.circuit.evidence, record.stats
    document = {
        "version": VERSION,
        "key": record.key,
        "born": record.born,
        "written": record.written,
        "state": circuit.state,
        "since": circuit.since,
        "override": circuit.override and circuit.override._asdict(),
        "tripped_by": circuit.tripped_by and str(circuit.tripped_by),
        "outage_began": circuit.outage_began,
        "probe_at": circuit.probe_at,
        "probes_passed": circuit.probes_passed,
        "leases": circuit.leases,
        "changes": [(at, state, str(cause)) for at, state, cause in circuit.changes],
        "run": evidence.run,
        "run_began": evidence.run_began,
        "last_failure": max(evidence.last_failure, 0),
        "last_success": max(evidence.last_success, 0),
        "error_rates": evidence.error_rates,
        "window": evidence.window,
        **_totals(stats.total),
        "carried": _totals(record.carried),
        "last_error": stats.total.last_error,
        "steps": stats.steps,
        "spans": stats.spans,
        "receipts": record.receipts,
        "failing": record.failing,
    }
    return json.dumps(document, separators=(",", ":"), allow_nan=False).encode()


def _totals(counts: Counts) -> dict[str, object]:
    return {"calls": counts.calls, "latency": counts.latency, "seconds": counts.seconds}


def decode(stored: bytes) -> Record:
    """Read a record, trusting nothing in it: its values end up on the path of every call."""
    if len(stored) > LARGEST:
        raise NewerRecordError(f"it is larger than the {LARGEST} bytes that this Recloser reads")
    try:
        document = json.loads(stored)
        if (version := _count(document["version"])) == VERSION:
            return _record(document)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise DamagedRecordError(type(error).__name__) from None
    if version < VERSION:
        raise DamagedRecordError(f"there is no version {version}")
    raise NewerRecordError(f"it has version {version}, and this Recloser reads {VERSION}")


def _record(it: Any) -> Record:
    evidence = Evidence(
        run=_count(it["run"]),
        run_began=_number(it["run_began"]),
        last_failure=_number(it["last_failure"]),
        last_success=_number(it["last_success"]),
        error_rates=tuple(_share(it["error_rates"][each]) for each in range(len(MEMORIES))),
        window=[[_number(at), _count(calls), _count(bad)] for at, calls, bad in it["window"]],
    )
    circuit = Circuit(
        state=State(it["state"]),
        since=_number(it["since"]),
        override=None if it["override"] is None else _override(**it["override"]),
        tripped_by=None if it["tripped_by"] is None else _cause(it["tripped_by"]),
        outage_began=_number(it["outage_began"]),
        probe_at=_number(it["probe_at"]),
        probes_passed=_count(it["probes_passed"]),
        leases={lease: _number(expiry) for lease, expiry in it["leases"].items()},
        changes=tuple(Change(_number(at), State(to), _cause(why)) for at, to, why in it["changes"]),
        evidence=evidence,
    )
    total, error = _counts(it), it["last_error"]
    total.last_error = None if error is None else (_text(error[0]), _text(error[1]))
    steps = {
        int(slot): [_count(step[column]) for column in range(len(PLOTTED))]
        for slot, step in it["steps"].items()
    }
    spans = {int(slot): _buckets(span) for slot, span in it["spans"].items()}
    return Record(
        key=None if it["key"] is None else _text(it["key"]),
        born=_number(it["born"]),
        written=_number(it["written"]),
        circuit=circuit,
        stats=Stats(total, steps, spans),
        carried=_counts(it["carried"]),
        receipts={worker: _count(batch) for worker, batch in it["receipts"].items()},
        failing={server: _number(at) for server, at in it["failing"].items()},
    )


def _cause(words: object) -> Cause:
    known = _REASONS.get(_text(words))
    return Cause(known) if known else Cause(Reason.RECORDED, (_text(words),))


def _override(state: str, until: object, reason: object) -> Override:
    if State(state) is State.HALF_OPEN:
        raise ValueError(state)
    return Override(
        State(state),
        None if until is None else _number(until),
        None if reason is None else _text(reason),
    )


def _counts(it: Any) -> Counts:
    calls = {outcome: _count(calls) for outcome, calls in it["calls"].items()}
    return Counts(calls, _buckets(it["latency"]), _number(it["seconds"]))


def _buckets(it: Any) -> dict[int, int]:
    buckets = {int(bucket): _count(calls) for bucket, calls in it.items()}
    if not all(0 <= bucket <= len(BOUNDS) and calls for bucket, calls in buckets.items()):
        raise ValueError(buckets)
    return buckets


def _count(value: object) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(value)
    return value


def _number(value: Any) -> float:
    if not abs(value) < 1e11:  # NaN fails this too
        raise ValueError(value)
    return float(value)


def _share(value: Any) -> float:
    if not 0 <= value <= 1:
        raise ValueError(value)
    return float(value)


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(value)
    return value
