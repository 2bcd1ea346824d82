"""A registry's sharing: which gates take part, and when this process starts and stops."""

import atexit
import os
import sys
import threading
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import FrameType
from typing import NamedTuple
from urllib.parse import quote

from .._core.gate import Gate
from .._core.permit import Clock
from .._core.replication import Wait
from .._core.rules.circuit import CLOSED
from .._core.stats import Stats
from . import servers
from .record import DamagedRecordError, NewerRecordError, decode
from .replica import Replica
from .stores.location import MEMORY, Location
from .stores.protocol import Store
from .sync_loop import RECORDS_AT_ONCE, SyncLoop

DEFAULT_NAMESPACE = "default"
SYNC_PATIENCE = 0.3
EXIT_PATIENCE = 1.0
SLOTS_PER_KEY = 4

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


class Membership:
    def __init__(self, location: Location, namespace: str | None, clock: Clock) -> None:
        self._location, self._namespace, self._clock = location, namespace, clock
        self._birthplace = _birthplace()
        self._gates: dict[str, Gate] = {}
        self._families: dict[str, tuple[int, FindMember]] = {}
        self._members: weakref.WeakSet[Gate] = weakref.WeakSet()
        self._lock = threading.RLock()
        self._started = False
        self._sync_loop: SyncLoop | None = None
        _memberships.add(self)

    # Gates

    def add(self, gate: Gate) -> None:
        with self._lock:
            self._gates[f"breaker:{_quoted(gate.name)}"] = gate
        self._replicate(gate)
        self.start_in_server()
        if isinstance(gate.replica, Replica):
            self.hurry(gate.replica)

    def add_family(self, head: Gate, max_keys: int, find: FindMember) -> None:
        self._families[_quoted(head.name)] = max_keys * SLOTS_PER_KEY, find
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
            self._gates.pop(f"breaker:{_quoted(gate.name)}", None)
        gate.replica = None

    @property
    def _may_share(self) -> bool:
        return self._location is not MEMORY and (self._sync_loop is not None or not self._started)

    def _all_gates(self) -> list[Gate]:
        with self._lock:
            return [*self._gates.values(), *self._members]

    def _replicate(self, gate: Gate) -> None:
        name = _quoted(gate.name)
        key = f"breaker:{name}"
        if gate.key is not None:
            slot = zlib.crc32(gate.key.encode(errors="replace")) % self._families[name][0]
            key = f"family:{name}:{slot}"

        def link(_now: float) -> None:
            gate.replica = Replica(gate, key, self) if self._may_share else None
            if gate.replica and gate.circuit.override:  # as one made at import, under `--preload`
                gate.replica.forced(gate.circuit.since, gate.circuit.override)
            if gate.head is None:
                gate.recorder.take_unsent()  # a parent process's, or from before this store

        gate.update(link)

    def replicas(self) -> list[Replica]:
        return [
            replica for gate in self._all_gates() if isinstance(replica := gate.replica, Replica)
        ]

    def named_by(self, news: Sequence[str], store: Store) -> list[Replica]:
        gates = [self._gates.get(key) for key in news]
        slots = [key for key in news if key.startswith("family:")]
        slots = [key for key in slots if key.split(":")[1] in self._families]
        for start in range(0, len(slots), RECORDS_AT_ONCE):
            keys = slots[start : start + RECORDS_AT_ONCE]
            for key, stored in zip(keys, store.read(keys), strict=True):
                with suppress(DamagedRecordError, NewerRecordError):
                    if stored and (record := decode(stored)).key is not None:
                        find = self._families[key.split(":")[1]][1]
                        gates.append(find(record.key, not record.circuit.is_running(CLOSED)))
        return [gate.replica for gate in gates if gate and isinstance(gate.replica, Replica)]

    # The process

    def move(self, location: Location | None, namespace: str | None) -> None:
        """Share somewhere else from now on."""
        self.stop()
        self._location, self._namespace = location or self._location, namespace or self._namespace
        self._begin_anew()
        self.start_in_server()

    def start_in_server(self) -> None:
        """A server's worker takes part from the start. Any other process waits for a call."""
        if not self._started and servers.master_pid() is not None:
            self.start()

    def start(self) -> bool:
        """Start sharing if this process should, and say whether it does."""
        with self._lock:
            if self._started:
                return self._sync_loop is not None
            default = self._birthplace if self._location.private else DEFAULT_NAMESPACE
            if (store := self._location.open(self._namespace or default)) is not None:
                self._sync_loop = SyncLoop(store, self._location, self._clock)
            self._started, sync_loop = True, self._sync_loop
        if sync_loop is not None:
            sync_loop.start(self)
            return True
        for gate in self._all_gates():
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
        self._lock = threading.RLock()
        if self._location is not MEMORY:
            self._begin_anew()
            servers.when_gunicorn_worker_runs(self.start_in_server)

    # The sync loop

    @property
    def healthy(self) -> bool:
        return (sync_loop := self._sync_loop) is not None and sync_loop.healthy

    @property
    def silence(self) -> float:
        return sync_loop.silence if (sync_loop := self._sync_loop) else 0.0

    def hurry(self, replica: Replica) -> None:
        if (sync_loop := self._sync_loop) is not None:
            sync_loop.hurry(replica)

    def sync_all(self) -> Wait | None:
        """Ask for an exchange of everything. There is nothing to wait for without a good store."""
        self.start()
        sync_loop = self._sync_loop
        return sync_loop.sync_all(SYNC_PATIENCE) if sync_loop else None

    def coverage(self) -> Coverage:
        if (sync_loop := self._sync_loop) is None:
            return Coverage(MEMORY.scope, 1, MEMORY.kind, healthy=True)
        if not sync_loop.healthy:
            return Coverage(MEMORY.scope, 1, self._location.kind, healthy=False)
        return Coverage(self._location.scope, sync_loop.workers, self._location.kind, healthy=True)

    def shared_stats(self, gate: Gate) -> Stats | None:
        """The store's counts alone. With a worker's own on top, the next answer could be lower."""
        replica = gate.replica
        return (
            replica.last.stats
            if self.healthy and isinstance(replica, Replica) and replica.last
            else None
        )

    def is_delivered(self, gate: Gate) -> bool:
        """Whether the gate's record is in use, and the store has every override given to it."""
        replica = gate.replica
        return isinstance(replica, Replica) and self.healthy and replica.is_delivered


def _quoted(name: str) -> str:
    return quote(name, safe="", errors="backslashreplace")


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
