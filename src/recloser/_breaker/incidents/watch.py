"""Looking at one gate for signs of trouble, and telling the log of incidents."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ..._errors.outcomes import SUCCESS, Outcome
from ..._rules.circuit import CLOSED, OUT_OF_DATE_AFTER, Circuit
from ..._rules.incidents import Trouble, worst_first
from ..._rules.long_answers import Answer
from ..._rules.operations import SLOWER, Operations
from ..call import Call
from ..circuit.circuits import Circuits
from ..limits.in_flight import InFlight
from ..limits.limit import SHOWN_FOR, Limit
from ..stats import Recorder
from .log import IncidentLog

# A call is hung after this many seconds, unless it is known or allowed to take longer.
HUNG_AFTER = 5.0
# Unless the state changes, looks are this many seconds apart: with calls running, and with none.
LOOK_EVERY, IDLE_LOOK_EVERY = 1.0, 5.0
# A host is failing by itself if this share of its latest calls fail, the last within these seconds.
HOST_FAILING_SHARE, HOST_FAILING_FOR = 0.2, 10.0


class Sign(NamedTuple):
    """Trouble that is there now. It lasts `until` then, if nothing happens but time passing."""

    trouble: Trouble
    began: float
    until: float
    operation: str | None = None


def sign_of_circuit(circuit: Circuit, now: float, watched_since: float) -> Sign | None:
    """For a circuit that is open, half-open or forced open.

    A trip that nobody probes runs out. One whose wait was over before this worker began to watch
    is no sign at all, since no worker may have been there to refuse a call.
    """
    if override := circuit.override:
        sign = Sign(Trouble.FORCED_OPEN, circuit.since, override.until or math.inf)
    elif circuit.probe_at < watched_since:
        return None
    else:
        sign = Sign(Trouble.REJECTING, circuit.since, circuit.probe_at + OUT_OF_DATE_AFTER)
    return sign if now <= sign.until else None


class Watch:
    """Use it under the gate's lock.

    It needs no timer. Each sign says when it began and when it will end, and a hung call is noted
    as it ends. So a look that comes late, as when the status is read, still finds the right times.
    """

    def __init__(
        self,
        log: IncidentLog,
        key: str | None,
        recorder: Recorder,
        circuits: Circuits,
        operations: Operations,
        in_flight: InFlight,
        limit: Limit,
    ) -> None:
        self._log, self._key, self._recorder, self._circuits = log, key, recorder, circuits
        self._operations, self._in_flight, self._limit = operations, in_flight, limit
        self.renew()

    def renew(self) -> None:
        self._signs: list[Sign] = []
        self._looked_at = -math.inf
        self._state_at_last_look: object = None

    def is_due(self, now: float) -> bool:
        """Whether a review might find something to tell other workers. It needs no lock."""
        if self._in_flight:
            return now >= self._looked_at + LOOK_EVERY
        return bool(self._signs) and now >= self._looked_at + IDLE_LOOK_EVERY

    def review(self, now: float) -> None:
        """Look, if the state has changed or it is time to. A review follows each failure."""
        is_host_failing = self._key is None and self.is_host_failing(now)
        self._log.weigh_failures(now, is_host_failing=is_host_failing)
        circuits = self._circuits
        state = circuits.own.generation, circuits.deciding().shown, self._limit.active is None
        if state != self._state_at_last_look or now >= self._looked_at + LOOK_EVERY:
            self._state_at_last_look = state
            self.look(now)

    def look(self, now: float) -> None:
        for sign in self._signs:
            self._note(sign, min(now, sign.until))
        self._signs, self._looked_at = [*self._holding_back(now), *self._hangs(now)], now
        for sign in self._signs:
            self._note(sign, now)
        self._log.claim_refusals(now)

    def ended(self, now: float, call: Call, outcome: Outcome) -> None:
        """Take the end of a call, before its operation has learnt from its time."""
        if (seconds := call.duration(now)) < HUNG_AFTER:
            return
        operation = call.operation
        if self.is_hung(call, now):
            answered_at = call.started + seconds
            self._note(Sign(Trouble.HANGING, call.started, now, operation.name), answered_at)
        if outcome is SUCCESS and call.is_timed and seconds > operation.timing.usual:
            answer = Answer(operation.successes, now, seconds)
            operation.long_answers = operation.long_answers.plus(answer)

    def failed(self, now: float, call: Call, error: str) -> None:
        """Take a failure, before the recorder does."""
        self._log.count_failure(now, error, call.operation.name, self._key)

    def _note(self, sign: Sign, last_seen: float) -> None:
        self._log.note(sign.trouble, sign.began, last_seen, sign.operation, self._key)

    # The signs. The public methods need no lock.

    def has_ended_sign(self, now: float) -> bool:
        """Whether some trouble has ended by itself, which the log hears of at the next review."""
        return any(sign.until < now for sign in self._signs)

    def worst(self, now: float) -> Trouble | None:
        """The worst trouble that this gate has by itself, for the other hosts to hear of."""
        kinds = [sign.trouble for sign in self._signs]
        if self.is_host_failing(now):
            kinds.append(Trouble.FAILING)
        return worst_first(kinds)[0] if kinds else None

    def is_host_failing(self, now: float) -> bool:
        """One host's brownout may be too small a share of a fleet's calls to show in the totals."""
        circuit = self._circuits.own
        evidence = circuit.evidence
        is_fresh = evidence.last_failure > max(circuit.since, now - HOST_FAILING_FOR)
        return is_fresh and min(evidence.error_rates) >= HOST_FAILING_SHARE

    def is_hung(self, call: Call, now: float) -> bool:
        """Compare with the usual time, or with the long answers of an uneven operation.

        With the longest answer of any operation, one slow answer would excuse the rest.
        """
        age, settings = call.duration(now), call.settings
        allowed = max(HUNG_AFTER, settings.slow_call or settings.call_timeout or 0)
        if age < allowed or not call.is_timed:
            return False
        operation = call.operation
        if_uneven = operation.long_answers.normal_seconds(now, operation.successes)
        usual = max(self._operations.usual_or_quickest(operation), if_uneven)
        if self._key is not None:  # A key may have had few answers, so use the family's mean too.
            total = self._recorder.stats.total
            usual = max(usual, total.seconds / (sum(total.latency.copy().values()) or 1))
        return age >= SLOWER * usual

    def _hangs(self, now: float) -> Iterator[Sign]:
        """The oldest hung call of each operation."""
        calls = self._in_flight.running()
        oldest: dict[str, Call] = {}
        old = (call for call in calls if now - call.started >= HUNG_AFTER and call.is_waiting)
        for call in sorted(old, key=lambda call: call.started):
            oldest.setdefault(call.operation.name, call)
        for operation, call in oldest.items():
            if self.is_hung(call, now):
                yield Sign(Trouble.HANGING, call.started, now, operation)

    def _holding_back(self, now: float) -> Iterator[Sign]:
        """What refuses calls, or would if the breaker were not in shadow mode."""
        circuits, signs = self._circuits, []
        circuit = circuits.deciding()
        if self._key is not None and circuit.override:  # If it is the family's, so is the trouble.
            circuit = circuits.own
        is_tripped = circuit.shown is not CLOSED
        if is_tripped and (sign := sign_of_circuit(circuit, now, self._log.started)):
            signs.append(sign if self._key is None else sign._replace(trouble=Trouble.KEYS))
        if circuit.share(now) < 1:
            signs.append(Sign(Trouble.RAMPING, circuit.ramp.began, circuit.ramp.ends))
        if limit := self._limit.active:
            until = max(now, limit.at + SHOWN_FOR)
            signs.append(Sign(Trouble.LIMITING, limit.since, until, limit.operation))
        for sign in signs:
            yield sign._replace(trouble=Trouble.SHADOW) if circuits.settings.shadow else sign
