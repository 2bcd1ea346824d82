"""What a worker did to its own circuit, to be done again to the shared one."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from .._core.outcomes import FAILURE, SUCCESS, Outcome
from .._core.rules.circuit import HALF_OPEN, OPEN, Circuit, Override, Sample
from .._core.rules.trip import WINDOW_SLICES
from .._core.settings import Settings

LONGEST = 2048
# How far two workers' ideas of one moment may differ.
SKEW = 0.02


class Succeeded(NamedTuple):
    at: float
    calls: int
    began: float


class Failed(NamedTuple):
    at: float
    hint: float | None


class Claimed(NamedTuple):
    at: float
    lease: str
    term: float


class Probed(NamedTuple):
    at: float
    lease: str
    outcome: Outcome
    hint: float | None


class Forced(NamedTuple):
    at: float
    override: Override | None


Entry = Succeeded | Failed | Claimed | Probed | Forced


class Journal:
    """Entries in order. While the store is away the oldest go, but never an operator's word."""

    __slots__ = ("_entries", "_forced")

    def __init__(self) -> None:
        self._forced: list[Forced] = []
        self._entries: deque[Entry] | None = None  # most breakers have none most of the time

    def __len__(self) -> int:
        return len(self._forced) + len(self._entries or ())

    def entries(self) -> list[Entry]:
        return [*self._forced, *(self._entries or ())]

    def add(self, entry: Entry, settings: Settings) -> None:
        if isinstance(entry, Forced):
            # A reset also closes the circuit underneath, so a later override does not undo it.
            resets = [each for each in self._forced if entry.override and not each.override]
            self._forced, self._entries = [*resets, entry], None
            return
        if self._entries is None:
            self._entries = deque(maxlen=LONGEST)
        elif isinstance(entry, Succeeded) and isinstance(last := self._entries[-1], Succeeded):
            width = settings.window / WINDOW_SLICES
            if settings.failure_rate is None or entry.at - last.began < width:
                entry = Succeeded(entry.at, last.calls + entry.calls, last.began)
                self._entries.pop()
        self._entries.append(entry)


def has_trouble(entries: Iterable[Entry]) -> bool:
    return not all(isinstance(entry, Succeeded) for entry in entries)


def replay(entries: Iterable[Entry], circuit: Circuit, settings: Settings, lead: float) -> None:
    """Apply entries to a circuit whose clock is `lead` seconds ahead of theirs."""
    generation = circuit.generation
    for entry in entries:
        at = entry.at + lead
        circuit.advance(at)
        if isinstance(entry, Forced):
            _force(circuit, entry.override, at, lead)
        elif isinstance(entry, Claimed):
            # If this replay opened it, the wait was drawn again, and the real one was over.
            is_due = circuit.generation != generation or at + SKEW >= circuit.probe_at
            if circuit.is_running(OPEN) and is_due:
                circuit.probe_at = at
                circuit.advance(at)
            if circuit.is_running(HALF_OPEN) and circuit.blocked_for(at, settings) is None:
                circuit.lend(entry.lease, at, entry.term)
        elif circuit.changes and at + SKEW < circuit.since:
            continue  # it belongs to a generation that has ended
        elif isinstance(entry, Probed):
            circuit.take(Sample(at, entry.outcome, 1, entry.hint, entry.lease), settings)
        elif isinstance(entry, Failed):
            circuit.take(Sample(at, FAILURE, 1, entry.hint), settings)
        else:
            circuit.take(Sample(at, SUCCESS, entry.calls), settings)


def _force(circuit: Circuit, override: Override | None, at: float, lead: float) -> None:
    """The later word wins, even if the earlier was held up while its worker had no store."""
    if any(change.at > at + SKEW and change.cause.by_operator for change in circuit.changes):
        return
    if override and override.until is not None:
        override = override._replace(until=override.until + lead)
    circuit.force(override, at)
