"""What happened to a worker's own circuit, recorded so that it can be replayed on a shared one."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeGuard

from .._errors.outcomes import FAILURE, SUCCESS
from .._rules.circuit import CLOSED, HALF_OPEN, OPEN, Circuit, Sample
from .._rules.fleet import is_followed_by
from .._rules.trip import WINDOW_SLICES
from .._settings.settings import Settings

LONGEST = 2048
# Two workers' estimates of the store's clock may differ by this many seconds.
SKEW = 0.02


class Claim(NamedTuple):
    """A request to lease or renew a probe's slot. With no lease, it reports a `Circuit.lapse`."""

    at: float
    lease: str | None = None
    seconds: float = 0.0
    renews: bool = False


Entry = Sample | Claim


def is_plainly_closed(entry: Entry) -> TypeGuard[Sample]:
    return isinstance(entry, Sample) and entry.outcome is SUCCESS and entry.lease is None


def add(journal: list[Entry], entry: Entry, settings: Settings) -> None:
    """Add an entry, merging successes in a row. A full journal drops its oldest entries."""
    journal.append(entry)
    if len(journal) > 1:
        width = settings.window / WINDOW_SLICES
        if settings.failure_rate is None or entry.at // width == journal[-2].at // width:
            _fold(journal, len(journal) - 2)
        # The oldest entries have left the window, so their exact times no longer matter.
        elif journal[1].at < entry.at - settings.window:
            _fold(journal, 0)
    del journal[:-LONGEST]


def _fold(journal: list[Entry], index: int) -> None:
    first, second = journal[index : index + 2]
    if is_plainly_closed(first) and is_plainly_closed(second):
        journal[index : index + 2] = [second._replace(calls=first.calls + second.calls)]


def for_fleet(sample: Sample, host: Circuit, fleet: Circuit | None) -> Sample | None:
    """What the fleet should hear of a sample that its host has taken. `fleet` is None if closed."""
    if sample.outcome is SUCCESS:
        return sample if fleet else sample._replace(lease=None)
    if (fleet and sample.lease in fleet.leases) or not sample.calls:
        return sample
    if fleet or sample.outcome is not FAILURE or sample.is_overtaken:
        return None
    if sample.lease or is_followed_by(host, sample.at):
        return sample
    # The failures of a host that has had successes say little, until they trip it.
    return None if host.state is CLOSED else sample._replace(calls=max(1, host.evidence.run))


def replay(
    entries: Iterable[Entry],
    circuit: Circuit,
    settings: Settings,
    clock_offset: float,
    take: Callable[[Sample, Settings], object] | None = None,
) -> None:
    """Apply entries to a circuit whose clock is `clock_offset` seconds ahead of theirs.

    Args:
        take: If given, this gets each sample instead of the circuit.
    """
    generation = circuit.generation
    for entry in entries:
        entry = entry._replace(at=entry.at + clock_offset)
        circuit.advance(entry.at)
        if isinstance(entry, Claim):
            _claim(circuit, entry, settings, was_reopened=circuit.generation != generation)
        elif take:
            take(entry, settings)
        # The state has changed since this call ended, so only free its slot.
        elif circuit.changes and entry.at + SKEW < circuit.since:
            circuit.leases.pop(entry.lease or "", None)
        else:
            circuit.take(entry, settings)


def _claim(circuit: Circuit, claim: Claim, settings: Settings, *, was_reopened: bool) -> None:
    at, lease, seconds, renews = claim
    # If this replay opened the circuit, it picked a new random wait. The worker's real wait was
    # already over.
    is_wait_over = was_reopened or at + SKEW >= circuit.probe_at
    if circuit.is_unforced(OPEN) and not renews and is_wait_over:
        circuit.probe_at = min(circuit.probe_at, at)
        circuit.advance(at)
    if lease is None:
        circuit.lapse(at, settings)
    elif circuit.is_unforced(HALF_OPEN):
        has_slot = circuit.leases.get(lease, at) > at
        is_granted = has_slot if renews else circuit.blocked_for(at, settings) is None
        if is_granted:
            circuit.lend(lease, at, seconds)
