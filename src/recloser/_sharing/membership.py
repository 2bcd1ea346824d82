"""A registry's sharing: which gates take part, and when this process starts and stops."""

import atexit
import os
import socket
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from types import FrameType
from typing import Any, NamedTuple

from .._breaker import Clock, Gate, StoreWait
from .._breaker.reporting.snapshot import Snapshot, activity_of
from .._breaker.reporting.usage import Usage
from .._breaker.stats import Stats
from .._rules.circuit import CLOSED
from .._rules.incidents import Trouble, worst_first
from .._threads import servers
from . import encoding
from .channel import Channel
from .encoding import DamagedRecordError, NewerRecordError
from .keys import LOGBOOK, Keys
from .orders import Orders
from .presence import BreakerReport, WorkerReport
from .replica import Replica
from .stores.location import MEMORY, Location
from .stores.protocol import HEARTBEAT, OF_HOST, Store
from .sync_loop import RECORDS_AT_ONCE, SyncLoop

DEFAULT_NAMESPACE = "default"
SYNC_TIMEOUT = 0.3
EXIT_TIMEOUT = 1.0

# Gives a family's gate for a key. It makes one only if the second argument is true.
FindMember = Callable[[str, bool], Gate | None]

_memberships: "weakref.WeakSet[Membership]" = weakref.WeakSet()
_registries_by_site: Counter[str] = Counter()


class Coverage(NamedTuple):
    """Which workers the status covers, and the store that they share."""

    scope: str
    workers: int
    store: str
    healthy: bool
    outlives_restart: bool = False


class Membership:
    _started: bool
    _may_share: bool  # This is true until the process is known to have nobody to share with.
    _sync_loop: SyncLoop

    def __init__(
        self, location: Location, namespace: str | None, host: str | None, clock: Clock
    ) -> None:
        self._location = location
        self._namespace = namespace
        self._host = host
        self._clock = clock
        self._creation_site = _find_creation_site()
        self._gates: dict[Keys, Gate] = {}
        self._families: dict[Keys, tuple[int, FindMember]] = {}
        self.usage: Callable[[], dict[str, Usage]] = dict
        self._lock = threading.RLock()
        self._process = os.getpid()
        self._replace_sync_loop()
        self._order_given, self._orders_heard = object(), 0.0
        _memberships.add(self)
        servers.when_uwsgi_forks(self.start_in_server)

    # Gates

    def add(self, gate: Gate) -> None:
        with self._lock:
            self._gates[Keys.of(gate.name)] = gate
        for each in (gate, *gate.members()):  # A key's slot depends on its family's size.
            self._replicate(each)
        self.start_in_server()

    def add_family(self, family: Gate, max_keys: int, find: FindMember) -> None:
        self._families[Keys.of(family.name)] = max_keys, find
        self.add(family)
        self._sync_loop.reread_announcements()

    def add_member(self, gate: Gate) -> None:
        self._identify(gate)
        if self._may_share:
            self._replicate(gate)

    def remove(self, gate: Gate) -> None:
        with self._lock:
            self._gates.pop(Keys.of(gate.name), None)
        gate.share_through(None)

    def _identify(self, gate: Gate) -> None:
        """Keep the gate distinct, in a pool's table, from another registry's of the same name."""
        gate.limit.identify_as((self._namespace or self._creation_site, gate.name, gate.key))

    def _all_gates(self) -> list[Gate]:
        with self._lock:
            registered = list(self._gates.values())
        return [*registered, *(member for family in registered for member in family.members())]

    def _replicate(self, gate: Gate) -> None:
        keys = Keys.of(gate.name)
        if gate.key is not None:
            keys = Keys.of(gate.name, gate.key, self._families[keys][0])

        def link(_now: float) -> None:
            replica = Replica(gate, keys, self._sync_loop, self.start) if self._may_share else None
            gate.share_through(replica)
            gate.circuits.follow_fleet(None)
            self._identify(gate)
            if gate.family is None:  # Drop the counts from before a fork or a change of store.
                gate.count_pending_of_all_keys()
                gate.recorder.take_unsent()
                gate.incidents.forget_unsent()
                gate.incidents.name_host(self._host or socket.gethostname())

        gate.update(link)

    def replicas(self) -> list[Replica]:
        return _replicas_of(self._all_gates())

    def named_by(self, news: Sequence[str], store: Store) -> list[Channel[Any]]:
        gates = [(key, self._gates.get(Keys.named_by(key))) for key in news]
        slots = [key for key in news if Keys.named_by(key).family in self._families]
        for start in range(0, len(slots), RECORDS_AT_ONCE):
            keys = slots[start : start + RECORDS_AT_ONCE]
            for key, stored in zip(keys, store.read(keys), strict=True):
                with suppress(DamagedRecordError, NewerRecordError):
                    member, is_closed = encoding.key_in(stored) if stored else (None, True)
                    if member is not None and (family := Keys.named_by(key).family):
                        gates.append((key, self._families[family][1](member, not is_closed)))
        return [
            channel
            for key, gate in gates
            if gate and isinstance(replica := gate.replica, Replica)
            for channel in _channels_to_read(replica, key)
        ]

    def report_usage(self, usage: Callable[[], dict[str, Usage]]) -> None:
        """Tell the other workers of this one's calls to addresses that have no breaker."""
        self.usage = usage
        self.start_in_server()

    def usage_with_others(self) -> dict[str, Usage]:
        sync_loop = self._sync_loop
        return sync_loop.presence.usage(self.usage()) if sync_loop.healthy else self.usage()

    def worker_report(self) -> WorkerReport:
        report, heard = {}, 0.0
        for gate in list(self._gates.values()):
            if isinstance(replica := gate.replica, Replica):
                heard += replica.orders.known.number
                heard += sum(order.at for order in replica.logbook.orders) if replica.logbook else 0
            if breaker_report := _report_on(gate):
                report[gate.name] = breaker_report
        # Sum the orders here, because a status request cannot afford to visit every gate.
        self._orders_heard = heard
        return report

    def note_order(self) -> None:
        self._order_given = object()

    @property
    def orders(self) -> object:
        return self._order_given, self._orders_heard

    # The process

    def move(self, location: Location | None, namespace: str | None, host: str | None) -> None:
        """Share somewhere else from now on."""
        self._sync_loop.stop(EXIT_TIMEOUT)
        self._location = location or self._location
        self._namespace = namespace or self._namespace
        self._host = host or self._host
        self._replace_sync_loop()
        self.start_in_server()

    def start_in_server(self) -> None:
        """A server's worker takes part from the start. Any other process waits for a call."""
        is_new = (self._may_share and not self._started) or self._process != os.getpid()
        if is_new and servers.master_pid() is not None:
            self.start()

    def start(self) -> None:
        """Start sharing, if this process should."""
        if self._process != os.getpid():  # uWSGI forks without running Python's hooks.
            self.after_fork()
        with self._lock:
            if not self._started:
                if not self._may_share or servers.is_about_to_fork():
                    return
                has_store = not self._location.private or servers.master_pid() is not None
                self._started = self._may_share = has_store
            if self._started:
                return self._sync_loop.start(self)
        for gate in self._all_gates():
            self._replicate(gate)

    def stop(self) -> None:
        """Send what is left and leave the store. The next call joins it again."""
        if self._started:
            self._sync_loop.stop(EXIT_TIMEOUT)
            self._leave()

    def _leave(self) -> None:
        """Leave the store, and forget the orders that it already has.

        One of them may be lifted while this process is away, and must not be restored later.
        """
        for replica in self.replicas():
            if replica.is_delivered:
                replica.orders.known = Orders()
        self._replace_sync_loop()

    def _replace_sync_loop(self) -> None:
        default = self._creation_site if self._location.private else DEFAULT_NAMESPACE
        namespace = self._namespace or default
        host = self._host or socket.gethostname()
        with self._lock:
            self._started, self._may_share = False, self._location is not MEMORY
            self._sync_loop = SyncLoop(self._location, namespace, host, self._clock)
        for gate in self._all_gates():
            self._replicate(gate)

    def after_fork(self) -> None:
        self._lock, self._process = threading.RLock(), os.getpid()
        if self._location is not MEMORY:
            self._leave()
            servers.when_gunicorn_worker_runs(self.start_in_server)

    # Reading

    def sync(self, only: Gate | None = None) -> StoreWait | None:
        """Ask for an exchange of one breaker or all. Without a good store there is no wait."""
        self.start()
        gates = [only, *only.members()] if only else self._all_gates()
        return self._sync_loop.sync(SYNC_TIMEOUT, _replicas_of(gates))

    def coverage(self) -> Coverage:
        if not self._started:
            return Coverage(MEMORY.scope, 1, MEMORY.kind, healthy=True)
        location, healthy = self._location, self._sync_loop.healthy
        scope, workers = (location.scope, self._sync_loop.workers) if healthy else (MEMORY.scope, 1)
        return Coverage(scope, workers, location.kind, healthy, not location.private)

    def shared_stats(self, gate: Gate) -> Stats | None:
        """The store's counts, without this worker's unsent ones.

        If those were added, the next worker to answer could report a lower total.
        """
        last = gate.replica.fleet.last if isinstance(gate.replica, Replica) else None
        return last.stats if last and self._sync_loop.healthy else None

    def with_others(self, snapshot: Snapshot) -> Snapshot:
        """The snapshot combined with the other workers' latest reports."""
        if not (sync_loop := self._sync_loop).healthy:
            return snapshot
        others, name = sync_loop.presence, snapshot.name
        # A breaker in shadow mode reports itself as closed.
        state = CLOSED if snapshot.settings.shadow else snapshot.state
        hosts = others.hosts(name, state) if sync_loop.has_fleet else None
        own, activity = snapshot.activity, others.activity(name, snapshot.activity)
        if snapshot.changes and snapshot.at - snapshot.since < 2 * HEARTBEAT:
            # The state has just changed, so the others' reports may show limits that have ended.
            activity = own._replace(
                in_flight=activity.in_flight, oldest=activity.oldest, keys=activity.keys
            )
        return replace(
            snapshot,
            activity=activity,
            hosts=hosts,
            elsewhere=others.elsewhere(name),
            conflicts=(*snapshot.conflicts, *others.conflicts(name)),
        )

    def is_delivered(self, gate: Gate, *, of_settings: bool) -> bool:
        """Whether the store has every override given to the gate, or its order of settings."""
        if not (isinstance(replica := gate.replica, Replica) and self._sync_loop.healthy):
            return False
        if of_settings:
            return replica.logbook is not None and replica.logbook.is_delivered
        return replica.is_delivered


def _channels_to_read(replica: Replica, announced: str) -> Sequence[Channel[Any]]:
    if announced.startswith(LOGBOOK):
        return [replica.logbook] if replica.logbook else []
    # Whether it follows the fleet depends on its host's record too.
    return [replica.host] if announced.startswith(OF_HOST) else replica.channels


def _report_on(gate: Gate) -> BreakerReport | None:
    """What the other workers are to know of a gate, if anything. It takes no lock."""
    circuit, now = gate.circuits.own, gate.clock()
    is_busy = gate.in_flight or gate.is_family
    is_tripped = circuit.state is not CLOSED or circuit.override or gate.circuits.fleet
    trouble, conflict = gate.watch.worst(now), gate.configuration.conflict
    if not (is_busy or is_tripped or gate.limit.active or trouble or conflict):
        return None
    activity, is_shadow = activity_of(gate), gate.settings.shadow
    # These three take in a family's keys, as its own watch does not.
    kinds = [trouble or ""]
    if activity.hung_for is not None:
        kinds.append(Trouble.HANGING)
    if activity.limit is not None:
        kinds.append(Trouble.SHADOW if is_shadow else Trouble.LIMITING)
    if activity.tripped:
        kinds.append(Trouble.SHADOW if is_shadow else Trouble.KEYS)
    state = CLOSED if is_shadow else gate.circuits.deciding().shown_at(now)
    return BreakerReport(state, activity, next(iter(worst_first(kinds)), None), conflict)


def _replicas_of(gates: list[Gate]) -> list[Replica]:
    return [replica for gate in gates if isinstance(replica := gate.replica, Replica)]


def _find_creation_site() -> str:
    """Name a registry by the code that created it.

    The name is unique within a process, and is the same in every worker.
    """
    frame: FrameType | None = sys._getframe()
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] == "recloser":
        frame = frame.f_back
    place = f"{frame.f_globals.get('__name__')}:{frame.f_code.co_qualname}" if frame else ""
    _registries_by_site[place] += 1
    return f"{place}:{_registries_by_site[place]}"


def _stop_all() -> None:
    for membership in list(_memberships):
        membership.stop()


def _after_fork() -> None:
    for membership in list(_memberships):
        membership.after_fork()


atexit.register(_stop_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
