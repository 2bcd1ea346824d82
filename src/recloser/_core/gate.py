"""Hands out permits and takes them back."""

import math
import os
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Self

from .backoff import Budget
from .errors import BreakerError, BulkheadFullError, CircuitOpenError
from .events import describe
from .keeper import Clock, Keeper
from .nesting import enclosures, innermost
from .outcomes import FAILURE, IGNORED, SUCCESS, Outcome
from .permit import BATCH, Permit
from .rules.circuit import CLOSED, HALF_OPEN, Circuit
from .settings import Settings

if TYPE_CHECKING:
    from .calling.shared_timer import SharedTimer

__all__ = ["Clock", "Gate"]

OVERRUN = 0.1  # seconds past its deadline within which a timeout is expected to be settled

# The gate, by id, of the last failure in this thread or task, and that failure's number. By it a
# call that did not mark its context still learns that a call inside it has been counted.
_last_failure: ContextVar[tuple[int, int]] = ContextVar("recloser_failure", default=(0, 0))
_gates: "weakref.WeakSet[Gate]" = weakref.WeakSet()
_allocate = CircuitOpenError.__new__


class Gate(Keeper):
    """The inside of one breaker.

    Attributes:
        running: The permits that take up room in the bulkhead.
        abandoned: Those whose caller has left, while their thread runs on. A head has its
            whole family's.
        alarm: The timer that its async calls share.
    """

    __slots__ = ("abandoned", "alarm", "budget", "running", "skips_waits")

    def __init__(
        self,
        name: str,
        settings: Settings,
        clock: Clock,
        head: Self | None = None,
        key: str | None = None,
    ) -> None:
        super().__init__(name, settings, clock, head, key)
        self.budget = Budget(clock())
        self.skips_waits = False
        self._forget_calls()
        _gates.add(self)

    # Admitting

    def admit(self, interruptible: bool = True) -> Permit:
        """Give a permit or raise. Without `interruptible`, `call_timeout` acts as `slow_call`."""
        if self._lane is None:
            if (now := self.clock()) < self._shut_until:
                # What `_reject` does, for an open circuit that nobody listens to. In an outage
                # every call comes this way, so it takes no lock and skips the error's `__init__`.
                next(self._refusals)
                if innermost.get() is not None:
                    _mark_rejection()
                raise self._still_open(now)
            self.join()
        permit = self._decide(interruptible)
        while permit.claim is not None:
            with self._claiming(permit):
                permit.claim.block()
            permit = self._confirm(permit, interruptible)
        return permit

    async def admit_async(self, interruptible: bool = True) -> Permit:
        """`admit`, but a wait for the store leaves the event loop free."""
        if self._lane is None:
            if (replica := self.replica) is None or self.clock() + 0.001 < self._shut_until:
                return self.admit(interruptible)  # which has nothing to wait for
            if joining := replica.join():
                await joining.sleep()
        permit = self._decide(interruptible)
        while permit.claim is not None:
            with self._claiming(permit):
                await permit.claim.sleep()
            permit = self._confirm(permit, interruptible)
        return permit

    def _still_open(self, now: float) -> CircuitOpenError:
        error = _allocate(CircuitOpenError, self.name)
        error.__dict__ = {
            "name": self.name,
            "key": None,
            "retry_after": self.circuit.probe_at - now,
        }
        return error

    def _decide(self, interruptible: bool) -> Permit:
        settings, lane = self.settings, self._lane
        late = settings.slow_call or (None if interruptible else settings.call_timeout)
        outer = kin = permit = None
        if innermost.get() is not None and (around := enclosures()):
            outer, kin = around[0], self._kin()
        if lane is not None and kin is None:
            permit = Permit(self, lane.generation, self.clock())
            if (late or settings.max_concurrency) and not self._seat_on_lane(permit, late):
                permit = None
        if permit is None:
            with self.changing() as now:
                permit = self._consult(now, kin)
                self._watch(permit, late)
        permit.outer = outer
        return permit

    def _kin(self) -> Permit | None:
        """The call through this gate that the current code runs inside."""
        kin = (each for each in enclosures() if isinstance(each, Permit) and each.gate is self)
        return next(kin, None)

    def _seat_on_lane(self, permit: Permit, late: float | None) -> bool:
        """Seat a call if there is room, and no call has become late since the last decision."""
        with self.lock.mutex:
            if self._lane is None or permit.started >= self._lane.expires or self._is_full():
                return False
            self.running.add(permit)
            self._watch(permit, late)
            return True

    def _is_full(self) -> bool:
        return len(self.running) >= (self.settings.max_concurrency or math.inf)

    def _watch(self, permit: Permit, late: float | None) -> None:
        if late is not None:
            self._watched[permit] = due = permit.started + late
            if due < self._next_late:
                self._next_late = due
                if self._lane is not None:
                    self._lane.expires = min(self._lane.expires, due)

    def _consult(self, now: float, kin: Permit | None) -> Permit:
        circuit, settings = self.ruling(), self.settings
        permit = Permit(self, self.circuit.generation, now)
        if permit.join(kin):
            return permit
        refusal: BreakerError | None = None
        if (wait := circuit.blocked_for(now, settings)) is not None:
            refusal = CircuitOpenError(self.name, wait, key=self.key)
        elif not kin and self._is_full():
            refusal = BulkheadFullError(self.name, key=self.key)
        if refusal is not None and not settings.shadow:
            raise self._reject(now, refusal)
        permit.weighed = refusal is None and circuit is self.circuit
        if refusal is not None:
            self.recorder.counts(now).count("would_reject")
            return permit
        if circuit.is_running(HALF_OPEN):
            self._lend(permit, now)
        if not kin:
            self.running.add(permit)
        return permit

    def _lend(self, permit: Permit, now: float) -> None:
        term = self.circuit.lease_term(now, self.settings)
        if self.settings.call_timeout and self.clock is time.monotonic:
            term += OVERRUN  # or another probe slips in while this one's timeout is being raised
        permit.lease = os.urandom(6).hex()
        self.circuit.lend(permit.lease, now, term)
        permit.claim = replica.claim(now, permit.lease, term) if (replica := self.replica) else None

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
        self.recorder.counts(now).count("rejected")
        self.tell("reject", error=error)
        _mark_rejection()
        return error

    # Settling

    def settle(
        self,
        permit: Permit,
        outcome: Outcome,
        error: BaseException | None,
        timeout: bool = False,
    ) -> None:
        if outcome is SUCCESS and self._settle_on_lane(permit):
            return
        if self.lock.put_off(lambda: self.settle(permit, outcome, error, timeout)):
            return
        told = describe(error) if outcome is FAILURE and error is not None else None
        with self.changing() as now:
            if permit.done:
                return
            gate, number = _last_failure.get()
            if permit.lane and gate == id(self) and number > permit.lane.failures:
                permit.outcome = FAILURE  # a call inside it failed, and was counted for both
            elif permit.lane and outcome is FAILURE:
                permit.join(self._kin())
            if timeout:
                self.tell("timeout", error=error, duration=now - permit.started)
            self._count(permit, outcome, now, error, told)
            self._release(permit)
            if outcome is FAILURE:
                _last_failure.set((id(self), self._failures))

    def _settle_on_lane(self, permit: Permit) -> bool:
        with self.lock.mutex:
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
            self.durations.append(permit.duration(now))
            permit.outcome = SUCCESS
            self._release(permit)
            return True

    def _release(self, permit: Permit) -> None:
        permit.done, permit.outer = True, None
        if self._watched:
            self._watched.pop(permit, None)
        if self.running and permit not in self.abandoned:
            self.running.discard(permit)

    def watch_overrun(self, permit: Permit) -> None:
        """Have a call that is past its deadline count as late, unless it ends in a moment."""
        with self.changing() as now:
            if not permit.done and permit not in self._watched:
                self._watch(permit, now - permit.started + OVERRUN)

    def abandon(self, permit: Permit) -> None:
        """Keep a call's place in the bulkhead after its caller has left, until `reclaim`."""
        with self.lock:
            self.abandoned.add(permit)
            (self.head or self).abandoned.add(permit)

    def reclaim(self, permit: Permit) -> bool:
        """Note that a call's work has ended, and say whether it had been abandoned."""
        with self.lock:
            if was_abandoned := permit in self.abandoned:
                self.abandoned.discard(permit)
                (self.head or self).abandoned.discard(permit)
                self.running.discard(permit)
        return was_abandoned

    def stop_clock(self, permit: Permit) -> None:
        if permit in self._watched:
            with self.changing():
                self._watched.pop(permit, None)
        permit.answered_at = self.clock()

    # Starting again

    def renew(self) -> None:
        """Forget every call and override, without an event."""
        with self.changing() as now:
            self.circuit = Circuit(since=now, generation=self.circuit.generation + 1)
            self.budget, self._announced = Budget(now), CLOSED
            self.recorder.renew()
            self._forget_calls()

    def after_fork(self) -> None:
        """The threads that held the lock and the permits are not in the child."""
        self.lock.renew()
        self._forget_calls()

    def _forget_calls(self) -> None:
        self.running: set[Permit] = set()
        self.abandoned: set[Permit] = set()
        self.alarm: SharedTimer | None = None
        self._watched = {}


def _mark_rejection() -> None:
    for enclosure in enclosures():
        enclosure.saw_rejection = True


def _after_fork() -> None:
    for gate in _gates:
        gate.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
