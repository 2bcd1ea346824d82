"""The limit that a breaker sets itself while its dependency is slow."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from .._errors.outcomes import FAILURE, SUCCESS, Outcome
from .._rules import crowding, queueing, silence
from .._rules.crowding import GO, REFUSE, WAIT, Seat, Verdict
from .._rules.operations import SEVERAL, Operations, Timing
from .._rules.sparing import Sparing
from .._threads.pool import Pool, PoolThread
from .._threads.pool_table import number_of
from .in_flight import InFlight
from .pause import Pause
from .permit import Permit

CROWDING = "slow calls are filling the threads that serve requests"
QUEUEING = "calls time out and answers are slow"
BULKHEAD = "that is its max_concurrency"
SILENCE = "nothing has answered for some time"

SHOWN_FOR = 10.0  # seconds after its last refusal, for a limit that has no other end


class Binding(NamedTuple):
    """A limit that has refused a call. The last three fields are about its latest refusal."""

    calls: int
    why: str
    since: float
    at: float
    operation: str
    page: str | None

    def __str__(self) -> str:
        refused = f"operation {self.operation!r}" + (f" for {self.page!r}" if self.page else "")
        return f"{self.calls} at a time: {self.why}; it refused {refused}"

    def has_ended(self, now: float) -> bool:
        """For one that ends with time alone."""
        return self.why in (CROWDING, BULKHEAD) and now - self.at > SHOWN_FOR


class Limit:
    """Times one gate's calls, and asks the rules for queueing, for silence and for threads.

    The gate's lock guards it. A refusal by `max_concurrency` is noted here too, for the status.

    Attributes:
        dependency: What stands for this gate in a pool's table.
        heard_at: When the dependency last answered. Any thread may set it.
        sparing: How the spared calls of the latest silence have gone.
        next_look: Silence cannot begin before this time.
    """

    def __init__(self, dependency: int, operations: Operations, in_flight: InFlight) -> None:
        self.dependency, self._operations, self._in_flight = dependency, operations, in_flight
        self.heard_at = self._flows_since = -math.inf
        self.forget_trouble()

    def forget_trouble(self) -> None:
        self.silence, self.queueing = silence.Silence(), queueing.Queueing()
        self.next_look, self.sparing = -math.inf, Sparing(-math.inf)
        self.binding: Binding | None = None

    @property
    def steady_until(self) -> float:
        """Until when only a full pool can keep a call back."""
        return -math.inf if self.silence or self.queueing else self.next_look

    # Deciding

    def ask(self, now: float, permit: Permit, *, is_routine: bool) -> Verdict:
        """Whether a call may go. A probe, or a call under an override, is not `is_routine`."""
        if is_routine and self.queueing and not permit.must_go:
            recent = 2 * self.queueing.timeout
            sent = sum(now - each.started < recent for each in self._unanswered())
            if sent >= int(self.queueing.limit):
                self.queueing.needed_at = now
                return self.note_refusal(now, permit, int(self.queueing.limit), QUEUEING)
        if is_routine and self.silence and not self._passes_silence(now, permit):
            return self.note_refusal(now, permit, 0, SILENCE)
        if (thread := permit.thread) is None:
            return GO
        if (verdict := self._ask_for_thread(permit, thread)) is REFUSE:
            return self.note_refusal(now, permit, thread.pool.free_threads, CROWDING)
        return verdict

    def note_refusal(self, now: float, permit: Permit, calls: int, why: str) -> Verdict:
        since = self.binding.since if self.binding else now
        page = permit.request.page if permit.request else None
        self.binding = Binding(calls, why, since, now, permit.operation.name, page)
        return REFUSE

    def _passes_silence(self, now: float, permit: Permit) -> bool:
        if permit.request is None or permit.must_go or permit.is_paced:
            return True
        blamed = self.silence.operations
        if not self.sparing.ahead_of(permit) and self.sparing.spares(
            now, permit.operation, self._operations, blamed, is_isolated=len(blamed) == 1
        ):
            self.sparing.on_trial = permit
            return True
        permit.is_paced = self.silence.lets_through(now)
        return permit.is_paced

    def _ask_for_thread(self, permit: Permit, thread: PoolThread) -> Verdict:
        seat = self._seat_for(permit, thread.pool)
        if seat.must_go:
            thread.hold(seat)
        else:
            began = permit.wanted_thread_at
            waited = 0.0 if began is None else seat.sent - began
            if (verdict := thread.ask(seat, waited)) is not GO:
                if verdict is WAIT and not permit.settings.shadow:
                    permit.wait = Pause(waited, thread.pool.sleep)
                    permit.wanted_thread_at = seat.sent - waited
                return verdict
        permit.seat = seat
        return GO

    def take_thread(self, permit: Permit) -> None:
        """Seat a call that goes whatever the rule says."""
        if permit.thread is not None and permit.seat is None:
            permit.seat = self._seat_for(permit, permit.thread.pool)
            permit.thread.hold(permit.seat)

    def _seat_for(self, permit: Permit, pool: Pool) -> Seat:
        assert permit.request is not None  # only a request has a thread of a pool
        number, timing = number_of(permit.operation.name, self.dependency), permit.operation.timing
        if pool.is_shared:
            pool.table.read_timing(number, timing)
            pool.table.read_timing(self.dependency, self._operations.unrecorded)
        if not timing.answers:
            number, timing = 0, self._operations.unrecorded
        return Seat(
            self.dependency,
            number,
            number_of(permit.request.page),
            permit.must_go,
            crowding.slow_in_pool_after(timing, pool.threads),
            crowding.ends_within(timing),
            pool.clock(),
        )

    # Learning

    def ended(self, now: float, permit: Permit, outcome: Outcome) -> None:
        """Take the real end of a call, whatever it was counted as before."""
        seconds, failure = permit.duration(now), permit.failure if outcome is FAILURE else None
        if self.sparing.on_trial is permit:
            self.sparing.end_trial(permit)
            if failure:
                self.sparing.failed(could_connect=failure.could_connect)
        is_timed = not (permit.patient or permit.parent)
        if is_timed and seconds > silence.SOONEST:
            self._note_if_hung(now, permit)
        timing = self._operations.timing_of(permit.operation)
        if outcome is SUCCESS:
            self.heard_at = now
            if is_timed:
                self.queueing.answered(now, seconds, timing)
                self.time_answer(permit, seconds)
        elif failure:
            # Not every timeout says that it is one.
            timed_out = failure.is_timeout or seconds > crowding.slow_after(timing)
            if not timed_out:
                self.heard_at = now
            if is_timed and timed_out:
                self.queueing.timed_out(now, seconds, timing)
            if is_timed:
                self._time(permit, Timing.failed, seconds)

    def time_answer(self, permit: Permit, seconds: float) -> None:
        thread = permit.thread
        if self.queueing or (thread is not None and thread.pool.is_strained_by(self.dependency)):
            self._time(permit, Timing.answered_in_trouble, seconds)
        else:
            self._time(permit, Timing.answered, seconds)

    def _time(self, permit: Permit, add: Callable[[Timing, float], None], seconds: float) -> None:
        """Add a call to its operation's timing. One-thread workers keep theirs in one table."""
        operation, unrecorded = permit.operation, self._operations.unrecorded
        pool = permit.thread.pool if permit.thread and permit.thread.pool.is_shared else None
        if pool:
            number = number_of(operation.name, self.dependency)
            pool.table.read_timing(number, operation.timing)
        if not operation.timing.answers:
            add(unrecorded, seconds)
            if pool:
                pool.table.write_timing(self.dependency, unrecorded)
        add(operation.timing, seconds)
        if pool:
            pool.table.write_timing(number, operation.timing)

    def _note_if_hung(self, now: float, permit: Permit) -> None:
        """Note a call that is overdue although the dependency has answered others meanwhile."""
        timing = permit.operation.timing
        is_overtaken = self.heard_at > permit.started + queueing.LATE * timing.usual
        if is_overtaken and timing.answers and permit.duration(now) > crowding.slow_after(timing):
            self.silence.patchy_at = now

    # Following time

    def follow_time(self, now: float, *, is_flowing: bool) -> None:
        """`is_flowing` says whether the circuit lets every call through."""
        if not is_flowing:  # the circuit has taken over, and its probes are the trials
            self.silence.began, self.queueing.needed_at = math.inf, now
            self.next_look, self._flows_since = now + silence.QUIET, now
        self.silence.follow(now, self.heard_at)
        if now >= self.next_look and not self.silence:
            self.next_look = self._look_for_silence(now)
            self.sparing = Sparing(now)

    def review_binding(self, now: float) -> Binding | None:
        if binding := self.binding:
            lasts = {QUEUEING: bool(self.queueing), SILENCE: bool(self.silence)}
            self.binding = binding if lasts.get(binding.why, not binding.has_ended(now)) else None
        return self.binding

    def _look_for_silence(self, now: float) -> float:
        if now - self.heard_at < silence.QUIET:
            return self.heard_at + silence.QUIET
        since = max(self.heard_at, self._flows_since)
        first_calls: dict[object, silence.Unanswered] = {}
        for permit in sorted(self._unanswered(), key=lambda each: each.number):
            operation, request = permit.operation, permit.request
            if permit.started < since:
                self._note_if_hung(now, permit)
            elif request and not request.done and operation.timing.answers >= SEVERAL:
                overdue_at = permit.started + silence.overdue_after(operation.timing)
                call = silence.Unanswered(overdue_at, permit.started, operation.name)
                first_calls.setdefault(request, call)
        return self.silence.look(now, list(first_calls.values()))

    def _unanswered(self) -> Iterable[Permit]:
        return (each for each in self._in_flight.placed.copy() if each.is_waiting)
