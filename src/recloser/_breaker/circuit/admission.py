"""Which calls go while a circuit is open, half-open, forced, or letting traffic back gradually.

A *probe* is a call that decides whether a half-open circuit closes. A *trial* is a call of a spared
operation, which goes alone to show whether such operations still work. It decides nothing else.
"""

import math
import os
import threading
import time
from dataclasses import replace

from ..._errors.errors import CircuitOpenError
from ..._rules import crowding
from ..._rules.circuit import CLOSED, HALF_OPEN, OPEN, WRITTEN_OFF_AFTER, Circuit
from ..._rules.operations import Operations
from ..._rules.ramp import TRICKLE, Pacer
from ..._runtime import event_loops
from ..call import OVERRUN, Call, Standing
from ..lateness import Lateness
from ..waits import Pause, StoreWait
from .circuits import Circuits

LONGEST_VERDICT_WAIT = 1.0  # Callers wait for this many seconds at most to see how a probe goes.


class Admission:
    """Asks the circuits about a call, and follows the probes. Use it under the gate's lock."""

    def __init__(self, circuits: Circuits, operations: Operations) -> None:
        self._circuits, self._operations = circuits, operations
        self.renew()

    def renew(self) -> None:
        self._pacer = Pacer()
        # The probes and trials that others may wait for, each with the thread that it runs on.
        self._watched: dict[Call, int] = {}
        self._leases_seen: set[str] = set()
        self._newest_probe_seen_at = -math.inf

    # Deciding

    def admit_as_part_of_parent(self, call: Call, parent: Call) -> bool:
        """Let a call go as part of the one that it is inside, if that one's admission holds."""
        standing, generation = parent.standing, self._circuits.own.generation
        is_still_spared = standing.is_spared and not self._circuits.deciding().override
        if parent.outcome is not None or not (is_still_spared or standing.generation == generation):
            return False
        call.standing = Standing(generation, standing.affects_state, is_part_of_parent=True)
        return True

    def ask(self, now: float, call: Call, may_probe: bool) -> CircuitOpenError | Pause | None:
        """Give the call its standing, and say what keeps it from going, if anything does.

        Args:
            may_probe: False if the store has just denied this call a probe's slot.
        """
        circuits = self._circuits
        circuit = circuits.deciding()
        if circuit.state is not OPEN and call.refusable:
            circuits.close_if_out_of_date(now)
            circuit = circuits.deciding()
        call.standing = circuits.usual_standing
        if not call.refusable:
            self._exempt(call, circuit)
            return None
        if circuit.override or not call.settings.is_self_tuned:
            return self._refusal(now, call, circuit, may_probe)

        awaits_trial = False
        if circuit.state is not CLOSED and self._is_spared(now, call, circuit):
            # Spared calls go one at a time until one of them has been answered.
            if (trial := circuits.sparing.ahead_of(call)) is None:
                call.standing = replace(call.standing, affects_state=False, is_spared=True)
                return None
            awaits_trial = not self._is_slow(now, trial)
        refusal = self._refusal(now, call, circuit, may_probe and not awaits_trial)
        if refusal is None:
            return None
        if call.must_go():
            self._exempt(call, circuit)
            return None
        is_undecided = awaits_trial or self._has_young_probe(now, call, circuit)
        if is_undecided and self._can_wait(now, call):
            return Pause(call.since_arrival(now), time.sleep)
        return refusal

    def _exempt(self, call: Call, circuit: Circuit) -> None:
        """Let a call go whatever the state. It is no probe, so only a closed circuit counts it."""
        if circuit.state is not CLOSED:
            call.standing = replace(call.standing, affects_state=False)

    def _refusal(
        self, now: float, call: Call, circuit: Circuit, may_probe: bool
    ) -> CircuitOpenError | None:
        """The error, if the circuit has no room for the call, not even as a probe."""
        if (wait := self._blocked_for(now, circuit, may_probe)) is None:
            if call.parent or self._passes_ramp(now, call, circuit):
                return None
            wait = 1 / TRICKLE
        error = CircuitOpenError(call.gate.name, wait, key=call.gate.key)
        error.cause, error.last_error = self._circuits.why
        return error

    def _blocked_for(self, now: float, circuit: Circuit, may_probe: bool) -> float | None:
        settings = self._circuits.settings
        if (wait := circuit.blocked_for(now, settings)) is not None:
            return wait
        for probed in self._circuits.half_open():
            if (wait := probed.blocked_for(now, settings) if may_probe else 0.0) is not None:
                return wait
        return None

    def _is_spared(self, now: float, call: Call, circuit: Circuit) -> bool:
        return self._circuits.sparing.spares(
            now, call.operation, self._operations, (circuit.operation,), circuit.is_only_throttled
        )

    def _passes_ramp(self, now: float, call: Call, circuit: Circuit) -> bool:
        """A gradual return chooses among requests, but not among operations that never failed."""
        if (share := circuit.share(now)) == 1 or call.is_paced:
            return True
        request, gate = call.request, call.gate
        if request and (gate in request.let_through_by or gate in request.answered_by):
            return True
        if self._circuits.sparing.is_answering and self._is_spared(now, call, circuit):
            return True
        call.is_paced = self._pacer.lets_through(now, share)
        if call.is_paced and request:
            request.let_through_by |= {gate}
        return call.is_paced

    # Waiting to see how a probe or a trial goes

    def _is_slow(self, now: float, trial: Call) -> bool:
        return now - trial.started >= crowding.slow_after(trial.operation.timing)

    def _has_young_probe(self, now: float, call: Call, circuit: Circuit) -> bool:
        if circuit.state is not HALF_OPEN:
            return False
        self._note_new_probes(now)
        slow_after = crowding.slow_after(self._operations.timing_of(call.operation))
        return now - self._newest_probe_seen_at < min(slow_after, LONGEST_VERDICT_WAIT)

    def _note_new_probes(self, now: float) -> None:
        """Another worker's probe is taken to begin when this worker first notices it."""
        leases = {lease for circuit in self._circuits.half_open() for lease in circuit.leases}
        if leases - self._leases_seen:
            self._newest_probe_seen_at = now
        self._leases_seen = leases

    def _can_wait(self, now: float, call: Call) -> bool:
        if call.gate.clock is not time.monotonic or call.settings.shadow:
            return False
        if call.since_arrival(now) >= LONGEST_VERDICT_WAIT:
            return False
        if not call.blocks:
            return event_loops.on_event_loop()
        # A call that blocks must not hold up the very call that it waits for.
        here = threading.get_ident()
        is_here = any(thread == here and not each.done for each, thread in self._watched.items())
        return not (is_here or event_loops.on_event_loop())

    # Probes and trials

    def begin_probe_or_trial(self, now: float, call: Call) -> StoreWait | None:
        """Make a call that is going a probe or a trial, if it is one.

        Returns:
            The wait for the store to grant a probe its slot, after which comes `confirm_probe`.
        """
        circuits = self._circuits
        circuit = circuits.deciding()
        if circuit.override:
            call.standing = replace(call.standing, affects_state=False)
        elif call.standing.is_spared:
            if not (circuits.sparing.is_answering or circuit.is_only_throttled):
                circuits.sparing.on_trial = call
                self._watch(call)
        elif call.standing.affects_state and (probed := circuits.half_open()):
            return self._make_probe(now, call, probed)
        return None

    def _make_probe(self, now: float, call: Call, probed: list[Circuit]) -> StoreWait | None:
        settings, replica = call.settings, self._circuits.replica
        lease, seconds = os.urandom(6).hex(), probed[0].lease_length(now, settings)
        if settings.call_timeout and call.gate.clock is time.monotonic:
            seconds += OVERRUN  # Otherwise another probe slips in while this one is timing out.
        if not (settings.call_timeout or settings.slow_call):
            # A probe that hangs has to become late, or the circuit would stay half-open for good.
            allowed = max(seconds, WRITTEN_OFF_AFTER, 2 * self._operations.longest())
            call.lateness = Lateness(call.started, allowed)
        call.standing = replace(call.standing, lease=lease)
        self._watch(call)
        for circuit in probed:
            circuit.lend(lease, now, seconds)
        self._note_new_probes(now)
        return replica.claim(now, lease, seconds) if replica else None

    def confirm_probe(self, _now: float, call: Call, has_store_answered: bool) -> bool:
        """Whether a call that asked the store for a probe's slot may go as that probe."""
        circuits, lease = self._circuits, call.standing.lease
        if has_store_answered:
            probed = circuits.half_open()
            is_granted = bool(probed) and all(lease in each.leases for each in probed)
        else:
            is_granted = circuits.replica is not None and circuits.replica.is_cut_off
        if is_granted:
            call.standing = Standing(circuits.own.generation, lease=lease)
        return is_granted

    def pass_streaming_probes(self, now: float) -> None:
        """A probe that streams may never end, so it passes if it still runs as its slot ends."""
        streams = [x for x in self._watched if not (x.is_waiting or x.done or x.outcome)]
        for circuit in self._circuits.half_open():
            for probe in streams:
                if circuit.leases.get(probe.standing.lease or "", math.inf) <= now:
                    self._circuits.pass_early(now, probe)

    def _watch(self, call: Call) -> None:
        self._watched = {each: thread for each, thread in self._watched.items() if not each.done}
        self._watched[call] = threading.get_ident()

    def forget(self, call: Call) -> None:
        """The call has ended, or is to be decided anew."""
        if call in self._watched:
            del self._watched[call]
            self._circuits.sparing.end_trial(call)
