"""What is wrong with a breaker, and since when. Every view of the status takes it from here."""

from enum import StrEnum

from ..._rules.circuit import CLOSED, OPEN
from .snapshot import HUNG_AFTER, Snapshot


class Trouble(StrEnum):
    """Kinds of trouble, worst first. A forced state ranks below a trip, since it is no surprise."""

    REJECTING = "rejecting"
    LIMITING = "limiting"
    FORCED_OPEN = "forced_open"
    RAMPING = "ramping"
    KEYS = "keys"
    HANGING = "hanging"
    OTHER_HOSTS = "other_hosts"
    FAILING = "failing"
    UNTRIED = "untried"
    SHADOW = "shadow"


def troubles(snapshot: Snapshot) -> dict[Trouble, float | None]:
    """The breaker's troubles, worst first, each with the Unix time that it began, if known."""
    activity, found = snapshot.activity, dict[Trouble, float | None]()
    held_up_at = None if activity.held_up_for is None else snapshot.at - activity.held_up_for / 1000
    if snapshot.state is not CLOSED:
        found[_of_circuit(snapshot)] = snapshot.tripped_at or snapshot.since
    if activity.limit is not None:
        found[Trouble.LIMITING] = held_up_at
    if snapshot.share < 1:
        found[Trouble.RAMPING] = snapshot.tripped_at
    if snapshot.tripped:
        found[Trouble.KEYS] = snapshot.keys_tripped_at
    if snapshot.settings.shadow and found:  # In shadow mode, none of these holds any call back.
        found = {Trouble.SHADOW: _earliest(found)}
    if held_up_at is not None and (activity.oldest or 0) / 1000 >= HUNG_AFTER:
        found[Trouble.HANGING] = held_up_at
    if snapshot.state is CLOSED:
        if snapshot.hosts and snapshot.hosts[CLOSED] < sum(snapshot.hosts.values()):
            found[Trouble.OTHER_HOSTS] = None
        if snapshot.failing_since is not None:
            found[Trouble.FAILING] = snapshot.failing_since
    return {each: found[each] for each in Trouble if each in found} if found else found


def worst(snapshot: Snapshot) -> tuple[Trouble | None, float | None]:
    """The worst trouble, and when the first of them began."""
    found = troubles(snapshot)
    return next(iter(found), None), _earliest(found)


def _of_circuit(snapshot: Snapshot) -> Trouble:
    if snapshot.override:
        return Trouble.FORCED_OPEN
    # A busy breaker is half-open at every probe, and that is no change in its trouble.
    is_rejecting = snapshot.state is OPEN or snapshot.stats.has_just_rejected(snapshot.now)
    return Trouble.REJECTING if is_rejecting else Trouble.UNTRIED


def _earliest(found: dict[Trouble, float | None]) -> float | None:
    return min((at for at in found.values() if at is not None), default=None)
