"""The inside of a breaker: one function before each call and one after it, under one lock."""

import math
import os
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Self, TypeVar

from .._errors.error_log import ErrorLog
from .._errors.errors import BreakerError, BulkheadFullError
from .._errors.outcomes import SUCCESS, Outcome
from .._errors.spans import annotate_span
from .._rules.circuit import CLOSED, Override
from .._rules.operations import MOST_FOR_A_KEY, MOST_OPERATIONS, Operations
from .._runtime.lock import Lock
from .._settings.settings import Settings
from .call import OVERRUN, Call, Clock, Standing
from .circuit.admission import Admission
from .circuit.circuits import Circuits
from .circuit.replication import Replication
from .configuration import Configuration
from .events import Audience
from .incidents.log import IncidentLog
from .incidents.watch import Watch
from .lateness import Lateness
from .limits.in_flight import InFlight
from .limits.limit import Limit
from .nesting import mark_rejection
from .stats import Recorder
from .tally import Tally
from .waits import Pause, StoreWait

T = TypeVar("T")
# What keeps a call from going now: its refusal, or something to wait for before it asks again.
Obstacle = BreakerError | Pause | StoreWait | None

REVIEW_EVERY = 1.0  # There is a review this often, in seconds, while calls are being made.

_gates: "weakref.WeakSet[Gate]" = weakref.WeakSet()


def _no_members() -> "Iterable[Gate]":
    return ()


class Gate:
    """A healthy call takes the lock twice: `_decide` admits it, and `_end` counts it.

    Those two spell out what `Lock.run` does, since going through it adds a tenth to a call's cost.

    There are no timers. Whoever takes the lock at or after `_review_at` first makes a *review*,
    which applies what time has brought about. The gate is *calm* until the next review if its
    circuit is closed with no override or gradual return, and neither silence nor queueing limits
    it. Events and log lines go out once the lock has been released.

    Args:
        family: For a key, its family's gate. The key shares its lock, counts and listeners, and
            obeys its override.
        registry: The listeners of the registry that it is in.

    Attributes:
        members: For a family's gate, gives the gates of its keys.
        skips_waits: Whether retries go at once, as in a test.
        only_observes: Whether it is only there to count the calls to an address with no breaker.
    """

    skips_waits = only_observes = _is_retired = False

    def __init__(
        self,
        name: str,
        settings: Settings,
        clock: Clock,
        family: Self | None = None,
        key: str | None = None,
        registry: Audience | None = None,
    ) -> None:
        self.name, self.key, self.clock = name, key, clock
        self.family: Gate | None = family
        self.members: Callable[[], Iterable[Gate]] = _no_members
        self.lock: Lock = family.lock if family else Lock()
        self.recorder: Recorder = family.recorder if family else Recorder()
        self.error_log: ErrorLog = family.error_log if family else ErrorLog(clock)
        wider = family.audience if family else registry
        self.audience: Audience = Audience(self.lock, name, key, wider)

        now = clock()
        self.configuration: Configuration = Configuration(
            settings, family.configuration if family else None
        )
        self.settings = settings = self.configuration.resolve(now)
        familys_circuits = family.circuits if family else None
        self.circuits: Circuits = Circuits(now, settings, self.audience, familys_circuits)
        self.operations = Operations(MOST_FOR_A_KEY if family else MOST_OPERATIONS)
        self.in_flight = InFlight()
        self.limit = Limit((name, key), self.operations, self.in_flight)
        self.admission = Admission(self.circuits, self.operations)
        self.incidents: IncidentLog = (
            family.incidents if family else IncidentLog(now, self.recorder)
        )
        watched = self.recorder, self.circuits, self.operations, self.in_flight, self.limit
        self.watch = Watch(self.incidents, key, *watched)
        self.tally = Tally(
            now,
            self.recorder,
            self.audience,
            self.operations,
            self.circuits,
            self.limit,
            self.watch,
        )
        self._last_number = 0
        self._override_that_keys_know: Override | None = None
        self._review_at = -math.inf
        self._is_calm = False
        _gates.add(self)

    # Before a call

    def admit(
        self,
        operation: str,
        by_route: bool = True,
        interruptible: bool = True,
        refusable: bool = True,
        connected: Call | None = None,
    ) -> Call:
        """Admit a blocking call, or raise its refusal. The call may have to wait here.

        Args:
            operation: What tells this kind of call from the others.
            by_route: Whether the route that is being served is part of the operation.
            interruptible: If false, `call_timeout` only makes it late, as `slow_call` does.
            refusable: If false, the call is counted, but is never refused or made to wait.
            connected: A database call that has its connection, and now goes on to a statement.
        """
        call = connected or Call(self, interruptible, True)
        call.refusable = refusable
        if by_route and call.request is not None:
            operation = call.request.with_route(operation)
        try:
            if call.started >= self._review_at and (joining := self._first_store_wait(call)):
                joining.block()
                call.start_clock_at(self.clock())
            if connected is None:
                obstacle = self._decide(call.started, call, operation)
            else:
                obstacle = self.lock.run(self._decide_statement, call, operation)
            while obstacle is not None and not isinstance(obstacle, BreakerError):
                obstacle.block()
                obstacle = self.lock.run(self._decide_again, call, obstacle)
        except BaseException:
            call.done = True
            self._free_unstarted(call)
            raise
        if obstacle is None:
            return call
        annotate_span(obstacle)
        try:
            raise obstacle
        finally:
            del obstacle  # Its traceback holds this frame, which would make a cycle.

    async def admit_async(
        self,
        operation: str,
        by_route: bool = True,
        interruptible: bool = True,
        refusable: bool = True,
        connected: Call | None = None,
    ) -> Call:
        """The same as `admit`, but a wait leaves the event loop free."""
        call = connected or Call(self, interruptible, False)
        call.refusable = refusable
        if by_route and call.request is not None:
            operation = call.request.with_route(operation)
        try:
            if call.started >= self._review_at and (joining := self._first_store_wait(call)):
                await joining.sleep()
                call.start_clock_at(self.clock())
            if connected is None:
                obstacle = self._decide(call.started, call, operation)
            else:
                obstacle = self.lock.run(self._decide_statement, call, operation)
            while obstacle is not None and not isinstance(obstacle, BreakerError):
                await obstacle.sleep()
                obstacle = self.lock.run(self._decide_again, call, obstacle)
        except BaseException:
            call.done = True
            self._free_unstarted(call)
            raise
        if obstacle is None:
            return call
        annotate_span(obstacle)
        try:
            raise obstacle
        finally:
            del obstacle  # Its traceback holds this frame, which would make a cycle.

    def _first_store_wait(self, call: Call) -> StoreWait | None:
        """The wait for the store's first answer, if that has yet to come."""
        return self.replica.join() if self.replica and call.refusable else None

    def _decide(self, now: float, call: Call, operation: str, may_probe: bool = True) -> Obstacle:
        """Take the lock, and admit the call unless something objects."""
        mutex = self.lock.mutex
        try:
            mutex.acquire()
            if now >= self._review_at:
                self._review(now := self.clock())
            if call.settings is not self.settings:  # An order has come or ended since it arrived.
                call.go_by(self.settings)
            call.number = self._last_number = self._last_number + 1
            call.operation = self.operations.named(operation, now)
            call.standing = self.circuits.usual_standing
            if call.parent and self.admission.admit_as_part_of_parent(call, call.parent):
                self.in_flight.unplaced.add(call)  # Its parent holds the place and the thread.
                return None
            obstacle = None if self._is_calm else self._ask_rules(now, call, may_probe)
            if obstacle is None:
                obstacle = self.limit.take_place(now, call)
            if obstacle is None:
                return self._mark_admitted(now, call)
            return self._handle_obstacle(now, call, obstacle)
        finally:
            try:  # noqa: SIM105
                mutex.release()
            except RuntimeError:  # See `Lock.run`.
                pass
            if self.lock.later:
                self.lock.run_put_off_work()

    def _ask_rules(self, now: float, call: Call, may_probe: bool) -> BreakerError | Pause | None:
        """Ask the circuit, and then the rules for queueing and silence. A calm gate skips this."""
        obstacle = self.admission.ask(now, call, may_probe)
        if obstacle is None and self.circuits.deciding().is_unforced(CLOSED):
            return self.limit.ask_queueing_and_silence(now, call)
        return obstacle

    def _mark_admitted(self, now: float, call: Call) -> StoreWait | None:
        """Make the call a probe or a trial if it is one, and give any wait for a probe's slot."""
        if self._is_calm:
            # Its success can be counted later if it has no parent, and cannot be late by then.
            within = call.operation.prompt_within
            if call.parent is None and (call.lateness is None or within < call.lateness.allowed):
                call.prompt_until = call.started + within
            return None
        call.start_clock_at(now)  # Otherwise the review below could find it late for having waited.
        wait = self.admission.begin_probe_or_trial(now, call)
        if call.is_probe:
            self.in_flight.look_for_late_calls_soon()
        if now >= self._review_at:  # Its admission may have changed the state.
            self._review(now)
        return wait

    def _handle_obstacle(self, now: float, call: Call, obstacle: BreakerError | Pause) -> Obstacle:
        """Have the call wait, or refuse it.

        In shadow mode a refusal is only counted, and the call goes with no say in the state.
        """
        if isinstance(obstacle, Pause):
            return obstacle
        if self.limit.is_unannounced:  # A review logs the new limit.
            self._review(now)
        if not self.settings.shadow:
            return self._count_rejection(now, call, obstacle)
        self.recorder.count(now, "would_reject")
        call.standing = Standing(call.standing.generation, affects_state=False)
        self.limit.go_without_place(call)
        return self._mark_admitted(now, call)

    def _count_rejection(self, now: float, call: Call, error: BreakerError) -> BreakerError:
        call.done = True
        self.recorder.count(now, "rejected")
        self.incidents.count_refusal()
        self.audience.tell("reject", error)
        mark_rejection(call.outer)
        return error

    def _decide_again(self, call: Call, waited_for: Pause | StoreWait) -> Obstacle:
        now, obstacle = self.clock(), None
        if isinstance(waited_for, Pause):
            obstacle = self._decide(now, call, call.operation.name)
        elif not self.update(self.admission.confirm_probe, call, waited_for.answered):
            # It asked the store for a probe's slot, and did not get it.
            self._undo_admission(now, call)
            obstacle = self._decide(now, call, call.operation.name, may_probe=False)
        if obstacle is None:
            call.start_clock_at(now)
        return obstacle

    def _decide_statement(self, call: Call, operation: str) -> Obstacle:
        """A database or mail call was admitted to connect. Now judge what it goes on to send."""
        now = self.clock()
        if call in self.in_flight.placed and not call.is_probe and call.outcome is None:
            self._undo_admission(now, call)
            call.start_clock_at(now)
            return self._decide(now, call, operation)
        # A probe, a late call or one with no place stays admitted. Only its operation changes.
        call.operation, call.prompt_until = self.operations.named(operation, now), -math.inf
        call.free_thread()
        self.limit.hold_thread(call)
        return None

    def _undo_admission(self, now: float, call: Call) -> None:
        """Undo the admission of a call that has not been sent after all."""
        call.prompt_until = -math.inf
        self.in_flight.remove(call)
        self.circuits.end_lease(now, call)
        self.admission.forget(call)
        self.limit.forget(call)

    def _free_unstarted(self, call: Call) -> None:
        """Free whatever a call holds that was interrupted or revoked before it could begin."""
        self.in_flight.remove(call)
        call.free_thread()
        if call.is_probe:
            self.update(self._undo_admission, call)

    def revoke(self, call: Call) -> BreakerError:
        """Turn a call that cannot be started after all into a rejection."""
        call.done = True
        self._free_unstarted(call)
        annotate_span(error := BulkheadFullError(self.name, key=self.key))
        return self.update(self._count_rejection, call, error)

    # After a call

    def settle(self, call: Call, outcome: Outcome, error: BaseException | None) -> None:
        if call.done:
            return
        call.done, call.tied_to = True, None
        if self.lock.is_held():  # The garbage collector has ended it, in the middle of other work.
            self.lock.afterwards(partial(self._end, call, outcome, error))
        else:
            self._end(call, outcome, error)

    def _end(self, call: Call, outcome: Outcome, error: BaseException | None) -> None:
        """Take the lock, free the call's place, and count it."""
        mutex = self.lock.mutex
        try:
            mutex.acquire()
            if (now := self.clock()) >= self._review_at:
                self._review(now)
            self.in_flight.remove(call)
            is_still_calm = self._is_calm and call.standing is self.circuits.usual_standing
            if outcome is SUCCESS and is_still_calm and now <= call.prompt_until:
                self.tally.note_prompt_answer(now, call)
                return
            self.tally.count_end(now, call, outcome, error)
            self.admission.forget(call)
            call.parent = None  # An ended call stays in its context, and must keep no others alive.
            if call.outcome is not SUCCESS or not self._is_calm:
                self._review(now)
        finally:
            try:  # noqa: SIM105
                mutex.release()
            except RuntimeError:  # See `Lock.run`.
                pass
            if self.lock.later:
                self.lock.run_put_off_work()

    # While a call runs

    def note_connection(self, call: Call) -> None:
        """A database call that was admitted as `CONNECTING` has its connection."""
        self.lock.run(self.tally.count_connection, self.clock(), call)

    def note_stream_item(self, now: float) -> None:
        """A stream has had an item. Any thread may say so, without the lock."""
        self.limit.heard_at = now

    def watch_overrun(self, call: Call) -> None:
        """Have a call that is past its deadline count as late, unless it ends in a moment."""
        if call.lateness is None and not call.is_long_poll:
            call.lateness = Lateness(self.clock(), OVERRUN)
        self.in_flight.look_for_late_calls_soon()
        self.refresh()

    def abandon(self, call: Call) -> None:
        """Keep a call's place in the bulkhead after its caller has left, until `reclaim`."""
        for gate in (self, self.family or self):
            gate.in_flight.abandoned.add(call)
        self.in_flight.remove(call)

    def reclaim(self, call: Call) -> None:
        """The thread of an abandoned call has ended, so free its place."""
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
    def has_fresh_successes(self) -> bool:
        """Whether there are successes that wait for the next `refresh` to be counted."""
        return bool(self.tally.pending or self.circuits.successes)

    def count_pending_of_all_keys(self) -> None:
        """Put the latest successes of every key of its family into the totals that they share."""
        for key in (self.family or self).members():
            if key.tally.pending:
                self.lock.run(key.tally.count_pending)

    @property
    def has_late_call(self) -> bool:
        """Whether `refresh` may find a call that is late. It needs no lock."""
        return bool(self.in_flight) and self.clock() >= self.in_flight.next_late

    def _review(self, now: float) -> None:
        """Apply what time has brought about, and work out for how long the result will hold."""
        self._review_at, self._is_calm = -math.inf, False
        circuits, limit = self.circuits, self.limit
        self.tally.count_pending()
        self._follow_settings(now)
        circuits.begin_review(now)
        for call in self.in_flight.find_late(now, self.settings):
            self.tally.count_late(call)
        self.admission.pass_streaming_probes(now)
        circuits.follow_time(now)
        may_limit = self.settings.max_concurrency is None and circuits.own.state is CLOSED
        limit.follow_time(now, may_limit=may_limit)
        self.audience.announce_limit(None if self.settings.places else limit.active)
        if circuits.own.override != self._override_that_keys_know:
            self._override_that_keys_know = circuits.own.override
            for member in self.members():
                member.require_review()
        self.watch.review(now)

        until = min(now + REVIEW_EVERY, self.in_flight.next_late, circuits.steady_until(now))
        until = min(until, self.configuration.steady_until)
        is_closed = circuits.deciding().is_unforced(CLOSED)
        if is_closed:
            until = min(until, limit.steady_until)
        self._review_at = -math.inf if self._is_retired else until
        self._is_calm = is_closed and now < self._review_at

    def _follow_settings(self, now: float) -> None:
        """Go by the settings that are in force now, and have a family's keys do so too."""
        configuration = self.configuration
        conflict_before = configuration.conflict
        settings = configuration.resolve(now)
        if configuration.conflict not in (None, conflict_before) and self.family is None:
            self.audience.warn(
                "Breaker %s keeps its own settings in this worker, against an operator's order: %s",
                configuration.conflict,
            )
        if settings is self.settings:
            return
        self.settings = self.circuits.settings = settings
        self.require_review()
        self.in_flight.look_for_late_calls_soon()
        if settings.max_concurrency is not None:
            self.limit.forget_trouble()
        for member in self.members():
            member._follow_settings(now)

    def require_review(self) -> None:
        """Have whoever takes the lock next make a review first."""
        self._review_at = -math.inf

    # Its place in a registry

    def retire(self) -> None:
        """Say that this key's family has dropped it. From now on its calls are counted at once."""

        def step() -> None:
            self._is_retired, self._review_at = True, -math.inf
            self.tally.count_pending()

        self.share_through(None)
        self.lock.afterwards(partial(self.lock.run, step))

    @property
    def is_family(self) -> bool:
        return self.members is not _no_members

    def rename(self, name: str) -> None:
        self.name = self.audience.name = name

    @property
    def replica(self) -> Replication | None:
        return self.circuits.replica

    def share_through(self, replica: Replication | None) -> None:
        """From now on tell this replica what happens, or with None tell nobody."""
        self.circuits.replica = replica

    def wait_for_store(self) -> None:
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
