"""What each worker says of itself as it polls, and what that adds up to for a reader."""

import json
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from .._core.rules.circuit import CLOSED, HALF_OPEN, OPEN, State
from .._core.snapshot import Activity

MOST_NOTED = 200
_WORST_FIRST = (OPEN, HALF_OPEN, CLOSED)


class Note(NamedTuple):
    """A worker's breakers that are not both closed and idle."""

    worker: str
    host: str
    breakers: dict[str, tuple[State, Activity]]


def states(breakers: dict[str, tuple[State, Activity]]) -> dict[str, State]:
    return {name: state for name, (state, _) in breakers.items() if state is not CLOSED}


def encode(note: Note) -> bytes:
    worst = sorted(note.breakers.items(), key=lambda each: _WORST_FIRST.index(each[1][0]))
    return json.dumps([note.worker, note.host, dict(worst[:MOST_NOTED])]).encode()


def decode(stored: Iterable[bytes]) -> list[Note]:
    """Without any that cannot be read: they only go into the status."""
    notes = []
    for each in stored:
        with suppress(
            ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError
        ):
            worker, host, noted = json.loads(each)
            breakers = {name: (State(it[0]), _activity(*it[1])) for name, it in noted.items()}
            notes.append(Note(str(worker), str(host), breakers))
    return notes


def _activity(in_flight: int, *others: Any) -> Activity:
    kinds = (int, int, int, str, int, int)
    known: list[Any] = [x if x is None else kind(x) for kind, x in zip(kinds, others, strict=False)]
    return Activity(int(in_flight), *known)


class Presence:
    """The other workers' notes, from one host's point of view."""

    def __init__(self, notes: Iterable[Note], worker: str, host: str) -> None:
        self._host, self._hosts = host, {host}
        self._states: dict[str, dict[str, State]] = {}
        self._activity: dict[str, Activity] = {}
        for note in notes:
            self._hosts.add(note.host)
            for name, (state, activity) in note.breakers.items() if note.worker != worker else ():
                states = self._states.setdefault(name, {})
                states[note.host] = min(
                    state, states.get(note.host, CLOSED), key=_WORST_FIRST.index
                )
                if note.host == host:
                    self._activity[name] = activity.plus(self._activity.get(name, Activity()))

    def activity(self, name: str, own: Activity) -> Activity:
        """Of this host's workers together."""
        return own.plus(self._activity.get(name, Activity()))

    def hosts(self, name: str, own: State) -> dict[State, int]:
        counts = Counter((self._states.get(name, {}) | {self._host: own}).values())
        counts[CLOSED] += len(self._hosts) - counts.total()
        return {state: counts[state] for state in State}
