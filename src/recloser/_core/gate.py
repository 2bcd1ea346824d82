"""Admits calls and settles them: the one place where a breaker decides anything."""

import math
import os
import time
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Self, TypeVar, cast

from .errors import BreakerError, BulkheadFullError, CircuitOpenError
from .events import Audience, Event, describe, publish
from .in_flight import InFlight
from .limit import Limit
from .lock import Lock
from .nesting import enclosures, innermost, serving_request
from .outcomes import FAILURE, IGNORED, SUCCESS, Outcome
from .permit import Clock, Permit, Terms
from .pool import PooledCall
from .replication import Replication
from .rules.backoff import Budget
from .rules.circuit import (
    CLOSED,
    HALF_OPEN,
    OPEN,
    WRITTEN_OFF_AFTER,
    Circuit,
    Override,
    Sample,
    State,
)
from .rules.crowding import GO, REFUSE, WAIT
from .rules.ramp import TRICKLE, Pacer
from .settings import Settings
from .stats import STEP, Recorder
from .uncounted import MOST_DURATIONS, QUICK, Uncounted

T = TypeVar("T")

OVERRUN = 0.1  # seconds past its deadline within which a timeout is expected to be settled

_gates: "weakref.WeakSet[Gate]" = weakref.WeakSet()
_allocate = CircuitOpenError.__new__


class Gate:
    """The inside of one breaker.

    Every decision is made in `update`, under the lock. Each leaves `terms` that say for how long
    its answer will hold. Until then a call is admitted, refused or counted a success with no lock,
    and the next `update` begins by taking those in.

    Attributes:
        head: For a key of a family, the family's gate. The key shares its lock, stats and
            listeners, and obeys its override.
        members: For a family's gate, gives those of its keys.
    """

    __slots__ = (
        "__weakref__", "_updated", "audience", "budget",
        "circuit", "clock", "head", "in_flight", "key", "limit", "lock", "members", "name", "pacer",
        "recorder", "replica", "settings", "skips_waits", "terms", "uncounted",
    )  # fmt: skip

    def __init__(
        self,
        name: str,
        settings: Settings,
        clock: Clock,
        head: Self | None = None,
        key: str | None = None,
    ) -> None:
        self.name, self.key, self.settings, self.clock = name, key, settings, clock
        self.head: Self | None = head
        self.members: Callable[[], Iterable[Gate]] = tuple
        self.lock: Lock = head.lock if head else Lock()
        self.recorder: Recorder = head.recorder if head else Recorder()
        self.audience: Audience = Audience(self.lock, head.audience if head else None)
        self.replica: Replication | None = None
        self._updated = now = clock()
        self.circuit, self.budget, self.in_flight = Circuit(since=now), Budget(now), InFlight()
        self.limit, self.pacer = Limit(name, key, self.in_flight), Pacer()
        self.terms = Terms(self, settings, 0)
        self.uncounted = Uncounted()
        self.skips_waits = False
        _gates.add(self)

    # Admitting

    def admit(
        self, interruptible: bool = True, waits: bool = True, refusable: bool = True
    ) -> Permit:
        """Give a permit or raise.

        Args:
            interruptible: Without it, `call_timeout` acts as `slow_call`.
            waits: Whether the call blocks its thread, and so may be made to wait here.
            refusable: Without it, the call is counted but never refused or made to wait.
        """
        terms, clock, outer = self.terms, self.clock, innermost.get()
        now = clock()
        if now < terms.refuses_until and refusable:
            raise self.still_open(now)
        if outer is not None and outer.done:
            outer = outer.outer
        permit, is_routine = Permit(), now < terms.until
        permit.terms, permit.started, permit.outer = terms, now, outer
        permit.done = permit.retries = False
        settings = terms.settings
        if not interruptible and settings.call_timeout:
            permit.late_after = settings.call_timeout
        if not refusable:
            permit.refusable = False
        try:
            if outer is not None:
                is_routine = self._place(permit, waits, is_routine)
            if is_routine and settings.places is None:
                self.in_flight.seated.add(permit)
                return permit
            if is_routine and self.in_flight.seat(permit, settings.places):
                return permit
            self._ask(permit)
            while waits and permit.wait:
                permit.wait.block()
                self._ask(permit)
            return permit
        except BaseException:
            permit.done = True
            self._give_up(permit)
            raise

    def _place(self, permit: Permit, blocks: bool, is_routine: bool) -> bool:
        """Find a call's parent, or else its thread in a pool. Says whether it is still routine."""
        if permit.outer is not None and permit.outer.in_call:
            around = enclosures()
            permit.outer = around[0] if around else None
            for each in around:
                if isinstance(call := each.call, Permit) and call.terms.gate is self:
                    permit.parent = call
                    return False
        request = self.settings.max_concurrency is None and serving_request(permit)
        if not (request and (thread := request.pool_thread(blocks))):
            return is_routine
        limit = self.limit
        pooled = permit.pooled = PooledCall(thread, limit.dependency, limit.latency, permit.started)
        return is_routine and pooled.sit(permit.started)

    async def admit_async(self, interruptible: bool = True) -> Permit:
        """`admit`, but a wait leaves the event loop free."""
        permit = self.admit(interruptible, False)
        try:
            while permit.wait:
                await permit.wait.sleep()
                self._ask(permit)
            return permit
        except BaseException:
            permit.done = True
            self._give_up(permit)
            raise

    def still_open(self, now: float) -> CircuitOpenError:
        """A refusal under the terms. In an outage every call gets one, so it skips `__init__`."""
        next(self.uncounted.refusals)
        if (outer := innermost.get()) is not None and (outer.outer or not outer.done):
            _mark_rejection()
        error = _allocate(CircuitOpenError, name := self.name)
        error.__dict__ = {"name": name, "key": self.key, "retry_after": self.circuit.probe_at - now}
        return error

    def _ask(self, permit: Permit) -> None:
        may_join = permit.wait is None and permit.refusable
        if may_join and self.replica and (joining := self.replica.join()):
            permit.wait = joining
        else:
            self.update(self._decide, permit)

    def _decide(self, now: float, permit: Permit) -> None:
        """Admit a call, refuse it, or give it something to wait for first."""
        circuit, settings, kin = self.ruling(), self.settings, permit.parent
        waited, permit.wait = permit.wait, None
        permit.terms, permit.started = self._current_terms(), now
        if permit.lease is not None:  # it asked the store for a probe's slot
            if not (waited and waited.answered) or permit.lease in self.circuit.leases:
                return permit.set_apart()
            permit.lease = None
            self.in_flight.remove(permit)
            if circuit.is_running(HALF_OPEN) and not settings.shadow:
                raise self._reject(now, CircuitOpenError(self.name, 0.0, key=self.key))
        if kin and kin.outcome is None and kin.terms.generation == self.circuit.generation:
            permit.weighed = kin.weighed
            permit.inside_retry = kin.settings.retry is not None and kin.retries
            self.in_flight.unseated.add(permit)
            return permit.set_apart()
        permit.parent = None
        if kin and kin.outcome is FAILURE:
            permit.failed_parent = kin
        if permit.refusable and circuit.lapse(now, settings):
            permit.terms = self._current_terms()
            if self.replica:
                self.replica.claim(now, "", 0.0)
        if permit.refusable and (refusal := self._refusal(now, permit, is_nested=bool(kin))):
            if not settings.shadow:
                raise self._reject(now, refusal())
            self.recorder.counts(now).count("would_reject")
            permit.weighed = False
        elif permit.wait:
            return
        elif not permit.refusable:
            permit.weighed = circuit.shown is CLOSED
        if permit not in self.in_flight.seated:
            self.in_flight.unseated.add(permit)
        if permit.pooled:
            permit.pooled.sit(now)
        permit.weighed = permit.weighed and circuit is self.circuit
        if permit.weighed and circuit.is_running(HALF_OPEN):
            self._lend(now, permit)
        if permit in self.in_flight.unseated or not permit.weighed:
            permit.set_apart()

    def _refusal(
        self, now: float, permit: Permit, *, is_nested: bool
    ) -> Callable[[], BreakerError] | None:
        """Give a call its place or a wait for one, or else say how to make its error.

        The error itself, in a local of a frame that raises it, would be a reference cycle.
        """
        circuit, settings = self.ruling(), self.settings
        if (wait := circuit.blocked_for(now, settings)) is not None:
            return partial(CircuitOpenError, self.name, wait, key=self.key)
        if is_nested:
            return None
        is_new = not (permit.pooled and permit.pooled.has_waited)
        if is_new and (share := circuit.share(now)) < 1 and not self.pacer.lets_through(now, share):
            return partial(CircuitOpenError, self.name, 1 / TRICKLE, key=self.key)
        verdict = GO
        if settings.max_concurrency is None:
            verdict = self.limit.ask(now, permit, is_routine=circuit.is_running(CLOSED))
        if verdict is WAIT and not settings.shadow:
            permit.wait = permit.pooled
        elif verdict is REFUSE or not self.in_flight.seat_firmly(permit, settings.places):
            return partial(BulkheadFullError, self.name, key=self.key)
        return None

    def _lend(self, now: float, permit: Permit) -> None:
        term = self.circuit.lease_term(now, self.settings)
        if self.settings.call_timeout and self.clock is time.monotonic:
            term += OVERRUN  # or another probe slips in while this one's timeout is being raised
        permit.lease = os.urandom(6).hex()
        if not (self.settings.call_timeout or self.settings.slow_call):  # half-open has to end
            permit.late_after = max(term, WRITTEN_OFF_AFTER, self.limit.far)
            self.in_flight.next_late = -math.inf
        self.circuit.lend(permit.lease, now, term)
        permit.wait = self.replica.claim(now, permit.lease, term) if self.replica else None

    def _reject(self, now: float, error: BreakerError) -> BreakerError:
        self.recorder.counts(now).count("rejected")
        self.audience.tell("reject", self.name, self.key, error)
        _mark_rejection()
        return error

    def _give_up(self, permit: Permit) -> None:
        """Undo an admission that was cut short."""
        self.in_flight.remove(permit)
        if permit.pooled:
            permit.pooled.withdraw()
        if permit.lease is not None:
            permit.weighed = False
            self.update(self._weigh, permit, IGNORED)

    def revoke(self, permit: Permit) -> BreakerError:
        """Turn a call that cannot be started after all into a rejection."""
        permit.done = True
        self._give_up(permit)
        return self.update(self._reject, BulkheadFullError(self.name, key=self.key))

    # Settling

    def settle(self, permit: Permit, outcome: Outcome, error: BaseException | None) -> None:
        if permit.done:
            return
        permit.done, permit.holder = True, None
        terms, clock = permit.terms, self.clock
        if permit.pooled is not None:
            permit.free_thread(answered=outcome is SUCCESS)
        now = clock()
        duration = now - permit.started
        if outcome is SUCCESS and now < terms.until and duration <= terms.late_after:
            self.in_flight.seated.discard(permit)
            uncounted = self.uncounted
            if duration <= QUICK:
                uncounted.quick += 1
                uncounted.seconds += duration
            else:
                uncounted.durations.append(duration := permit.duration(now))
            uncounted.latest = now
            if terms.listeners:
                publish(
                    Event("success", self.name, self.key, None, None, duration), terms.listeners
                )
            if len(uncounted.durations) >= MOST_DURATIONS:
                self.lock.afterwards(self.refresh)
            return
        told = describe(error) if outcome is FAILURE and error is not None else None
        self.lock.afterwards(partial(self.update, self._settle, permit, outcome, error, told))

    def _settle(
        self,
        now: float,
        permit: Permit,
        outcome: Outcome,
        error: BaseException | None,
        told: tuple[str, str] | None,
    ) -> None:
        self.in_flight.remove(permit)
        if (due := permit.due) <= now:
            self._count_late(due, permit)
        if permit.expired:
            self.audience.tell("timeout", self.name, self.key, error, now - permit.started)
        if outcome is IGNORED and not permit.outcome and self.limit.shows_hang(now, permit, error):
            outcome, told = FAILURE, ("GivenUp", "its caller gave up, and nothing had answered")
            permit.timeout_like = True
        self.limit.ended(now, permit, outcome)
        if outcome is SUCCESS and not permit.was_late:
            self._release_successes(now, permit)
        self._count(now, permit, outcome, error, told)
        permit.parent = permit.failed_parent = None

    def heard(self, now: float) -> None:
        self.limit.heard_at = now

    def _count_late(self, due: float, permit: Permit) -> None:
        permit.was_late = True
        self._count(due, permit, FAILURE, None, ("SlowCall", "a call ran late"))

    def _count(
        self,
        now: float,
        permit: Permit,
        outcome: Outcome,
        error: BaseException | None,
        told: tuple[str, str] | None,
    ) -> None:
        """Count a call's outcome, unless it has one, and let the circuit weigh it."""
        if permit.outcome is not None:
            return
        permit.outcome = outcome
        permit.set_apart()
        if (parent := permit.parent) and (parent.outcome is FAILURE or not parent.done):
            if outcome is FAILURE:
                parent.hint = permit.hint
                self._count(now, parent, outcome, error, told)
            return
        counts, duration = self.recorder.counts(now), permit.duration(now)
        counts.count(outcome.value)
        self.budget.calls += permit.attempt == 1
        if outcome is SUCCESS:
            counts.time([duration])
            self.audience.tell("success", self.name, self.key, None, duration)
        elif outcome is FAILURE:
            # A timeout is raised just past its limit, which would put it in the next bucket up.
            counts.time([min(duration, permit.settings.call_timeout or duration)])
            counts.last_error = told or ("BadResult", "the result counts as a failure")
            self.audience.tell("failure", self.name, self.key, error, duration)
        self._weigh(now, permit, outcome)

    def _weigh(self, now: float, permit: Permit, outcome: Outcome) -> None:
        if (parent := permit.failed_parent) and not permit.lease:
            # A success must not end the run that its parent may yet add to.
            if outcome is SUCCESS:
                parent.held_successes += permit.weighed
                return
            self._release_successes(now, parent)
        if permit.weighed and permit.terms.generation == self.circuit.generation:
            self._feed(Sample(now, outcome, 1, permit.hint, permit.lease))
            permit.weighed = False
        elif permit.lease in self.circuit.leases:
            self._feed(Sample(now, IGNORED, 0, None, permit.lease))

    def _release_successes(self, now: float, parent: Permit) -> None:
        calls, parent.held_successes = parent.held_successes, 0
        if calls:
            self._feed(Sample(now, SUCCESS, calls))

    def _feed(self, sample: Sample) -> None:
        if self.circuit.take(sample, self.settings) and self.replica:
            self.replica.sampled(sample)
        self.audience.announce(self.name, self.key, self.circuit)

    def watch_overrun(self, permit: Permit) -> None:
        """Have a call that is past its deadline count as late, unless it ends in a moment."""
        permit.late_after = self.clock() - permit.started + OVERRUN
        self.in_flight.next_late = -math.inf
        self.refresh()

    def abandon(self, permit: Permit) -> None:
        """Keep a call's place in the bulkhead after its caller has left, until `reclaim`."""
        for gate in (self, self.head or self):
            gate.in_flight.abandoned.add(permit)
        self.in_flight.remove(permit)

    def reclaim(self, permit: Permit) -> None:
        for gate in (self, self.head or self):
            gate.in_flight.abandoned.discard(permit)

    # Deciding

    def update(self, step: Callable[..., T], *arguments: Any) -> T:
        """Run `step(now, *arguments)` with everything up to date. Events go out after it."""
        return cast("T", self.lock.run(self._update, step, arguments))

    def refresh(self) -> None:
        """Bring the counts and the state up to date, and take account of new listeners."""
        self.update(float)

    def _update(self, step: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        self.terms.expire()
        now = self.clock()
        if (head := self.head) and head.circuit.override:
            head.circuit.advance(now)
            head.audience.announce(head.name, None, head.circuit)
        self._catch_up(now)
        try:
            return step(now, *arguments)
        finally:
            self._follow_time(now)
            self._extend_terms(now)

    def _catch_up(self, now: float) -> None:
        """Count the calls that took no lock, and what time alone has brought about."""
        at = max(self.uncounted.latest or -math.inf, self._updated)
        successes, durations, refused = self.uncounted.take()
        if calls := successes.calls.get("success"):
            self.recorder.counts(at).add(successes)
            self.budget.calls += calls
            self.limit.answered(at, durations, calls - len(durations))
            self._feed(Sample(at, SUCCESS, calls))
        if refused:
            self.recorder.counts(self._updated).count("rejected", refused)
        self._updated = now
        for due, permit in self.in_flight.take_late(now, self.settings):
            self._count_late(due, permit)
        if self.circuit.is_running(HALF_OPEN):
            for permit in self.in_flight.streams():
                if self.circuit.leases.get(permit.lease or "", math.inf) <= now:
                    self._weigh(now, permit, SUCCESS)  # it may never end
        self._follow_time(now)

    def _follow_time(self, now: float) -> None:
        self.audience.announce(self.name, self.key, self.circuit)
        self.circuit.advance(now)
        self.audience.announce(self.name, self.key, self.circuit)
        if self.settings.max_concurrency is None:
            self.limit.follow_time(now, is_flowing=self.circuit.state is CLOSED)
        self.audience.announce_limit(self.name, self.key, self.limit.binding)

    def _current_terms(self) -> Terms:
        terms, generation = self.terms, self.circuit.generation
        if terms.generation != generation or terms.settings is not self.settings:
            self.terms = Terms(self, self.settings, generation)
        return self.terms

    def _extend_terms(self, now: float) -> None:
        """Work out until when calls can be admitted or refused with no new decision."""
        terms, circuit, settings = self._current_terms(), self.ruling(), self.settings
        until = min((now // STEP + 1) * STEP, self.in_flight.next_late)
        if circuit.override:
            for member in self.members():
                member.terms.expire()
        elif self.replica and not self.replica.joined:
            pass
        elif circuit.state is OPEN:
            if not (settings.shadow or self.audience.listeners("reject")):
                terms.refuses_until = min(until, circuit.probe_at)
        elif circuit.state is CLOSED and (self.replica is None or self.replica.is_busy):
            terms.listeners = self.audience.listeners("success")
            terms.late_after = self.limit.latency.late_after
            if settings.max_concurrency is None:
                until = min(until, self.limit.steady_until)
            until = min(until, circuit.evidence.steady_until(now, settings))
            terms.until = until if circuit.share(now) == 1 else -math.inf
            terms.plain_until = terms.until if settings.plain and not terms.listeners else -math.inf

    def ruling(self) -> Circuit:
        """The circuit that decides: its own, unless only its family has an override."""
        if self.head and self.head.circuit.override and not self.circuit.override:
            return self.head.circuit
        return self.circuit

    @property
    def has_uncounted(self) -> bool:
        """Whether a refresh might find calls that took no lock."""
        return self.uncounted.latest is not None or self.terms.refuses_until > -math.inf

    @property
    def has_late_call(self) -> bool:
        return bool(self.in_flight) and self.clock() >= self.in_flight.next_late

    # Being told

    def join(self) -> None:
        """Wait briefly for the store's first word, if there is one to come."""
        if (replica := self.replica) is not None and (joining := replica.join()):
            joining.block()

    def force(self, state: State | None, reason: str | None, duration: float | None) -> None:
        """Put an override in force, or with no state lift it and close."""

        def step(now: float) -> None:
            until = None if duration is None else now + duration
            override = None if state is None else Override(state, until, reason)
            self.circuit.force(override, now)
            self.limit.forget_trouble()
            if self.replica:
                self.replica.forced(now, override)

        self.join()
        self.update(step)

    def use(self, settings: Settings) -> None:
        def step(_now: float) -> None:
            self.settings, self.in_flight.next_late = settings, -math.inf
            if settings.max_concurrency is not None:
                self.limit.forget_trouble()

        self.update(step)

    def renew(self) -> None:
        """Forget every call and override, without an event."""

        def step(now: float) -> None:
            self.circuit = Circuit(since=now, generation=self.circuit.generation + 1)
            self.budget, self.audience.announced = Budget(now), CLOSED
            self.limit, self.audience.limited = Limit(self.name, self.key, self.in_flight), False
            self.recorder.renew()
            self.in_flight.clear()

        self.update(step)


def _mark_rejection() -> None:
    for enclosure in enclosures():
        enclosure.saw_rejection = True


def _after_fork() -> None:
    """The threads that held the locks and the permits are not in the child."""
    for gate in _gates:
        gate.lock.renew()
        gate.in_flight.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
