"""The report that each worker leaves in the store, and the sum of those reports for the status."""

import json
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from .._breaker.reporting.snapshot import IDLE, Activity
from .._breaker.reporting.usage import Usage
from .._rules.circuit import CLOSED, HALF_OPEN, OPEN, State
from .._rules.incidents import Trouble, worst_first
from .stores.protocol import HEARTBEAT

MOST_REPORTED = 200
_WORST_FIRST = (OPEN, HALF_OPEN, CLOSED)
# No breaker can have this name. It goes last, because an older release stops reading there.
_USAGE = "*"


class BreakerReport(NamedTuple):
    """One breaker in one worker.

    Attributes:
        trouble: The worst that it has by itself.
        conflict: Why it keeps its own settings against an order, if it does.
    """

    state: State
    activity: Activity
    trouble: Trouble | None = None
    conflict: str | None = None


# A report leaves out breakers that are closed, idle and well.
WorkerReport = dict[str, BreakerReport]


def is_news(report: WorkerReport, before: WorkerReport | None, age: float) -> bool:
    """Whether to send a report. A change of state goes at once, but calls in flight can wait."""
    if before is None or _states(report) != _states(before):
        return True
    return report != before and age > HEARTBEAT


def _states(report: WorkerReport) -> dict[str, object]:
    return {
        name: (each.state, each.trouble, each.conflict)
        for name, each in report.items()
        if each.state is not CLOSED or each.trouble or each.conflict
    }


def encode(
    worker: str, host: str, report: WorkerReport, usage: dict[str, Usage] | None = None
) -> bytes:
    def rank(name: str) -> tuple[int, bool]:
        return _WORST_FIRST.index(report[name].state), not report[name].trouble

    entries: dict[str, object] = {}
    for name in sorted(report, key=rank)[:MOST_REPORTED]:
        state, activity, trouble, conflict = report[name]
        # An older release reads a state and a list, and ignores the end of the list.
        entries[name] = state, [*activity, trouble, conflict] if trouble or conflict else activity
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
        self._troubles: dict[str, dict[str, Trouble]] = {}
        self._conflicts: dict[str, list[str]] = {}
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
                    self._add_trouble(note_host, name, state, *activity[len(IDLE) :])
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

    def _add_trouble(
        self, host: str, name: str, state: str, trouble: str = "", conflict: str = "", *_newer: Any
    ) -> None:
        if conflict:
            self._conflicts.setdefault(name, []).append(str(conflict))
        # A worker of an older release tells only of its state.
        kind = trouble or (Trouble.REJECTING if state != CLOSED else "")
        known = self._troubles.setdefault(name, {})
        if host != self._host and (kinds := worst_first([kind, known.get(host, "")])):
            known[host] = kinds[0]

    def elsewhere(self, name: str) -> dict[str, Trouble]:
        """The worst trouble of each other host that has any."""
        return self._troubles.get(name, {})

    def conflicts(self, name: str) -> list[str]:
        return self._conflicts.get(name, [])

    def activity(self, name: str, own: Activity) -> Activity:
        """The breaker's activity, summed over this host's workers."""
        return own.plus(self._activity.get(name, IDLE))

    def hosts(self, name: str, own: State) -> dict[State, int]:
        counts = Counter((self._states.get(name, {}) | {self._host: own}).values())
        counts[CLOSED] += len(self._hosts) - counts.total()
        return {state: counts[state] for state in State}
