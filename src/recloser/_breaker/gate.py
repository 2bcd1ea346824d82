"""Admits calls and settles them, whatever their style."""

import math
import os
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Self, TypeVar, cast

from .._errors.errors import BreakerError, BulkheadFullError
from .._errors.outcomes import Outcome
from .._rules.backoff import Budget
from .._rules.circuit import CLOSED, Circuit, Override, State
from .._settings.settings import Settings
from . import admission, counting
from .call import OVERRUN, Call, Clock
from .gate_state import GateState
from .nesting import innermost, open_scopes
from .replication import Wait
from .request import serving_request

T = TypeVar("T")
Decide = Callable[[float, GateState, Call], None]

_gates: "weakref.WeakSet[Gate]" = weakref.WeakSet()


class Gate(GateState):
    """The inside of one breaker.

    Every call takes the lock twice: to be admitted, and to be counted. There are no timers, so
    whoever takes the lock at or after `review_at` first applies what time has brought about.
    """

    members: "Callable[[], Iterable[Gate]]"

    def __init__(
        self,
        name: str,
        settings: Settings,
        clock: Clock,
        family: Self | None = None,
        key: str | None = None,
    ) -> None:
        super().__init__(name, settings, clock, family, key)
        _gates.add(self)

    # Admitting

    def admit(
        self,
        operation: str,
        *,
        by_route: bool = False,
        interruptible: bool = True,
        refusable: bool = True,
    ) -> Call:
        """Give a call for a blocking call, or raise. The call may have to wait here.

        Args:
            operation: What tells this kind of call from the others.
            by_route: Whether the route being served is part of the operation.
            interruptible: Without it, `call_timeout` acts as `slow_call`.
            refusable: Without it, the call is counted but never refused or made to wait.
        """
        call = self._new_call(operation, by_route, interruptible, refusable, blocks=True)
        return self._see_in(call, admission.decide)

    async def admit_async(
        self, operation: str, *, by_route: bool = False, interruptible: bool = True
    ) -> Call:
        """`admit`, but a wait leaves the event loop free."""
        call = self._new_call(operation, by_route, interruptible, True, blocks=False)
        return await self._see_in_async(call, admission.decide)

    def connected(self, call: Call) -> None:
        """Note that a call that was admitted as `CONNECTING` has its connection."""
        self.lock.run(self._step, counting.connected, (self, call))

    def admit_statement(self, call: Call, operation: str, *, refusable: bool) -> Call:
        """Let such a call go on to its first statement, or raise."""
        call.name, call.refusable = operation, refusable
        return self._see_in(call, admission.decide_statement)

    async def admit_statement_async(self, call: Call, operation: str, *, refusable: bool) -> Call:
        call.name, call.refusable = operation, refusable
        return await self._see_in_async(call, admission.decide_statement)

    def _new_call(
        self, operation: str, by_route: bool, interruptible: bool, refusable: bool, *, blocks: bool
    ) -> Call:
        """A call that knows the call, the request and the thread that it runs inside."""
        call = Call(self, operation, refusable, blocks)
        if not interruptible and self.settings.call_timeout:
            call.late_after = self.settings.call_timeout
        outer = innermost.get()
        if outer is not None and outer.done:
            outer = outer.outer
        if outer is None:
            return call
        if outer.in_call:
            around = open_scopes()
            outer = around[0] if around else None
            calls = (each.call for each in around)
            own = (call for call in calls if isinstance(call, Call) and call.gate is self)
            call.parent = next(own, None)
        call.outer = outer
        if request := serving_request(outer):
            call.request = request
            if by_route:
                call.name = f"{operation} in {request.route}"
            if call.parent is None and self.settings.max_concurrency is None:
                call.thread = request.pool_thread(blocks)
        return call

    def _see_in(self, call: Call, decide: Decide) -> Call:
        try:
            if joining := self._joining(call):
                joining.block()
            self.lock.run(self._step, decide, (self, call))
            while call.wait:
                call.wait.block()
                self.lock.run(self._step, admission.decide, (self, call))
            return call
        except BaseException:
            call.done = True
            self._give_up(call)
            raise

    async def _see_in_async(self, call: Call, decide: Decide) -> Call:
        try:
            if joining := self._joining(call):
                await joining.sleep()
            self.lock.run(self._step, decide, (self, call))
            while call.wait:
                await call.wait.sleep()
                self.lock.run(self._step, admission.decide, (self, call))
            return call
        except BaseException:
            call.done = True
            self._give_up(call)
            raise

    def _joining(self, call: Call) -> Wait | None:
        """The wait for the store's first word, if there is one to come."""
        if self.replica and call.refusable and call.arrived >= self.review_at:
            return self.replica.join()
        return None

    def _give_up(self, call: Call) -> None:
        """Undo an admission that was cut short."""
        self.in_flight.remove(call)
        call.free_thread()
        if call.lease is not None:
            self.update(counting.end_lease, self, call)

    def revoke(self, call: Call) -> BreakerError:
        """Turn a call that cannot be started after all into a rejection."""
        call.done = True
        self._give_up(call)
        return self.update(admission.reject, self, BulkheadFullError(self.name, key=self.key))

    # Settling

    def settle(self, call: Call, outcome: Outcome, error: BaseException | None) -> None:
        if call.done:
            return
        call.done, call.holder = True, None
        self.lock.run_unnested(self._step, counting.end, (self, call, outcome, error))

    def watch_overrun(self, call: Call) -> None:
        """Have a call that is past its deadline count as late, unless it ends in a moment."""
        call.late_after = self.clock() - call.started + OVERRUN
        self.in_flight.next_late = -math.inf
        self.refresh()

    def abandon(self, call: Call) -> None:
        """Keep a call's place in the bulkhead after its caller has left, until `reclaim`."""
        for gate in (self, self.family or self):
            gate.in_flight.abandoned.add(call)
        self.in_flight.remove(call)

    def reclaim(self, call: Call) -> None:
        for gate in (self, self.family or self):
            gate.in_flight.abandoned.discard(call)

    # Deciding

    def update(self, step: Callable[..., T], *arguments: Any) -> T:
        """Run `step(now, *arguments)` with everything up to date. Events go out after it."""
        return cast("T", self.lock.run(self._update, step, arguments))

    def refresh(self) -> None:
        """Bring the state up to date."""
        self.update(float)

    def _update(self, step: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        self._review(now := self.clock())
        try:
            self.review_soon()
            return step(now, *arguments)
        finally:
            self.follow_time(now)
            self.plan_review(now)

    def _step(self, step: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        """A step of a call. It asks for a review if it changes more than the counts."""
        if (now := self.clock()) >= self.review_at:
            self._review(now)
        try:
            step(now, *arguments)
        finally:
            if now >= self.review_at:
                self.follow_time(now)
                self.plan_review(now)

    def _review(self, now: float) -> None:
        self.review_soon()
        if (family := self.family) and family.circuit.override:
            family.circuit.advance(now)
            family.announce()
        counting.catch_up(now, self)
        self.follow_time(now)
        self.plan_review(now)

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
            self.review_soon()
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
            self.budget, self.audience.announced, self.audience.limited = Budget(now), CLOSED, False
            self.forget_operations(self.limit.dependency)
            self.fleet = None
            self.recorder.renew()
            self.in_flight.clear()

        self.update(step)
        self.error_log.sum_up()


def _after_fork() -> None:
    """The threads that held the locks and the calls are not in the child."""
    for gate in _gates:
        gate.lock.renew()
        gate.in_flight.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
