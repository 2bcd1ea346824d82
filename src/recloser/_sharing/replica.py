"""One gate's side of sharing: what it has to tell, and how it takes in what it hears."""

import math
import time
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from .._core.gate import Gate
from .._core.outcomes import FAILURE, SUCCESS
from .._core.replication import Wait
from .._core.rules.circuit import CLOSED, HALF_OPEN, OPEN, Circuit, Override, Sample
from .._core.stats import Counts, Stats
from .journal import (
    LONGEST,
    SKEW,
    Claimed,
    Entry,
    Failed,
    Forced,
    Journal,
    Probed,
    Succeeded,
    has_trouble,
    replay,
)
from .record import Record, shifted
from .witness import PAUSE, STREAK, Witness

PATIENCE = 0.08  # the longest that a call waits for the store
BURST = 8  # failures that may each go to the store at once, before they are sent in batches
BROWNOUT = 0.1


class Syncer(Protocol):
    """Who carries a replica's news."""

    @property
    def healthy(self) -> bool: ...

    @property
    def silence(self) -> float: ...

    def start(self) -> bool: ...

    def hurry(self, replica: "Replica") -> None: ...


class Sender(NamedTuple):
    worker: str
    server: str  # the same for all the workers of one server
    lead: float  # of the store's clock over this worker's
    crowded: bool  # whether the workers are so many that their writes are rationed
    private: bool  # whether the store is one server's own


@dataclass(frozen=True, slots=True)
class Batch:
    """News on its way to the store. It never changes, so its number can stand for it."""

    number: int
    entries: list[Entry]
    counts: Counts
    claims: list[Wait]


class Replica:
    """The `Replication` of a gate. The gate's lock guards all of it.

    Attributes:
        last: The record as the store last had it.
        batch: What has been packed, and is not yet known to have arrived.
        sends_counts: Whether its next batch takes the totals.
        alone: Whether its circuit is open for trouble that the other workers do not have.
        complaint: What was last logged about its record.
    """

    __slots__ = (
        "__weakref__",
        "_claims",
        "_hurried",
        "_joining",
        "_joining_at",
        "_journal",
        "_syncer",
        "allowance",
        "alone",
        "batch",
        "complaint",
        "gate",
        "joined",
        "key",
        "last",
        "sends_counts",
        "witness",
    )  # fmt: skip

    def __init__(self, gate: Gate, key: str, syncer: Syncer) -> None:
        self.gate, self.key, self._syncer = gate, key, syncer
        self.joined = gate.head is not None
        self.last: Record | None = None
        self.batch: Batch | None = None
        self.alone = self.sends_counts = self._hurried = False
        self.allowance = BURST
        self.complaint: str | None = None
        self._journal = Journal()
        self._joining: Wait | None = None
        self._joining_at = -math.inf
        self._claims: list[Wait] = []
        self.witness = Witness()

    # What the gate says

    @property
    def is_busy(self) -> bool:
        return self.witness.successes >= STREAK

    def join(self) -> Wait | None:
        if self.gate.head is not None:
            return replica.join() if (replica := self.gate.head.replica) else None
        if self.joined:
            return None
        if self._syncer.start():
            if (joining := self._joining) is None:
                joining = self._joining = self._wait()
                self._joining_at = time.monotonic()
            self._syncer.hurry(self)
            if self._syncer.healthy and not (self.joined or joining.overdue):
                return joining
        self.stop_waiting()
        return None

    def sampled(self, sample: Sample) -> None:
        at, outcome, calls, hint, lease = sample
        if outcome is SUCCESS:
            self.witness.succeeded(at, calls)
        elif outcome is FAILURE:
            self.witness.failed()
        if lease is not None:
            self._note(Probed(at, lease, outcome, hint))
            self.alone = self.alone and self.gate.circuit.state is not CLOSED
        elif outcome is SUCCESS:
            self._note(Succeeded(at, calls, at), pressing=self.sees_run)
        else:
            self._note(Failed(at, hint), pressing=True)

    def claim(self, at: float, lease: str, term: float) -> Wait | None:
        self._note(Claimed(at, lease, term))
        if self.alone or not self._syncer.healthy:
            return None
        self._claims = [*(each for each in self._claims if not each.overdue), self._wait()]
        return self._claims[-1]

    def forced(self, at: float, override: Override | None) -> None:
        self.alone = False
        self._note(Forced(at, override))

    def _wait(self) -> Wait:
        """What is left of a call's patience, after the store's silence or a wait to join."""
        since_join = time.monotonic() - self._joining_at
        spent = since_join if since_join < 1.5 * PATIENCE else 0.0
        return Wait(PATIENCE - max(spent, self._syncer.silence))

    def _note(self, entry: Entry, *, pressing: bool = False) -> None:
        if self.alone:
            return
        gate = self.gate
        self._journal.add(entry, gate.settings)
        is_count = isinstance(entry, Succeeded | Failed) and gate.circuit.state is CLOSED
        if is_count and len(self._journal) != LONGEST // 2:
            payer = gate.head.replica if gate.head else self
            if self._hurried or not (pressing and isinstance(payer, Replica) and payer.allowance):
                return
            payer.allowance -= 1
        self._hurried = True
        gate.lock.afterwards(lambda: self._syncer.hurry(self))

    # What the sync loop asks

    @property
    def sees_run(self) -> bool:
        """Whether a success here would end a run of failures in the store."""
        last = self.last
        return last is not None and last.circuit.state is CLOSED and last.circuit.evidence.run > 0

    @property
    def is_shared(self) -> bool:
        """Whether it has any business with the store, which a family's quiet key has not."""
        return self.gate.head is None or self.has_news()

    @property
    def is_awaited(self) -> bool:
        """Whether its batch holds a change of state, or a call is waiting for the answer."""
        entries = self.batch.entries if self.batch else ()
        is_count = all(isinstance(entry, Succeeded | Failed) for entry in entries)
        return not is_count or (bool(entries) and self.gate.circuit.state is not CLOSED)

    @property
    def is_delivered(self) -> bool:
        with self.gate.lock.mutex:
            waiting = self._journal.entries() + (self.batch.entries if self.batch else [])
        return self.last is not None and not any(isinstance(each, Forced) for each in waiting)

    def begin_round(self, *, crowded: bool) -> None:
        """Earn another prompt report of a failure. In a crowd, one from each worker is plenty."""
        if crowded:
            self.allowance = int(max(self.gate.circuit.evidence.error_rates) < BROWNOUT)
        else:
            self.allowance = min(BURST, self.allowance + 1)
        self.sends_counts = self.has_news()

    def look_in(self) -> None:
        """Have the gate count what the others should not have to wait a round for."""
        gate = self.gate
        # The witness must hear of successes often enough to tell them from a pause.
        is_wanted = self.sees_run or gate.clock() - self.witness.last_success > PAUSE / 2
        if gate.has_late_call or (gate.uncounted.latest is not None and is_wanted):
            gate.refresh()

    def has_news(self) -> bool:
        gate = self.gate
        if self.batch:
            return True
        if gate.has_uncounted:
            gate.refresh()
        if gate.head is None:
            return bool(self._journal) or gate.recorder.has_unsent
        # A family's key has no record until it has trouble.
        with gate.lock.mutex:
            return bool(self._journal) and (
                self.last is not None or has_trouble(self._journal.entries())
            )

    def pack(self, number: int, me: Sender) -> Batch:
        return self.gate.update(lambda _now: self.batch or self._pack(number, me))

    def _pack(self, number: int, me: Sender) -> Batch:
        gate = self.gate
        # In a crowd totals go only once a round, or a refused claim would be a write too.
        sends = not gate.head and (self.sends_counts or (self._journal and not me.crowded))
        counts = gate.recorder.take_unsent() if sends else Counts()
        self.sends_counts = False
        self.batch = Batch(number, self._journal.entries(), counts, self._claims)
        self._journal, self._claims, self._hurried = Journal(), [], False
        return self.batch

    def adopt(self, record: Record | None, me: Sender) -> float | None:
        """Take the record that the batch went into. Says how soon to look again, if at all."""
        batch = self.batch
        again = self.gate.update(self._adopt, record, me)
        self.stop_waiting()
        for claim in batch.claims if batch else ():
            claim.answer()
        return 0.0 if self._hurried or self.sends_counts else again

    def _adopt(self, now: float, record: Record | None, me: Sender) -> float | None:
        gate, witness, lead = self.gate, self.witness, me.lead
        self.batch, self.joined = None, True
        if record is None:
            return None
        self.last = record
        if gate.head is None:
            self._adopt_stats(record.stats, lead, now)
        doubts = witness.doubts(record, gate.circuit, me.server, lead)
        if doubts and witness.is_still_hearing(record.circuit, lead, now):
            return SKEW
        failed_at = -math.inf if me.private else record.failing.get(me.server, 0) - lead
        self._adopt_circuit(shifted(record.circuit, -lead), now, failed_at)
        return None

    def go_without(self) -> None:
        """Carry on locally, because the record is not this gate's to write."""

        def unpack(_now: float) -> None:
            if self.batch and self.gate.head is None:
                self.gate.recorder.unsent.add(self.batch.counts)
            self.batch = self.last = None

        self.gate.update(unpack)
        self.stop_waiting()

    def stop_waiting(self) -> None:
        self.joined = True
        joining, self._joining = self._joining, None
        if joining is not None:
            joining.answer()

    def _adopt_stats(self, stats: Stats, lead: float, now: float) -> None:
        recorder = self.gate.recorder
        recorder.file()
        recorder.stats, recorder.offset = stats.copy(), lead
        recorder.stats.add(now + lead, recorder.unsent)

    def _adopt_circuit(self, shared: Circuit, now: float, server_failed_at: float) -> None:
        gate, own, was_alone = self.gate, self.gate.circuit, self.alone
        self.alone = self.witness.stands_alone(shared, own, server_failed_at) or self.alone
        reset = any(
            each.cause.by_operator and each.at > own.outage_began for each in shared.changes
        )
        self.alone = self.alone and shared.is_running(CLOSED) and not reset
        if self.alone:
            if not was_alone:
                own.leases = {}  # the others' probes are no longer its own
            self._journal = Journal()
            return
        replay(self._journal.entries(), shared, gate.settings, 0.0)
        shared.advance(now + SKEW if own.is_running(HALF_OPEN) and shared.is_running(OPEN) else now)
        # The others' failures trip it by way of the store, which knows if their run has ended.
        shared.evidence.run = min(shared.evidence.run, self.witness.failures)
        is_same = (shared.state, shared.shown) == (own.state, own.shown)
        is_same = is_same and (shared.override is None) == (own.override is None)
        shared.generation = own.generation + (not is_same)
        gate.circuit = shared
