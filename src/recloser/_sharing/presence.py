"""The report that each worker leaves in the store, and the sum of those reports for the status."""

import json
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from .._breaker.reporting.snapshot import IDLE, Activity
from .._breaker.reporting.usage import Usage
from .._rules.circuit import CLOSED, HALF_OPEN, OPEN, State
from .stores.protocol import HEARTBEAT

MOST_REPORTED = 200
_WORST_FIRST = (OPEN, HALF_OPEN, CLOSED)
# No breaker can have this name. It goes last, because an older release stops reading there.
_USAGE = "*"

# A report leaves out breakers that are closed and idle.
WorkerReport = dict[str, tuple[State, Activity]]


def is_news(report: WorkerReport, before: WorkerReport | None, age: float) -> bool:
    """Whether to send a report. A change of state goes at once, but calls in flight can wait."""
    if before is None or _states(report) != _states(before):
        return True
    return report != before and age > HEARTBEAT


def _states(report: WorkerReport) -> dict[str, State]:
    return {name: state for name, (state, _) in report.items() if state is not CLOSED}


def encode(
    worker: str, host: str, report: WorkerReport, usage: dict[str, Usage] | None = None
) -> bytes:
    worst = sorted(report.items(), key=lambda each: _WORST_FIRST.index(each[1][0]))
    entries: dict[str, object] = dict(worst[:MOST_REPORTED])
    if usage:
        entries[_USAGE] = usage
    return json.dumps([worker, host, entries]).encode()


def _activity(in_flight: int, *others: Any) -> Activity:
    kinds = (int, int, int, str, int, int)
    known: list[Any] = [x if x is None else kind(x) for kind, x in zip(kinds, others, strict=False)]
    return Activity(int(in_flight), *known)


def _usage(calls: int, failed: int, seconds: float, longest: float) -> Usage:
    return Usage(int(calls), int(failed), float(seconds), float(longest))


class Presence:
    """The other workers' reports, as seen from one host."""

    def __init__(self, notes: Iterable[bytes], worker: str, host: str) -> None:
        self._host, self._hosts = host, {host}
        self._states: dict[str, dict[str, State]] = {}
        self._activity: dict[str, Activity] = {}
        self._usage: dict[str, Usage] = {}
        for note in notes:
            with suppress(Exception):  # An unreadable report is left out of the status.
                note_worker, note_host, report = json.loads(note)
                self._hosts.add(note_host)
                if note_worker == worker:
                    continue
                usage = report.pop(_USAGE, {})
                for name, (state, activity) in report.items():
                    self._add(note_host, name, State(state), _activity(*activity))
                self._usage = self.usage({name: _usage(*each) for name, each in usage.items()})

    def usage(self, more: dict[str, Usage]) -> dict[str, Usage]:
        """The calls to addresses that have no breaker, summed over every host's workers."""
        added = {name: each.plus(self._usage.get(name, Usage())) for name, each in more.items()}
        return self._usage | added

    def _add(self, host: str, name: str, state: State, activity: Activity) -> None:
        states = self._states.setdefault(name, {})
        states[host] = min(state, states.get(host, CLOSED), key=_WORST_FIRST.index)
        if host == self._host:
            self._activity[name] = self.activity(name, activity)

    def activity(self, name: str, own: Activity) -> Activity:
        """The breaker's activity, summed over this host's workers."""
        return own.plus(self._activity.get(name, IDLE))

    def hosts(self, name: str, own: State) -> dict[State, int]:
        counts = Counter((self._states.get(name, {}) | {self._host: own}).values())
        counts[CLOSED] += len(self._hosts) - counts.total()
        return {state: counts[state] for state in State}
