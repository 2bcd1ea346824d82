"""The background thread that carries one process's news to the store and back."""

import itertools
import math
import os
import random
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Protocol

from .._core.events import delegate
from .._core.log import log
from .._core.permit import Clock
from .._core.replication import Wait
from . import servers
from .listener_thread import ListenerThread
from .merge import NotOursError, merge
from .replica import Replica, Sender
from .stores.location import Location
from .stores.protocol import Store

POLL = 0.1  # seconds between looks for news
REST = 0.002  # the least between two exchanges
RETRY = 0.25  # between tries while the store is away
STALL = 0.25  # an answer that takes longer means that the store is unwell
RECORDS_AT_ONCE = 50
RACES = 6

# Routine counts go out once a round. A round lasts longer as the fleet grows, so that all
# the workers together stay within these numbers of writes a second.
ROUND = 0.7
WRITES = 1500
WRITES_PER_RECORD = 60


class Roster(Protocol):
    """The replicas that a sync loop serves."""

    def replicas(self) -> list[Replica]: ...

    def named_by(self, news: Sequence[str], store: Store) -> list[Replica]: ...


class SyncLoop:
    """One process's connection to a store, and the only thread that uses it.

    Attributes:
        workers: How many share the store, this one included.
    """

    def __init__(self, store: Store, location: Location, clock: Clock) -> None:
        self._store, self._location, self._clock = store, location, clock
        self._id = os.urandom(6).hex()
        self._server = servers.identity() or self._id
        self.workers = 1
        self._batch_numbers = itertools.count(1)
        self._cursor = 0
        self._lead = math.inf
        self._polled = self._round_ends = -math.inf
        self._failing = self._stopping = self._crowded = self._rereads = False
        self._asked_at: float | None = None
        self._wake = threading.Event()
        self._due: dict[weakref.ref[Replica], float] = {}
        self._routine: list[weakref.ref[Replica]] = []
        self._sync_waits: list[Wait] = []
        self._thread: threading.Thread | None = None

    @property
    def healthy(self) -> bool:
        return not self._failing and self.silence < STALL

    @property
    def silence(self) -> float:
        """How long the store has left a request unanswered."""
        return 0.0 if (asked_at := self._asked_at) is None else time.monotonic() - asked_at

    def start(self, roster: Roster) -> None:
        # The thread must not keep alive a registry that its program has dropped.
        self._thread = threading.Thread(
            target=self._run, args=(weakref.ref(roster),), name="recloser-sharing", daemon=True
        )
        try:
            self._thread.start()
        except RuntimeError as error:
            self._thread = None
            self._fail(error, [])

    def hurry(self, replica: Replica) -> None:
        if not self._failing:
            self._due[weakref.ref(replica)] = 0.0
            self._wake.set()

    def look_again(self) -> None:
        """Hear all announcements anew, for a family that was not there to hear them."""
        self._rereads = True

    def sync_all(self, patience: float) -> Wait | None:
        """Ask for every breaker's news to be sent, and its record to be read."""
        if not self.healthy:
            return None
        self._sync_waits.append(wait := Wait(patience))
        self._wake.set()
        return wait

    def stop(self, patience: float) -> None:
        """Send what is left and leave, if the store answers in time."""
        self._stopping = True
        self._wake.set()
        if self._thread is not None:
            self._thread.join(patience)

    def _run(self, find_roster: Callable[[], Roster | None]) -> None:
        listener_thread, pid = ListenerThread(), os.getpid()
        delegate.set(listener_thread.add)
        while (roster := find_roster()) is not None:
            if os.getpid() != pid:
                return  # under gevent this is a greenlet, and lives on in a forked child
            listener_thread.resume()
            is_last = self._stopping
            self._wake.clear()
            self._turn(roster, is_last=is_last)
            del roster
            if is_last:
                break
            self._pause()
        with suppress(Exception):
            if not self._failing:
                self._store.leave(self._id)
        with suppress(Exception):
            self._store.close()

    def _pause(self) -> None:
        time.sleep(REST)
        if self._failing:
            self._wake.wait(RETRY)
        elif not self._routine:
            until = min(self._polled + POLL, self._round_ends, *self._due.copy().values())
            self._wake.wait(until - time.monotonic())

    def _turn(self, roster: Roster, *, is_last: bool) -> None:
        """Do what is urgent, and a little of the rest, so that a long round holds up no news."""
        now = time.monotonic()
        waits = [self._sync_waits.pop() for _ in range(len(self._sync_waits))]
        try:
            if waits or self._failing or now >= self._polled + POLL:
                self._poll(roster)
            if now >= self._round_ends and not self._routine:
                self._begin_round(roster)
            insist = bool(waits) or is_last or self._failing
            # Few at a time in a crowd, so that there is little time for another to come between.
            size = min(RECORDS_AT_ONCE, max(4, 4 * RECORDS_AT_ONCE // self.workers))
            due = self._take_due(now, None if insist else size)
            if insist:
                due += [
                    each
                    for each in roster.replicas()
                    if each.is_shared or (self._failing and each.last)
                ]
                for replica in due:
                    replica.sends_counts = True
            due = list(dict.fromkeys(due))
            for start in range(0, len(due), size):
                self._exchange(due[start : start + size], insist=insist)
            if self._failing:
                self._failing = False
                log.warning("The %s store is back, and breakers share again", self._location.kind)
        except Exception as error:
            self._fail(error, roster.replicas())
        finally:
            for sync_all in waits:
                sync_all.answer()

    def _take_due(self, now: float, most: int | None) -> list[Replica]:
        """Up to `most` of the urgent replicas, and as many of the round's."""
        urgent = [ref for ref, at in self._due.copy().items() if at <= now][:most]
        for ref in urgent:
            del self._due[ref]
        routine = self._routine[:most]
        del self._routine[:most]
        return [replica for ref in urgent + routine if (replica := ref()) is not None]

    def _poll(self, roster: Roster) -> None:
        self._polled, asked = time.monotonic(), self._clock()
        if self._failing or self._rereads:
            self._cursor, self._rereads = 0, False
        with self._asking():
            poll = self._store.poll(self._id, self._cursor)
            answered = self._clock()
            if not poll.remembered and self._cursor:
                poll = self._store.poll(self._id, 0)._replace(now=poll.now, remembered=False)
        # The store's clock was read between `asked` and `answered`. Move only as far as that
        # proves necessary, so that the estimate closes in and deadlines do not wobble.
        self._lead = min(max(self._lead, poll.now - answered), poll.now - asked)
        self._cursor, self.workers = poll.cursor, poll.workers
        with self._asking():
            named = roster.named_by(poll.news, self._store)
        replicas = roster.replicas()
        if not poll.remembered:
            named += [each for each in replicas if each.is_shared or each.last]
        for replica in named:
            self._due[weakref.ref(replica)] = 0.0
        for replica in replicas:
            replica.look_in()

    def _begin_round(self, roster: Roster) -> None:
        replicas = roster.replicas()
        for replica in replicas:
            replica.begin_round(crowded=self._crowded)
        self._routine = [weakref.ref(replica) for replica in replicas if replica.sends_counts]
        random.shuffle(self._routine)
        crowd = self.workers * max(len(self._routine) / WRITES, 1 / WRITES_PER_RECORD)
        self._crowded = crowd > ROUND
        # Workers that start together must not stay in step.
        length = max(ROUND * random.uniform(0.9, 1.1), crowd * random.uniform(0.5, 1.5))
        self._round_ends = time.monotonic() + length

    def _exchange(self, replicas: list[Replica], *, insist: bool) -> None:
        for _ in range(RACES):
            began = time.monotonic()
            lost = self._try(replicas)
            took = time.monotonic() - began
            replicas = [each for each in lost if insist or each.is_awaited]
            # The longer a try takes and the more workers there are, the likelier the next is to
            # lose too. Trying again at once would feed the crowd that caused it.
            later = random.uniform(0, min(took * self.workers, ROUND * self.workers / 10))
            for replica in lost:
                self._revisit(replica, later)
            if not replicas:
                return
            time.sleep(random.uniform(0, REST))

    def _try(self, replicas: list[Replica]) -> list[Replica]:
        """Read, merge and write back each record. Gives those where another worker came between."""
        me = Sender(self._id, self._server, self._lead, self._crowded, self._location.private)
        batches = [replica.pack(next(self._batch_numbers), me) for replica in replicas]
        with self._asking():
            stored = self._store.read([replica.key for replica in replicas])
        writes = []
        for replica, batch, old in zip(replicas, batches, stored, strict=True):
            try:
                record, swap = merge(replica, batch, old, me)
            except NotOursError:
                replica.go_without()
                continue
            if swap is None:
                self._revisit(replica, replica.adopt(record, me))
            else:
                writes.append((replica, record, swap))
        with self._asking():
            done = self._store.swap([swap for _, _, swap in writes]) if writes else []
        for (replica, record, _), won in zip(writes, done, strict=True):
            if won:
                self._revisit(replica, replica.adopt(record, me))
        return [replica for (replica, _, _), won in zip(writes, done, strict=True) if not won]

    def _revisit(self, replica: Replica, after: float | None) -> None:
        if after is not None:
            self._due.setdefault(weakref.ref(replica), time.monotonic() + after)

    @contextmanager
    def _asking(self) -> Iterator[None]:
        self._asked_at = time.monotonic()
        try:
            yield
        finally:
            self._asked_at = None

    def _fail(self, error: Exception, replicas: Sequence[Replica]) -> None:
        if not self._failing:
            self._failing = True
            log.warning(
                "The %s store cannot be used, so this worker's breakers go by its own calls: %s",
                self._location.kind,
                self._location.explain(error),
            )
        for replica in replicas:
            replica.stop_waiting()
        with suppress(Exception):
            self._store.close()
