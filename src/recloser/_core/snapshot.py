"""A breaker at one moment, for the status route and the metrics."""

import time
from dataclasses import dataclass

from .gate import Gate
from .rules.causes import Cause
from .rules.circuit import Change, Override, State
from .settings import Settings
from .stats import Stats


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
    )
