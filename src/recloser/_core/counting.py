"""Putting calls' outcomes into a gate's totals and before its rules. The lock is held."""

import math

from .gate_state import GateState
from .outcomes import FAILURE, IGNORED, SUCCESS, Outcome
from .permit import Permit
from .rules.circuit import Sample

Told = tuple[str, str] | None  # an error's type and text


def catch_up(now: float, gate: GateState) -> None:
    """Tell the circuit of the latest successes, and count what time alone has brought about."""
    _feed_successes(gate)
    gate.updated = now
    for due, permit in gate.in_flight.take_late(now, gate.settings):
        _count_late(due, gate, permit)
    for circuit in gate.half_open_circuits():
        for permit in gate.in_flight.streams():
            if circuit.leases.get(permit.lease or "", math.inf) <= now:
                _weigh(now, gate, permit, SUCCESS)  # it may never end


def end(
    now: float,
    gate: GateState,
    permit: Permit,
    outcome: Outcome,
    error: BaseException | None,
    told: Told,
) -> None:
    gate.in_flight.remove(permit)
    if (due := permit.due) <= now:
        _count_late(due, gate, permit)
    if permit.expired:
        gate.audience.tell("timeout", gate.name, gate.key, error, now - permit.started)
    if outcome is IGNORED and not permit.outcome and gate.limit.shows_hang(now, permit, error):
        outcome, told = FAILURE, ("GivenUp", "its caller gave up, and nothing had answered")
        permit.timeout_like = True
    gate.limit.ended(now, permit, outcome)
    if outcome is SUCCESS and not permit.was_late:
        _release_successes(now, gate, permit)
    _count(now, gate, permit, outcome, error, told)
    permit.parent = permit.failed_parent = None


def end_lease(now: float, gate: GateState, permit: Permit) -> None:
    """For a probe that has no say."""
    if permit.lease is not None:
        _feed(gate, Sample(now, IGNORED, 0, None, permit.lease))


def _count_late(due: float, gate: GateState, permit: Permit) -> None:
    permit.was_late = True
    _count(due, gate, permit, FAILURE, None, ("SlowCall", "a call ran late"))


def _count(
    now: float,
    gate: GateState,
    permit: Permit,
    outcome: Outcome,
    error: BaseException | None,
    told: Told,
) -> None:
    """Count a call's outcome, unless it has one, and let the circuit weigh it."""
    if permit.outcome is not None:
        return
    permit.outcome = outcome
    if (parent := permit.parent) and (parent.outcome is FAILURE or not parent.done):
        if outcome is FAILURE:
            parent.hint = permit.hint
            _count(now, gate, parent, outcome, error, told)
        return
    counts, duration = gate.recorder.counts(now), permit.duration(now)
    counts.count(outcome.value)
    gate.budget.calls += permit.attempt == 1
    if outcome is SUCCESS:
        counts.time(duration)
        gate.audience.tell("success", gate.name, gate.key, None, duration)
    elif outcome is FAILURE:
        # A timeout is raised just past its limit, which would put it in the next bucket up.
        counts.time(min(duration, permit.settings.call_timeout or duration))
        counts.last_error = told or ("BadResult", "the result counts as a failure")
        permit.error_class = counts.last_error[0]
        gate.audience.tell("failure", gate.name, gate.key, error, duration)
    _weigh(now, gate, permit, outcome)


def _weigh(now: float, gate: GateState, permit: Permit, outcome: Outcome) -> None:
    if (parent := permit.failed_parent) and not permit.lease:
        # A success must not end the run that its parent may yet add to.
        if outcome is SUCCESS:
            parent.held_successes += permit.weighed
            return
        _release_successes(now, gate, parent)
    if permit.weighed and permit.generation == gate.circuit.generation:
        permit.weighed = False
        if outcome is SUCCESS and gate.is_calm:
            gate.successes, gate.succeeded_at = gate.successes + 1, now
        else:
            _feed(gate, Sample(now, outcome, 1, permit.hint, permit.lease, permit.error_class))
    else:
        end_lease(now, gate, permit)


def _release_successes(now: float, gate: GateState, parent: Permit) -> None:
    calls, parent.held_successes = parent.held_successes, 0
    if calls:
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
