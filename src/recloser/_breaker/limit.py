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
from .call import Call
from .in_flight import InFlight
from .pause import Pause

CROWDING = "slow calls are filling the threads that serve requests"
QUEUEING = "calls time out and answers are slow"
BULKHEAD = "that is its max_concurrency"
SILENCE = "nothing has answered for some time"

SHOWN_FOR = 10.0  # seconds after its last refusal, for a limit that has no other end


class ActiveLimit(NamedTuple):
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
        self.binding: ActiveLimit | None = None

    @property
    def steady_until(self) -> float:
        """Until when only a full pool can keep a call back."""
        return -math.inf if self.silence or self.queueing else self.next_look

    # Deciding

    def ask(self, now: float, call: Call, *, is_routine: bool) -> Verdict:
        """Whether a call may go. A probe, or a call under an override, is not `is_routine`."""
        if is_routine and self.queueing and not call.must_go:
            recent = 2 * self.queueing.timeout
            sent = sum(now - each.started < recent for each in self._unanswered())
            if sent >= int(self.queueing.limit):
                self.queueing.needed_at = now
                return self.note_refusal(now, call, int(self.queueing.limit), QUEUEING)
        if is_routine and self.silence and not self._passes_silence(now, call):
            return self.note_refusal(now, call, 0, SILENCE)
        if (thread := call.thread) is None:
            return GO
        if (verdict := self._ask_for_thread(call, thread)) is REFUSE:
            return self.note_refusal(now, call, thread.pool.free_threads, CROWDING)
        return verdict

    def note_refusal(self, now: float, call: Call, calls: int, why: str) -> Verdict:
        since = self.binding.since if self.binding else now
        page = call.request.page if call.request else None
        self.binding = ActiveLimit(calls, why, since, now, call.operation.name, page)
        return REFUSE

    def _passes_silence(self, now: float, call: Call) -> bool:
        if call.request is None or call.must_go or call.is_paced:
            return True
        blamed = self.silence.operations
        if not self.sparing.ahead_of(call) and self.sparing.spares(
            now, call.operation, self._operations, blamed, is_isolated=len(blamed) == 1
        ):
            self.sparing.on_trial = call
            return True
        call.is_paced = self.silence.lets_through(now)
        return call.is_paced

    def _ask_for_thread(self, call: Call, thread: PoolThread) -> Verdict:
        seat = self._seat_for(call, thread.pool)
        if seat.must_go:
            thread.hold(seat)
        else:
            began = call.wanted_thread_at
            waited = 0.0 if began is None else seat.sent - began
            if (verdict := thread.ask(seat, waited)) is not GO:
                if verdict is WAIT and not call.settings.shadow:
                    call.wait = Pause(waited, thread.pool.sleep)
                    call.wanted_thread_at = seat.sent - waited
                return verdict
        call.seat = seat
        return GO

    def take_thread(self, call: Call) -> None:
        """Seat a call that goes whatever the rule says."""
        if call.thread is not None and call.seat is None:
            call.seat = self._seat_for(call, call.thread.pool)
            call.thread.hold(call.seat)

    def _seat_for(self, call: Call, pool: Pool) -> Seat:
        assert call.request is not None  # only a request has a thread of a pool
        number, timing = number_of(call.operation.name, self.dependency), call.operation.timing
        if pool.is_shared:
            pool.table.read_timing(number, timing)
            pool.table.read_timing(self.dependency, self._operations.unrecorded)
        if not timing.answers:
            number, timing = 0, self._operations.unrecorded
        return Seat(
            self.dependency,
            number,
            number_of(call.request.page),
            call.must_go,
            crowding.slow_in_pool_after(timing, pool.threads),
            crowding.ends_within(timing),
            pool.clock(),
        )

    # Learning

    def ended(self, now: float, call: Call, outcome: Outcome) -> None:
        """Take the real end of a call, whatever it was counted as before."""
        seconds, failure = call.duration(now), call.failure if outcome is FAILURE else None
        if self.sparing.on_trial is call:
            self.sparing.end_trial(call)
            if failure:
                self.sparing.failed(could_connect=failure.could_connect)
        is_timed = not (call.is_long_poll or call.parent)
        if is_timed and seconds > silence.SOONEST:
            self._note_if_hung(now, call)
        timing = self._operations.timing_of(call.operation)
        if outcome is SUCCESS:
            self.heard_at = now
            if is_timed:
                self.queueing.answered(now, seconds, timing)
                self.time_answer(call, seconds)
        elif failure:
            # Not every timeout says that it is one.
            timed_out = failure.is_timeout or seconds > crowding.slow_after(timing)
            if not timed_out:
                self.heard_at = now
            if is_timed and timed_out:
                self.queueing.timed_out(now, seconds, timing)
            if is_timed:
                self._time(call, Timing.failed, seconds)

    def time_answer(self, call: Call, seconds: float) -> None:
        thread = call.thread
        if self.queueing or (thread is not None and thread.pool.is_strained_by(self.dependency)):
            self._time(call, Timing.answered_in_trouble, seconds)
        else:
            self._time(call, Timing.answered, seconds)

    def _time(self, call: Call, add: Callable[[Timing, float], None], seconds: float) -> None:
        """Add a call to its operation's timing. One-thread workers keep theirs in one table."""
        operation, unrecorded = call.operation, self._operations.unrecorded
        pool = call.thread.pool if call.thread and call.thread.pool.is_shared else None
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

    def _note_if_hung(self, now: float, call: Call) -> None:
        """Note a call that is overdue although the dependency has answered others meanwhile."""
        timing = call.operation.timing
        is_overtaken = self.heard_at > call.started + queueing.LATE * timing.usual
        if is_overtaken and timing.answers and call.duration(now) > crowding.slow_after(timing):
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

    def review_binding(self, now: float) -> ActiveLimit | None:
        if binding := self.binding:
            lasts = {QUEUEING: bool(self.queueing), SILENCE: bool(self.silence)}
            self.binding = binding if lasts.get(binding.why, not binding.has_ended(now)) else None
        return self.binding

    def _look_for_silence(self, now: float) -> float:
        if now - self.heard_at < silence.QUIET:
            return self.heard_at + silence.QUIET
        since = max(self.heard_at, self._flows_since)
        first_calls: dict[object, silence.Unanswered] = {}
        for call in sorted(self._unanswered(), key=lambda each: each.number):
            operation, request = call.operation, call.request
            if call.started < since:
                self._note_if_hung(now, call)
            elif request and not request.done and operation.timing.answers >= SEVERAL:
                overdue_at = call.started + silence.overdue_after(operation.timing)
                unanswered = silence.Unanswered(overdue_at, call.started, operation.name)
                first_calls.setdefault(request, unanswered)
        return self.silence.look(now, list(first_calls.values()))

    def _unanswered(self) -> Iterable[Call]:
        return (each for each in self._in_flight.placed.copy() if each.is_waiting)
