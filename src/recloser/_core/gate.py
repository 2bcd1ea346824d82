"""Hands out permits and takes them back. The circuit decides; this holds its lock and its clock."""

import itertools
import math
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import cast

from .circuit import CLOSED, HALF_OPEN, OPEN, Circuit, Override, State
from .errors import BreakerError, BulkheadFullError, CircuitOpenError
from .events import Event, Kind, Listeners, describe, publish
from .link import Link
from .nesting import enclosures, innermost
from .permit import BATCH, Lane, Permit
from .retry import Budget
from .section import Section
from .settings import Settings
from .tally import STEP, Meter
from .trip import WINDOW_SLICES
from .verdicts import FAILURE, IGNORED, SUCCESS, Outcome

Clock = Callable[[], float]

_EVENT_OF: dict[State, Kind] = {CLOSED: "close", OPEN: "open", HALF_OPEN: "half_open"}

# The gate, by id, of the last failure in this thread or task, and that failure's number. By it a
# call that did not mark its context still learns that a call inside it has been counted.
_last_failure: ContextVar[tuple[int, int]] = ContextVar("recloser_failure", default=(0, 0))
_failure_numbers = itertools.count(1)
_gates: "weakref.WeakSet[Gate]" = weakref.WeakSet()


class Gate:
    """The inside of one breaker.

    A member of a family has a `head`, whose lock, meter and listeners it shares, and whose
    override it obeys.

    Attributes:
        express: The lane, if a decorator may use it without asking for a permit.
        running: The permits that take up room in the bulkhead.
        abandoned: Those of them whose caller has left, while their thread runs on.
        encloses: Whether calls must look for a guarded route around them.
    """

    __slots__ = (
        "__weakref__", "_announced", "_failures", "_lane", "_next_late", "_refused", "_refused_at",
        "_shut_until", "_watched", "abandoned", "audiences", "budget", "circuit", "clock",
        "durations", "encloses", "express", "head", "key", "link", "meter", "name", "running",
        "section", "settings", "skips_waits",
    )  # fmt: skip

    def __init__(
        self,
        name: str,
        settings: Settings,
        clock: Clock,
        head: "Gate | None" = None,
        key: str | None = None,
    ) -> None:
        self.name, self.key, self.head = name, key, head
        self.settings, self.clock = settings, clock
        self.section: Section = head.section if head else Section()
        self.meter: Meter = head.meter if head else Meter()
        self.audiences: tuple[Listeners, ...] = ({}, *head.audiences) if head else ({},)
        self.link: Link | None = None
        self.circuit = Circuit(since=clock())
        self.budget = Budget(clock())
        self.encloses = self.skips_waits = False
        self.express: Lane | None = None
        self.durations: list[float] = []
        self.running: set[Permit] = set()
        self.abandoned: set[Permit] = set()
        self._announced = CLOSED
        self._lane: Lane | None = None
        self._failures = self._refused = 0
        self._refused_at, self._shut_until = 0.0, -math.inf
        self._watched: dict[Permit, float] = {}
        self._next_late = math.inf
        _gates.add(self)

    # Admitting

    def admit(self, *, interruptible: bool = True) -> Permit:
        """Give a permit or raise. Without `interruptible`, `call_timeout` acts as `slow_call`."""
        if self._lane is None:
            if (now := self.clock()) < self._shut_until:
                raise self._refuse_at_once(now)
            self.join()
        permit = self._decide(interruptible)
        while permit.claim is not None:
            with self._claiming(permit):
                permit.claim.block()
            permit = self._confirm(permit, interruptible)
        return permit

    async def admit_async(self, *, interruptible: bool = True) -> Permit:
        """`admit`, but a wait for the store leaves the event loop free."""
        if self._lane is None:
            if (now := self.clock()) < self._shut_until:
                raise self._refuse_at_once(now)
            if self.link is not None and (joining := self.link.join()):
                await joining.sleep()
        permit = self._decide(interruptible)
        while permit.claim is not None:
            with self._claiming(permit):
                await permit.claim.sleep()
            permit = self._confirm(permit, interruptible)
        return permit

    def join(self) -> None:
        """Wait briefly for the store's first word, if there is one to come."""
        if self.link is not None and (joining := self.link.join()):
            joining.block()

    def _decide(self, interruptible: bool) -> Permit:
        settings, lane = self.settings, self._lane
        late = settings.slow_call or (None if interruptible else settings.call_timeout)
        outer = kin = None
        if innermost.get() is not None and (around := enclosures()):
            outer = around[0]
            kin = cast("Permit | None", next((each for each in around if each.gate is self), None))
        if lane is not None and not (late or kin or settings.max_concurrency):
            permit = Permit(self, lane.generation, self.clock())
        else:
            with self.changing() as now:
                permit = self._consult(now, kin)
                if late:
                    self._watched[permit] = now + late
                    self._next_late = min(self._next_late, now + late)
        permit.outer = outer
        return permit

    def _consult(self, now: float, kin: Permit | None) -> Permit:
        circuit, settings = self.ruling(), self.settings
        permit = Permit(self, self.circuit.generation, now)
        if kin and kin.outcome is None and kin.generation == permit.generation:
            permit.parent, permit.weighed = kin, kin.weighed
            return permit
        refusal: BreakerError | None = None
        if (wait := circuit.blocked_for(now, settings)) is not None:
            refusal = CircuitOpenError(self.name, wait, key=self.key)
        elif not kin and len(self.running) >= (settings.max_concurrency or math.inf):
            refusal = BulkheadFullError(self.name, key=self.key)
        if refusal is not None and not settings.shadow:
            raise self._reject(now, refusal)
        permit.weighed = refusal is None and circuit is self.circuit
        if refusal is not None:
            self.meter.counts(now).count("would_reject")
            return permit
        if circuit.is_running(HALF_OPEN):
            permit.lease = os.urandom(6).hex()
            circuit.lend(permit.lease, now, settings)
            permit.claim = self.link.claim(now, permit.lease) if self.link else None
        if not kin:
            self.running.add(permit)
        return permit

    @contextmanager
    def _claiming(self, permit: Permit) -> Iterator[None]:
        try:
            yield
        except BaseException:
            permit.settle(IGNORED)
            raise

    def _confirm(self, permit: Permit, interruptible: bool) -> Permit:
        """Keep a probe's permit, unless the store gave the slot to another worker."""
        with self.changing() as now:
            claim, permit.claim = permit.claim, None
            if not (claim and claim.answered) or permit.lease in self.circuit.leases:
                permit.started, permit.generation = now, self.circuit.generation
                return permit
            self._release(permit)
            if self.circuit.is_running(HALF_OPEN) and not self.settings.shadow:
                raise self._reject(now, CircuitOpenError(self.name, 0.0, key=self.key))
        return self._decide(interruptible)

    def revoke(self, permit: Permit, error: BreakerError) -> BreakerError:
        """Turn a call that cannot be started after all into a rejection."""
        with self.changing() as now:
            if permit.generation == self.circuit.generation:
                self._weigh(permit, IGNORED, now)
            self._release(permit)
            return self._reject(now, error)

    def _reject(self, now: float, error: BreakerError) -> BreakerError:
        self.meter.counts(now).count("rejected")
        self.tell("reject", error=error)
        for enclosure in enclosures():
            enclosure.saw_rejection = True
        return error

    def _refuse_at_once(self, now: float) -> BreakerError:
        """What `_reject` does, for an open circuit that nobody listens to, counted later."""
        with self.section.lock:
            self._refused += 1
            wait = (self.circuit.next_change or now) - now
        if innermost.get() is not None:
            for enclosure in enclosures():
                enclosure.saw_rejection = True
        return CircuitOpenError(self.name, wait)

    # Settling

    def settle(
        self,
        permit: Permit,
        outcome: Outcome,
        error: BaseException | None,
        *,
        timeout: bool = False,
    ) -> None:
        if outcome is SUCCESS and self._settle_on_lane(permit):
            return
        if self.section.put_off(lambda: self.settle(permit, outcome, error, timeout=timeout)):
            return
        told = describe(error) if outcome is FAILURE and error is not None else None
        with self.changing() as now:
            if permit.done:
                return
            gate, number = _last_failure.get()
            if permit.lane and gate == id(self) and number > permit.lane.failures:
                permit.outcome = FAILURE  # a call inside it failed, and was counted for both
            if timeout:
                self.tell("timeout", error=error, duration=now - permit.started)
            self._count(permit, outcome, now, error, told)
            self._release(permit)
            if outcome is FAILURE:
                _last_failure.set((id(self), self._failures))

    def _settle_on_lane(self, permit: Permit) -> bool:
        with self.section.lock:
            lane, now = self._lane, self.clock()
            if (
                lane is None
                or lane.generation != permit.generation
                or now >= lane.expires
                or len(self.durations) >= BATCH
                or permit.outcome
                or permit.lane
                or permit.parent
                or not permit.weighed
            ):
                return False
            lane.latest = now
            self.durations.append((permit.answered_at or now) - permit.started)
            permit.outcome = SUCCESS
            self._release(permit)
            return True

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
        counts = self.meter.counts(now)
        counts.count(outcome.value)
        duration = (permit.answered_at or now) - permit.started
        if outcome is not IGNORED:
            counts.time([duration])
            self.tell("failure" if outcome is FAILURE else "success", error, duration)
        if outcome is FAILURE:
            self._failures = next(_failure_numbers)
            counts.last_error = told or ("BadResult", "the result counts as a failure")
        if permit.weighed and permit.generation == self.circuit.generation:
            self._weigh(permit, outcome, now)

    def _weigh(self, permit: Permit, outcome: Outcome, now: float) -> None:
        circuit, settings, link = self.circuit, self.settings, self.link
        if permit.lease is not None:
            circuit.probed(permit.lease, outcome, now, settings, permit.hint)
            if link:
                link.probed(now, permit.lease, outcome, permit.hint)
        elif outcome is not IGNORED and circuit.is_running(CLOSED):
            if outcome is SUCCESS:
                circuit.succeeded(now, 1, settings)
            else:
                circuit.failed(now, settings)
            circuit.weigh(now, settings, permit.hint)
            if link and outcome is SUCCESS:
                link.succeeded(now, 1)
            elif link:
                link.failed(now, permit.hint)
        self._announce()

    def _release(self, permit: Permit) -> None:
        permit.done, permit.outer = True, None
        if self._watched:
            self._watched.pop(permit, None)
        if self.running and permit not in self.abandoned:
            self.running.discard(permit)

    def stop_clock(self, permit: Permit) -> None:
        if permit in self._watched:
            with self.changing():
                self._watched.pop(permit, None)
        permit.answered_at = self.clock()

    # Changing

    def force(self, state: State | None, reason: str | None, duration: float | None) -> None:
        """Put an override in force, or with no state lift it and close."""
        self.join()
        with self.changing() as now:
            until = None if duration is None else now + duration
            override = None if state is None else Override(state, until, reason)
            self.circuit.force(override, now)
            if self.link:
                self.link.forced(now, override)

    def ruling(self) -> Circuit:
        """The circuit that decides: its own, unless only its family has an override."""
        if self.head and self.head.circuit.override and not self.circuit.override:
            return self.head.circuit
        return self.circuit

    @contextmanager
    def changing(self) -> Iterator[float]:
        """Hold the lock, with everything brought up to the time given. Events go out after it."""
        with self.section:
            now = self.clock()
            if self.head:
                self.head._catch_up(now)
            self._catch_up(now)
            try:
                yield now
            finally:
                self._announce()
                self._lay_lane(now)

    def _catch_up(self, now: float) -> None:
        """Count what went by on the lane, and what time alone has brought about."""
        if durations := self.durations[:]:
            del self.durations[: len(durations)]
            at = self._lane.latest if self._lane else now
            if self._lane:
                self.circuit.succeeded(at, len(durations), self.settings)
                if self.link:
                    self.link.succeeded(at, len(durations))
            counts = self.meter.counts(at)
            counts.count("success", len(durations))
            counts.time(durations)
        if self._refused:
            self.meter.counts(self._refused_at).count("rejected", self._refused)
            self._refused = 0
        if now >= self._next_late:
            late = [(due, permit) for permit, due in self._watched.items() if due <= now]
            for due, permit in sorted(late, key=lambda pair: pair[0]):
                del self._watched[permit]
                self._count(permit, FAILURE, due, None, ("SlowCall", "a call ran late"))
            self._next_late = min(self._watched.values(), default=math.inf)
        self.circuit.advance(now)
        self._announce()

    def _lay_lane(self, now: float) -> None:
        """Work out until when calls can be admitted or refused with no new decision."""
        circuit, settings, lane = self.circuit, self.settings, self._lane
        steady = self.head is None and (self.link is None or self.link.joined)
        until = min((now // STEP + 1) * STEP, self._next_late)
        self._refused_at, self._shut_until = now, -math.inf
        if steady and circuit.is_running(OPEN) and not (settings.shadow or self.hears("reject")):
            self._shut_until = min(until, circuit.probe_at)
        clear = steady and circuit.is_running(CLOSED) and not self.hears("success")
        clear = clear and not circuit.evidence.is_on_brink(settings)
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

    @property
    def has_uncounted(self) -> bool:
        return bool(self.durations or self._refused)

    @property
    def has_late_call(self) -> bool:
        return bool(self._watched) and self.clock() >= self._next_late

    def refresh(self) -> None:
        """Bring the counts up to date, and take account of new listeners or routes."""
        with self.changing():
            pass

    # Telling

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
            self.section.afterwards(lambda: publish(event, listeners))

    def fell_back(self, error: BaseException) -> None:
        if self.hears("fallback"):
            with self.section:
                self.tell("fallback", error)

    def _announce(self) -> None:
        circuit = self.circuit
        if circuit.shown is not self._announced:
            self._announced = circuit.shown
            cause = circuit.changes[-1].cause if circuit.changes else "the other workers are"
            if circuit.override and circuit.override.reason:
                cause += f", because {circuit.override.reason!r}"
            self.tell(_EVENT_OF[circuit.shown], cause=cause)

    def renew(self) -> None:
        """Forget every call and override, without an event."""
        with self.changing() as now:
            self.circuit = Circuit(since=now, generation=self.circuit.generation + 1)
            self.budget, self._announced = Budget(now), CLOSED
            self.meter.renew()
            self.running, self.abandoned, self._watched = set(), set(), {}

    def after_fork(self) -> None:
        """The threads that held the lock and the permits are not in the child."""
        self.section.renew()
        self.running, self.abandoned, self._watched = set(), set(), {}


def _after_fork() -> None:
    for gate in _gates:
        gate.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
