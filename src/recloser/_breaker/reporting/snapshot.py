"""A breaker at one moment, for the status route and the metrics."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ..._rules.causes import Cause
from ..._rules.circuit import Change, Circuit, Override, State
from ..._rules.operations import SLOWER, Operation
from ..._settings.settings import Settings
from ..call import Call
from ..gate import Gate
from ..stats import Stats

# A call is hung after this many seconds, unless it is known or allowed to take longer.
HUNG_AFTER = 5.0
# Hold-ups seen within this many seconds count as one. A dashboard in a background tab polls every
# 10.
SAME_HOLD_UP_WITHIN = 15.0

# For each gate that had a limit or a hang when last read, this holds when that began and when it
# was read.
_hold_ups: WeakKeyDictionary[Gate, tuple[float, float]] = WeakKeyDictionary()


class Activity(NamedTuple):
    """What each worker has of its own: the calls that are running, and its limit on them.

    Attributes:
        oldest: The age, in milliseconds, of the call that has waited longest for an answer.
        limit: The number of calls at a time that the breaker is holding them to.
        held_up_for: For how many milliseconds there has been a limit or a hang, if there is one.
        why: What makes the limit bind.
        keys: For a family, how many keys it holds.
        tripped: How many of those are open or half-open.
    """

    in_flight: int = 0
    oldest: int | None = None
    limit: int | None = None
    held_up_for: int | None = None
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
    troubled = (gate for gate in members if not gate.circuits.own.is_running(State.CLOSED))
    return [
        gate.circuits.own
        for gate in troubled
        if gate.circuits.deciding().shown_at(now) is not State.CLOSED
    ]


def activity_of(gate: Gate) -> Activity:
    """A gate's activity, including that of its keys if it is a family. It needs no lock."""
    members, now = list(gate.members()), gate.clock()
    activity, began = IDLE, math.inf
    if gate.members is not tuple:
        activity = Activity(keys=len(members), tripped=len(tripped_circuits(members, now)))
    for each in (gate, *members):
        if (limit := each.limit.active) and not limit.has_ended(now):
            activity = activity.plus(Activity(limit=limit.calls, why=limit.why))
            began = min(began, limit.since)
        if each.in_flight.placed:
            calls = each.in_flight.placed.copy()
            waiting = [call for call in calls if call.is_waiting]
            oldest = max((round((now - call.started) * 1000) for call in waiting), default=None)
            activity = activity.plus(Activity(sum(not call.done for call in calls), oldest))
            began = min([began, *(call.started for call in waiting if _is_hung(each, call, now))])
    abandoned = len(gate.in_flight.abandoned)
    lasted = _hold_up_length(gate, began, now)
    if abandoned or lasted is not None:
        activity = activity.plus(Activity(abandoned, held_up_for=lasted))
    return activity


def _is_hung(gate: Gate, call: Call, now: float) -> bool:
    """Compare with the usual time. Using the longest would let one slow answer excuse the rest."""
    age = now - call.started
    if age < max(HUNG_AFTER, gate.settings.slow_call or gate.settings.call_timeout or 0):
        return False
    usual = gate.operations.usual_or_quickest(call.operation)
    if gate.family:  # A key may have had few answers, so use the family's mean too.
        total = gate.recorder.stats.total
        usual = max(usual, total.seconds / (sum(total.latency.copy().values()) or 1))
    return age >= SLOWER * usual


def _hold_up_length(gate: Gate, began: float, now: float) -> int | None:
    """The milliseconds since a hold-up began, counting the hangs and limits that led into it."""
    if began == math.inf:
        _hold_ups.pop(gate, None)
        return None
    earlier, seen_at = _hold_ups.get(gate, (began, now))
    if now - seen_at < SAME_HOLD_UP_WITHIN:
        began = min(began, earlier)
    _hold_ups[gate] = began, now
    return round((now - began) * 1000)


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
        tripped_at: When the current outage began, or the one that it is recovering from.
        share: The share of calls that its ramp lets through.
        failing_since: When a good share of its calls began to fail, if they still do.
        members: For a family, and if asked for, the snapshots of its keys that are not closed.
        keys_tripped_at: For a family, when the first of its tripped keys tripped.
        operations: Copies of this worker's busiest, slowest and failing ones.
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
    at: float
    tripped_at: float | None
    share: float
    ramp_ends_in: float
    failing_since: float | None
    members: tuple["Snapshot", ...] = ()
    keys_tripped_at: float | None = None
    activity: Activity = IDLE
    operations: tuple[Operation, ...] = ()
    hosts: dict[State, int] | None = None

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
    to_unix = time.time() - now
    due, override = circuit.next_change, circuit.override
    left = None if due is None else due - now
    tuned = circuit.evidence.tuned_threshold() if settings.failure_rate is None else None
    share = circuit.share(now)
    stats = stats or gate.recorder.stats.copy()
    offset = gate.recorder.offset
    failing = (
        None
        if gate.family
        else gate.recorder.failing_since(stats, now + offset, _recovered_at(circuit) + offset)
    )
    is_tripped = circuit.state is not State.CLOSED or share < 1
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
        tripped_at=_first_trip(circuit) + to_unix if is_tripped else None,
        share=share,
        ramp_ends_in=circuit.ramp.ends - now,
        # The true value is a whole second, and error in the offsets could put it just below.
        failing_since=None if failing is None else round(failing - offset + to_unix),
        activity=activity_of(gate),
        operations=gate.operations.most_notable(),
    )


def _first_trip(circuit: Circuit) -> float:
    """A relapse during a ramp is the same trouble, as far back as the history goes."""
    ramp = circuit.ramp
    if not ramp.relapses or circuit.tripped_at >= ramp.ends:
        return circuit.tripped_at
    opened = (each for each in circuit.changes if each.state is State.OPEN and each.at < ramp.began)
    trips = [each.at for each in opened if not each.probes]
    return min([circuit.tripped_at, *trips[-ramp.relapses :]])


def _recovered_at(circuit: Circuit) -> float:
    """When the circuit last changed state, if nothing has failed since.

    Earlier failures are over.
    """
    has_recovered = circuit.evidence.last_failure <= circuit.since and not circuit.override
    return circuit.since if circuit.changes and has_recovered else -math.inf
