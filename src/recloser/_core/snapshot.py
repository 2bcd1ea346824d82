"""A breaker at one moment, for the status route and the metrics."""

import time
from dataclasses import dataclass
from typing import NamedTuple

from .gate import Gate
from .rules.causes import Cause
from .rules.circuit import Change, Override, State
from .settings import Settings
from .stats import Stats


class Activity(NamedTuple):
    """The calls that are running.

    Attributes:
        oldest: The age of the one that has waited longest for an answer, in milliseconds.
        limit: The number of calls at a time that the breaker is holding them to.
        limited_for: For how many milliseconds.
    """

    in_flight: int = 0
    oldest: int | None = None
    limit: int | None = None
    limited_for: int | None = None

    def plus(self, other: "Activity") -> "Activity":
        """A limit is each worker's own, or the same one for all, so limits do not add up."""
        pairs = zip(self[1:], other[1:], strict=True)
        most = (max((each for each in pair if each is not None), default=None) for pair in pairs)
        return Activity(self.in_flight + other.in_flight, *most)


IDLE = Activity()


def activity_of(gate: Gate) -> Activity:
    """With its family's keys, if it has any. It needs no lock."""
    activity, now = Activity(), gate.clock()
    for each in (gate, *gate.members()):
        if (binding := each.limit.binding) and binding.has_ended(now):
            binding = None
        if each.in_flight.seated or binding:
            calls = each.in_flight.seated.copy()
            ages = [now - call.started for call in calls if call.is_waiting]
            oldest = round(max(ages) * 1000) if ages else None
            limited = (binding.calls, round((now - binding.since) * 1000)) if binding else ()
            activity = activity.plus(Activity(sum(not x.done for x in calls), oldest, *limited))
    return activity.plus(Activity(len(gate.in_flight.abandoned)))


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A copy that no later call changes.

    Attributes:
        retry_after: Seconds until time alone changes an open state, if it will.
        override: With `until` as seconds from now.
        since: When the state last changed, in Unix time, as are the times of `changes`.
        threshold: The run of failures that would open it now, if that rule applies.
        stats: Its own counts, or its family's.
        now: The time to give to the methods of `stats`.
        members: For a family, the snapshots of its keys that are not simply closed.
        keys: For a family, how many keys it holds.
        hosts: With a fleet, how many hosts are in each state.
    """

    name: str
    key: str | None
    state: State
    retry_after: float | None
    override: Override | None
    since: float
    changes: tuple[Change, ...]
    tripped_by: Cause | None
    settings: Settings
    threshold: int | None
    stats: Stats
    now: float
    members: tuple["Snapshot", ...] = ()
    keys: int | None = None
    activity: Activity = IDLE
    hosts: dict[State, int] | None = None

    def calls(self, outcome: str) -> int:
        return self.stats.total.calls.get(outcome, 0)

    @property
    def latency(self) -> dict[str, float | None]:
        shares = {"p50": 0.5, "p99": 0.99}
        return {name: self.stats.percentile(self.now, share) for name, share in shares.items()}

    @property
    def tripped(self) -> int | None:
        """For a family, how many of its keys are open or half-open."""
        states = [member.state for member in self.members]
        return None if self.keys is None else len(states) - states.count(State.CLOSED)

    @property
    def cause(self) -> str | None:
        """Why it is in this state. For an outage that is what began it, not the latest probe."""
        if self.state is State.CLOSED or self.override:
            return str(self.changes[-1].cause) if self.changes else None
        return self.tripped_by and str(self.tripped_by)


def read(gate: Gate, stats: Stats | None = None) -> Snapshot:
    """Read a gate. Members of a family can be given the one copy of their stats."""
    return gate.update(_read, gate, stats)


def _read(now: float, gate: Gate, stats: Stats | None) -> Snapshot:
    circuit, settings = gate.ruling(), gate.settings
    gate.recorder.file()
    to_unix = time.time() - now
    due, override = circuit.next_change, circuit.override
    left = None if due is None else due - now
    tuned = circuit.evidence.tuned_threshold() if settings.failure_rate is None else None
    return Snapshot(
        name=gate.name,
        key=gate.key,
        state=circuit.shown,
        retry_after=left if circuit.shown is State.OPEN else None,
        override=override and override._replace(until=left),
        since=circuit.since + to_unix,
        changes=tuple(each._replace(at=each.at + to_unix) for each in circuit.changes),
        tripped_by=circuit.tripped_by,
        settings=settings,
        threshold=settings.failure_threshold or tuned,
        stats=stats or gate.recorder.stats.copy(),
        now=now + gate.recorder.offset,
        activity=activity_of(gate),
    )
