"""What a gate holds. Its lock guards all of it, but for what says otherwise."""

import math
from collections.abc import Callable, Iterable
from typing import Self

from .events import Audience
from .in_flight import InFlight
from .limit import Limit
from .lock import Lock
from .outcomes import Outcome
from .permit import Clock, Permit, Terms
from .replication import Replication
from .rules import fleet
from .rules.backoff import Budget
from .rules.circuit import CLOSED, HALF_OPEN, OPEN, Circuit
from .rules.ramp import Pacer
from .settings import Settings
from .stats import STEP, Recorder
from .uncounted import Uncounted


class GateState:
    """The parts of one breaker, and the terms that follow from them.

    Attributes:
        head: For a key of a family, the family's gate. The key shares its lock, stats and
            listeners, and obeys its override.
        members: For a family's gate, gives those of its keys.
        fleet: The circuit of all the hosts, while that is not closed.
        updated: The time of the latest decision.
    """

    __slots__ = (
        "__weakref__", "audience", "budget", "circuit", "clock", "fleet", "head", "in_flight",
        "key", "limit", "lock", "members", "name", "pacer", "recorder", "replica", "settings",
        "skips_waits", "terms", "uncounted", "updated",
    )  # fmt: skip

    def __init__(
        self, name: str, settings: Settings, clock: Clock, head: Self | None, key: str | None
    ) -> None:
        self.name, self.key, self.settings, self.clock = name, key, settings, clock
        self.head: Self | None = head
        self.members: Callable[[], Iterable[Self]] = tuple
        self.lock: Lock = head.lock if head else Lock()
        self.recorder: Recorder = head.recorder if head else Recorder()
        self.audience: Audience = Audience(self.lock, head.audience if head else None)
        self.replica: Replication | None = None
        self.fleet: Circuit | None = None
        self.updated = now = clock()
        self.circuit, self.budget, self.in_flight = Circuit(since=now), Budget(now), InFlight()
        self.limit, self.pacer = Limit(name, key, self.in_flight), Pacer()
        self.terms, self.uncounted = Terms(self, settings, 0), Uncounted()
        self.skips_waits = False

    def settle(self, permit: Permit, outcome: Outcome, error: BaseException | None) -> None:
        raise NotImplementedError

    def heard(self, now: float) -> None:
        self.limit.heard_at = now

    def ruling(self) -> Circuit:
        """The circuit that decides: its own, unless only its family has an override."""
        if self.head and self.head.circuit.override and not self.circuit.override:
            return self.head.circuit
        return self._own_or_fleets()

    def _own_or_fleets(self) -> Circuit:
        own = self.circuit
        if self.fleet is None or own.override or own.state is OPEN or self.settings.shadow:
            return own
        return self.fleet if fleet.is_followed_by(own, self.updated) else own

    def half_open_circuits(self) -> list[Circuit]:
        """Those that a call would be a probe of."""
        ruling = self.ruling()
        both = [ruling, self.circuit] if ruling is self.fleet else [ruling]
        return [each for each in both if each.is_running(HALF_OPEN)]

    def announce(self) -> None:
        self.audience.announce(self.name, self.key, self._own_or_fleets())

    def follow_time(self, now: float) -> None:
        self.announce()
        self.circuit.advance(now)
        if self.fleet:
            self.fleet.advance(now)
        self.announce()
        if self.settings.max_concurrency is None:
            self.limit.follow_time(now, is_flowing=self.circuit.state is CLOSED)
        binding = self.limit.review_binding(now)
        self.audience.announce_limit(self.name, self.key, None if self.settings.places else binding)

    def current_terms(self) -> Terms:
        terms, generation = self.terms, self.circuit.generation
        if terms.generation != generation or terms.settings is not self.settings:
            self.terms = Terms(self, self.settings, generation)
        return self.terms

    def extend_terms(self, now: float) -> None:
        """Work out until when calls can be admitted or refused with no new decision."""
        terms, circuit, settings = self.current_terms(), self.ruling(), self.settings
        until = min((now // STEP + 1) * STEP, self.in_flight.next_late)
        if circuit.override:
            for member in self.members():
                member.terms.expire()
        elif self.replica and not self.replica.joined:
            pass
        elif circuit.state is OPEN:
            if not (settings.shadow or self.audience.listeners("reject")):
                terms.probe_at, (cause, error) = circuit.probe_at, circuit.why
                terms.refusal = {
                    "name": self.name,
                    "key": self.key,
                    "cause": cause,
                    "last_error": error,
                }
                terms.refuses_until = min(until, circuit.probe_at)
        elif circuit.state is CLOSED and circuit.share(now) == 1:
            if settings.max_concurrency is None:
                until = min(until, self.limit.steady_until)
            terms.listeners = self.audience.listeners("success")
            terms.late_after = self.limit.latency.late_after
            terms.until = min(until, circuit.evidence.steady_until(now, settings))
            terms.plain_until = terms.until if settings.plain and not terms.listeners else -math.inf

    @property
    def has_uncounted(self) -> bool:
        """Whether a refresh might find calls that took no lock."""
        return self.uncounted.latest is not None or self.terms.refuses_until > -math.inf

    @property
    def has_late_call(self) -> bool:
        return bool(self.in_flight) and self.clock() >= self.in_flight.next_late
