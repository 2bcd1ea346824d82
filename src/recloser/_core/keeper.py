"""Keeps a circuit true to its clock, under a lock, and tells what changes."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

from .events import Event, Kind, Listeners, publish
from .lock import Lock
from .outcomes import FAILURE, IGNORED, SUCCESS, Outcome
from .permit import Lane, Permit
from .replication import Replication
from .rules.circuit import CLOSED, HALF_OPEN, OPEN, Circuit, Override, State
from .rules.trip import WINDOW_SLICES
from .settings import Settings
from .stats import STEP, Recorder

Clock = Callable[[], float]

_EVENT_OF: dict[State, Kind] = {CLOSED: "close", OPEN: "open", HALF_OPEN: "half_open"}
_failure_numbers = itertools.count(1)


class Keeper:
    """The half of a gate that counts outcomes and follows the time.

    A member of a family has a `head`, whose lock, recorder and listeners it shares, and whose
    override it obeys.

    Attributes:
        express: The lane, if a decorator may use it without asking for a permit.
        encloses: Whether calls must look for a guarded route around them.
        durations: Of the successes on the lane that are yet to be counted.
    """

    __slots__ = (
        "__weakref__",
        "_announced",
        "_failures",
        "_lane",
        "_next_late",
        "_refusals",
        "_refusals_at",
        "_refusals_counted",
        "_shut_until",
        "_watched",
        "audiences",
        "circuit",
        "clock",
        "durations",
        "encloses",
        "express",
        "head",
        "key",
        "lock",
        "name",
        "recorder",
        "replica",
        "settings",
    )  # fmt: skip

    def __init__(
        self, name: str, settings: Settings, clock: Clock, head: Self | None, key: str | None
    ) -> None:
        self.name, self.key = name, key
        self.head: Self | None = head
        self.settings, self.clock = settings, clock
        self.lock: Lock = head.lock if head else Lock()
        self.recorder: Recorder = head.recorder if head else Recorder()
        self.audiences: tuple[Listeners, ...] = ({}, *head.audiences) if head else ({},)
        self.replica: Replication | None = None
        self.circuit = Circuit(since=clock())
        self._announced = CLOSED
        # The number of its last failure, in one series for all gates, since ids are reused.
        self._failures = next(_failure_numbers)

        self.encloses = False
        self.express: Lane | None = None
        self._lane: Lane | None = None
        self.durations: list[float] = []

        # Until `_shut_until`, a call is refused with no lock and only ticks this atomic counter.
        self._shut_until = -math.inf
        self._refusals = itertools.count()
        self._refusals_counted, self._refusals_at = 0, 0.0

        self._watched: dict[Permit, float] = {}  # when each call becomes late
        self._next_late = math.inf

    @contextmanager
    def changing(self) -> Iterator[float]:
        """Hold the lock, with everything brought up to the time given. Events go out after it."""
        with self.lock:
            now = self.clock()
            if self.head:
                self.head._catch_up(now)
            self._catch_up(now)
            try:
                yield now
            finally:
                self._announce()
                self._lay_shortcuts(now)

    def refresh(self) -> None:
        """Bring the counts up to date, and take account of new listeners or routes."""
        with self.changing():
            pass

    def ruling(self) -> Circuit:
        """The circuit that decides: its own, unless only its family has an override."""
        if self.head and self.head.circuit.override and not self.circuit.override:
            return self.head.circuit
        return self.circuit

    def join(self) -> None:
        """Wait briefly for the store's first word, if there is one to come."""
        if (replica := self.replica) is not None and (joining := replica.join()):
            joining.block()

    def force(self, state: State | None, reason: str | None, duration: float | None) -> None:
        """Put an override in force, or with no state lift it and close."""
        self.join()
        with self.changing() as now:
            until = None if duration is None else now + duration
            override = None if state is None else Override(state, until, reason)
            self.circuit.force(override, now)
            if self.replica:
                self.replica.forced(now, override)

    @property
    def has_uncounted(self) -> bool:
        """Whether a refresh might find calls that took a shortcut."""
        return bool(self.durations) or self._shut_until > -math.inf

    @property
    def has_late_call(self) -> bool:
        return bool(self._watched) and self.clock() >= self._next_late

    def _count(
        self,
        permit: Permit,
        outcome: Outcome,
        now: float,
        error: BaseException | None,
        told: tuple[str, str] | None,
    ) -> None:
        """Count a call's outcome, unless it has one, and let the circuit weigh it."""
        if permit.outcome is not None:
            return
        permit.outcome = outcome
        if (parent := permit.parent) and parent.outcome in (None, FAILURE):
            if outcome is FAILURE:
                parent.hint = permit.hint
                self._count(parent, outcome, now, error, told)
            return
        counts = self.recorder.counts(now)
        counts.count(outcome.value)
        duration = permit.duration(now)
        if outcome is not IGNORED:
            # A timeout is raised just past its limit, which would put it in the next bucket up.
            limit = permit.settings.call_timeout if outcome is FAILURE else None
            counts.time([min(duration, limit or duration)])
            self.tell("failure" if outcome is FAILURE else "success", error, duration)
        if outcome is FAILURE:
            self._failures = next(_failure_numbers)
            counts.last_error = told or ("BadResult", "the result counts as a failure")
        if permit.weighed and permit.generation == self.circuit.generation:
            self._weigh(permit, outcome, now)

    def _weigh(self, permit: Permit, outcome: Outcome, now: float) -> None:
        circuit, settings, replica = self.circuit, self.settings, self.replica
        if permit.lease is not None:
            circuit.probed(permit.lease, outcome, now, settings, permit.hint)
            if replica:
                replica.probed(now, permit.lease, outcome, permit.hint)
        elif outcome is not IGNORED and circuit.is_running(CLOSED):
            if outcome is SUCCESS:
                circuit.succeeded(now, 1, settings)
            else:
                circuit.failed(now, settings)
            circuit.weigh(now, settings, permit.hint)
            if replica and outcome is SUCCESS:
                replica.succeeded(now, 1)
            elif replica:
                replica.failed(now, permit.hint)
        self._announce()

    def _catch_up(self, now: float) -> None:
        """Count the calls that took a shortcut, and what time alone has brought about."""
        if durations := self.durations[:]:
            del self.durations[: len(durations)]
            at = self._lane.latest if self._lane else now
            if self._lane:
                self.circuit.succeeded(at, len(durations), self.settings)
                if self.replica:
                    self.replica.succeeded(at, len(durations))
            counts = self.recorder.counts(at)
            counts.count("success", len(durations))
            counts.time(durations)
        ticks = next(self._refusals)  # the only way to read it, which ticks it too
        if refused := ticks - self._refusals_counted:
            self.recorder.counts(self._refusals_at).count("rejected", refused)
        self._refusals_counted = ticks + 1
        if now >= self._next_late:
            late = [(due, permit) for permit, due in self._watched.items() if due <= now]
            for due, permit in sorted(late, key=lambda pair: pair[0]):
                del self._watched[permit]
                self._count(permit, FAILURE, due, None, ("SlowCall", "a call ran late"))
            self._next_late = min(self._watched.values(), default=math.inf)
        self.circuit.advance(now)
        self._announce()

    def _lay_shortcuts(self, now: float) -> None:
        """Work out until when calls can be admitted or refused with no new decision."""
        circuit, settings, lane = self.circuit, self.settings, self._lane
        steady = self.head is None and (self.replica is None or self.replica.joined)
        until = min((now // STEP + 1) * STEP, self._next_late)
        self._refusals_at, self._shut_until = now, -math.inf
        if steady and circuit.is_running(OPEN) and not (settings.shadow or self.hears("reject")):
            self._shut_until = min(until, circuit.probe_at)
        clear = steady and circuit.is_running(CLOSED) and not self.hears("success")
        clear = clear and not circuit.evidence.is_on_brink(settings)
        clear = clear and (self.replica is None or self.replica.is_busy)
        if lane and not (
            clear and lane.generation == circuit.generation and lane.failures == self._failures
        ):
            lane.expires, lane = -math.inf, None
        if clear:
            if settings.failure_rate is not None:
                until = min(until, now + settings.window / WINDOW_SLICES)
            lane = lane or Lane(self, circuit.generation, self._failures, now)
            lane.expires = until
        self._lane = lane
        self.express = lane if settings.plain and not self.encloses else None

    def hears(self, kind: Kind) -> bool:
        return any(kind in audience for audience in self.audiences)

    def tell(
        self,
        kind: Kind,
        error: BaseException | None = None,
        duration: float | None = None,
        cause: str | None = None,
    ) -> None:
        """Queue an event for when the lock is let go."""
        listeners = [each for audience in self.audiences for each in audience.get(kind, ())]
        if listeners or cause:
            event = Event(kind, self.name, self.key, cause, error, duration)
            self.lock.afterwards(lambda: publish(event, listeners))

    def fell_back(self, error: BaseException) -> None:
        if self.hears("fallback"):
            with self.lock:
                self.tell("fallback", error)

    def _announce(self) -> None:
        circuit = self.circuit
        if circuit.shown is not self._announced:
            self._announced = circuit.shown
            cause = circuit.changes[-1].cause if circuit.changes else "so are the other workers"
            if circuit.override and circuit.override.reason:
                cause += f", because {circuit.override.reason!r}"
            self.tell(_EVENT_OF[circuit.shown], cause=cause)
