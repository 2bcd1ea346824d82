"""One worker's dealings with one record: packing a batch, merging it, and taking the result."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from typing import Generic, Protocol, TypeVar

from .._core.gate import Gate
from .._core.log import label, log
from .._core.replication import Wait
from .._core.rules.circuit import CLOSED, Circuit
from .._core.rules.fleet import Fleet
from .._core.rules.latency import TRUSTED, Lessons
from . import encoding
from .encoding import DamagedRecordError, NewerRecordError
from .journal import Entry, is_routine
from .keys import Keys
from .merge import Batch, Merged, Sender, merge_fleet, merge_host
from .orders import Orders
from .record import FleetRecord, HostRecord
from .stores.protocol import HOST_LIFE, IDLE_LIFE, Swap

R = TypeVar("R", HostRecord, FleetRecord)
Stored = Mapping[str, bytes | None]

SUCCESSES_WAIT = 3.0  # how long they may, while nothing in the host's record needs them
# Keys of a family share a bounded number of slots. These say how long one keeps its slot.
KEPT_WHILE_CLOSED, KEPT_WHILE_OPEN = 10.0, 600.0


class NotOursError(Exception):
    """The record must be left as it is."""


class Owner(Protocol):
    """The replica that a channel belongs to."""

    gate: Gate
    keys: Keys

    def orders_at(self, lead: float) -> Orders: ...

    def adopt(self, now: float, record: HostRecord | FleetRecord, lead: float) -> None: ...


class Channel(ABC, Generic[R]):
    """The gate's lock guards it.

    Attributes:
        last: The record as the store last had it.
        journal: What has yet to be packed.
        waits: Those who want to know when that has arrived.
        batch: What has been packed, and is not yet known to have arrived.
        is_due: Whether its next batch takes what is routine too.
    """

    __slots__ = (
        "__weakref__", "_complaint", "_packed_waits", "_tries", "batch", "is_due", "journal",
        "last", "owner", "waits",
    )  # fmt: skip

    def __init__(self, owner: Owner) -> None:
        self.owner, self.is_due, self._tries = owner, False, 0
        self.last: R | None = None
        self.journal: list[Entry] = []
        self.waits: list[Wait] = []
        self.batch: Batch | None = None
        self._packed_waits: list[Wait] = []
        self._complaint: str | None = None

    @property
    @abstractmethod
    def key(self) -> str: ...

    @abstractmethod
    def _pack(self, number: int, entries: list[Entry]) -> Batch: ...

    @abstractmethod
    def _decode(self, stored: bytes) -> R: ...

    @abstractmethod
    def _start(self, imported: tuple[HostRecord, FleetRecord] | None, now: float) -> R: ...

    @abstractmethod
    def _merge(self, record: R, batch: Batch, orders: Orders, me: Sender, now: float) -> Merged: ...

    @abstractmethod
    def _circuit_and_life(self, record: R, now: float) -> tuple[Circuit, float | None]: ...

    def has_news(self) -> bool:
        """A family's key has none, and no record, until it has trouble."""
        with self.owner.gate.lock.mutex:
            is_wanted = self.owner.gate.head is None or self.last is not None
            return bool(self.batch) or any(is_wanted or not is_routine(x) for x in self.journal)

    @property
    def is_awaited(self) -> bool:
        """Whether its batch holds more than counts, or a call is waiting for the answer."""
        entries = self.batch.entries if self.batch else ()
        return bool(self._packed_waits or self.waits) or not all(map(is_routine, entries))

    def wanted_keys(self) -> list[str]:
        keys = self.owner.keys
        return [self.key] if self.last else [self.key, keys.fleet, keys.version_1]

    def pack(self, number: int) -> Batch:
        def step(_now: float) -> Batch:
            if self.batch is None:
                entries, self.journal = self.journal, []
                self._packed_waits, self.waits = self.waits, []
                self.batch, self.is_due, self._tries = self._pack(number, entries), False, 0
            self._tries += 1
            return self.batch

        return self.owner.gate.update(step)

    def merge(self, batch: Batch, stored: Stored, me: Sender) -> tuple[R | None, Swap | None]:
        """The record with the batch in it, and the write that makes it so, if one is needed."""
        gate, old, orders = self.owner.gate, stored[self.key], self.owner.orders_at(me.lead)
        now = gate.clock() + me.lead
        record = self._read(old, now, is_forcing=orders.override is not None)
        if is_made := record is None:
            imported = self._version_1(stored)
            has_trouble = not all(map(is_routine, batch.entries)) or orders.number
            has_calls = gate.head is None and (batch.entries or batch.counts.calls)
            is_damaged = old is not None and gate.head is None
            if not (imported or has_trouble or has_calls or self.last or is_damaged):
                return None, None
            record = self._start(imported, now)
        assert record is not None
        write, announce = self._merge(record, batch, orders, me, now)
        if not (write or is_made):
            return record, None
        record.written, life = now, self._circuit_and_life(record, now)[1]
        return record, Swap(self.key, old, encoding.encode(record), life, announce or is_made)

    def arrived(self, record: R | None, lead: float) -> bool:
        """Take the record that the batch went into. Says whether more is waiting to go."""

        def step(now: float) -> list[Wait]:
            self.batch, self.last = None, record or self.last
            if record is not None:
                self.owner.adopt(now, record, lead)
            waits, self._packed_waits = self._packed_waits, []
            return waits

        was_old = self._tries > 1  # so what was noted meanwhile has missed its turn
        for wait in self.owner.gate.update(step):
            wait.answer()
        return (
            bool(self.waits) or self.is_due or (was_old and not all(map(is_routine, self.journal)))
        )

    def go_without(self) -> None:
        """Carry on locally, because the record is not this gate's to write."""
        with (gate := self.owner.gate).lock.mutex:
            if self.batch:
                gate.recorder.unsent.add(self.batch.counts)
            self.last = None
        self.arrived(None, 0.0)

    def _version_1(self, stored: Stored) -> tuple[HostRecord, FleetRecord] | None:
        """It is imported once, by whoever first finds no record for the fleet."""
        keys = self.owner.keys
        if (old := stored.get(keys.version_1)) and stored.get(keys.fleet) is None:
            with suppress(DamagedRecordError, NewerRecordError):
                if (both := encoding.decode_version_1(old))[0].key == self.owner.gate.key:
                    return both
        return None

    def _read(self, stored: bytes | None, now: float, *, is_forcing: bool) -> R | None:
        try:
            record = None if stored is None else self._decode(stored)
        except DamagedRecordError as error:
            self._complain(f"is damaged ({error}); this worker goes by its own and rewrites it")
            return None
        except NewerRecordError as error:
            self._complain(f"is from a newer Recloser ({error}); this worker goes by its own")
            raise NotOursError from None
        self._complaint = None
        if record is None or record.key == self.owner.gate.key:
            return record
        circuit, life = self._circuit_and_life(record, now)
        kept = KEPT_WHILE_CLOSED if circuit.state is CLOSED else KEPT_WHILE_OPEN
        is_forced = life is None or life > IDLE_LIFE
        if self.owner.gate.head and (is_forced or (now - record.written < kept and not is_forcing)):
            if is_forcing:
                self._complain("has another key's override in it; this one holds in this worker")
            raise NotOursError
        return None

    def _complain(self, complaint: str) -> None:
        if complaint != self._complaint:
            self._complaint, gate = complaint, self.owner.gate
            log.error("The shared record of breaker %s %s", label(gate.name, gate.key), complaint)


class HostChannel(Channel[HostRecord]):
    __slots__ = ("_is_shadow",)

    def __init__(self, owner: Owner) -> None:
        super().__init__(owner)
        self._is_shadow = owner.gate.settings.shadow

    @property
    def key(self) -> str:
        return self.owner.keys.shadow if self._is_shadow else self.owner.keys.host

    def has_news(self) -> bool:
        if not super().has_news():
            return False
        gate, last = self.owner.gate, self.last
        if last is None or self.batch or not all(map(is_routine, self.journal[:2])):
            return True
        needs_them = gate.settings.failure_rate or last.latency.weight < TRUSTED
        return (
            bool(needs_them) or gate.clock() + gate.recorder.offset > last.written + SUCCESSES_WAIT
        )

    def _pack(self, number: int, entries: list[Entry]) -> Batch:
        gate = self.owner.gate
        if gate.settings.shadow != self._is_shadow:  # what it saw belongs to the other circuit
            self._is_shadow, self.last, entries = gate.settings.shadow, None, []
        return Batch(number, entries, Lessons() if gate.head else gate.limit.take_lessons())

    def _decode(self, stored: bytes) -> HostRecord:
        return encoding.decode_host(stored)

    def _start(self, imported: tuple[HostRecord, FleetRecord] | None, now: float) -> HostRecord:
        if imported:
            return imported[0]
        gate = self.owner.gate
        since = min(now, gate.circuit.since + now - gate.clock())
        return HostRecord(key=gate.key, written=now, circuit=Circuit(since=since))

    def _merge(
        self, record: HostRecord, batch: Batch, orders: Orders, me: Sender, now: float
    ) -> Merged:
        return merge_host(record, batch, self.last, orders, self.owner.gate.settings, me, now)

    def _circuit_and_life(self, record: HostRecord, now: float) -> tuple[Circuit, float | None]:
        return record.circuit, HOST_LIFE + max(0.0, record.circuit.probe_at - now)


class FleetChannel(Channel[FleetRecord]):
    __slots__ = ()

    @property
    def key(self) -> str:
        return self.owner.keys.fleet

    def has_news(self) -> bool:
        gate = self.owner.gate
        return super().has_news() or (gate.head is None and gate.recorder.has_unsent)

    def _pack(self, number: int, entries: list[Entry]) -> Batch:
        gate = self.owner.gate
        if gate.head or not self.is_due:
            return Batch(number, entries)
        return Batch(number, entries, counts=gate.recorder.take_unsent())

    def _decode(self, stored: bytes) -> FleetRecord:
        return encoding.decode_fleet(stored)

    def _start(self, imported: tuple[HostRecord, FleetRecord] | None, now: float) -> FleetRecord:
        if imported:
            return imported[1]
        fleet = Fleet(Circuit(since=now))
        return FleetRecord(key=self.owner.gate.key, written=now, born=now, fleet=fleet)

    def _merge(
        self, record: FleetRecord, batch: Batch, orders: Orders, me: Sender, now: float
    ) -> Merged:
        return merge_fleet(record, batch, self.last, orders, self.owner.gate.settings, me, now)

    def _circuit_and_life(self, record: FleetRecord, now: float) -> tuple[Circuit, float | None]:
        override = record.orders.override
        if record.permanent or (override and override.until is None):
            return record.fleet.circuit, None
        ends = override.until if override and override.until else now
        return record.fleet.circuit, IDLE_LIFE + max(0.0, ends - now)
