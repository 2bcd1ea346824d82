"""What a store holds of one breaker. Every time in a record is on the store's clock."""

from dataclasses import dataclass, field, replace

from .._breaker.configuration import SettingsOrder
from .._breaker.stats import Counts, Stats
from .._rules.circuit import CLOSED, Circuit
from .._rules.fleet import Fleet
from .._rules.incidents import Incident
from .orders import Orders
from .stores.protocol import HOST_LIFE, IDLE_LIFE

# A family's keys share a bounded number of slots. A key keeps its slot for this many seconds after
# its last write.
KEPT_WHILE_CLOSED, KEPT_WHILE_OPEN = 10.0, 600.0
LOGBOOK_LIFE = 30 * IDLE_LIFE


@dataclass(slots=True, kw_only=True)
class Record:
    """The fields that all records have in common.

    Attributes:
        key: The key within a family.
        receipts: The number of the last batch from each recent writer. A worker whose write got no
            reply looks here, so that it counts nothing twice.
    """

    key: str | None
    written: float
    receipts: dict[str, int] = field(default_factory=dict)


@dataclass(slots=True, kw_only=True)
class HostRecord(Record):
    """One host's circuit. `obeyed` is the number of the last order applied to it."""

    circuit: Circuit
    obeyed: float = 0.0

    @property
    def life(self) -> float:
        return HOST_LIFE + max(0.0, self.circuit.probe_at - self.written)


@dataclass(slots=True, kw_only=True)
class FleetRecord(Record):
    """What all the hosts share.

    Attributes:
        carried: The part of its totals that came from an earlier record, which the store lost.
        permanent: Whether it must never expire, because it hides a version 1 record that does not.
        watched_since: Only workers that keep a record of incidents have written it since then.
    """

    born: float
    fleet: Fleet
    orders: Orders = field(default_factory=Orders)
    stats: Stats = field(default_factory=Stats)
    carried: Counts = field(default_factory=Counts)
    permanent: bool = False
    watched_since: float | None = None

    @property
    def circuit(self) -> Circuit:
        return self.fleet.circuit

    @property
    def life(self) -> float | None:
        ends = self.orders.override.until if self.orders.override else self.written
        return None if self.permanent or ends is None else IDLE_LIFE + max(0.0, ends - self.written)


@dataclass(slots=True, kw_only=True)
class Logbook(Record):
    """The incidents from `since` on, and the latest orders to change settings, oldest first."""

    since: float
    incidents: tuple[Incident, ...] = ()
    orders: tuple[SettingsOrder, ...] = ()

    @property
    def life(self) -> float:
        return LOGBOOK_LIFE + max(0.0, self.orders[-1].until - self.written if self.orders else 0.0)


def keeps_slot(record: HostRecord | FleetRecord, now: float, *, against_override: bool) -> bool:
    """Whether the record keeps its slot when another key of the family wants it."""
    if (life := record.life) is None or life > IDLE_LIFE + max(0.0, now - record.written):
        return True  # Only an override makes a record live this long.
    kept = KEPT_WHILE_CLOSED if record.circuit.state is CLOSED else KEPT_WHILE_OPEN
    return now - record.written < kept and not against_override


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
