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

from .._core.gate import Gate
from .._core.permit import Clock
from .._core.replication import Wait
from .._core.rules.circuit import CLOSED, State
from .._core.snapshot import Activity, Snapshot, activity_of
from .._core.stats import Stats
from . import encoding, servers
from .channel import Channel
from .encoding import DamagedRecordError, NewerRecordError
from .keys import Keys
from .replica import Replica
from .stores.location import MEMORY, Location
from .stores.protocol import HEARTBEAT, OF_HOST, Store
from .sync_loop import RECORDS_AT_ONCE, SyncLoop

DEFAULT_NAMESPACE = "default"
SYNC_PATIENCE = 0.3
EXIT_PATIENCE = 1.0

# Gives a family's gate for a key. It makes one only if the second argument is true.
FindMember = Callable[[str, bool], Gate | None]

_memberships: "weakref.WeakSet[Membership]" = weakref.WeakSet()
_made_at: Counter[str] = Counter()


class Coverage(NamedTuple):
    """Whose calls the figures take in, and through what."""

    scope: str
    workers: int
    store: str
    healthy: bool
    outlives_restart: bool = False


class Membership:
    def __init__(
        self, location: Location, namespace: str | None, host: str | None, clock: Clock
    ) -> None:
        self._location, self._namespace, self._host, self._clock = location, namespace, host, clock
        self._birthplace = _birthplace()
        self._gates: dict[Keys, Gate] = {}
        self._families: dict[Keys, tuple[int, FindMember]] = {}
        self._members: weakref.WeakSet[Gate] = weakref.WeakSet()
        self._lock = threading.RLock()
        self._started, self._process = False, os.getpid()
        self._sync_loop: SyncLoop | None = None
        self._order_given, self._orders_heard = object(), 0.0
        _memberships.add(self)
        servers.when_uwsgi_forks(self.start_in_server)

    # Gates

    def add(self, gate: Gate) -> None:
        with self._lock:
            self._gates[Keys.of(gate.name)] = gate
        self._replicate(gate)
        self.start_in_server()

    def add_family(self, head: Gate, max_keys: int, find: FindMember) -> None:
        self._families[Keys.of(head.name)] = max_keys, find
        self.add(head)
        if self._sync_loop:
            self._sync_loop.look_again()

    def add_member(self, gate: Gate) -> None:
        if self._may_share:
            with self._lock:
                self._members.add(gate)
            self._replicate(gate)

    def remove(self, gate: Gate) -> None:
        with self._lock:
            self._gates.pop(Keys.of(gate.name), None)
        gate.replica = None

    @property
    def _may_share(self) -> bool:
        return self._location is not MEMORY and (self._sync_loop is not None or not self._started)

    def _all_gates(self) -> list[Gate]:
        with self._lock:
            return [*self._gates.values(), *self._members]

    def _replicate(self, gate: Gate) -> None:
        keys = Keys.of(gate.name)
        if gate.key is not None:
            keys = Keys.of(gate.name, gate.key, self._families[keys][0])

        def link(_now: float) -> None:
            gate.replica = Replica(gate, keys, self) if self._may_share else None
            gate.fleet = None
            # These are a parent process's, or from before this store.
            gate.limit.take_lessons()
            if gate.head is None:
                gate.recorder.take_unsent()

        gate.update(link)

    def replicas(self) -> list[Replica]:
        return [
            replica for gate in self._all_gates() if isinstance(replica := gate.replica, Replica)
        ]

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
            # Whether it follows the fleet depends on its host's record too.
            for channel in ([replica.host] if key.startswith(OF_HOST) else replica.channels)
        ]

    def noted(self) -> dict[str, tuple[State, Activity]]:
        noted, heard = {}, 0.0
        for gate in list(self._gates.values()):
            if isinstance(replica := gate.replica, Replica):
                heard += replica.orders.known.number
            circuit, in_flight = gate.circuit, gate.in_flight
            is_busy = in_flight.seated or in_flight.abandoned or gate.members is not tuple
            is_tripped = circuit.state is not CLOSED or circuit.override or gate.fleet
            if is_busy or is_tripped or gate.limit.binding:
                state = CLOSED if gate.settings.shadow else gate.ruling().shown_at(gate.clock())
                noted[gate.name] = state, activity_of(gate)
        self._orders_heard = heard  # here, since a reader cannot afford to look at every gate
        return noted

    def note_order(self) -> None:
        self._order_given = object()

    @property
    def orders(self) -> object:
        return self._order_given, self._orders_heard

    # The process

    def move(self, location: Location | None, namespace: str | None, host: str | None) -> None:
        """Share somewhere else from now on."""
        self.stop()
        self._location, self._namespace = location or self._location, namespace or self._namespace
        self._host = host or self._host
        self._begin_anew()
        self.start_in_server()

    def start_in_server(self) -> None:
        """A server's worker takes part from the start. Any other process waits for a call."""
        if (not self._started or self._process != os.getpid()) and servers.master_pid() is not None:
            self.start()

    def start(self) -> bool:
        """Start sharing if this process should, and say whether it does."""
        if self._process != os.getpid():  # uWSGI runs no fork hooks
            self.after_fork()
        with self._lock:
            if is_first := not (self._started or servers.is_about_to_fork()):
                default = self._birthplace if self._location.private else DEFAULT_NAMESPACE
                host = (self._host or socket.gethostname()) if self.has_fleet else ""
                if (store := self._location.open(self._namespace or default, host)) is not None:
                    self._sync_loop = SyncLoop(store, self._location, host, self._clock)
                self._started = True
            if (sync_loop := self._sync_loop) is not None:
                sync_loop.start(self)
                return True
        for gate in self._all_gates() if is_first else ():
            self._replicate(gate)
        return False

    def stop(self) -> None:
        """Send what is left and leave the store. The next call joins it again."""
        if (sync_loop := self._sync_loop) is not None:
            sync_loop.stop(EXIT_PATIENCE)
            self._begin_anew()

    def _begin_anew(self) -> None:
        self._started, self._sync_loop = False, None
        for gate in self._all_gates():
            self._replicate(gate)

    def after_fork(self) -> None:
        self._lock, self._process = threading.RLock(), os.getpid()
        if self._location is not MEMORY:
            self._begin_anew()
            servers.when_gunicorn_worker_runs(self.start_in_server)

    # The sync loop

    @property
    def has_fleet(self) -> bool:
        return self._location.scope == "fleet"

    @property
    def healthy(self) -> bool:
        return (sync_loop := self._sync_loop) is not None and sync_loop.healthy

    @property
    def is_cut_off(self) -> bool:
        return (sync_loop := self._sync_loop) is None or sync_loop.is_cut_off

    def patience(self, *, is_vital: bool) -> float:
        """A claim may have to wait out a poll and an exchange, and then lose a race."""
        return sync_loop.patience(7 * is_vital) if (sync_loop := self._sync_loop) else 0.0

    def hurry(self, channel: Channel[Any]) -> None:
        if (sync_loop := self._sync_loop) is not None:
            sync_loop.hurry(channel)

    def sync(self, only: Gate | None = None) -> Wait | None:
        """Ask for an exchange of one breaker or all. Without a good store there is no wait."""
        self.start()
        gates = [only, *only.members()] if only else ()
        replicas = [gate.replica for gate in gates if isinstance(gate.replica, Replica)]
        sync_loop = self._sync_loop
        return sync_loop.sync(SYNC_PATIENCE, replicas if only else None) if sync_loop else None

    def coverage(self) -> Coverage:
        if (sync_loop := self._sync_loop) is None:
            return Coverage(MEMORY.scope, 1, MEMORY.kind, healthy=True)
        location, healthy = self._location, sync_loop.healthy
        scope, workers = (location.scope, sync_loop.workers) if healthy else (MEMORY.scope, 1)
        return Coverage(scope, workers, location.kind, healthy, not location.private)

    def shared_stats(self, gate: Gate) -> Stats | None:
        """The store's counts alone. With a worker's own on top, the next answer could be lower."""
        last = gate.replica.fleet.last if isinstance(gate.replica, Replica) else None
        return last.stats if last and self.healthy else None

    def with_others(self, snapshot: Snapshot) -> Snapshot:
        """With what the other workers said of themselves, when it last asked."""
        if (sync_loop := self._sync_loop) is None or not sync_loop.healthy:
            return snapshot
        others, name = sync_loop.presence, snapshot.name
        state = CLOSED if snapshot.settings.shadow else snapshot.state  # as in its note
        hosts = others.hosts(name, state) if self.has_fleet else None
        own, activity = snapshot.activity, others.activity(name, snapshot.activity)
        if snapshot.changes and snapshot.at - snapshot.since < 2 * HEARTBEAT:
            # Their notes may be from before an order, and tell of what it has ended.
            activity = own._replace(
                in_flight=activity.in_flight, oldest=activity.oldest, keys=activity.keys
            )
        return replace(snapshot, activity=activity, hosts=hosts)

    def is_delivered(self, gate: Gate) -> bool:
        """Whether the gate's record is in use, and the store has every override given to it."""
        replica = gate.replica
        return isinstance(replica, Replica) and self.healthy and replica.is_delivered


def _birthplace() -> str:
    """What tells a registry from the others in its process, and is the same in every worker."""
    frame: FrameType | None = sys._getframe()
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] == "recloser":
        frame = frame.f_back
    place = f"{frame.f_globals.get('__name__')}:{frame.f_code.co_qualname}" if frame else ""
    _made_at[place] += 1
    return f"{place}:{_made_at[place]}"


def _stop_all() -> None:
    for membership in list(_memberships):
        membership.stop()


def _after_fork() -> None:
    for membership in list(_memberships):
        membership.after_fork()


atexit.register(_stop_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
