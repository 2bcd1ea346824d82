"""One gate's side of sharing: what it has to tell, and how it takes in what it hears."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any, Protocol

from .._core.gate import Gate
from .._core.outcomes import FAILURE, SUCCESS
from .._core.replication import Wait
from .._core.rules import fleet
from .._core.rules.circuit import CLOSED, HALF_OPEN, OPEN, Override, Sample
from . import journal
from .channel import Channel, FleetChannel, HostChannel
from .journal import SKEW, Claim, Entry, replay
from .keys import Keys
from .orders import Given, Orders, numbered, obey
from .record import FleetRecord, HostRecord, shifted

BURST = 8  # failures that may each go to the store at once, before they are sent in batches
# In the store a probe has its slot for this long at a time, so that a killed worker's comes free.
LEASE_TERM = 3.0


class Syncer(Protocol):
    """Who carries a replica's news."""

    @property
    def has_fleet(self) -> bool: ...

    @property
    def is_cut_off(self) -> bool: ...

    def start(self) -> bool: ...

    def patience(self, *, is_vital: bool) -> float: ...

    def hurry(self, channel: Channel[Any]) -> None: ...


class Replica:
    """The `Replication` of a gate. The gate's lock guards all of it.

    Attributes:
        orders: The latest that it knows of.
        given: Those from this worker that have no number yet.
    """

    __slots__ = (
        "_allowance", "_failures", "_joining", "_obeyed", "_probes", "_syncer", "fleet", "gate",
        "given", "host", "keys", "orders",
    )  # fmt: skip

    def __init__(self, gate: Gate, keys: Keys, syncer: Syncer) -> None:
        self.gate, self.keys, self._syncer = gate, keys, syncer
        self.host, self.fleet = HostChannel(self), FleetChannel(self)
        self.orders, self._obeyed = Orders(), 0.0
        self.given: list[Given] = []
        self._joining: Wait | None = None
        self._probes: dict[str, tuple[float, float]] = {}  # when each was last renewed, and ends
        self._allowance, self._failures = BURST, 0
        if isinstance(before := gate.replica, Replica):  # in the parent process, or another store
            self.orders, self.given, self._obeyed = before.orders, before.given, before._obeyed
        elif override := gate.circuit.override:  # as one made at import, under `--preload`
            self.given = [Given(gate.circuit.since, override, 0.0)]

    @property
    def channels(self) -> tuple[FleetChannel, HostChannel]:
        return self.fleet, self.host

    # What the gate says

    @property
    def joined(self) -> bool:
        if (head := self.gate.head) is not None:
            return head.replica is None or head.replica.joined
        return (joining := self._joining) is not None and (joining.answered or joining.overdue)

    @property
    def is_cut_off(self) -> bool:
        return self._syncer.is_cut_off

    def join(self) -> Wait | None:
        if self.gate.head is not None:
            return replica.join() if (replica := self.gate.head.replica) else None
        is_sharing = self._syncer.start()
        if self.gate.replica is not self:  # the process has just found that it was forked
            return self.gate.replica.join() if self.gate.replica else None
        if self._joining is None:
            self._joining = Wait(self._syncer.patience(is_vital=False) * is_sharing, 2)
            self.gate.lock.run(self._ask, self._joining, self.channels)
        return None if self.joined else self._joining

    def sampled(self, sample: Sample) -> None:
        gate, own = self.gate, self.gate.circuit
        self._probes.pop(sample.lease or "", None)
        is_failure = sample.outcome is FAILURE
        self._failures = 0 if sample.outcome is SUCCESS else self._failures + is_failure
        is_change = sample.lease is not None or own.state is not CLOSED
        self._note(self.host, sample, is_change or self._may_hurry(sample))
        if not self._syncer.has_fleet or gate.settings.shadow:
            return
        is_probe = gate.fleet is not None and sample.lease in gate.fleet.leases
        if gate.fleet is not None and (is_probe or sample.outcome is SUCCESS):
            gate.fleet.take(sample, fleet.settings_for(gate.settings))
            gate.fleet = None if sample.outcome is SUCCESS else gate.fleet
            self._note(self.fleet, sample, True)
        elif sample.outcome is SUCCESS:
            self._note(self.fleet, sample._replace(lease=None), False)
        elif is_failure and gate.fleet is None:
            # The failures of a host that has had successes say little, until they trip it.
            if fleet.is_followed_by(own, sample.at) or sample.lease:
                self._note(self.fleet, sample, True)
            elif is_change:
                self._note(self.fleet, sample._replace(calls=max(1, own.evidence.run)), True)
        elif sample.lease and not sample.calls:
            self._note(self.fleet, sample, True)

    def claim(self, at: float, lease: str, term: float) -> Wait | None:
        self._probes[lease] = at, at + term
        channels = self._probed_channels()
        for channel in channels:
            self._note(channel, Claim(at, lease, min(term, LEASE_TERM)), True)
        if self.is_cut_off:
            return None
        wait = Wait(self._syncer.patience(is_vital=True), len(channels), is_vital=True)
        self._ask(wait, channels)
        return wait

    def lapsed(self, at: float) -> None:
        for channel in self.channels:
            self._note(channel, Claim(at), True)

    def forced(self, at: float, override: Override | None) -> None:
        resets = [each for each in self.given if override and not each.override]
        self.given = [*resets, Given(at, override, self.orders.number)]
        if override is None:
            self.host.journal, self.gate.fleet = [], None
        self._ask(None, self.channels)

    def _probed_channels(self) -> list[Channel[Any]]:
        probed = self.gate.half_open_circuits()
        return [self.fleet if each is self.gate.fleet else self.host for each in probed]

    def _may_hurry(self, sample: Sample) -> bool:
        """Whether it may begin, lengthen or end a run in the store, and one more may go at once."""
        payer = self.gate.head.replica if self.gate.head else self
        if not isinstance(payer, Replica) or not payer._allowance:
            return False
        if self.gate.circuit.evidence.expects_runs(self.gate.settings):
            return False
        is_pressing = sample.outcome is FAILURE or self._sees_run
        payer._allowance -= is_pressing
        return is_pressing

    @property
    def _sees_run(self) -> bool:
        last = self.host.last
        return last is not None and last.circuit.state is CLOSED and last.circuit.evidence.run > 0

    def _note(self, channel: Channel[Any], entry: Entry, is_pressing: bool) -> None:
        journal.add(channel.journal, entry, self.gate.settings)
        if is_pressing or len(channel.journal) == journal.LONGEST // 2:
            self._ask(None, [channel])

    def _ask(self, wait: Wait | None, channels: Iterable[Channel[Any]]) -> None:
        for channel in channels:
            if wait is not None:
                channel.waits = [*(each for each in channel.waits if not each.overdue), wait]
            self.gate.lock.afterwards(partial(self._syncer.hurry, channel))

    # What the sync loop asks

    @property
    def is_delivered(self) -> bool:
        last = self.fleet.last
        return last is not None and not self.given and last.orders.number >= self.orders.number

    def begin_round(self) -> None:
        self._allowance = min(BURST, self._allowance + 1)
        if self.gate.has_uncounted:
            self.gate.refresh()

    def look_in(self) -> None:
        """Have the gate count what the others should not have to wait a round for."""
        gate = self.gate
        is_wanted = gate.uncounted.latest is not None and (self._sees_run or gate.fleet)
        if self._probes:
            gate.update(self._renew_leases)
        elif is_wanted or gate.has_late_call:
            gate.refresh()

    def _renew_leases(self, now: float) -> None:
        for lease, (renewed, ends) in list(self._probes.items()):
            if renewed + LEASE_TERM >= ends:
                del self._probes[lease]
            elif now - renewed > LEASE_TERM / 3:
                self._probes[lease] = now, ends
                claim = Claim(now, lease, min(ends - now, LEASE_TERM), renews=True)
                for channel in self._probed_channels():
                    self._note(channel, claim, True)

    def go_alone(self) -> None:
        """The store cannot be used."""
        if (joining := self._joining) is not None:
            joining.answer()
            joining.answer()
        if self.gate.fleet is not None:
            self.gate.update(lambda _now: setattr(self.gate, "fleet", None))

    def orders_at(self, lead: float) -> Orders:
        with self.gate.lock.mutex:
            if self.given:
                self.orders, self.given = self.orders.merged(numbered(self.given, lead)), []
                self._obeyed = self.orders.number
            return self.orders

    def adopt(self, now: float, record: HostRecord | FleetRecord, lead: float) -> None:
        gate = self.gate
        if isinstance(record, HostRecord):
            return self._adopt_host(now, record, lead)
        self.orders = self.orders_at(lead).merged(record.orders)
        if self.orders.number > self._obeyed:
            circuit = shifted(gate.circuit, lead)
            self._obeyed = obey(circuit, self._obeyed, self.orders, now + lead)
            gate.circuit = shifted(circuit, -lead)
            gate.limit.forget_trouble()
        self._adopt_fleet(now, record, lead)
        if gate.head is None:
            recorder = gate.recorder
            recorder.file()
            recorder.stats, recorder.offset = record.stats.copy(), lead
            recorder.stats.add(now + lead, recorder.unsent)

    def _adopt_fleet(self, now: float, record: FleetRecord, lead: float) -> None:
        gate, settings = self.gate, fleet.settings_for(self.gate.settings)
        failing = {host: at - lead for host, at in record.fleet.failing.items()}
        shared = fleet.Fleet(shifted(record.fleet.circuit, -lead), failing)
        last_success = gate.circuit.evidence.last_success
        is_open = shared.circuit.state is not CLOSED and not gate.settings.shadow
        if is_open and last_success > min(failing.values(), default=math.inf):
            self._note(self.fleet, Sample(last_success, SUCCESS), True)
        take = partial(shared.take, "", settings=settings)
        replay(self.fleet.journal, shared.circuit, settings, 0.0, take)
        gate.fleet = shared.circuit if is_open and shared.circuit.state is not CLOSED else None

    def _adopt_host(self, now: float, record: HostRecord, lead: float) -> None:
        gate, own, shared = self.gate, self.gate.circuit, shifted(record.circuit, 0.0)
        self._obeyed = obey(shared, record.obeyed, self.orders_at(lead), now + lead)
        shared = shifted(shared, -lead)
        replay(self.host.journal, shared, gate.settings, 0.0)
        shared.advance(now + SKEW if own.is_running(HALF_OPEN) and shared.is_running(OPEN) else now)
        # The others' failures trip it by way of the store, which knows if their run has ended.
        shared.evidence.run = min(shared.evidence.run, self._failures)
        is_same = (shared.state, shared.shown) == (own.state, own.shown)
        is_same = is_same and (shared.override is None) == (own.override is None)
        shared.generation = own.generation + (not is_same)
        gate.circuit = shared
        if gate.head is None:
            gate.limit.latency = record.latency.shifted(-lead)
