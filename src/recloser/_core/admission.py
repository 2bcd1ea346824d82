"""Whether a call may go. The lock is held."""

import math
import os
import time
from collections.abc import Callable
from functools import partial

from . import counting
from .errors import BreakerError, BulkheadFullError, CircuitOpenError
from .gate_state import GateState
from .limit import BULKHEAD
from .nesting import mark_rejection
from .outcomes import FAILURE
from .permit import OVERRUN, Permit
from .rules.circuit import CLOSED, WRITTEN_OFF_AFTER, Circuit
from .rules.crowding import GO, REFUSE, WAIT
from .rules.ramp import TRICKLE

# An error itself, in a local of a frame that raises it, would be a reference cycle.
MakeError = Callable[[], BreakerError]


def decide(now: float, gate: GateState, permit: Permit) -> None:
    """Admit a call, refuse it, or give it something to wait for first."""
    waited, permit.wait = permit.wait, None
    permit.settings, permit.generation, permit.started = gate.settings, gate.circuit.generation, now
    if permit.lease is not None and _has_claimed(
        now, gate, permit, bool(waited and waited.answered)
    ):
        return
    kin = permit.parent
    if kin and kin.outcome is None and kin.generation == gate.circuit.generation:
        permit.weighed = kin.weighed
        permit.inside_retry = kin.settings.retry is not None and kin.retries
        gate.in_flight.unseated.add(permit)
        return
    permit.parent = None
    if kin and kin.outcome is FAILURE:
        permit.failed_parent = kin
    if not permit.refusable:
        permit.weighed = gate.ruling().shown is CLOSED
    elif refusal := _refusal(now, gate, permit, is_nested=bool(kin)):
        if not gate.settings.shadow:
            raise reject(now, gate, refusal())
        gate.recorder.counts(now).count("would_reject")
        permit.weighed = False
    elif permit.wait:
        return
    _let_go(now, gate, permit)


def reject(now: float, gate: GateState, error: BreakerError) -> BreakerError:
    gate.recorder.counts(now).count("rejected")
    gate.audience.tell("reject", gate.name, gate.key, error)
    mark_rejection()
    return error


def _open_error(gate: GateState, circuit: Circuit, wait: float) -> CircuitOpenError:
    error = CircuitOpenError(gate.name, wait, key=gate.key)
    error.cause, error.last_error = circuit.why
    return error


def _has_claimed(now: float, gate: GateState, permit: Permit, is_answered: bool) -> bool:
    """Whether a call that asked the store for a probe's slot goes as a probe. It may raise."""
    probed = gate.half_open_circuits()
    if is_answered or not (gate.replica and gate.replica.is_cut_off):
        is_granted = is_answered and probed and all(permit.lease in each.leases for each in probed)
        if not is_granted:
            counting.end_lease(now, gate, permit)
            gate.in_flight.remove(permit)
            permit.lease = None
            if probed and not gate.settings.shadow:
                raise reject(now, gate, _open_error(gate, probed[0], 0.0))
    return permit.lease is not None


def _refusal(now: float, gate: GateState, permit: Permit, *, is_nested: bool) -> MakeError | None:
    """Give a call its place or a wait for one, or else say why not."""
    settings = gate.settings
    if not gate.is_calm and (refusal := _circuits_refusal(now, gate, permit, is_nested=is_nested)):
        return refusal
    if is_nested:
        return None
    verdict = GO
    if settings.max_concurrency is None:
        verdict = gate.limit.ask(now, permit, is_routine=gate.ruling().is_running(CLOSED))
    if verdict is WAIT and not settings.shadow:
        permit.wait = permit.pooled
        return None
    if verdict is not REFUSE and not gate.in_flight.seat(permit, settings.places):
        verdict = gate.limit.refuse(now, settings.max_concurrency, BULKHEAD)
    if verdict is not REFUSE:
        return None
    gate.review_soon()
    return partial(BulkheadFullError, gate.name, key=gate.key)


def _circuits_refusal(
    now: float, gate: GateState, permit: Permit, *, is_nested: bool
) -> MakeError | None:
    settings = gate.settings
    for circuit in gate.half_open_circuits():
        if circuit.lapse(now, settings) and gate.replica:
            gate.replica.lapsed(now)
    if gate.fleet and gate.fleet.state is CLOSED:
        gate.fleet = None
    permit.generation, ruling = gate.circuit.generation, gate.ruling()
    for circuit in (ruling, *gate.half_open_circuits()):
        if (wait := circuit.blocked_for(now, settings)) is not None:
            return partial(_open_error, gate, circuit, wait)
    is_new = not (is_nested or (permit.pooled and permit.pooled.has_waited))
    if is_new and (share := ruling.share(now)) < 1 and not gate.pacer.lets_through(now, share):
        return partial(_open_error, gate, ruling, 1 / TRICKLE)
    return None


def _let_go(now: float, gate: GateState, permit: Permit) -> None:
    if permit not in gate.in_flight.seated:
        gate.in_flight.unseated.add(permit)
    if permit.pooled:
        permit.pooled.sit()
    if gate.is_calm:
        return
    permit.weighed = permit.weighed and not gate.ruling().override
    if permit.weighed and gate.half_open_circuits():
        _lend(now, gate, permit)


def _lend(now: float, gate: GateState, permit: Permit) -> None:
    settings, probed = gate.settings, gate.half_open_circuits()
    term = probed[0].lease_term(now, settings)
    if settings.call_timeout and gate.clock is time.monotonic:
        term += OVERRUN  # or another probe slips in while this one's timeout is being raised
    if not (settings.call_timeout or settings.slow_call):  # half-open has to end
        permit.late_after = max(term, WRITTEN_OFF_AFTER, gate.limit.far)
        gate.in_flight.next_late = -math.inf
    permit.lease = os.urandom(6).hex()
    for circuit in probed:
        circuit.lend(permit.lease, now, term)
    permit.wait = gate.replica.claim(now, permit.lease, term) if gate.replica else None
