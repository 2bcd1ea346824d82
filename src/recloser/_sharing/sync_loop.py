"""The background thread that carries one process's news to the store and back."""

import itertools
import math
import os
import random
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Protocol

from .._breaker import Clock, StoreWait
from .._breaker.events import delegate
from .._breaker.reporting.usage import Usage
from .._runtime.log import log, tracebacks
from .._runtime.wakeup import Wakeup
from . import presence
from .channel import Channel
from .listener_thread import ListenerThread
from .merge import Sender
from .replica import Replica
from .stores.location import Location
from .stores.protocol import HEARTBEAT, Store

POLL = 0.1  # The store is polled for announcements this often, in seconds.
LEAST_PAUSE = 0.002  # The thread rests for at least this many seconds between exchanges.
RETRY = 0.25  # A store that is failing is tried this often, in seconds.
# The store is unhealthy once an answer takes this many seconds longer than a round trip.
STALL = 0.25
CALL_WAIT = 0.08  # A call waits this many seconds for the store, on top of the round trips.
RECORDS_AT_ONCE = 50
MOST_TRIES = 6

# Routine counts go out once a round. A round lasts longer as the fleet grows, so that all
# the workers together stay within these numbers of writes a second.
ROUND = 0.7
WRITES = 1500
WRITES_PER_RECORD = 60

AnyChannel = Channel[Any]


class ReplicaSource(Protocol):
    """The replicas that a sync loop serves."""

    def replicas(self) -> list[Replica]: ...

    def named_by(self, news: Sequence[str], store: Store) -> list[AnyChannel]: ...

    def worker_report(self) -> presence.WorkerReport: ...

    @property
    def usage(self) -> Callable[[], dict[str, Usage]]: ...


class SyncLoop:
    """One process's connection to a store, and the only thread that uses it.

    Attributes:
        workers: How many share the store, this one included.
    """

    _store: Store

    def __init__(self, location: Location, namespace: str, host: str, clock: Clock) -> None:
        self._location, self._namespace, self._clock = location, namespace, clock
        self.has_fleet = location.scope == "fleet"
        self._id, self._host = os.urandom(6).hex(), host if self.has_fleet else ""
        self.workers, self.presence = 1, presence.Presence((), self._id, self._host)
        self._batch_numbers = itertools.count(1)
        self._cursor = 0
        self._clock_offset = math.inf
        self._round_trips: deque[float] = deque(maxlen=10)
        self._polled = self._round_ends = self._report_sent_at = self._started_at = -math.inf
        self._failing = self._stopping = self._must_reread = False
        self._sent_report: presence.WorkerReport | None = None  # The store has this one.
        self._sent_usage: dict[str, Usage] = {}
        self._asked_at: float | None = None
        self._wake = Wakeup()
        self._due: dict[weakref.ref[AnyChannel], float] = {}
        self._routine: list[weakref.ref[AnyChannel]] = []
        self._sync_waits: list[tuple[StoreWait, list[Replica]]] = []
        self._thread: threading.Thread | None = None

    @property
    def healthy(self) -> bool:
        return self._thread is not None and not self._failing and self._lateness < STALL

    @property
    def is_cut_off(self) -> bool:
        return not self.healthy or self._lateness > CALL_WAIT / 2

    def wait_timeout(self, round_trips: int) -> float:
        """How long a call may wait for an exchange, less what the store has already taken."""
        if not self.healthy:
            return 0.0
        return CALL_WAIT + round_trips * self._round_trip - self._lateness

    @property
    def _round_trip(self) -> float:
        return min(self._round_trips, default=0.0)

    @property
    def _lateness(self) -> float:
        """By how much the store is overdue with an answer."""
        if (asked_at := self._asked_at) is None:
            return 0.0
        return max(0.0, time.monotonic() - asked_at - self._round_trip)

    def start(self, source: ReplicaSource) -> None:
        """Start the thread, unless it runs or has just failed to."""
        if self._thread is not None or time.monotonic() < self._started_at + RETRY:
            return
        self._started_at = time.monotonic()
        self._wake = Wakeup()  # A lock made before gevent's patching would block every greenlet.
        # The thread must not keep alive a registry that its program has dropped.
        thread = threading.Thread(
            target=self._run, args=(weakref.ref(source),), name="recloser-sharing", daemon=True
        )
        try:
            self._store = self._location.open(self._namespace, self._host)
            thread.start()
            self._thread = thread
        except Exception as error:  # For example, Python may have been built without SQLite.
            self._fail(error)

    def send_soon(self, channel: AnyChannel) -> None:
        if not self._failing:
            self._due[weakref.ref(channel)] = 0.0
            self._wake.set()

    def reread_announcements(self) -> None:
        """Read all announcements again, for a family that was registered after they were made."""
        self._must_reread = True

    def sync(self, timeout: float, replicas: list[Replica]) -> StoreWait | None:
        """Ask for these replicas' news to be sent, and their records to be read."""
        if not self.healthy:
            return None
        wait = StoreWait(timeout + 4 * self._round_trip)
        self._sync_waits.append((wait, replicas))
        self._wake.set()
        return wait

    def stop(self, timeout: float) -> None:
        """Send what is left and leave, if the store answers in time."""
        self._stopping = True
        self._wake.set()
        if self._thread is not None:
            self._thread.join(timeout)

    def _run(self, find_source: Callable[[], ReplicaSource | None]) -> None:
        listener_thread, pid = ListenerThread(), os.getpid()
        delegate.set(listener_thread.add)
        while (source := find_source()) is not None:
            if os.getpid() != pid:
                return  # Under gevent this is a greenlet, which survives in a forked child.
            listener_thread.resume()
            is_last = self._stopping
            self._wake.take()
            self._run_once(source, is_last=is_last)
            del source
            if is_last:
                break
            self._pause()
        with suppress(Exception):
            if not self._failing:
                self._store.leave(self._id)
        with suppress(Exception):
            self._store.close()

    def _pause(self) -> None:
        time.sleep(LEAST_PAUSE)
        if self._failing:
            self._wake.take(RETRY)
        elif not self._routine:
            until = min(self._polled + POLL, self._round_ends, *self._due.copy().values())
            self._wake.take(until - time.monotonic())

    def _run_once(self, source: ReplicaSource, *, is_last: bool) -> None:
        """Do what is urgent, and a little of the rest, so that a long round holds up no news."""
        now = time.monotonic()
        waits = [self._sync_waits.pop() for _ in range(len(self._sync_waits))]
        try:
            if waits or self._failing or now >= self._polled + POLL:
                self._poll(source)
            if now >= self._round_ends and not self._routine:
                self._begin_round(source)
            # With many workers, small batches make it less likely that another writes between our
            # read and our write.
            size = min(RECORDS_AT_ONCE, max(4, 4 * RECORDS_AT_ONCE // self.workers))
            due = self._take_due(now, size)
            syncs_everything = is_last or self._failing
            requested = {replica for _wait, replicas in waits for replica in replicas}
            for replica in source.replicas() if syncs_everything else requested:
                due += replica.make_due(to_read=True, to_restore=self._failing)
            due = list(dict.fromkeys(due))
            for start in range(0, len(due), size):
                self._exchange(due[start : start + size], retry_all=syncs_everything or bool(waits))
            if waits:
                with self._waiting_for_store():
                    notes = self._store.notes()
                self.presence = presence.Presence(notes, self._id, self._host)
            if self._failing:
                self._failing = False
                log.warning("The %s store is back, and breakers share again", self._location.kind)
        except Exception as error:
            self._fail(error)
            for replica in source.replicas():
                replica.fall_back_to_local()
            with suppress(Exception):
                self._store.close()
        finally:
            for wait, _ in waits:
                wait.answer()

    def _take_due(self, now: float, most: int) -> list[AnyChannel]:
        """Take all the urgent channels, and up to `most` of those left in this round."""
        urgent = [ref for ref, at in self._due.copy().items() if at <= now]
        for ref in urgent:
            del self._due[ref]
        routine = self._routine[:most]
        del self._routine[:most]
        return [channel for ref in urgent + routine if (channel := ref()) is not None]

    def _poll(self, source: ReplicaSource) -> None:
        report, usage = source.worker_report(), source.usage()
        note = None
        age = time.monotonic() - self._report_sent_at
        has_new_usage = usage != self._sent_usage and age > HEARTBEAT
        if self._failing or has_new_usage or presence.is_news(report, self._sent_report, age):
            note = presence.encode(self._id, self._host, report, usage)
            self._sent_report, self._sent_usage = report, usage
            self._report_sent_at = time.monotonic()
        self._polled, asked = time.monotonic(), self._clock()
        cursor = 0 if self._failing or self._must_reread else self._cursor
        self._must_reread = False
        with self._waiting_for_store():
            poll = self._store.poll(self._id, cursor, note)
            answered = self._clock()
        self._round_trips.append(time.monotonic() - self._polled)
        # The store's clock was read between `asked` and `answered`. Move only as far as that
        # proves necessary, so that the estimate closes in and deadlines do not wobble.
        self._clock_offset = min(max(self._clock_offset, poll.now - answered), poll.now - asked)
        self._cursor, self.workers = poll.cursor, poll.workers
        with self._waiting_for_store():
            channels = source.named_by(poll.news, self._store)
        if not poll.remembered:
            # A store that has lost its data may number announcements from the start again.
            self._must_reread |= cursor > 0
            self._sent_report = report if note else None
        for replica in source.replicas():
            replica.refresh_if_needed()
            if not poll.remembered:
                channels += replica.make_due(to_read=True, to_restore=True)
        for channel in channels:
            self._due[weakref.ref(channel)] = 0.0

    def _begin_round(self, source: ReplicaSource) -> None:
        self._routine = [weakref.ref(x) for each in source.replicas() for x in each.begin_round()]
        random.shuffle(self._routine)
        crowd = self.workers * max(len(self._routine) / WRITES, 1 / WRITES_PER_RECORD)
        # Workers that start together must not stay in step.
        length = max(ROUND * random.uniform(0.9, 1.1), crowd * random.uniform(0.5, 1.5))
        self._round_ends = time.monotonic() + length

    def _exchange(self, channels: list[AnyChannel], *, retry_all: bool) -> None:
        for _ in range(MOST_TRIES):
            began = time.monotonic()
            lost = self._exchange_once(channels)
            took = time.monotonic() - began
            channels = [each for each in lost if retry_all or each.is_awaited]
            # The longer a try takes and the more workers there are, the likelier the next is to
            # lose its race too. Retrying at once would add to the contention.
            later = random.uniform(0, min(took * self.workers, ROUND * self.workers / 10))
            for channel in lost:
                self._due.setdefault(weakref.ref(channel), time.monotonic() + later)
            if not channels:
                return
            time.sleep(random.uniform(0, LEAST_PAUSE))

    def _exchange_once(self, channels: list[AnyChannel]) -> list[AnyChannel]:
        """Read, merge and write each record. Return the channels that lost a race to write."""
        sender = Sender(self._id, self._host, self._clock_offset)
        keys = list({key for each in channels for key in each.pack(next(self._batch_numbers))})
        with self._waiting_for_store():
            stored = dict(zip(keys, self._store.read(keys), strict=True))
        swaps = {}
        for channel in channels:
            if swap := channel.merge(stored, sender):
                swaps[channel] = swap
            else:
                self._arrived(channel)
        with self._waiting_for_store():
            done = self._store.swap([*swaps.values()]) if swaps else []
        for channel in itertools.compress(swaps, done):
            self._arrived(channel)
        return [channel for channel, won in zip(swaps, done, strict=True) if not won]

    def _arrived(self, channel: AnyChannel) -> None:
        if channel.arrived(self._clock_offset):
            self._due[weakref.ref(channel)] = 0.0

    @contextmanager
    def _waiting_for_store(self) -> Iterator[None]:
        self._asked_at = time.monotonic()
        try:
            yield
        finally:
            self._asked_at = None

    def _fail(self, error: Exception) -> None:
        if not self._failing:
            self._failing = True
            log.warning(
                "The %s store cannot be used, so this worker's breakers go by its own calls: %s",
                self._location.kind,
                self._location.explain(error),
            )
            # Log no traceback, because it would show the error's text with the password in it.
            tracebacks.warning(
                "The %s store raised %s", self._location.kind, self._location.quote(error)
            )
