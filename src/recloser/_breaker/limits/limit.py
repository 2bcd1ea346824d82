"""The limits on calls at a time: `max_concurrency`, or else those that a breaker sets itself."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from ..._errors.errors import BulkheadFullError
from ..._errors.failures import Failure
from ..._errors.outcomes import SUCCESS, Outcome
from ..._rules import crowding, queueing, silence
from ..._rules.crowding import REFUSE, WAIT
from ..._rules.operations import SEVERAL, Operation, Operations
from ..._rules.sparing import Sparing
from ..._threads.pool_table import number_of
from ..call import Call
from ..waits import Pause
from .in_flight import InFlight
from .timings import Timings

CROWDING = "slow calls are filling the threads that serve requests"
QUEUEING = "calls time out and answers are slow"
BULKHEAD = "that is its max_concurrency"
SILENCE = "nothing has answered for some time"

SHOWN_FOR = 10.0  # A limit with no other end is shown for this many seconds after a refusal.


@dataclass(slots=True)
class ActiveLimit:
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
        """True for a pool's or a bulkhead's limit that has refused nothing for some time."""
        return self.why in (CROWDING, BULKHEAD) and now - self.at > SHOWN_FOR


class Limit:
    """Asks the rules for queueing, silence and threads about each call, and tells them its end.

    Use it under the gate's lock.

    Args:
        identity: What tells this breaker from the others in a pool's table.

    Attributes:
        active: The limit that has lately refused calls, for the status and the log.
        is_unannounced: Whether `active` has begun since the last review.
        is_limiting: Whether the rule for silence or the one for queueing is in force.
        heard_at: When the dependency last answered.
    """

    def __init__(self, identity: object, operations: Operations, in_flight: InFlight) -> None:
        self._operations, self._in_flight = operations, in_flight
        self.timings = Timings(number_of(repr(identity)), operations)
        self.renew()

    def identify_as(self, identity: object) -> None:
        self.timings.forget_descriptions()
        self.timings.dependency = number_of(repr(identity))

    def renew(self) -> None:
        self.timings = Timings(self.timings.dependency, self._operations)
        self.heard_at = self._may_limit_since = -math.inf
        self.forget_trouble()

    def forget_trouble(self) -> None:
        self._silence, self._queueing = silence.Silence(), queueing.Queueing()
        self._sparing: Sparing[Call] = Sparing(-math.inf)  # Each silence has a new one.
        self._next_look = -math.inf  # Silence cannot begin before this time.
        self.active: ActiveLimit | None = None
        self.is_unannounced = self.is_limiting = False

    # Before a call

    def ask_queueing_and_silence(self, now: float, call: Call) -> BulkheadFullError | None:
        """Give a refusal if either rule objects. They hold only while the circuit is closed."""
        is_exempt = call.parent is not None or not call.refusable
        if is_exempt or not self.is_limiting or call.settings.max_concurrency is not None:
            return None
        if self._queueing and not self._passes_queueing(now, call):
            return self._refuse(now, call, int(self._queueing.limit), QUEUEING)
        if self._silence and not self._passes_silence(now, call):
            return self._refuse(now, call, 0, SILENCE)
        return None

    def take_place(self, now: float, call: Call) -> BulkheadFullError | Pause | None:
        """Put the call among those in flight, or say what keeps it out.

        With `max_concurrency` it needs room in the bulkhead, and otherwise among a pool's threads.
        A call inside another takes no place. One that cannot be refused takes one even if none is
        free, so that it keeps new work out.
        """
        if call.parent is not None:
            self.go_without_place(call)
            return None
        if not call.refusable:
            self.hold_thread(call)
            obstacle = None
        elif call.settings.max_concurrency is None:
            obstacle = self._ask_pool(now, call)
        else:
            obstacle = self._ask_bulkhead(now, call)
        if obstacle is None:
            self._in_flight.placed.add(call)
        return obstacle

    def _ask_pool(self, now: float, call: Call) -> BulkheadFullError | Pause | None:
        request = call.request
        if request is None or (thread := request.pool_thread(call.blocks)) is None:
            return None
        call.thread = thread
        must_go = request.may_change_things and call.must_go()  # The first test only saves time.
        kind = call.operation, request.page(), must_go
        description = self.timings.descriptions.get(kind)
        if description is None:
            description = self.timings.describe(*kind, thread.pool)
        has_room = thread.hold(call, description)
        if has_room or must_go:
            return None
        verdict = thread.ask(call, description)
        if verdict is REFUSE:
            return self._refuse(now, call, thread.pool.unrestricted_threads, CROWDING)
        if verdict is WAIT and not call.settings.shadow:
            return Pause(thread.waited(), thread.pool.sleep)
        if verdict is WAIT:  # In shadow nothing waits, so take back the row that `ask` released.
            thread.hold(call, description)
        return None

    def _ask_bulkhead(self, now: float, call: Call) -> BulkheadFullError | None:
        places = call.settings.places
        if places is None or self._in_flight.has_room(places):
            return None
        return self._refuse(now, call, places, BULKHEAD)

    def go_without_place(self, call: Call) -> None:
        """Put the call among those in flight, whether or not there is room."""
        self._in_flight.unplaced.add(call)
        self.hold_thread(call)

    def hold_thread(self, call: Call) -> None:
        """Put a call that goes whatever the rules say into its pool's table."""
        request = call.request
        if request is None or call.parent or call.settings.max_concurrency is not None:
            return
        if thread := request.pool_thread(call.blocks):
            call.thread, must_go = thread, call.must_go()
            description = self.timings.describe(
                call.operation, request.page(), must_go, thread.pool
            )
            thread.hold(call, description)

    def _passes_queueing(self, now: float, call: Call) -> bool:
        recent = 2 * self._queueing.timeout
        unanswered = sum(now - each.started < recent for each in self._unanswered())
        if unanswered < int(self._queueing.limit) or call.must_go():
            return True
        self._queueing.needed_at = now
        return False

    def _passes_silence(self, now: float, call: Call) -> bool:
        if call.request is None or call.must_go() or call.is_paced:
            return True
        blamed = self._silence.operations
        is_isolated = len(blamed) == 1
        is_spared = self._sparing.spares(now, call.operation, self._operations, blamed, is_isolated)
        if is_spared and not self._sparing.ahead_of(call):
            self._sparing.on_trial = call
            return True
        call.is_paced = self._silence.lets_through(now)
        return call.is_paced

    def _refuse(self, now: float, call: Call, calls: int, why: str) -> BulkheadFullError:
        self.is_unannounced |= self.active is None
        since = self.active.since if self.active else now
        page = call.request.page() if call.request else None
        self.active = ActiveLimit(calls, why, since, now, call.operation.name, page)
        return BulkheadFullError(call.gate.name, key=call.gate.key)

    def forget(self, call: Call) -> None:
        """The call is to be decided anew."""
        call.free_thread()
        self._sparing.end_trial(call)

    # After a call

    def answered(self, at: float, operation: Operation, times: list[float]) -> None:
        """Take the times of some answers, of which the last came at this time."""
        self.heard_at = max(self.heard_at, at)
        self._queueing.answered(at, times, self._operations.timing_of(operation))
        self.timings.answered(operation, times)

    def ended(self, now: float, call: Call, outcome: Outcome, failure: Failure | None) -> None:
        """Take the real end of a call, whatever it was counted as before."""
        if self._sparing.on_trial is call:
            self._sparing.end_trial(call)
            if failure:
                self._sparing.failed(could_connect=failure.could_connect)
        seconds, operation = call.duration(now), call.operation
        if call.is_timed and seconds > silence.SOONEST:
            self._note_if_hung(now, call)
        timing = self._operations.timing_of(operation)
        if outcome is SUCCESS and call.is_timed:
            self.answered(now, operation, [seconds])
        elif outcome is SUCCESS:
            self.heard_at = now
        elif failure:
            # Not every timeout says that it is one.
            timed_out = failure.is_timeout or seconds > crowding.slow_after(timing)
            if not timed_out:
                self.heard_at = now
            if call.is_timed and timed_out:
                self._queueing.timed_out(now, seconds, timing)
            if call.is_timed:
                self.timings.failed(operation, seconds)

    def _note_if_hung(self, now: float, call: Call) -> None:
        """Note a call that is overdue although the dependency has answered others meanwhile."""
        timing = call.operation.timing
        is_overtaken = self.heard_at > call.started + queueing.LATE * timing.usual
        is_overdue = timing.answers and call.duration(now) > crowding.slow_after(timing)
        if is_overtaken and is_overdue:
            self._silence.patchy_at = now

    # Following time

    @property
    def steady_until(self) -> float:
        """Until when only a full pool or bulkhead can keep a call back."""
        return -math.inf if self.is_limiting else self._next_look

    def follow_time(self, now: float, *, may_limit: bool) -> None:
        """Begin or end limits.

        Args:
            may_limit: False if `max_concurrency` is set, or if the circuit has taken over and
                its probes are trying the dependency.
        """
        self.timings.forget_descriptions()
        if not may_limit:
            self._silence.end()
            self._queueing.needed_at = now
            self._next_look, self._may_limit_since = now + silence.QUIET, now
        self._silence.follow(now, self.heard_at)
        if now >= self._next_look and not self._silence:
            self._next_look = self._look_for_silence(now)
            self._sparing = Sparing(now)
        self.is_limiting = bool(self._silence or self._queueing)
        self.timings.is_queueing = bool(self._queueing)
        if self.active is not None and not self._still_binds(now, self.active):
            self.active = None
        self.is_unannounced = False

    def _still_binds(self, now: float, limit: ActiveLimit) -> bool:
        if limit.why == QUEUEING:
            return bool(self._queueing)
        if limit.why == SILENCE:
            return bool(self._silence)
        return not limit.has_ended(now)

    def _look_for_silence(self, now: float) -> float:
        """Begin a silence if it is time to, and say when to look again."""
        if now - self.heard_at < silence.QUIET:
            return self.heard_at + silence.QUIET
        since = max(self.heard_at, self._may_limit_since)
        first_calls: dict[object, silence.Unanswered] = {}
        for call in sorted(self._unanswered(), key=lambda each: each.number):
            operation, request, started = call.operation, call.request, call.started
            if started < since:
                self._note_if_hung(now, call)
            elif request and not request.done and operation.timing.answers >= SEVERAL:
                overdue_at = started + silence.overdue_after(operation.timing)
                first_calls.setdefault(
                    request, silence.Unanswered(overdue_at, started, operation.name)
                )
        return self._silence.look(now, list(first_calls.values()))

    def _unanswered(self) -> Iterable[Call]:
        return (each for each in self._in_flight.placed.copy() if each.is_waiting)
