"""One gate's side of sharing: what it has to tell each record, and how soon."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Protocol

from .._breaker import Gate, StoreWait, follow_reset
from .._errors.outcomes import FAILURE, SUCCESS
from .._rules import fleet
from .._rules.circuit import CLOSED, Override, Sample
from . import journal
from .channel import Channel, CircuitChannel, FleetChannel, HostChannel
from .journal import Claim, Entry, is_plainly_closed
from .keys import Keys
from .logbook import LogbookChannel
from .orders import OrderBook, is_reset_by

BURST = 8  # This many results may each be sent at once. Later ones wait for a batch.
# A probe leases its slot for this many seconds at a time, so a killed worker's slot is soon free.
LEASE_SECONDS = 3.0
CLAIM_TRIPS = 7  # A claim may take this many round trips: a poll, an exchange, and a lost race.


class Syncer(Protocol):
    """The part of the sync loop that a replica uses."""

    has_fleet: bool

    @property
    def is_cut_off(self) -> bool: ...

    def wait_timeout(self, round_trips: int) -> float: ...

    def send_soon(self, channel: Channel[Any]) -> None: ...


class Replica:
    """The `Replication` of a gate. The gate's lock guards all of it."""

    def __init__(self, gate: Gate, keys: Keys, syncer: Syncer, start: Callable[[], None]) -> None:
        self.gate = gate
        self._syncer = syncer
        self._start = start
        self.orders = OrderBook()
        # Keep the orders from before a fork or a change of store.
        if isinstance(before := gate.replica, Replica):
            self.orders = before.orders
        # The override may have been set at import, under `--preload`.
        elif override := gate.circuits.own.override:
            self.orders.give(gate.circuits.own.since, override)
        if gate.family and isinstance(family := gate.family.replica, Replica):
            self.orders.family = family.orders
        self.fleet = FleetChannel(gate, keys, self.orders, partial(_reset_keys, gate))
        self.host = HostChannel(gate, keys, self.orders)
        self.channels: list[CircuitChannel[Any]] = [self.fleet, self.host]
        self.logbook = None if gate.family else LogbookChannel(gate, keys)
        self._all: list[Channel[Any]] = [*self.channels, *filter(None, [self.logbook])]
        self._joining: StoreWait | None = None
        # For each lease, this holds when it was last renewed and when it ends.
        self._probes: dict[str, tuple[float, float]] = {}
        self._urgent_writes_left = BURST
        # A key with no orders may have no record to read.
        if gate.family is None or self.orders.given or self.orders.obeyed:
            self._mark_urgent(None, self._all)

    # What the gate says

    @property
    def joined(self) -> bool:
        if (family_gate := self.gate.family) is not None:
            return family_gate.replica is None or family_gate.replica.joined
        return (joining := self._joining) is not None and (joining.answered or joining.overdue)

    @property
    def is_cut_off(self) -> bool:
        return self._syncer.is_cut_off

    def join(self) -> StoreWait | None:
        if self.gate.family is not None:
            return replica.join() if (replica := self.gate.family.replica) else None
        self._start()
        if self.gate.replica is not self:  # `_start` noticed a fork, and replaced this replica.
            return self.gate.replica.join() if self.gate.replica else None
        if self._joining is None:
            self._joining = StoreWait(self._syncer.wait_timeout(0), len(self._all))
            self.gate.lock.run(self._mark_urgent, self._joining, self._all)
        return None if self.joined else self._joining

    def sampled(self, sample: Sample) -> None:
        gate = self.gate
        host = self.host
        is_success = sample.outcome is SUCCESS
        self._probes.pop(sample.lease or "", None)
        if is_success:
            host.own_failure_run = 0
        elif sample.outcome is FAILURE:
            host.own_failure_run += 1
        # This result changed the state if it was a probe's, if it was spared and the circuit is now
        # closed, or if it was not spared and the circuit is no longer closed.
        is_change = (
            sample.lease is not None or (gate.circuits.own.state is CLOSED) is sample.is_spared
        )
        self._add_entry(host, sample, is_change or self._take_urgent_write(sample))
        if not self._syncer.has_fleet or gate.settings.shadow:
            return
        if report := journal.for_fleet(sample, gate.circuits.own, gate.circuits.fleet):
            is_urgent = gate.circuits.fleet is not None or not is_plainly_closed(report)
            self._add_entry(self.fleet, report, is_urgent)
            if is_success:
                gate.circuits.follow_fleet(None)
            elif gate.circuits.fleet:
                gate.circuits.fleet.take(report, fleet.settings_for(gate.settings))

    def claim(self, at: float, lease: str, seconds: float) -> StoreWait | None:
        self._probes[lease] = at, at + seconds
        channels = self._probed_channels()
        for channel in channels:
            self._add_entry(channel, Claim(at, lease, min(seconds, LEASE_SECONDS)), True)
        if self.is_cut_off:
            return None
        wait = StoreWait(
            self._syncer.wait_timeout(CLAIM_TRIPS), len(channels), blocks_event_loop=True
        )
        self._mark_urgent(wait, channels)
        return wait

    def lapsed(self, at: float) -> None:
        for channel in self.channels if self.gate.circuits.fleet else [self.host]:
            self._add_entry(channel, Claim(at), True)

    def forced(self, at: float, override: Override | None) -> None:
        self.orders.give(at, override)
        if override is None:
            self._forget()
        self._mark_urgent(None, self.channels)

    def followed_reset(self) -> None:
        self.orders.follow_reset()
        self._forget()
        self._mark_urgent(None, self.channels)

    def _forget(self) -> None:
        self.gate.circuits.follow_fleet(None)
        for channel in self.channels:
            channel.forget()

    def _probed_channels(self) -> list[CircuitChannel[Any]]:
        probed = self.gate.circuits.half_open()
        return [self.fleet if each is self.gate.circuits.fleet else self.host for each in probed]

    def _take_urgent_write(self, sample: Sample) -> bool:
        """True if this result changes the shared run of failures, and may be sent at once.

        The write is then taken from a small budget, which a family's keys share.
        """
        budget_owner = self.gate.family.replica if self.gate.family else self
        if not isinstance(budget_owner, Replica) or not budget_owner._urgent_writes_left:
            return False
        if self.gate.circuits.own.evidence.expects_runs(self.gate.settings):
            return False
        is_urgent = sample.outcome is FAILURE or self.host.has_shared_failure_run
        budget_owner._urgent_writes_left -= is_urgent
        return is_urgent

    def _add_entry(self, channel: CircuitChannel[Any], entry: Entry, is_urgent: bool) -> None:
        journal.add(channel.journal, entry, self.gate.settings)
        if is_urgent or len(channel.journal) == journal.LONGEST // 2:
            self._mark_urgent(None, [channel])

    def _mark_urgent(self, wait: StoreWait | None, channels: Iterable[Channel[Any]]) -> None:
        for channel in channels:
            channel.is_urgent = True
            if wait is not None:
                channel.waits = [*(each for each in channel.waits if not each.overdue), wait]
            self.gate.lock.afterwards(partial(self._syncer.send_soon, channel))

    # What the sync loop asks

    @property
    def is_delivered(self) -> bool:
        last, orders = self.fleet.last, self.orders
        return last is not None and not orders.given and last.orders.number >= orders.known.number

    def begin_round(self) -> list[Channel[Any]]:
        self._urgent_writes_left = min(BURST, self._urgent_writes_left + 1)
        return self.make_due()

    def make_due(self, *, to_read: bool = False, to_restore: bool = False) -> list[Channel[Any]]:
        """The channels with news, whose next batches will take all their counts.

        Args:
            to_read: Whether to include channels with no news, unless this is a family's key.
            to_restore: Whether to include channels that have seen a record, in case the store lost
                it.
        """
        if self.gate.has_fresh_successes:
            self.gate.refresh()
        is_read = to_read and self.gate.family is None
        due: list[Channel[Any]] = [
            x for x in self.channels if is_read or (to_restore and x.last) or x.has_news()
        ]
        if logbook := self.logbook:
            if is_behind := to_read and not logbook.is_quiet:
                self.gate.update(self.gate.watch.look)  # This adds the latest refusals.
            if is_behind or to_restore or logbook.has_news():
                due.append(logbook)
        for channel in due:
            channel.is_due = True
        return due

    def refresh_if_needed(self) -> None:
        """Renew leases, and count the results that other workers need before the next round."""
        gate = self.gate
        is_failing = self.host.has_shared_failure_run or gate.circuits.fleet
        is_wanted = gate.has_fresh_successes and is_failing
        now = gate.clock()
        has_news = gate.watch.is_due(now) or now >= gate.configuration.steady_until
        if self._probes:
            gate.update(self._renew_leases)
        elif is_wanted or gate.has_late_call or has_news:
            gate.refresh()

    def _renew_leases(self, now: float) -> None:
        for lease, (renewed, ends) in list(self._probes.items()):
            if renewed + LEASE_SECONDS >= ends:
                del self._probes[lease]
            elif now - renewed > LEASE_SECONDS / 3:
                self._probes[lease] = now, ends
                claim = Claim(now, lease, min(ends - now, LEASE_SECONDS), renews=True)
                for channel in self._probed_channels():
                    self._add_entry(channel, claim, True)

    def fall_back_to_local(self) -> None:
        """Stop waiting for the store and following the fleet, because the store has failed."""
        if (joining := self._joining) is not None:
            joining.answer(len(self._all))
        if self.gate.circuits.fleet is not None:
            self.gate.update(lambda _now: self.gate.circuits.follow_fleet(None))


def _reset_keys(family_gate: Gate, number: float, clock_offset: float) -> None:
    """Apply another worker's reset to a family's keys here, whether or not they have records."""

    def reset(key: Gate) -> None:
        if isinstance(replica := key.replica, Replica):
            is_new = number > max(replica.orders.latest(clock_offset).number, replica.orders.obeyed)
            if is_new and is_reset_by(key.circuits.own, number - clock_offset):
                follow_reset(key)

    for key in family_gate.members():
        family_gate.lock.run(reset, key)
