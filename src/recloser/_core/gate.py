"""Admits calls and settles them, whatever their style."""

import math
import os
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Self, TypeVar, cast

from . import admission, counting
from .errors import BreakerError, BulkheadFullError, CircuitOpenError
from .events import Event, describe, publish
from .gate_state import GateState
from .limit import Limit
from .nesting import enclosures, innermost, mark_rejection, serving_request
from .outcomes import FAILURE, SUCCESS, Outcome
from .permit import OVERRUN, Clock, Permit, Terms
from .pool import PooledCall
from .rules.backoff import Budget
from .rules.circuit import CLOSED, Circuit, Override, State
from .settings import Settings
from .uncounted import MOST_DURATIONS, QUICK

T = TypeVar("T")

_gates: "weakref.WeakSet[Gate]" = weakref.WeakSet()
_allocate = CircuitOpenError.__new__


class Gate(GateState):
    """The inside of one breaker.

    Every decision is made in `update`, under the lock. Each leaves `terms` that say for how long
    its answer will hold. Until then a call is admitted, refused or counted a success with no lock,
    and the next `update` begins by taking those in.
    """

    __slots__ = ()
    members: "Callable[[], Iterable[Gate]]"

    def __init__(
        self,
        name: str,
        settings: Settings,
        clock: Clock,
        head: Self | None = None,
        key: str | None = None,
    ) -> None:
        super().__init__(name, settings, clock, head, key)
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
            raise self.still_open(terms, now)
        if outer is not None and outer.done:
            outer = outer.outer
        permit = Permit()
        permit.terms, permit.started, permit.outer = terms, now, outer
        permit.done = permit.retries = False
        settings = terms.settings
        if not interruptible and settings.call_timeout:
            permit.late_after = settings.call_timeout
        try:
            if (outer is None or self._place(permit, waits)) and now < terms.until:
                if settings.places is None:
                    self.in_flight.seated.add(permit)
                    return permit
                if self.in_flight.seat(permit, settings.places):
                    return permit
            permit.refusable = refusable
            self._ask(permit)
            while waits and permit.wait:
                permit.wait.block()
                self._ask(permit)
            return permit
        except BaseException:
            permit.done = True
            self._give_up(permit)
            raise

    def _place(self, permit: Permit, blocks: bool) -> bool:
        """Find a call's parent, or else its thread in a pool. Says whether it may be routine."""
        if permit.outer is not None and permit.outer.in_call:
            around = enclosures()
            permit.outer = around[0] if around else None
            for each in around:
                if isinstance(call := each.call, Permit) and call.terms.gate is self:
                    permit.parent = call
                    return False
        request = self.settings.max_concurrency is None and serving_request(permit)
        if not (request and (thread := request.pool_thread(blocks))):
            return True
        limit = self.limit
        pooled = permit.pooled = PooledCall(thread, limit.dependency, limit.latency)
        return pooled.sit()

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

    def still_open(self, terms: Terms, now: float) -> CircuitOpenError:
        """A refusal under the terms. In an outage every call gets one, so it skips `__init__`."""
        next(self.uncounted.refusals)
        if (outer := innermost.get()) is not None and (outer.outer or not outer.done):
            mark_rejection()
        error = _allocate(CircuitOpenError, self.name, wait := terms.probe_at - now)
        error.__dict__ = {**terms.refusal, "retry_after": wait}
        return error

    def _ask(self, permit: Permit) -> None:
        may_join = permit.wait is None and permit.refusable
        if may_join and self.replica and (joining := self.replica.join()):
            permit.wait = joining
        else:
            self.update(admission.decide, self, permit)

    def _give_up(self, permit: Permit) -> None:
        """Undo an admission that was cut short."""
        self.in_flight.remove(permit)
        if permit.pooled:
            permit.pooled.withdraw()
        if permit.lease is not None:
            self.update(counting.end_lease, self, permit)

    def revoke(self, permit: Permit) -> BreakerError:
        """Turn a call that cannot be started after all into a rejection."""
        permit.done = True
        self._give_up(permit)
        return self.update(admission.reject, self, BulkheadFullError(self.name, key=self.key))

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
        self.lock.afterwards(partial(self.update, counting.end, self, permit, outcome, error, told))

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
            head.announce()
        counting.catch_up(now, self)
        self.follow_time(now)
        try:
            return step(now, *arguments)
        finally:
            self.follow_time(now)
            self.extend_terms(now)

    # Being told

    def join(self) -> None:
        """Wait briefly for the store's first word, if there is one to come."""
        if (replica := self.replica) is not None and (joining := replica.join()):
            joining.block()

    def force(self, state: State | None, reason: str | None, duration: float | None) -> None:
        """Put an override in force, or with no state lift it and close, keys and all."""

        def step(now: float) -> None:
            until = None if duration is None else now + duration
            override = None if state is None else Override(state, until, reason)
            self.circuit.force(override, now)
            self.limit.forget_trouble()
            if self.replica:
                self.replica.forced(now, override)
            for member in () if override else self.members():
                member.follow_reset()

        self.join()
        self.update(step)

    def follow_reset(self) -> None:
        """For a key, under the lock: carry out its family's reset, if it has things to forget."""
        if is_late := self.has_late_call:
            self.refresh()
        has_history = self.circuit.changes or not self.circuit.evidence.is_clean
        if has_history or self.fleet or self.limit.binding or is_late:
            self.terms.expire()
            self.circuit.force(None, self.clock())
            self.limit.forget_trouble()
            if self.replica:
                self.replica.followed_reset()
            self.lock.afterwards(self.refresh)  # an update for each of many keys would stall calls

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
            self.fleet = None
            self.recorder.renew()
            self.in_flight.clear()

        self.update(step)


def _after_fork() -> None:
    """The threads that held the locks and the permits are not in the child."""
    for gate in _gates:
        gate.lock.renew()
        gate.in_flight.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
