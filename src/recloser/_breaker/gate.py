"""The inside of a breaker: one function before each call and one after it, under one lock."""

import math
import os
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Self, TypeVar

from .._errors.error_log import ErrorLog
from .._errors.errors import BreakerError, BulkheadFullError
from .._errors.failures import SLOW_CALL, Failure
from .._errors.outcomes import FAILURE, IGNORED, SUCCESS, Outcome
from .._rules.backoff import RetryBudget
from .._rules.circuit import CLOSED, Override, State
from .._rules.operations import CONNECTING, MOST_FOR_A_KEY, MOST_OPERATIONS, Operations
from .._runtime.lock import Lock
from .._settings.settings import Settings
from .admission import Admission
from .call import OVERRUN, Call, Clock, Standing
from .circuits import Circuits
from .events import Audience
from .in_flight import InFlight
from .limit import Limit
from .nesting import mark_rejection
from .replication import Replication
from .stats import Recorder
from .waits import Pause, Wait

T = TypeVar("T")
# What keeps a call from going now: its refusal, or something to wait for before it asks again.
Obstacle = BreakerError | Pause | Wait | None

REVIEW_EVERY = 1.0  # There is a review this often, in seconds, while calls are being made.

_gates: "weakref.WeakSet[Gate]" = weakref.WeakSet()


class Gate:
    """Every call takes the lock twice: in `_decide` to be admitted, and in `_end` to be counted.

    There are no timers. Whoever takes the lock at or after `_review_at` first applies what time has
    brought about. Events and log lines go out once the lock has been let go.

    Args:
        family: For a key, its family's gate. The key shares its lock, counts and listeners, and
            obeys its override.
        registry: The listeners of the registry that it is in.

    Attributes:
        members: For a family's gate, gives the gates of its keys.
        skips_waits: Whether retries go at once, as in a test.
    """

    skips_waits = False

    def __init__(
        self,
        name: str,
        settings: Settings,
        clock: Clock,
        family: Self | None = None,
        key: str | None = None,
        registry: Audience | None = None,
    ) -> None:
        self.name, self.key, self.settings, self.clock = name, key, settings, clock
        self.family: Gate | None = family
        self.members: Callable[[], Iterable[Gate]] = tuple
        self.lock: Lock = family.lock if family else Lock()
        self.recorder: Recorder = family.recorder if family else Recorder()
        self.error_log: ErrorLog = family.error_log if family else ErrorLog(clock)
        wider = family.audience if family else registry
        self.audience: Audience = Audience(self.lock, name, key, wider)

        now = clock()
        familys_circuits = family.circuits if family else None
        self.circuits: Circuits = Circuits(now, settings, self.audience, familys_circuits)
        self.operations = Operations(MOST_FOR_A_KEY if family else MOST_OPERATIONS)
        self.in_flight, self.retry_budget = InFlight(), RetryBudget(now)
        self.limit = Limit((name, key), self.operations, self.in_flight)
        self._admission = Admission(self.circuits, self.operations)
        self._calls_sent = 0
        self._keys_override: Override | None = None  # A family's keys have been told of this one.
        self._review_at = -math.inf
        self._is_calm = False  # Until the next review, only a full pool or bulkhead stops a call.
        _gates.add(self)

    # Before a call

    def admit(
        self,
        operation: str,
        *,
        by_route: bool = False,
        interruptible: bool = True,
        refusable: bool = True,
    ) -> Call:
        """Admit a blocking call, or raise its refusal. The call may have to wait here.

        Args:
            operation: What tells this kind of call from the others.
            by_route: Whether the route that is being served is part of the operation.
            interruptible: If false, `call_timeout` only makes it late, as `slow_call` does.
            refusable: If false, the call is counted, but is never refused or made to wait.
        """
        call = Call(self, interruptible, refusable, True)
        if by_route and call.request is not None:
            operation = call.request.with_route(operation)
        return self._wait_for_verdict(call, operation, self._decide)

    async def admit_async(
        self, operation: str, *, by_route: bool = False, interruptible: bool = True
    ) -> Call:
        """The same as `admit`, but a wait leaves the event loop free."""
        call = Call(self, interruptible, True, False)
        if by_route and call.request is not None:
            operation = call.request.with_route(operation)
        return await self._await_verdict(call, operation, self._decide)

    def connected(self, call: Call) -> None:
        """Note that a call that was admitted as `CONNECTING` has its connection."""
        self.lock.run(self._count_connection, call)

    def admit_statement(self, call: Call, operation: str, *, refusable: bool) -> Call:
        """Let such a call go on to its first statement, or raise its refusal."""
        call.refusable = refusable
        return self._wait_for_verdict(call, operation, self._decide_statement)

    async def admit_statement_async(self, call: Call, operation: str, *, refusable: bool) -> Call:
        call.refusable = refusable
        return await self._await_verdict(call, operation, self._decide_statement)

    def _wait_for_verdict(
        self, call: Call, operation: str, decide: Callable[[Call, str], Obstacle]
    ) -> Call:
        try:
            if call.stopwatch.arrived >= self._review_at and call.refusable:
                self.join()
            obstacle = self.lock.run(decide, call, operation)
            while obstacle is not None:
                if isinstance(obstacle, BreakerError):
                    raise obstacle
                obstacle.block()
                obstacle = self.lock.run(self._decide_again, call, obstacle)
            return call
        except BaseException:
            call.done = True
            obstacle = None  # Its traceback holds this frame, which would make a cycle.
            self._give_up(call)
            raise

    async def _await_verdict(
        self, call: Call, operation: str, decide: Callable[[Call, str], Obstacle]
    ) -> Call:
        try:
            is_due = call.stopwatch.arrived >= self._review_at and call.refusable
            if is_due and self.replica and (joining := self.replica.join()):
                await joining.sleep()
            obstacle = self.lock.run(decide, call, operation)
            while obstacle is not None:
                if isinstance(obstacle, BreakerError):
                    raise obstacle
                await obstacle.sleep()
                obstacle = self.lock.run(self._decide_again, call, obstacle)
            return call
        except BaseException:
            call.done = True
            obstacle = None
            self._give_up(call)
            raise

    def _decide(self, call: Call, operation: str, may_probe: bool = True) -> Obstacle:
        """Ask the circuit and then the limit, and send the call if neither objects."""
        if (now := self.clock()) >= self._review_at:
            self._review(now)
        call.operation = self.operations.named(operation, now)
        call.stopwatch.started = now - call.stopwatch.connected_in
        call.standing = self.circuits.usual_standing
        if (parent := call.parent) is not None and self._admission.takes_in(parent):
            generation, affects_state = call.standing.generation, parent.standing.affects_state
            call.standing = Standing(generation, affects_state, is_part_of_parent=True)
            self.in_flight.unplaced.add(call)
            return None

        obstacle: Obstacle = None if self._is_calm else self._admission.ask(now, call, may_probe)
        is_placed = obstacle is None and call.refusable and parent is None
        if is_placed:
            is_routine = self._is_calm or self.circuits.deciding().is_running(CLOSED)
            obstacle = self.limit.ask(now, call, is_routine)
        if obstacle is None:
            obstacle = self._send(now, call, is_placed)
        elif isinstance(obstacle, BreakerError):
            obstacle = self._refuse(now, call, obstacle)
        if now >= self._review_at:
            self._review(now)
        return obstacle

    def _send(self, now: float, call: Call, is_placed: bool) -> Wait | None:
        self._calls_sent = call.number = self._calls_sent + 1
        if is_placed:
            self.in_flight.placed.add(call)
        else:
            self.in_flight.unplaced.add(call)
            self.limit.take_thread(call)
        if self._is_calm:
            return None
        wait = self._admission.send(now, call)
        if call.is_probe:
            self.in_flight.look_for_late_calls_soon()
        return wait

    def _refuse(self, now: float, call: Call, error: BreakerError) -> Obstacle:
        if self.limit.has_news:
            self._review_at = -math.inf
        if not self.settings.shadow:
            return self._count_rejection(now, call, error)
        self.recorder.count(now, "would_reject")
        call.standing = Standing(call.standing.generation, affects_state=False)
        return self._send(now, call, is_placed=False)

    def _count_rejection(self, now: float, call: Call, error: BreakerError) -> BreakerError:
        self.recorder.count(now, "rejected")
        self.audience.tell_rejection(error)
        mark_rejection(call.outer)
        return error

    def _decide_again(self, call: Call, waited_for: Pause | Wait) -> Obstacle:
        if isinstance(waited_for, Pause):
            return self._decide(call, call.operation.name)
        self._review(now := self.clock())
        if self._admission.confirm_probe(call, waited_for.answered):
            call.stopwatch.started = now - call.stopwatch.connected_in
            return None
        self._withdraw(now, call)
        return self._decide(call, call.operation.name, may_probe=False)

    def _decide_statement(self, call: Call, operation: str) -> Obstacle:
        """A database call was admitted to connect. Now that its statement is known, judge that."""
        now = self.clock()
        if call in self.in_flight.placed and not call.is_probe and call.outcome is None:
            self._withdraw(now, call)
            return self._decide(call, operation)
        call.operation = self.operations.named(operation, now)
        call.free_thread()
        self.limit.take_thread(call)
        return None

    def _withdraw(self, now: float, call: Call) -> None:
        """Undo the admission of a call that has not been sent after all."""
        self.in_flight.remove(call)
        self.circuits.end_lease(now, call)
        self._admission.forget(call)
        self.limit.forget(call)

    def _give_up(self, call: Call) -> None:
        """For a call that was refused, or was interrupted while it was being admitted."""
        self.in_flight.remove(call)
        call.free_thread()
        if call.standing.lease is not None:
            self.update(self._withdraw, call)

    def revoke(self, call: Call) -> BreakerError:
        """Turn a call that cannot be started after all into a rejection."""
        call.done = True
        self._give_up(call)
        return self.update(self._count_rejection, call, BulkheadFullError(self.name, key=self.key))

    # After a call

    def settle(self, call: Call, outcome: Outcome, error: BaseException | None) -> None:
        if call.done:
            return
        call.done = True
        if self.lock.is_held():  # The garbage collector has ended it, in the middle of other work.
            self.lock.afterwards(partial(self.lock.run, self._end, call, outcome, error))
        else:
            self.lock.run(self._end, call, outcome, error)

    def _end(self, call: Call, outcome: Outcome, error: BaseException | None) -> None:
        """Free the call's place, count it, and tell the circuit and the limit how it went."""
        if (now := self.clock()) >= self._review_at:
            self._review(now)
        self.in_flight.remove(call)
        if is_late := call.stopwatch.late_at() <= now:
            self._count_late(call)
        if call.has_timed_out:
            self.audience.tell("timeout", error, now - call.stopwatch.started)
        failure = self._evidence_in(now, call) if outcome is FAILURE else None
        if outcome is FAILURE and failure is None:
            outcome = IGNORED
        if call.outcome is None:
            self._count(now, call, outcome, error, failure)
        elif outcome is SUCCESS and not is_late:
            self.circuits.release_successes(now, call)
        self.limit.ended(now, call, outcome, failure)
        self._admission.forget(call)
        call.let_go_of_others()
        if outcome is not SUCCESS or is_late or not self._is_calm:
            self._review(now)

    def _evidence_in(self, now: float, call: Call) -> Failure | None:
        """The call's failure, unless that is a client's timeout that was too short to succeed."""
        failure = call.failure
        if failure and call.operation.name == CONNECTING:
            return failure._replace(could_connect=False)
        if failure is None or call.has_timed_out or call.stopwatch.answered_at is not None:
            return failure
        is_clients_timeout = failure.is_timeout and failure.could_connect
        seconds = call.stopwatch.duration(now)
        if is_clients_timeout and self.operations.is_sooner_than_usual(call.operation, seconds):
            return None
        return failure

    def _count_late(self, call: Call) -> None:
        if call.outcome is None:
            self._count(call.stopwatch.late_at(), call, FAILURE, None, SLOW_CALL)

    def _count(
        self,
        now: float,
        call: Call,
        outcome: Outcome,
        error: BaseException | None,
        failure: Failure | None,
    ) -> None:
        call.outcome = outcome
        call.tell_request(outcome)
        parent = call.parent if call.standing.is_part_of_parent else None
        if parent is not None and (parent.outcome is FAILURE or not parent.done):
            if failure and parent.outcome is None:
                self._count(now, parent, outcome, error, failure)
            return
        seconds = call.stopwatch.duration(now)
        self.retry_budget.calls += 1
        if outcome is SUCCESS:
            self.recorder.count(now, outcome, seconds)
            call.operation.succeeded(now, call.standing.lease is not None)
            self.audience.tell("success", None, seconds)
        elif failure:
            # A timeout is raised just past its limit, which would put it in the next bucket up.
            self.recorder.count(now, outcome, min(seconds, call.settings.call_timeout or seconds))
            self.recorder.note_error(failure.kind, failure.text)
            call.operation.failed(now)
            self.audience.tell("failure", error, seconds)
        else:
            self.recorder.count(now, outcome)
        self.circuits.weigh(now, call, outcome, failure)

    def _count_connection(self, call: Call) -> None:
        """Connecting is an operation of its own, but is no answer: a busy database connects too."""
        now = self.clock()
        call.stopwatch.connected_in = seconds = now - call.stopwatch.started
        call.operation.succeeded(now, is_probe=False)
        self.limit.timings.answered(call.operation, seconds)

    # While a call runs

    def note_answer(self, now: float) -> None:
        """A stream has had an item. Any thread may say so, without the lock."""
        self.limit.heard_at = now

    def watch_overrun(self, call: Call) -> None:
        """Have a call that is past its deadline count as late, unless it ends in a moment."""
        stopwatch = call.stopwatch
        stopwatch.allowed = min(stopwatch.allowed, self.clock() - stopwatch.started + OVERRUN)
        self.in_flight.look_for_late_calls_soon()
        self.refresh()

    def abandon(self, call: Call) -> None:
        """Keep a call's place in the bulkhead after its caller has left, until `reclaim`."""
        for gate in (self, self.family or self):
            gate.in_flight.abandoned.add(call)
        self.in_flight.remove(call)

    def reclaim(self, call: Call) -> None:
        for gate in (self, self.family or self):
            gate.in_flight.abandoned.discard(call)

    # Following time

    def update(self, step: Callable[..., T], *arguments: Any) -> T:
        """Run `step(now, *arguments)` under the lock, with a review before it and after it."""

        def between_reviews() -> T:
            self._review(now := self.clock())
            try:
                return step(now, *arguments)
            finally:
                self._review(now)

        return self.lock.run(between_reviews)

    def refresh(self) -> None:
        """Bring the state up to date."""
        self.lock.run(lambda: self._review(self.clock()))

    @property
    def has_late_call(self) -> bool:
        """Whether `refresh` may find one. It needs no lock."""
        return bool(self.in_flight) and self.clock() >= self.in_flight.next_late

    def _review(self, now: float) -> None:
        """Apply what time has brought about, and work out for how long the result will hold."""
        self._review_at, self._is_calm = -math.inf, False
        circuits, limit = self.circuits, self.limit
        circuits.begin_review(now)
        for call in self.in_flight.take_late(now, self.settings):
            self._count_late(call)
        self._admission.pass_streaming_probes(now)
        circuits.follow_time(now)
        is_in_charge = self.settings.max_concurrency is None and circuits.own.state is CLOSED
        limit.follow_time(now, is_in_charge=is_in_charge)
        self.audience.announce_limit(None if self.settings.places else limit.active)
        if circuits.own.override != self._keys_override:
            self._keys_override = circuits.own.override
            for member in self.members():
                member._review_at = -math.inf

        until = min(now + REVIEW_EVERY, self.in_flight.next_late, circuits.steady_until(now))
        is_closed = circuits.deciding().is_running(CLOSED)
        if is_closed:
            until = min(until, limit.steady_until)
        self._review_at, self._is_calm = until, is_closed and now < until

    # Orders and settings

    def force(self, state: State | None, reason: str | None, duration: float | None) -> None:
        """Put an override in force, or with no state lift it and close, in every key too."""

        def step(now: float) -> None:
            until = None if duration is None else now + duration
            self.circuits.force(now, None if state is None else Override(state, until, reason))
            self.limit.forget_trouble()
            for member in self.members() if state is None else ():
                member.follow_reset()

        self.join()
        self.update(step)

    def follow_reset(self) -> None:
        """For a key, under the lock: carry out its family's reset, if it has things to forget."""
        if is_late := self.has_late_call:
            self.refresh()
        circuits = self.circuits
        has_history = circuits.own.changes or not circuits.own.evidence.is_clean
        if has_history or circuits.fleet or self.limit.active or is_late:
            self._review_at = -math.inf
            circuits.own.force(None, self.clock())
            self.limit.forget_trouble()
            if self.replica:
                self.replica.followed_reset()
            # To review each of many keys now would hold the family's lock for too long.
            self.lock.afterwards(self.refresh)

    def use(self, settings: Settings) -> None:
        def step(_now: float) -> None:
            self.settings = self.circuits.settings = settings
            self.in_flight.look_for_late_calls_soon()
            if settings.max_concurrency is not None:
                self.limit.forget_trouble()

        self.update(step)

    def rename(self, name: str) -> None:
        self.name = self.audience.name = name

    def renew(self) -> None:
        """Forget every call and override, without an event."""

        def step(now: float) -> None:
            for part in (self.audience, self.recorder, self.operations, self.limit):
                part.renew()
            self.circuits.renew(now)
            self.in_flight.clear()
            self.retry_budget = RetryBudget(now)
            self._admission = Admission(self.circuits, self.operations)

        self.update(step)
        self.error_log.sum_up()

    # Sharing

    @property
    def replica(self) -> Replication | None:
        return self.circuits.replica

    def share_through(self, replica: Replication | None) -> None:
        """From now on tell this replica what happens, or with None tell nobody."""
        self.circuits.replica = replica

    def join(self) -> None:
        """Wait briefly for the store's first answer, if that has yet to come."""
        if (replica := self.replica) is not None and (joining := replica.join()):
            joining.block()


def _after_fork() -> None:
    """The threads that held the locks and made the calls are not in the child."""
    for gate in _gates:
        gate.lock.renew()
        gate.in_flight.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
