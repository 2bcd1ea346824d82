"""What a store holds of one breaker. Every time in a record is on the store's clock."""

from dataclasses import dataclass, field, replace

from .._core.rules.circuit import Circuit
from .._core.rules.fleet import Fleet
from .._core.rules.latency import Latency
from .._core.stats import Counts, Stats
from .orders import Orders


@dataclass(slots=True, kw_only=True)
class Record:
    """What the two kinds have in common.

    Attributes:
        key: The key within a family.
        receipts: For its latest writers, the number of their last batch. A worker that never
            heard the answer to a write looks here, so that it counts nothing twice.
    """

    key: str | None
    written: float
    receipts: dict[str, int] = field(default_factory=dict)


@dataclass(slots=True, kw_only=True)
class HostRecord(Record):
    """`obeyed` is the number of the last order that its circuit has carried out."""

    circuit: Circuit
    latency: Latency = field(default_factory=Latency)
    obeyed: float = 0.0


@dataclass(slots=True, kw_only=True)
class FleetRecord(Record):
    """What all the hosts share.

    Attributes:
        carried: The part of its totals that came from an earlier record, which the store lost.
        permanent: Whether it stands in front of a record of version 1 that never expires.
    """

    born: float
    fleet: Fleet
    orders: Orders = field(default_factory=Orders)
    stats: Stats = field(default_factory=Stats)
    carried: Counts = field(default_factory=Counts)
    permanent: bool = False


def shifted(circuit: Circuit, by: float) -> Circuit:
    """A copy of a circuit for a clock that is `by` seconds ahead."""
    evidence, ramp = circuit.evidence, circuit.ramp
    return replace(
        circuit,
        since=circuit.since + by,
        override=circuit.override and circuit.override.shifted(by),
        tripped_at=circuit.tripped_at + by,
        outage_began=circuit.outage_began + by,
        probe_at=circuit.probe_at + by,
        leases={lease: expiry + by for lease, expiry in circuit.leases.items()},
        changes=tuple(each._replace(at=each.at + by) for each in circuit.changes),
        ramp=ramp._replace(began=ramp.began + by, closed_at=ramp.closed_at + by),
        evidence=replace(
            evidence,
            run_began=evidence.run_began + by,
            last_failure=evidence.last_failure + by,
            last_success=evidence.last_success + by,
            window=[[start + by, calls, failures] for start, calls, failures in evidence.window],
        ),
    )
