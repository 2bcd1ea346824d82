"""Counting how calls end, and telling the circuit, the limit and the listeners."""

import math
from collections import defaultdict
from dataclasses import replace

from .._errors.failures import SLOW_CALL, Failure
from .._errors.outcomes import FAILURE, IGNORED, SUCCESS, Outcome
from .._rules.backoff import RetryBudget
from .._rules.operations import CONNECTING, MOST_EARLY_TIMEOUTS, Operation, Operations
from .call import Call
from .circuit.circuits import Circuits
from .events import Audience
from .incidents.watch import Watch
from .limits.limit import Limit
from .stats import Recorder

MOST_PENDING = 200  # An operation's prompt answers are counted at the latest once it has this many.


class Tally:
    """Use it under the gate's lock.

    Most calls are prompt answers: they succeed in their usual time while nothing is wrong. One of
    those cannot change any decision, so only its time is noted, and they are counted together
    before the next thing that can.

    Attributes:
        pending: For each operation, the times of the prompt answers that have yet to be counted.
    """

    def __init__(
        self,
        now: float,
        recorder: Recorder,
        audience: Audience,
        operations: Operations,
        circuits: Circuits,
        limit: Limit,
        watch: Watch,
    ) -> None:
        self._recorder, self._audience, self._operations = recorder, audience, operations
        self._circuits, self._limit, self._watch = circuits, limit, watch
        self.renew(now)

    def renew(self, now: float) -> None:
        self.retry_budget = RetryBudget(now)
        self.pending: defaultdict[Operation, list[float]] = defaultdict(list)
        self._last_answer_at, self._highest_number = now, 0

    def note_prompt_answer(self, now: float, call: Call) -> None:
        call.outcome = SUCCESS
        call.note_answer()
        self._last_answer_at = now
        if call.number > self._highest_number:
            self._highest_number = call.number
        if "success" in self._audience.kinds_heard:
            self._audience.tell("success", None, now - call.started)
        times = self.pending[call.operation]
        times.append(now - call.started)
        if len(times) >= MOST_PENDING:
            self.count_pending()

    def count_pending(self) -> None:
        if not self.pending:
            return
        pending, self.pending = self.pending, defaultdict(list)
        at = self._last_answer_at
        for operation, times in pending.items():
            self._recorder.count_sent(at, SUCCESS, times)
            self.retry_budget.calls += len(times)
            operation.succeeded(at, len(times))
            self._limit.answered(at, operation, times)
            self._circuits.succeeded(at, len(times), self._highest_number)

    def count_end(
        self, now: float, call: Call, outcome: Outcome, error: BaseException | None
    ) -> None:
        """Count the end of a call that was not a prompt answer."""
        self.count_pending()
        self._watch.ended(now, call, outcome)
        if is_late := call.lateness is not None and call.lateness.at <= now:
            self.count_late(call)
        if call.has_timed_out:
            self._audience.tell("timeout", error, now - call.started)
        failure = self._countable_failure(now, call) if outcome is FAILURE else None
        if outcome is FAILURE and failure is None:
            outcome = IGNORED
        if call.outcome is None:
            self._count(now, call, outcome, error, failure)
        elif outcome is SUCCESS and not is_late:
            # A call inside it failed, and the successes after that one have been held back.
            self._circuits.release_successes(now, call)
        call.free_thread()
        self._limit.ended(now, call, outcome, failure)

    def count_late(self, call: Call) -> None:
        """Count a call as a failure at the time that it became late, though it may run on."""
        if call.outcome is None and call.lateness is not None:
            self._count(call.lateness.at, call, FAILURE, None, SLOW_CALL)

    def count_connection(self, now: float, call: Call) -> None:
        """Connecting is an operation of its own, but is no answer: a busy database connects too."""
        call.connected_in = now - call.started
        call.operation.succeeded(now, 1)
        self._limit.timings.answered(call.operation, [call.connected_in])

    def _countable_failure(self, now: float, call: Call) -> Failure | None:
        """The call's failure, unless that is a client's timeout that was too short to succeed."""
        failure = call.failure
        if failure and call.operation.name == CONNECTING:
            return failure._replace(could_connect=False)
        if failure is None or call.has_timed_out or call.answered_at is not None:
            return failure
        is_clients_timeout = failure.is_timeout and failure.could_connect
        seconds = call.duration(now)
        if is_clients_timeout and self._operations.is_sooner_than_usual(call.operation, seconds):
            return failure if self._count_early_timeout(call) else None
        return failure

    def _count_early_timeout(self, call: Call) -> bool:
        """Note a timeout that came sooner than usual, and say whether it is a failure after all.

        A function may make many requests, each with a timeout that is shorter than the whole. So
        one that used to be answered, and now only times out, must not go unseen. But its callers
        may only be impatient, and such calls fill no threads, so they open no self-tuned circuit.
        """
        operation = call.operation
        if call.failed_in_client or not operation.timing.answers:
            return False
        operation.early_timeouts += 1
        if operation.early_timeouts <= MOST_EARLY_TIMEOUTS:
            return False
        if call.settings.is_self_tuned:
            call.standing = replace(call.standing, affects_state=False)
        return True

    def _count(
        self,
        now: float,
        call: Call,
        outcome: Outcome,
        error: BaseException | None,
        failure: Failure | None,
    ) -> None:
        call.outcome, call.prompt_until = outcome, -math.inf
        if outcome is SUCCESS:
            call.note_answer()
        elif outcome is FAILURE:
            call.note_failure_in_request()
        parent = call.parent if call.standing.is_part_of_parent else None
        if parent is not None and (parent.outcome is FAILURE or not parent.done):
            # Such a call is not counted itself. If it fails, so does the call that it is part of.
            if failure and parent.outcome is None:
                self._count(now, parent, outcome, error, failure)
            return
        seconds = call.duration(now)
        self.retry_budget.calls += 1
        if outcome is SUCCESS:
            self._recorder.count_sent(now, outcome, [seconds])
            call.operation.succeeded(now, 1, is_probe=call.is_probe)
            self._audience.tell("success", None, seconds)
        elif failure:
            self._watch.failed(now, call, failure.kind)
            # A timeout is raised just past its limit, which would put it in the next bucket up.
            shown = min(seconds, call.settings.call_timeout or seconds)
            self._recorder.count_sent(now, outcome, [shown])
            self._recorder.note_error(failure.kind, failure.text)
            call.operation.failed(now)
            self._audience.tell("failure", error, seconds)
        else:
            self._recorder.count(now, outcome)
        self._circuits.weigh(now, call, outcome, failure)
