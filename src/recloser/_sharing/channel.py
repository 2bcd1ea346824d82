"""Syncing one gate with one record: packing a batch, merging it, and adopting the result."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Generic, TypeVar

from .._breaker import Gate, StoreWait
from .._errors.outcomes import SUCCESS
from .._rules.circuit import CLOSED, HALF_OPEN, OPEN, Circuit, Sample
from .._rules.fleet import Fleet, settings_for
from .._runtime.log import label, log
from . import encoding
from .encoding import DamagedRecordError, NewerRecordError
from .journal import SKEW, Entry, is_plainly_closed, replay
from .keys import Keys
from .merge import Batch, Merged, Sender, merge_fleet, merge_host
from .orders import OrderBook, obey
from .record import LOGBOOK_LIFE, FleetRecord, HostRecord, Record, keeps_slot, shifted
from .stores.protocol import Swap

R = TypeVar("R", bound=Record)
C = TypeVar("C", HostRecord, FleetRecord)
Stored = Mapping[str, bytes | None]
Imported = tuple[HostRecord, FleetRecord] | None

# Successes that change nothing in the host's record may wait this many seconds to be sent.
SUCCESSES_WAIT = 3.0


class NotOursError(Exception):
    """The stored record belongs to another key or a newer release, and must not be overwritten."""


class Channel(ABC, Generic[R]):
    """Syncs one record.

    An exchange calls `pack`, `merge`, and then `arrived` unless it lost a race. The gate's lock
    guards the channel's state.

    Attributes:
        last: The record as the store last had it.
        waits: The callers that are waiting for the next batch to reach the store.
        is_urgent: Whether that should be sent now, rather than in the next round.
        is_due: Whether the next batch takes the totals too.
    """

    def __init__(self, gate: Gate, key: str) -> None:
        self._gate = gate
        self._key = key
        self.last: R | None = None
        self.waits: list[StoreWait] = []
        self.is_urgent = self.is_due = self._was_urgent = False
        self._batch: Batch | None = None  # A batch stays here until the store is known to have it.
        self._packed_waits: list[StoreWait] = []
        self._merged: R | None = None
        self._logged_problem: str | None = None

    @abstractmethod
    def _has_news(self) -> bool: ...

    @abstractmethod
    def _pack(self, number: int) -> Batch: ...

    @abstractmethod
    def merge(self, stored: Stored, sender: Sender) -> Swap | None:
        """The write that puts the batch into the record, if one is needed."""

    @abstractmethod
    def _adopt(self, now: float, record: R, clock_offset: float) -> None: ...

    def has_news(self) -> bool:
        return self._gate.lock.run(self._has_news)

    @property
    def is_awaited(self) -> bool:
        return self.is_urgent or self._was_urgent

    def pack(self, number: int) -> list[str]:
        """Make a batch, unless one is still on its way. Return the keys to read for `merge`."""

        def step() -> None:
            self._packed_waits, self.waits = self.waits, []
            self._batch = self._pack(number)
            self._was_urgent = self.is_urgent
            self.is_urgent = self.is_due = False

        if self._batch is None:
            if self._gate.has_fresh_successes:
                self._gate.refresh()
            self._gate.lock.run(step)
        return [self._key]

    def arrived(self, clock_offset: float) -> bool:
        """Adopt the record that the batch went into. Says whether more is waiting to go."""

        def step(now: float) -> None:
            self._batch = None
            if (record := self._merged) is not None:
                self.last = record
                self._adopt(now, record, clock_offset)

        self._gate.update(step)
        for wait in self._packed_waits:
            wait.answer()
        return self.is_urgent or self.is_due

    def _decoded(self, stored: bytes | None, decode: Callable[[bytes], R]) -> R | None:
        """Decode the record. If that raises, the problem is logged first, once."""
        try:
            record = None if stored is None else decode(stored)
        except DamagedRecordError as error:
            self._log_once(f"is damaged ({error}); this worker goes by its own and rewrites it")
            raise
        except NewerRecordError as error:
            self._log_once(f"is from a newer Recloser ({error}); this worker goes by its own")
            raise
        self._logged_problem = None
        return record

    def _log_once(self, problem: str) -> None:
        if problem != self._logged_problem:
            self._logged_problem, gate = problem, self._gate
            log.error("The shared record of breaker %s %s", label(gate.name, gate.key), problem)


class CircuitChannel(Channel[C]):
    """Syncs a record that holds a circuit.

    Attributes:
        journal: The entries that are not in a batch yet.
    """

    _decode: Callable[[bytes], C]
    _merge: Callable[..., Merged]

    def __init__(self, gate: Gate, keys: Keys, key: str, orders: OrderBook) -> None:
        super().__init__(gate, key)
        self._keys = keys
        self._orders = orders
        self.journal: list[Entry] = []

    @abstractmethod
    def _has_routine_news(self) -> bool: ...

    @abstractmethod
    def _first_record(self, imported: Imported, now: float) -> C: ...

    def _has_news(self) -> bool:
        if self.is_urgent or self._batch or not all(map(is_plainly_closed, self.journal)):
            return True
        # A family's key has no record until it has trouble.
        return (self._gate.family is None or self.last is not None) and self._has_routine_news()

    def forget(self) -> None:
        """Drop the entries from before a reset, packed or not, or they could trip it again."""
        self.journal = []
        if self._batch and self._batch.entries:
            self._batch = replace(self._batch, entries=[])

    def _take_journal(self) -> list[Entry]:
        entries, self.journal = self.journal, []
        return entries

    def pack(self, number: int) -> list[str]:
        keys: list[str] = super().pack(number)
        return keys if self.last else [*keys, self._keys.fleet, self._keys.version_1]

    def merge(self, stored: Stored, sender: Sender) -> Swap | None:
        gate = self._gate
        old = stored[self._key]
        self._merged = None
        batch, orders = gate.lock.run(
            lambda: (self._batch, self._orders.latest(sender.clock_offset))
        )
        now = gate.clock() + sender.clock_offset
        assert batch is not None
        try:
            found = self._read(old, now, is_forcing=orders.override is not None)
        except NotOursError:
            gate.lock.run(self._keep_for_later, batch)
            return None
        if (record := found) is None:
            imported = self._version_1(stored)
            has_orders = self._orders.known.number or gate.circuits.own.override
            has_trouble = has_orders or not all(map(is_plainly_closed, batch.entries))
            has_calls = gate.family is None and (batch.entries or batch.counts.calls)
            is_damaged = old is not None and gate.family is None
            if not (imported or has_trouble or has_calls or self.last or is_damaged):
                return None
            record = self._first_record(imported, now)
        write, announce = self._merge(record, batch, self.last, orders, gate.settings, sender, now)
        self._merged = record
        if found and not write:
            return None
        record.written = now
        return Swap(self._key, old, encoding.encode(record), record.life, announce or not found)

    def _keep_for_later(self, batch: Batch) -> None:
        self._gate.recorder.unsent.add(batch.counts)
        self.last = None

    def _obey(self, circuit: Circuit, obeyed: float, now: float, clock_offset: float) -> None:
        orders, before = self._orders.latest(clock_offset), self._orders.obeyed
        self._orders.obeyed = obey(circuit, obeyed, orders, now, clock_offset)
        if self._orders.obeyed > before:
            self._gate.limit.forget_trouble()

    def _version_1(self, stored: Stored) -> Imported:
        """Read a version 1 record. Only a worker that finds no fleet record imports it."""
        if (old := stored.get(self._keys.version_1)) and stored.get(self._keys.fleet) is None:
            with suppress(DamagedRecordError, NewerRecordError):
                if (both := encoding.decode_version_1(old))[0].key == self._gate.key:
                    return both
        return None

    def _read(self, stored: bytes | None, now: float, *, is_forcing: bool) -> C | None:
        try:
            record = self._decoded(stored, self._decode)
        except DamagedRecordError:
            return None
        except NewerRecordError:
            raise NotOursError from None
        if record is None or record.key == self._gate.key:
            return record
        if self._gate.family and keeps_slot(record, now, against_override=is_forcing):
            if is_forcing:
                self._log_once("has another key's override in it; this one holds in this worker")
            raise NotOursError
        return None


class HostChannel(CircuitChannel[HostRecord]):
    _decode, _merge = staticmethod(encoding.decode_host), staticmethod(merge_host)

    def __init__(self, gate: Gate, keys: Keys, orders: OrderBook) -> None:
        super().__init__(gate, keys, keys.host(gate.settings.shadow), orders)
        self.own_failure_run = 0  # This counts the worker's failures since its last success.

    @property
    def has_shared_failure_run(self) -> bool:
        last = self.last
        return last is not None and last.circuit.state is CLOSED and last.circuit.evidence.run > 0

    def _has_routine_news(self) -> bool:
        gate, last = self._gate, self.last
        if last is None or gate.settings.failure_rate:
            return bool(self.journal)
        is_old = gate.clock() + gate.recorder.offset > last.written + SUCCESSES_WAIT
        return is_old and bool(self.journal)

    def _pack(self, number: int) -> Batch:
        gate, entries = self._gate, self._take_journal()
        if (key := self._keys.host(gate.settings.shadow)) != self._key:
            # Shadow mode was switched, so these entries belong to the other circuit.
            self._key = key
            self.last = None
            entries = []
        return Batch(number, entries)

    def _first_record(self, imported: Imported, now: float) -> HostRecord:
        gate, entries = self._gate, self._batch.entries if self._batch else []
        # The circuit must begin before its first entry, or an earlier reset would discard the
        # entries.
        since = min([gate.circuits.own.since, *(entry.at for entry in entries)])
        circuit = Circuit(since=min(now, since + now - gate.clock()))
        return imported[0] if imported else HostRecord(key=gate.key, written=now, circuit=circuit)

    def _adopt(self, now: float, record: HostRecord, clock_offset: float) -> None:
        gate = self._gate
        own = self._gate.circuits.own
        shared = shifted(record.circuit, -clock_offset)
        self._obey(shared, record.obeyed, now, clock_offset)
        replay(self.journal, shared, gate.settings, 0.0)
        shared.advance(
            now + SKEW if own.is_unforced(HALF_OPEN) and shared.is_unforced(OPEN) else now
        )
        # Other workers' failures must trip the circuit only in the store, which knows whether their
        # run has ended.
        shared.evidence.run = min(shared.evidence.run, self.own_failure_run)
        gate.circuits.adopt(shared)


class FleetChannel(CircuitChannel[FleetRecord]):
    _decode, _merge = staticmethod(encoding.decode_fleet), staticmethod(merge_fleet)

    def __init__(
        self, gate: Gate, keys: Keys, orders: OrderBook, on_reset: Callable[[float, float], None]
    ) -> None:
        super().__init__(gate, keys, keys.fleet, orders)
        self._on_reset = on_reset

    def arrived(self, clock_offset: float) -> bool:
        if self._merged and self._merged.orders.reset > self._orders.known.reset:
            # This runs outside the lock, because a family may have many keys.
            self._on_reset(self._merged.orders.reset, clock_offset)
        return super().arrived(clock_offset)

    def _has_routine_news(self) -> bool:
        return bool(self.journal) or (self._gate.family is None and self._gate.recorder.has_unsent)

    def _pack(self, number: int) -> Batch:
        entries = self._take_journal()
        if self._gate.family or not self.is_due:
            return Batch(number, entries)
        return Batch(number, entries, counts=self._gate.recorder.take_unsent())

    def _first_record(self, imported: Imported, now: float) -> FleetRecord:
        key, fleet = self._gate.key, Fleet(Circuit(since=now))
        return imported[1] if imported else FleetRecord(key=key, written=now, born=now, fleet=fleet)

    def _adopt(self, now: float, record: FleetRecord, clock_offset: float) -> None:
        gate, orders = self._gate, self._orders
        orders.known = orders.latest(clock_offset).merged(record.orders)
        # Obey here too, because the slot of the host's record may belong to another key.
        self._obey(gate.circuits.own, orders.obeyed, now, clock_offset)
        is_open = record.circuit.state is not CLOSED and not gate.settings.shadow
        open_circuit = self._still_open(record.fleet, clock_offset) if is_open else None
        gate.circuits.follow_fleet(open_circuit)
        if gate.family is None:
            gate.recorder.adopt(now, record.stats, clock_offset)
            watched_since = (record.watched_since or math.inf) - clock_offset
            gate.incidents.reach_back(max(watched_since, now - LOGBOOK_LIFE))

    def _still_open(self, stored: Fleet, clock_offset: float) -> Circuit | None:
        """The fleet's circuit, unless a success that the store has yet to hear of closes it."""
        failing = {host: at - clock_offset for host, at in stored.failing.items()}
        fleet = Fleet(shifted(stored.circuit, -clock_offset), failing)
        last_success = self._gate.circuits.own.evidence.last_success
        if last_success > min(failing.values(), default=math.inf):
            self.journal.append(Sample(last_success, SUCCESS))
            self.is_urgent = True
        settings = settings_for(self._gate.settings)
        replay(self.journal, fleet.circuit, settings, 0.0, partial(fleet.take, ""))
        return None if fleet.circuit.state is CLOSED else fleet.circuit
