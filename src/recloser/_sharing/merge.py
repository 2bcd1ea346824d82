"""Putting a worker's batch into a record. Both stores run this same logic."""

from typing import TypeVar

from .._core.log import label, log
from .._core.rules.circuit import CLOSED, Circuit
from .._core.stats import Stats
from .journal import Claimed, Failed, Forced, has_trouble, replay
from .record import DamagedRecordError, NewerRecordError, Record, decode, encode, shifted
from .replica import Batch, Replica, Sender
from .stores.protocol import IDLE_LIFE, Swap
from .witness import OVERTURNED

T = TypeVar("T")

REMEMBERED = 32
STEP_BACK = 1.0  # a time this far ahead of the store's clock shows that the clock has stepped
QUIET = 0.2  # seconds with no failure, after which the next is news
# Keys of a family share a bounded number of slots. These say how long one keeps its slot.
KEPT_WHILE_CLOSED, KEPT_WHILE_OPEN = 10.0, 600.0


class NotOursError(Exception):
    """The record must be left as it is."""


def merge(
    replica: Replica, batch: Batch, stored: bytes | None, me: Sender
) -> tuple[Record | None, Swap | None]:
    """The record with the batch in it, and the write that makes it so, if one is needed."""
    gate, witness, lead = replica.gate, replica.witness, me.lead
    now = gate.clock() + lead
    record = _read(replica, stored, now, any(isinstance(each, Forced) for each in batch.entries))
    mended = record is None and (stored is not None or replica.last is not None)
    if record is None:
        trouble = has_trouble(batch.entries)
        if not (mended or trouble or batch.counts.calls or (batch.entries and not gate.head)):
            return None, None
        record = Record(gate.key, now, now, Circuit(since=gate.circuit.since + lead))
    mended |= _restore(record, replica.last, now) | _rewind(record, now)

    circuit = record.circuit
    before = circuit.changes, set(circuit.leases)
    run, run_began, last_failure = _run_of(circuit)
    is_new = record.receipts.get(me.worker) != batch.number
    if is_new and (batch.entries or batch.counts.calls):
        replay(batch.entries, circuit, gate.settings, lead)
        record.stats.add(now, batch.counts)
        _remember(record.receipts, me.worker, batch.number)
        if failures := [entry.at for entry in batch.entries if isinstance(entry, Failed)]:
            _remember(record.failing, me.server, failures[-1] + lead)
    doubts = witness.doubts(record, gate.circuit, me.server, lead)
    if doubts and witness.has_succeeded_since(circuit, lead):
        circuit.close(now, OVERTURNED)
    changed = before != (circuit.changes, set(circuit.leases))
    counted = batch.counts.calls or not all(isinstance(each, Claimed) for each in batch.entries)
    if not ((is_new and counted) or changed or mended):
        return record, None

    # The others are told when a run begins or ends too, but not in a brownout or a crowd.
    running = circuit.evidence.run > 0
    began = running and not run and now - last_failure > QUIET
    ended = run > circuit.evidence.run and now - run_began > QUIET / 2
    record.written = now
    announce = changed or mended or ((began or ended) and not me.crowded)
    return record, Swap(replica.key, stored, encode(record), _life(circuit, now), announce)


def _remember(latest: dict[str, T], who: str, what: T) -> None:
    latest.pop(who, None)
    latest[who] = what
    if len(latest) > REMEMBERED:
        del latest[next(iter(latest))]


def _run_of(circuit: Circuit) -> tuple[int, float, float]:
    return circuit.evidence.run, circuit.evidence.run_began, circuit.evidence.last_failure


def _read(replica: Replica, stored: bytes | None, now: float, forcing: bool) -> Record | None:
    try:
        record = None if stored is None else decode(stored)
    except DamagedRecordError as error:
        _complain(replica, f"is damaged ({error}); this worker goes by its own and rewrites it")
        return None
    except NewerRecordError as error:
        _complain(replica, f"is from a newer Recloser ({error}); this worker goes by its own")
        raise NotOursError from None
    replica.complaint = None
    if record is None or record.key == replica.gate.key:
        return record
    record.circuit.advance(now)
    kept = KEPT_WHILE_CLOSED if record.circuit.state is CLOSED else KEPT_WHILE_OPEN
    is_fresh = now - record.written < kept and not forcing
    if replica.gate.head and (record.circuit.override or is_fresh):
        if forcing:
            _complain(replica, "has another key's override in it; this one holds in this worker")
        raise NotOursError
    return None


def _complain(replica: Replica, complaint: str) -> None:
    if complaint != replica.complaint:
        replica.complaint = complaint
        who = label(replica.gate.name, replica.gate.key)
        log.error("The shared record of breaker %s %s", who, complaint)


def _restore(record: Record, last: Record | None, now: float) -> bool:
    """Put back what this worker saw and the store has lost, in a restart or a failover."""
    if last is None or last.written > now + STEP_BACK:  # that was before its clock stepped
        return False
    restored = _changed_at(last.circuit) > _changed_at(record.circuit) and (
        last.circuit.changes[-1][:2] not in [change[:2] for change in record.circuit.changes]
    )
    if restored:
        record.circuit = shifted(last.circuit, 0.0)
    # A record that was made anew has new counts of its own, on top of what was carried into it.
    is_remade = record.born > last.born
    lost = last.stats.total.beyond(record.carried if is_remade else record.stats.total)
    if lost.calls:
        record.stats.restore(lost, last.stats)
        if is_remade:
            record.carried.add(lost)
    return restored or bool(lost.calls)


def _changed_at(circuit: Circuit) -> float:
    return circuit.changes[-1].at if circuit.changes else 0.0


def _rewind(record: Record, now: float) -> bool:
    """If the store's clock has stepped back, bring the record's times back with it."""
    if record.written <= now + STEP_BACK:
        return False
    record.circuit = shifted(record.circuit, now - record.written)
    record.stats, record.written = Stats(record.stats.total), now
    return True


def _life(circuit: Circuit, now: float) -> float | None:
    if circuit.override and circuit.override.until is None:
        return None
    return IDLE_LIFE + max(0.0, (circuit.next_change or now) - now)
