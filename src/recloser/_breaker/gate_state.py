"""What a gate holds. Its lock guards all of it, but for what says otherwise."""

import math
from collections.abc import Callable, Iterable
from typing import Self

from .._errors.error_log import ErrorLog
from .._errors.outcomes import Outcome
from .._rules import fleet
from .._rules.backoff import Budget
from .._rules.circuit import CLOSED, HALF_OPEN, OPEN, Circuit
from .._rules.operations import MOST_FOR_A_KEY, MOST_OPERATIONS, Operations
from .._rules.ramp import Pacer
from .._rules.sparing import Sparing
from .._runtime.lock import Lock
from .._settings.settings import Settings
from .._threads.pool_table import number_of
from .call import Call, Clock
from .events import Audience
from .in_flight import InFlight
from .limit import Limit
from .replication import Replication
from .stats import Recorder

REVIEW_EVERY = 1.0  # seconds, while calls are being made


class GateState:
    """The parts of one breaker.

    Attributes:
        family: For a key of a family, the family's gate. The key shares its lock, stats and
            listeners, and obeys its override.
        members: For a family's gate, gives those of its keys.
        fleet: The circuit of all the hosts, while that is not closed.
        updated: The time of the latest review.
        review_at: Before this time, neither time nor a success can change what the gate decides.
        is_calm: Whether, until then, the circuit and the limit's rules let every call through.
        successes: How many calls have succeeded while it was calm. The circuit and the other
            workers are told of them in one piece, at the next review or failure.
        sent: The number of the last call that was sent.
        last_answered: The highest number of a call that has been answered.
        sparing: How the spared calls of the latest outage have gone.
    """

    def __init__(
        self, name: str, settings: Settings, clock: Clock, family: Self | None, key: str | None
    ) -> None:
        self.name, self.key, self.settings, self.clock = name, key, settings, clock
        self.family: Self | None = family
        self.members: Callable[[], Iterable[Self]] = tuple
        self.lock: Lock = family.lock if family else Lock()
        self.recorder: Recorder = family.recorder if family else Recorder()
        self.audience: Audience = Audience(self.lock, family.audience if family else None)
        self.error_log: ErrorLog = family.error_log if family else ErrorLog(clock)
        self.replica: Replication | None = None
        self.fleet: Circuit | None = None
        self.updated = now = clock()
        self.circuit, self.budget, self.in_flight = Circuit(since=now), Budget(now), InFlight()
        self.pacer, self.sent, self.last_answered = Pacer(), 0, 0
        self.forget_operations(number_of(repr((name, key))))
        self._probes_seen: set[str] = set()
        self._probe_seen_at, self._is_tripped = -math.inf, False
        self.successes, self.succeeded_at = 0, now
        self.review_soon()
        self.skips_waits = False

    def forget_operations(self, dependency: int) -> None:
        self.operations = Operations(MOST_FOR_A_KEY if self.family else MOST_OPERATIONS)
        self.limit = Limit(dependency, self.operations, self.in_flight)
        self.sparing = Sparing(-math.inf)

    def belong_to(self, namespace: str) -> None:
        """Tell its calls from those of another registry's breaker that has the same name."""
        self.limit.dependency = number_of(repr((namespace, self.name, self.key)))

    def settle(self, call: Call, outcome: Outcome, error: BaseException | None) -> None:
        raise NotImplementedError

    def heard(self, now: float) -> None:
        self.limit.heard_at = now

    def deciding(self) -> Circuit:
        """The circuit that decides: its own, unless only its family has an override."""
        if self.family and self.family.circuit.override and not self.circuit.override:
            return self.family.circuit
        return self._own_or_fleets()

    def _own_or_fleets(self) -> Circuit:
        own = self.circuit
        if self.fleet is None or own.override or own.state is OPEN or self.settings.shadow:
            return own
        return self.fleet if fleet.is_followed_by(own, self.updated) else own

    def half_open_circuits(self) -> list[Circuit]:
        """Those that a call would be a probe of."""
        deciding = self.deciding()
        both = [deciding, self.circuit] if deciding is self.fleet else [deciding]
        return [each for each in both if each.is_running(HALF_OPEN)]

    def latest_probe_began(self, now: float) -> float:
        """For another worker's probe, that is when this one first noticed it."""
        probes = {lease for circuit in self.half_open_circuits() for lease in circuit.leases}
        if probes - self._probes_seen:
            self._probe_seen_at = now
        self._probes_seen = probes
        return self._probe_seen_at

    def announce(self) -> None:
        self.audience.announce(self.name, self.key, self._own_or_fleets())

    def follow_time(self, now: float) -> None:
        self.announce()
        self.circuit.advance(now)
        if self.fleet:
            self.fleet.advance(now)
        self.announce()
        was_tripped, self._is_tripped = self._is_tripped, self._own_or_fleets().state is not CLOSED
        if self._is_tripped and not was_tripped:
            self.sparing = Sparing(now)
        if self.settings.max_concurrency is None:
            self.limit.follow_time(now, is_flowing=self.circuit.state is CLOSED)
        binding = self.limit.review_binding(now)
        is_told = binding is not None and not self.settings.places
        self.audience.announce_limit(self.name, self.key, str(binding) if is_told else None)

    def review_soon(self) -> None:
        self.review_at, self.is_calm = -math.inf, False

    def plan_review(self, now: float) -> None:
        """Work out for how long the present state will hold. If in doubt, that is no time."""
        circuit, settings = self.deciding(), self.settings
        until = min(now + REVIEW_EVERY, self.in_flight.next_late)
        if circuit.override:
            for member in self.members():
                member.review_soon()
        elif self.replica and not self.replica.joined:
            pass
        elif circuit.state is OPEN:
            self.review_at = min(until, circuit.probe_at)
        elif circuit.state is CLOSED and circuit.share(now) == 1:
            if settings.max_concurrency is None:
                until = min(until, self.limit.steady_until)
            self.review_at = min(until, circuit.evidence.steady_until(now, settings))
            self.is_calm = now < self.review_at

    @property
    def has_late_call(self) -> bool:
        return bool(self.in_flight) and self.clock() >= self.in_flight.next_late
