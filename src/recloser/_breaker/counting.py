"""Putting calls' outcomes into a gate's totals and before its rules. The lock is held."""

import math

from .._errors.failures import SLOW_CALL, Failure
from .._errors.outcomes import FAILURE, IGNORED, SUCCESS, Outcome
from .._rules.circuit import Sample
from .._rules.crowding import BRIEF
from .._rules.operations import CONNECTING
from .gate_state import GateState
from .permit import Permit

# A timeout is shorter than usual only by more than this many seconds, which timers cannot tell.
TIMER_GRAIN = 0.01


def catch_up(now: float, gate: GateState) -> None:
    """Tell the circuit of the latest successes, and count what time alone has brought about."""
    _feed_successes(gate)
    gate.updated = now
    for due, permit in gate.in_flight.take_late(now, gate.settings):
        _count_late(due, gate, permit)
    for circuit in gate.half_open_circuits():
        for permit in gate.in_flight.streams():
            if circuit.leases.get(permit.lease or "", math.inf) <= now:
                _weigh(now, gate, permit, SUCCESS, None)  # it may never end


def connected(now: float, gate: GateState, permit: Permit) -> None:
    """A database call has its connection. That is no answer, but it is how connecting went."""
    permit.connected_in = now - permit.started
    permit.operation.successes += 1
    permit.operation.answered(now)
    gate.limit.time_answer(permit, permit.connected_in)


def end(
    now: float, gate: GateState, permit: Permit, outcome: Outcome, error: BaseException | None
) -> None:
    gate.in_flight.remove(permit)
    if (permit.late_after or permit.settings.slow_call) and (due := permit.due) <= now:
        _count_late(due, gate, permit)
    if permit.expired:
        gate.audience.tell("timeout", gate.name, gate.key, error, now - permit.started)
    failure = permit.failure if outcome is FAILURE else None
    if failure and permit.operation.name == CONNECTING:
        permit.failure = failure = failure._replace(could_connect=False)
    if failure and _is_our_own_doing(now, gate, permit, failure):
        outcome, failure = IGNORED, None
    if outcome is SUCCESS and not permit.was_late:
        _release_successes(now, gate, permit)
    _count(now, gate, permit, outcome, error, failure)
    permit.free_thread()
    gate.limit.ended(now, permit, outcome)
    gate.sparing.end_trial(permit)
    permit.parent = permit.failed_parent = None


def end_lease(now: float, gate: GateState, permit: Permit) -> None:
    """For a probe that has no say."""
    if permit.lease is not None:
        _feed(gate, Sample(now, IGNORED, 0, lease=permit.lease))


def _is_our_own_doing(now: float, gate: GateState, permit: Permit, failure: Failure) -> bool:
    """Whether a timeout says more about this process or this caller than about the dependency."""
    if permit.expired:
        return permit.was_held_up
    if not (failure.is_timeout and failure.could_connect) or permit.answered_at is not None:
        return False
    return permit.duration(now) + TIMER_GRAIN < gate.operations.usual_or_quickest(permit.operation)


def _count_late(due: float, gate: GateState, permit: Permit) -> None:
    permit.was_late = True
    _count(due, gate, permit, FAILURE, None, SLOW_CALL)


def _count(
    now: float,
    gate: GateState,
    permit: Permit,
    outcome: Outcome,
    error: BaseException | None,
    failure: Failure | None,
) -> None:
    """Count a call's outcome, unless it has one, and let the circuit weigh it."""
    if permit.outcome is not None:
        return
    permit.outcome = outcome
    permit.tell_request(outcome)
    if (parent := permit.parent) and (parent.outcome is FAILURE or not parent.done):
        if failure:
            _count(now, gate, parent, outcome, error, failure)
        return
    counts, duration, operation = gate.recorder.counts(now), permit.duration(now), permit.operation
    counts.count(outcome)
    gate.budget.calls += permit.attempt == 1
    if outcome is SUCCESS:
        counts.time(duration)
        operation.successes += 1
        if permit.lease is None:  # or the next probe might be spared, and so be none
            operation.answered(now)
        gate.audience.tell("success", gate.name, gate.key, None, duration)
    elif failure:
        # A timeout is raised just past its limit, which would put it in the next bucket up.
        counts.time(min(duration, permit.settings.call_timeout or duration))
        counts.last_error = failure.kind, failure.text
        operation.failures += 1
        operation.failed(now)
        gate.audience.tell("failure", gate.name, gate.key, error, duration)
    if permit.is_spared:
        _weigh_spared(now, gate, outcome, failure)
    else:
        _weigh(now, gate, permit, outcome, failure)


def _weigh_spared(now: float, gate: GateState, outcome: Outcome, failure: Failure | None) -> None:
    if outcome is SUCCESS:
        gate.sparing.answered()
        _feed(gate, Sample(now, SUCCESS, is_spared=True))
    elif failure:
        gate.sparing.failed(could_connect=failure.could_connect)


def _weigh(
    now: float, gate: GateState, permit: Permit, outcome: Outcome, failure: Failure | None
) -> None:
    if (parent := permit.failed_parent) and not permit.lease:
        # A success must not end the run that its parent may yet add to.
        if outcome is SUCCESS:
            parent.held_successes += permit.weighed
            return
        _release_successes(now, gate, parent)
    if not permit.weighed or permit.generation != gate.circuit.generation:
        return end_lease(now, gate, permit)
    permit.weighed = False
    if outcome is SUCCESS:
        gate.last_answered = max(gate.last_answered, permit.number)
    if failure:
        _feed(gate, _sample_of(now, gate, permit, failure))
    elif outcome is SUCCESS and gate.is_calm:
        gate.successes, gate.succeeded_at = gate.successes + 1, now
    else:
        _feed(gate, Sample(now, outcome, lease=permit.lease))


def _sample_of(now: float, gate: GateState, permit: Permit, failure: Failure) -> Sample:
    return Sample(
        now,
        FAILURE,
        hint=failure.retry_after,
        lease=permit.lease,
        error=failure.kind,
        operation=permit.operation.name,
        is_throttled=failure.is_throttled,
        is_overtaken=permit.number < gate.last_answered,
        is_cheap=gate.settings.is_self_tuned and permit.duration(now) < BRIEF,
    )


def _release_successes(now: float, gate: GateState, parent: Permit) -> None:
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
