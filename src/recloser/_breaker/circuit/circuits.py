"""The circuits that decide for one breaker: which of them does, and what it is told."""

import math
from dataclasses import replace
from weakref import WeakKeyDictionary

from ..._errors.failures import Failure
from ..._errors.outcomes import FAILURE, IGNORED, SUCCESS, Outcome
from ..._rules import fleet
from ..._rules.circuit import CLOSED, HALF_OPEN, OPEN, Circuit, Override, Sample
from ..._rules.crowding import BRIEF
from ..._rules.sparing import Sparing
from ..._settings.settings import Settings
from ..call import Call, Standing
from ..events import Audience
from .replication import Replication


class Circuits:
    """A breaker has its own circuit, and may have to follow its family's or the fleet's.

    Use it under the gate's lock.

    Attributes:
        own: This host's, as far as this worker knows.
        fleet: The circuit of all the hosts together, while that is not closed.
        replica: The link to the other workers, if there are any.
        sparing: How the spared calls of the latest outage have gone.
        usual_standing: That of a call which is admitted now, with nothing special about it.
        why: Why the deciding circuit refuses calls, and the class of the error that opened it.
        successes: How many the totals have, but the circuit has not been told of. It hears of them
            together, at the next review or failure, so that the store gets one entry for all.
    """

    def __init__(
        self, now: float, settings: Settings, audience: Audience, family: "Circuits | None"
    ) -> None:
        self.settings, self._audience, self._family = settings, audience, family
        self.replica: Replication | None = None
        self.own = Circuit(since=now)
        self.renew(now)

    def renew(self, now: float) -> None:
        self.own = Circuit(since=now, generation=self.own.generation + 1)
        self.fleet: Circuit | None = None
        self.sparing: Sparing[Call] = Sparing(-math.inf)
        self._is_tripped = False
        self.usual_standing, self.why = Standing(self.own.generation), self.own.why
        self.successes, self._succeeded_at, self._reviewed_at = 0, now, now
        self._last_answered = 0  # The highest `number` of a call that has succeeded.
        self._held_successes: WeakKeyDictionary[Call, int] | None = None

    # Which circuit decides

    def deciding(self) -> Circuit:
        """The family's if only that has an override, or else the host's or the fleet's."""
        if self._family is not None and self._family.own.override and not self.own.override:
            return self._family.own
        return self.own if self.fleet is None else self._own_or_fleets()

    def _own_or_fleets(self) -> Circuit:
        own = self.own
        if self.fleet is None or own.override or own.state is OPEN or self.settings.shadow:
            return own
        return self.fleet if fleet.is_followed_by(own, self._reviewed_at) else own

    def half_open(self) -> list[Circuit]:
        """The circuits that a call would be a probe of."""
        deciding = self.deciding()
        both = [deciding, self.own] if deciding is self.fleet else [deciding]
        return [each for each in both if each.is_unforced(HALF_OPEN)]

    # Results

    def weigh(self, now: float, call: Call, outcome: Outcome, failure: Failure | None) -> None:
        """Put a call's result before the circuit's rules, if it has any bearing on them."""
        standing, parent = call.standing, call.parent
        if standing.is_spared:
            return self._weigh_spared(now, outcome, failure)
        if parent is not None and parent.outcome is FAILURE and standing.lease is None:
            if outcome is SUCCESS:
                return self._hold_success(parent, standing.affects_state)
            self.release_successes(now, parent)
        if not standing.affects_state or standing.generation != self.own.generation:
            return self.end_lease(now, call)
        if outcome is SUCCESS and standing.lease is None:
            self.succeeded(now, 1, call.number)
        elif failure:
            self._take(self._sample_of(now, call, failure))
        else:
            self._take(Sample(now, outcome, lease=standing.lease))

    def succeeded(self, at: float, calls: int, highest_number: int) -> None:
        """Take the successes of calls that are neither probes nor out of date."""
        self.successes, self._succeeded_at = self.successes + calls, at
        self._last_answered = max(self._last_answered, highest_number)

    def pass_early(self, now: float, probe: Call) -> None:
        """Count a probe as a success although it has not ended. Its real end then says nothing."""
        self.weigh(now, probe, SUCCESS, None)
        probe.standing = replace(probe.standing, affects_state=False)

    def end_lease(self, now: float, call: Call) -> None:
        """Free the slot of a probe whose result says nothing."""
        if call.standing.lease is not None:
            self._take(Sample(now, IGNORED, 0, lease=call.standing.lease))

    def _weigh_spared(self, now: float, outcome: Outcome, failure: Failure | None) -> None:
        if outcome is SUCCESS:
            self.sparing.answered()
            self._take(Sample(now, SUCCESS, is_spared=True))
        elif failure:
            self.sparing.failed(could_connect=failure.could_connect)

    def _hold_success(self, parent: Call, affects_state: bool) -> None:
        """Put off counting a success that came inside a call which has already failed by lateness.

        Otherwise quick calls inside a hung one would end the run of failures that it is part of.
        """
        if self._held_successes is None:
            self._held_successes = WeakKeyDictionary()
        self._held_successes[parent] = self._held_successes.get(parent, 0) + affects_state

    def release_successes(self, now: float, parent: Call) -> None:
        """Count the successes that were held back inside this call."""
        if self._held_successes and (calls := self._held_successes.pop(parent, 0)):
            self._take(Sample(now, SUCCESS, calls))

    def _sample_of(self, now: float, call: Call, failure: Failure) -> Sample:
        return Sample(
            now,
            FAILURE,
            retry_after=failure.retry_after,
            lease=call.standing.lease,
            error=failure.kind,
            operation=call.operation.name,
            is_throttled=failure.is_throttled,
            is_overtaken=call.number < self._last_answered,
            is_cheap=self.settings.is_self_tuned and call.duration(now) < BRIEF,
        )

    def _take_successes(self) -> None:
        calls, self.successes = self.successes, 0
        if calls:
            self._take(Sample(self._succeeded_at, SUCCESS, calls))

    def _take(self, sample: Sample) -> None:
        self._take_successes()  # They came first.
        if self.own.take(sample, self.settings) and self.replica:
            self.replica.sampled(sample)
        self._announce()

    # Orders, and news from other workers

    def force(self, now: float, override: Override | None) -> None:
        """Put an override in force, or with None lift it and close."""
        self.own.force(override, now)
        if self.replica:
            self.replica.forced(now, override)

    def restore(self, now: float, override: Override | None) -> None:
        """Go back to this override, or with None to the state that was underneath."""
        self.own.restore(override, now)
        if self.replica:
            self.replica.forced(now, override)

    def adopt(self, shared: Circuit) -> None:
        """Take the host's circuit, as the store has it, in place of this worker's."""
        own = self.own
        is_same_state = (shared.state, shared.shown) == (own.state, own.shown)
        is_same = is_same_state and (shared.override is None) == (own.override is None)
        shared.generation = own.generation if is_same else own.generation + 1
        self.own = shared

    def follow_fleet(self, circuit: Circuit | None) -> None:
        """Take the fleet's circuit, or None if it is closed or unknown."""
        self.fleet = circuit

    def close_if_out_of_date(self, now: float) -> None:
        """Calls are not refused on evidence from long ago."""
        for circuit in self.half_open():
            if circuit.lapse(now, self.settings) and self.replica:
                self.replica.lapsed(now)
        if self.fleet and self.fleet.state is CLOSED:
            self.fleet = None
        self._follow_generation()

    def _follow_generation(self) -> None:
        if self.usual_standing.generation != self.own.generation:
            self.usual_standing = Standing(self.own.generation)

    # Time

    def begin_review(self, now: float) -> None:
        """Apply what came before anything that the review may find."""
        if (family := self._family) and family.own.override:
            family.own.advance(now)
            family._announce()
        self._take_successes()
        self._reviewed_at = now

    def follow_time(self, now: float) -> None:
        """Make and announce the changes of state that time has brought about."""
        self._take_successes()
        self._announce()
        self.own.advance(now)
        if self.fleet:
            self.fleet.advance(now)
        self._announce()
        was_tripped, self._is_tripped = self._is_tripped, self._own_or_fleets().state is not CLOSED
        if self._is_tripped and not was_tripped:
            self.sparing = Sparing(now)
        self._follow_generation()
        self.why = self.deciding().why

    def steady_until(self, now: float) -> float:
        """The time before which neither time nor a success can change the state.

        If that cannot be told, it is minus infinity, so that every call has a review.
        """
        circuit = self.deciding()
        if self.replica and not self.replica.joined:
            return -math.inf
        if circuit.override:
            return math.inf if circuit.override.until is None else circuit.override.until
        if circuit.state is OPEN:
            return circuit.probe_at
        if circuit.state is CLOSED and circuit.share(now) == 1:
            return circuit.evidence.steady_until(now, self.settings)
        return -math.inf

    def _announce(self) -> None:
        self._audience.announce(self._own_or_fleets())
