"""A breaker at one moment, for the status route and the metrics."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..._rules.causes import Cause
from ..._rules.circuit import Change, Circuit, Override, State
from ..._rules.incidents import INCIDENTS_KEPT, Incident, Trouble
from ..._rules.operations import Operation
from ..._settings.settings import Settings
from ..configuration import SettingsOrder
from ..gate import Gate
from ..stats import Stats


class Activity(NamedTuple):
    """What each worker has of its own: the calls that are running, and its limit on them.

    Attributes:
        oldest: The age, in milliseconds, of the call that has waited longest for an answer.
        limit: The number of calls at a time that the breaker is holding them to.
        hung_for: The age, in milliseconds, of the oldest call that is hung.
        why: What makes the limit bind.
        keys: For a family, how many keys it holds.
        tripped: How many of those are open or half-open.
    """

    in_flight: int = 0
    oldest: int | None = None
    limit: int | None = None
    hung_for: int | None = None
    why: str | None = None
    keys: int | None = None
    tripped: int | None = None

    def plus(self, other: "Activity") -> "Activity":
        """Add the calls in flight, and take the larger of each other figure.

        Limits do not add up, since workers may share one. Nor do keys, since a key may be in many
        workers.
        """
        pairs: list[tuple[Any, Any]] = list(zip(self[1:], other[1:], strict=True))
        most = (max((each for each in pair if each is not None), default=None) for pair in pairs)
        return Activity(self.in_flight + other.in_flight, *most)


IDLE = Activity()


def tripped_circuits(members: Iterable[Gate], now: float) -> list[Circuit]:
    """Those of a family's keys that are open or half-open. It takes no key's lock."""
    troubled = (gate for gate in members if not gate.circuits.own.is_unforced(State.CLOSED))
    return [
        gate.circuits.own
        for gate in troubled
        if gate.circuits.deciding().shown_at(now) is not State.CLOSED
    ]


def activity_of(gate: Gate) -> Activity:
    """A gate's activity, including that of its keys if it is a family. It needs no lock."""
    members, now = list(gate.members()), gate.clock()
    activity = IDLE
    if gate.is_family:
        activity = Activity(keys=len(members), tripped=len(tripped_circuits(members, now)))
    for each in (gate, *members):
        if (limit := each.limit.active) and not limit.has_ended(now):
            activity = activity.plus(Activity(limit=limit.calls, why=limit.why))
        if each.in_flight:
            calls = each.in_flight.running()
            ages = {call: round((now - call.started) * 1000) for call in calls if call.is_waiting}
            hung = (age for call, age in ages.items() if each.watch.is_hung(call, now))
            oldest, hung_for = max(ages.values(), default=None), max(hung, default=None)
            activity = activity.plus(Activity(len(calls), oldest, hung_for=hung_for))
    if abandoned := len(gate.in_flight.abandoned):
        activity = activity.plus(Activity(abandoned))
    return activity


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A copy that no later call changes.

    Attributes:
        retry_after: Seconds until time alone changes an open state, if it will.
        override: The override in force, with `until` as seconds from now.
        since: When the state last changed, in Unix time, as are all the times but `now`.
        threshold: The run of failures that would open it now, if that rule applies.
        stats: Its own counts, or its family's.
        now: The time to give to the methods of `stats`.
        at: When it was taken.
        tripped_at: For a key that is not closed, when it tripped or was forced.
        share: The share of calls that its ramp lets through.
        is_failing: Whether a good share of its latest calls have failed.
        is_probing: Whether a probe is running.
        incidents: Its own or its family's, oldest first. Their times are on the gate's clock.
        to_unix: What to add to such a time.
        counting_since: When the totals began.
        incidents_since: No incident is missing from this time on.
        order: The order to change settings that is in force, with `until` as seconds from now.
        conflicts: For each worker that keeps its own settings against that order, why.
        members: For a family, and if asked for, the snapshots of its keys that are not closed.
        operations: Copies of this worker's busiest, slowest and failing ones.
        hosts: With a fleet, how many hosts are in each state.
        elsewhere: The worst trouble of each other host that has any.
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
    at: float
    tripped_at: float
    share: float
    ramp_ends_in: float
    is_failing: bool
    is_probing: bool
    incidents: tuple[Incident, ...]
    to_unix: float
    counting_since: float
    incidents_since: float
    order: SettingsOrder | None
    conflicts: tuple[str, ...]
    members: tuple["Snapshot", ...] = ()
    activity: Activity = IDLE
    operations: tuple[Operation, ...] = ()
    hosts: dict[State, int] | None = None
    elsewhere: dict[str, Trouble] = field(default_factory=dict)

    def calls(self, outcome: str) -> int:
        return self.stats.total.calls.get(outcome, 0)

    @property
    def latency(self) -> dict[str, float | None]:
        shares = {"p50": 0.5, "p99": 0.99}
        return {name: self.stats.percentile(self.now, share) for name, share in shares.items()}

    @property
    def keys(self) -> int | None:
        """For a family, the most keys that any of this host's workers holds."""
        return self.activity.keys

    @property
    def tripped(self) -> int | None:
        """The most tripped keys in any worker, since a key with no slot trips in one only."""
        return self.activity.tripped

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
    circuit, settings = gate.circuits.deciding(), gate.settings
    gate.recorder.file()
    gate.watch.look(now)
    to_unix = time.time() - now
    due, override = circuit.next_change, circuit.override
    left = None if due is None else due - now
    tuned = circuit.evidence.tuned_threshold() if settings.failure_rate is None else None
    share = circuit.share(now)
    stats = stats or gate.recorder.stats.copy()
    offset = gate.recorder.offset
    log, order = gate.incidents, gate.configuration.current_order
    is_failing = gate.family is None and (
        stats.is_failing(now + offset, _recovered_at(circuit) + offset)
        or gate.watch.is_host_failing(now)
    )
    born = math.inf if stats.since is None else stats.since - offset
    is_full = len(log.incidents) >= INCIDENTS_KEPT
    kept_since = log.incidents[-INCIDENTS_KEPT].began if is_full else log.kept_since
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
        stats=stats,
        now=now + offset,
        at=now + to_unix,
        tripped_at=(circuit.since if override else circuit.tripped_at) + to_unix,
        share=share,
        ramp_ends_in=circuit.ramp.ends - now,
        is_failing=is_failing,
        is_probing=_is_probing(gate, circuit, now),
        incidents=log.incidents,
        to_unix=to_unix,
        counting_since=min(log.started, born) + to_unix,
        incidents_since=kept_since + to_unix,
        order=order and order._replace(until=order.until - now),
        conflicts=(conflict,) if (conflict := gate.configuration.conflict) else (),
        activity=activity_of(gate),
        operations=gate.operations.most_notable(),
    )


def _is_probing(gate: Gate, circuit: Circuit, now: float) -> bool:
    """Another worker's probe is known by its slot, and one of ours may have outlived that."""
    if circuit.shown is not State.HALF_OPEN:
        return False
    has_own_probe = any(call.is_probe for call in gate.in_flight.running())
    return has_own_probe or any(ends > now for ends in circuit.leases.values())


def _recovered_at(circuit: Circuit) -> float:
    """When the circuit last changed state, if nothing has failed since.

    Earlier failures are over.
    """
    has_recovered = circuit.evidence.last_failure <= circuit.since and not circuit.override
    return circuit.since if circuit.changes and has_recovered else -math.inf
