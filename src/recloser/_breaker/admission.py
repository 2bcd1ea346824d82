"""Whether a call may go. The lock is held."""

import math
import os
import threading
import time
from collections.abc import Callable
from functools import partial

from .._errors.errors import BreakerError, BulkheadFullError, CircuitOpenError
from .._errors.outcomes import FAILURE
from .._rules import crowding
from .._rules.circuit import CLOSED, HALF_OPEN, WRITTEN_OFF_AFTER, Circuit
from .._rules.crowding import REFUSE
from .._rules.ramp import TRICKLE
from .._runtime import event_loops
from . import counting
from .call import OVERRUN, Call
from .gate_state import GateState
from .limit import BULKHEAD
from .nesting import mark_rejection
from .pause import Pause

LONGEST_VERDICT_WAIT = 1.0  # seconds

# An error itself, in a local of a frame that raises it, would be a reference cycle.
MakeError = Callable[[], BreakerError]


def decide(now: float, gate: GateState, call: Call) -> None:
    """Let a call go, raise its refusal, or set `call.wait`, after which it has to ask again.

    The circuit is asked first, and then the limit.
    """
    last_wait, call.wait = call.wait, None
    call.settings, call.generation = gate.settings, gate.circuit.generation
    call.started = now - call.connected_in
    call.operation = gate.operations.named(call.name, now)
    wanted_lease = call.lease is not None  # it has been waiting for the store to grant that
    if wanted_lease and _keeps_lease(now, gate, call, bool(last_wait and last_wait.answered)):
        return
    if (parent := call.parent) and _takes_in_calls(gate, parent):
        call.affects_state = parent.affects_state
        call.inside_retry = parent.settings.retry is not None and parent.retries
        gate.in_flight.unplaced.add(call)
        return
    call.parent, call.affects_state, call.is_spared = None, True, False
    if parent and parent.outcome is FAILURE:
        call.failed_parent = parent
    if not call.refusable:
        call.affects_state = gate.deciding().shown is CLOSED
        return _let_go(now, gate, call)

    refusal = None
    if not gate.is_calm:
        refusal = _ask_circuit(now, gate, call, is_nested=bool(parent), lost_lease=wanted_lease)
    if not (refusal or call.wait or parent):
        refusal = _ask_limit(now, gate, call)
    if refusal:
        if not gate.settings.shadow:
            raise reject(now, gate, refusal())
        gate.recorder.counts(now).count("would_reject")
        call.affects_state = call.is_spared = False
    if not call.wait:
        _let_go(now, gate, call)


def decide_statement(now: float, gate: GateState, call: Call) -> None:
    """A database call was admitted to connect. Now that its statement is known, judge that."""
    call.free_thread()
    if call in gate.in_flight.placed and call.lease is None and call.outcome is None:
        gate.in_flight.remove(call)
        gate.sparing.end_trial(call)
        gate.limit.sparing.end_trial(call)
        return decide(now, gate, call)
    call.operation = gate.operations.named(call.name, now)
    gate.limit.take_thread(call)


def _takes_in_calls(gate: GateState, parent: Call) -> bool:
    """Whether the admission of a call still holds for those that are made inside it."""
    if parent.outcome is not None:
        return False
    is_still_spared = parent.is_spared and not gate.deciding().override
    return is_still_spared or parent.generation == gate.circuit.generation


def reject(now: float, gate: GateState, error: BreakerError) -> BreakerError:
    gate.recorder.counts(now).count("rejected")
    gate.audience.tell("reject", gate.name, gate.key, error)
    mark_rejection()
    return error


def _open_error(gate: GateState, circuit: Circuit, wait: float) -> CircuitOpenError:
    error = CircuitOpenError(gate.name, wait, key=gate.key)
    error.cause, error.last_error = circuit.why
    return error


# The circuit


def _ask_circuit(
    now: float, gate: GateState, call: Call, *, is_nested: bool, lost_lease: bool
) -> MakeError | None:
    """`lost_lease` says that the store has just denied this call a probe's slot."""
    for circuit in gate.half_open_circuits():
        if circuit.lapse(now, gate.settings) and gate.replica:
            gate.replica.lapsed(now)
    if gate.fleet and gate.fleet.state is CLOSED:
        gate.fleet = None
    call.generation, deciding = gate.circuit.generation, gate.deciding()
    is_self_tuned = gate.settings.is_self_tuned and not deciding.override

    ahead = None  # a spared call that is on trial, and may yet answer
    if is_self_tuned and deciding.state is not CLOSED and _is_spared(now, gate, deciding, call):
        if (trial := gate.sparing.ahead_of(call)) is None:
            call.is_spared, call.affects_state = True, False
            return None
        if now - trial.started < crowding.slow_after(trial.operation.timing):
            ahead = trial
    refusal = _blockage(now, gate, deciding, may_probe=not (lost_lease or ahead))
    if refusal is None:
        if is_nested or _passes_ramp(now, gate, deciding, call):
            return None
        refusal = partial(_open_error, gate, deciding, 1 / TRICKLE)
    if is_self_tuned and call.must_go:
        call.affects_state = deciding.state is CLOSED
        return None
    if (
        is_self_tuned
        and (ahead or _has_young_probe(now, gate, call))
        and _may_wait(now, gate, call)
    ):
        call.wait = Pause(now - call.arrived, time.sleep)
        return None
    return refusal


def _is_spared(now: float, gate: GateState, circuit: Circuit, call: Call) -> bool:
    return gate.sparing.spares(
        now,
        call.operation,
        gate.operations,
        blamed=[circuit.operation],
        is_isolated=circuit.is_only_throttled,
    )


def _blockage(
    now: float, gate: GateState, deciding: Circuit, *, may_probe: bool
) -> MakeError | None:
    """Why the circuit has no room for the call, not even as a probe."""
    probed = gate.half_open_circuits()
    if probed and not may_probe:
        return partial(_open_error, gate, probed[0], 0.0)
    for circuit in (deciding, *probed):
        if (wait := circuit.blocked_for(now, gate.settings)) is not None:
            return partial(_open_error, gate, circuit, wait)
    return None


def _passes_ramp(now: float, gate: GateState, circuit: Circuit, call: Call) -> bool:
    """A gradual return chooses among requests. It leaves out what answered through the outage."""
    if (share := circuit.share(now)) == 1 or call.is_paced:
        return True
    request = call.request
    if request and (gate in request.let_through_by or gate in request.answered_by):
        return True
    if gate.sparing.is_answering and _is_spared(now, gate, circuit, call):
        return True
    call.is_paced = gate.pacer.lets_through(now, share)
    if call.is_paced and request:
        request.let_through_by |= {gate}
    return call.is_paced


def _has_young_probe(now: float, gate: GateState, call: Call) -> bool:
    if gate.deciding().state is not HALF_OPEN:
        return False
    slow_after = crowding.slow_after(gate.operations.timing_of(call.operation))
    return now - gate.latest_probe_began(now) < min(slow_after, LONGEST_VERDICT_WAIT)


def _may_wait(now: float, gate: GateState, call: Call) -> bool:
    """Whether the caller can wait to see how a probe or a spared call goes."""
    if gate.clock is not time.monotonic or gate.settings.shadow:
        return False
    if now - call.arrived >= LONGEST_VERDICT_WAIT:
        return False
    if not call.blocks:
        return event_loops.on_event_loop()
    # A call that blocks would hold up the very thing that it waits for.
    here = threading.get_ident()
    is_here = any(each.thread_id == here for each in gate.in_flight.placed.copy())
    return not (is_here or event_loops.on_event_loop())


def _keeps_lease(now: float, gate: GateState, call: Call, is_answered: bool) -> bool:
    """Whether a call that asked the store for a probe's slot goes as a probe."""
    if not is_answered and gate.replica and gate.replica.is_cut_off:
        return True
    probed = gate.half_open_circuits()
    if is_answered and probed and all(call.lease in each.leases for each in probed):
        return True
    counting.end_lease(now, gate, call)
    gate.in_flight.remove(call)
    call.free_thread()
    call.lease = call.thread_id = None
    return False


# The limit


def _ask_limit(now: float, gate: GateState, call: Call) -> MakeError | None:
    """Give a call its place or a wait for one, or else say why not."""
    settings, limit = gate.settings, gate.limit
    if settings.max_concurrency is None:
        is_routine = gate.is_calm or gate.deciding().is_running(CLOSED)
        if limit.ask(now, call, is_routine=is_routine) is not REFUSE:
            if not call.wait:
                gate.in_flight.placed.add(call)
            return None
    elif gate.in_flight.give_place(call, settings.places):
        return None
    else:
        limit.note_refusal(now, call, settings.max_concurrency, BULKHEAD)
    gate.review_soon()
    return partial(BulkheadFullError, gate.name, key=gate.key)


# Going


def _let_go(now: float, gate: GateState, call: Call) -> None:
    gate.sent = call.number = gate.sent + 1
    if call not in gate.in_flight.placed:
        gate.in_flight.unplaced.add(call)
    gate.limit.take_thread(call)
    if gate.is_calm:
        return
    deciding = gate.deciding()
    call.affects_state = call.affects_state and not deciding.override
    if call.is_spared and not (gate.sparing.is_answering or deciding.is_only_throttled):
        gate.sparing.on_trial, call.thread_id = call, threading.get_ident()
    if call.affects_state and gate.half_open_circuits():
        _lend(now, gate, call)


def _lend(now: float, gate: GateState, call: Call) -> None:
    settings, probed = gate.settings, gate.half_open_circuits()
    term = probed[0].lease_term(now, settings)
    if settings.call_timeout and gate.clock is time.monotonic:
        term += OVERRUN  # or another probe slips in while this one's timeout is being raised
    if not (settings.call_timeout or settings.slow_call):  # half-open has to end
        call.late_after = max(term, WRITTEN_OFF_AFTER, 2 * gate.operations.longest())
        gate.in_flight.next_late = -math.inf
    call.lease, call.thread_id = os.urandom(6).hex(), threading.get_ident()
    for circuit in probed:
        circuit.lend(call.lease, now, term)
    gate.latest_probe_began(now)
    call.wait = gate.replica.claim(now, call.lease, term) if gate.replica else None
