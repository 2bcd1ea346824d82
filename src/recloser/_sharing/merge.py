"""Merging a worker's batch into a record. There is no I/O here: the store swaps the result in."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from .._breaker.stats import Counts, Stats
from .._rules import fleet
from .._rules.circuit import Circuit, Sample
from .._rules.incidents import Incident
from .._settings.settings import Settings
from .journal import Entry, replay
from .orders import Orders, obey
from .record import FleetRecord, HostRecord, Record, shifted

RECEIPTS_KEPT = 32
# A record written this many seconds in the future shows that the store's clock has jumped back.
STEP_BACK = 1.0
QUIET = 0.2  # A failure is announced if it follows this many seconds with none.


class Sender(NamedTuple):
    worker: str
    host: str
    clock_offset: float  # The store's clock is this far ahead of the worker's.


@dataclass(frozen=True, slots=True)
class Batch:
    """Changes on their way to a record. A batch never grows, so its number identifies it."""

    number: int
    entries: list[Entry] = field(default_factory=list)
    counts: Counts = field(default_factory=Counts)
    incidents: tuple[Incident, ...] = ()


class Merged(NamedTuple):
    """Whether the record has to be written, and whether the others have to read it then."""

    write: bool
    announce: bool


def merge_host(
    record: HostRecord,
    batch: Batch,
    last: HostRecord | None,
    orders: Orders,
    settings: Settings,
    sender: Sender,
    now: float,
) -> Merged:
    """Merge a batch into a host's record. `last` is the record as this worker last saw it."""
    was_repaired = _restore_host(record, last, now)
    if record.written > now + STEP_BACK:
        record.circuit = shifted(record.circuit, now - record.written)
        was_repaired = True
    circuit = record.circuit
    before = _announced_parts(circuit)
    was = replace(circuit.evidence)
    record.obeyed = obey(circuit, record.obeyed, orders, now)
    if is_new := is_unseen(record, batch, sender):
        replay(batch.entries, circuit, settings, sender.clock_offset)
    # Announce the start and end of a run of failures too, unless runs are common just now.
    run_began = circuit.evidence.run > 0 and not was.run and now - was.last_failure > QUIET
    run_ended = was.run > circuit.evidence.run and now - was.run_began > QUIET / 2
    is_news = was_repaired or before != _announced_parts(circuit)
    is_brownout = was.expects_runs(settings)
    announce = is_news or ((run_began or run_ended) and not is_brownout)
    counts = any(isinstance(x, Sample) and x.calls for x in batch.entries)
    return Merged(is_news or (is_new and counts), announce)


def merge_fleet(
    record: FleetRecord,
    batch: Batch,
    last: FleetRecord | None,
    orders: Orders,
    settings: Settings,
    sender: Sender,
    now: float,
) -> Merged:
    was_repaired = _restore_totals(record, last, now)
    if record.written > now + STEP_BACK:
        record.fleet = fleet.Fleet(shifted(record.circuit, now - record.written))
        record.stats, was_repaired = Stats(record.stats.total), True
    record.watched_since = record.watched_since or now
    known, record.orders = record.orders, record.orders.merged(orders)
    if record.orders.reset > known.reset:
        record.fleet = fleet.Fleet(Circuit(since=now))
    circuit, take = record.circuit, partial(record.fleet.take, sender.host)
    before, run = _announced_parts(circuit), circuit.evidence.run
    if is_new := is_unseen(record, batch, sender):
        replay(batch.entries, circuit, fleet.settings_for(settings), sender.clock_offset, take)
        record.stats.add(now, batch.counts)
    is_news = was_repaired or known != record.orders or before != _announced_parts(circuit)
    # Once it is open, every host reports failures that change nothing.
    counts = is_new and (bool(batch.counts.calls) or run != circuit.evidence.run)
    return Merged(is_news or counts, is_news)


def _announced_parts(circuit: Circuit) -> object:
    """The parts of a circuit that every worker must hear about when they change."""
    return circuit.changes, circuit.leases.copy()


def is_unseen(record: Record, batch: Batch, sender: Sender) -> bool:
    """Whether the batch is new to the record. Either way, this adds a receipt for it."""
    receipt = record.receipts.pop(sender.worker, None)
    record.receipts = dict(
        [*record.receipts.items(), (sender.worker, batch.number)][-RECEIPTS_KEPT:]
    )
    return receipt != batch.number


def _restore_host(record: HostRecord, last: HostRecord | None, now: float) -> bool:
    """Put back what this worker saw and the store has lost, in a restart or a failover."""
    # A record from before a jump in the store's clock cannot be compared.
    if last is None or last.written > now + STEP_BACK:
        return False
    seen, stored = last.circuit.changes[-1:], record.circuit.changes
    if not seen:
        return False
    if stored and (stored[-1].at >= seen[0].at or stored[-1][:2] == seen[0][:2]):
        return False  # The store has the last change that this worker saw, or a later one.
    record.circuit, record.obeyed = shifted(last.circuit, 0.0), last.obeyed
    return True


def _restore_totals(record: FleetRecord, last: FleetRecord | None, now: float) -> bool:
    if last is None or last.written > now + STEP_BACK:
        return False
    # A recreated record holds new counts on top of those that were carried into it.
    is_remade = record.born > last.born
    lost = last.stats.total.beyond(record.carried if is_remade else record.stats.total)
    if lost.calls:
        record.stats.restore(lost, last.stats)
        if is_remade:
            record.carried.add(lost)
    return bool(lost.calls)
