"""Putting calls' outcomes into a gate's totals and before its rules. The lock is held."""

import math

from .._errors.failures import SLOW_CALL, Failure
from .._errors.outcomes import FAILURE, IGNORED, SUCCESS, Outcome
from .._rules.circuit import Sample
from .._rules.crowding import BRIEF
from .._rules.operations import CONNECTING
from .call import Call
from .gate_state import GateState

# A timeout is shorter than usual only by more than this many seconds, which timers cannot tell.
TIMER_GRAIN = 0.01


def catch_up(now: float, gate: GateState) -> None:
    """Tell the circuit of the latest successes, and count what time alone has brought about."""
    _feed_successes(gate)
    gate.updated = now
    for due, call in gate.in_flight.take_late(now, gate.settings):
        _count_late(due, gate, call)
    for circuit in gate.half_open_circuits():
        for call in gate.in_flight.streams():
            if circuit.leases.get(call.lease or "", math.inf) <= now:
                _weigh(now, gate, call, SUCCESS, None)  # it may never end


def connected(now: float, gate: GateState, call: Call) -> None:
    """A database call has its connection. That is no answer, but it is how connecting went."""
    call.connected_in = now - call.started
    call.operation.successes += 1
    call.operation.answered(now)
    gate.limit.time_answer(call, call.connected_in)


def end(
    now: float, gate: GateState, call: Call, outcome: Outcome, error: BaseException | None
) -> None:
    gate.in_flight.remove(call)
    if (call.late_after or call.settings.slow_call) and (due := call.due) <= now:
        _count_late(due, gate, call)
    if call.expired:
        gate.audience.tell("timeout", gate.name, gate.key, error, now - call.started)
    failure = call.failure if outcome is FAILURE else None
    if failure and call.operation.name == CONNECTING:
        call.failure = failure = failure._replace(could_connect=False)
    if failure and _is_our_own_doing(now, gate, call, failure):
        outcome, failure = IGNORED, None
    if outcome is SUCCESS and not call.was_late:
        _release_successes(now, gate, call)
    _count(now, gate, call, outcome, error, failure)
    call.free_thread()
    gate.limit.ended(now, call, outcome)
    gate.sparing.end_trial(call)
    call.parent = call.failed_parent = None


def end_lease(now: float, gate: GateState, call: Call) -> None:
    """For a probe that has no say."""
    if call.lease is not None:
        _feed(gate, Sample(now, IGNORED, 0, lease=call.lease))


def _is_our_own_doing(now: float, gate: GateState, call: Call, failure: Failure) -> bool:
    """Whether a timeout says more about this process or this caller than about the dependency."""
    if call.expired:
        return call.was_held_up
    if not (failure.is_timeout and failure.could_connect) or call.answered_at is not None:
        return False
    return call.duration(now) + TIMER_GRAIN < gate.operations.usual_or_quickest(call.operation)


def _count_late(due: float, gate: GateState, call: Call) -> None:
    call.was_late = True
    _count(due, gate, call, FAILURE, None, SLOW_CALL)


def _count(
    now: float,
    gate: GateState,
    call: Call,
    outcome: Outcome,
    error: BaseException | None,
    failure: Failure | None,
) -> None:
    """Count a call's outcome, unless it has one, and let the circuit weigh it."""
    if call.outcome is not None:
        return
    call.outcome = outcome
    call.tell_request(outcome)
    if (parent := call.parent) and (parent.outcome is FAILURE or not parent.done):
        if failure:
            _count(now, gate, parent, outcome, error, failure)
        return
    counts, duration, operation = gate.recorder.counts(now), call.duration(now), call.operation
    counts.count(outcome)
    gate.budget.calls += call.attempt == 1
    if outcome is SUCCESS:
        counts.time(duration)
        operation.successes += 1
        if call.lease is None:  # or the next probe might be spared, and so be none
            operation.answered(now)
        gate.audience.tell("success", gate.name, gate.key, None, duration)
    elif failure:
        # A timeout is raised just past its limit, which would put it in the next bucket up.
        counts.time(min(duration, call.settings.call_timeout or duration))
        counts.last_error = failure.kind, failure.text
        operation.failures += 1
        operation.failed(now)
        gate.audience.tell("failure", gate.name, gate.key, error, duration)
    if call.is_spared:
        _weigh_spared(now, gate, outcome, failure)
    else:
        _weigh(now, gate, call, outcome, failure)


def _weigh_spared(now: float, gate: GateState, outcome: Outcome, failure: Failure | None) -> None:
    if outcome is SUCCESS:
        gate.sparing.answered()
        _feed(gate, Sample(now, SUCCESS, is_spared=True))
    elif failure:
        gate.sparing.failed(could_connect=failure.could_connect)


def _weigh(
    now: float, gate: GateState, call: Call, outcome: Outcome, failure: Failure | None
) -> None:
    if (parent := call.failed_parent) and not call.lease:
        # A success must not end the run that its parent may yet add to.
        if outcome is SUCCESS:
            parent.held_successes += call.affects_state
            return
        _release_successes(now, gate, parent)
    if not call.affects_state or call.generation != gate.circuit.generation:
        return end_lease(now, gate, call)
    call.affects_state = False
    if outcome is SUCCESS:
        gate.last_answered = max(gate.last_answered, call.number)
    if failure:
        _feed(gate, _sample_of(now, gate, call, failure))
    elif outcome is SUCCESS and gate.is_calm:
        gate.successes, gate.succeeded_at = gate.successes + 1, now
    else:
        _feed(gate, Sample(now, outcome, lease=call.lease))


def _sample_of(now: float, gate: GateState, call: Call, failure: Failure) -> Sample:
    return Sample(
        now,
        FAILURE,
        hint=failure.retry_after,
        lease=call.lease,
        error=failure.kind,
        operation=call.operation.name,
        is_throttled=failure.is_throttled,
        is_overtaken=call.number < gate.last_answered,
        is_cheap=gate.settings.is_self_tuned and call.duration(now) < BRIEF,
    )


def _release_successes(now: float, gate: GateState, parent: Call) -> None:
    if calls := parent.held_successes:
        parent.held_successes = 0
        _feed(gate, Sample(now, SUCCESS, calls))


def _feed_successes(gate: GateState) -> None:
    calls, gate.successes = gate.successes, 0
    if calls:
        _feed(gate, Sample(gate.succeeded_at, SUCCESS, calls))


def _feed(gate: GateState, sample: Sample) -> None:
    _feed_successes(gate)  # which came first
    gate.review_soon()
    if gate.circuit.take(sample, gate.settings) and gate.replica:
        gate.replica.sampled(sample)
    gate.announce()
