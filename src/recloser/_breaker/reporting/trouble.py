"""What is wrong with a breaker, and since when. Every view of the status takes it from here."""

from ..._rules.circuit import CLOSED, OPEN
from ..._rules.incidents import Trouble, worst_first
from ..incidents.watch import HUNG_AFTER
from ..stats import STEP
from .snapshot import Snapshot


def worst(snapshot: Snapshot) -> Trouble | None:
    activity, found = snapshot.activity, []
    if snapshot.state is not CLOSED:
        found.append(_of_circuit(snapshot))
    if activity.limit is not None:
        found.append(Trouble.LIMITING)
    if snapshot.share < 1:
        found.append(Trouble.RAMPING)
    if snapshot.tripped:
        found.append(Trouble.KEYS)
    if snapshot.settings.shadow and found:  # In shadow mode, none of these holds any call back.
        found = [Trouble.SHADOW]
    # A worker of an older release gives `hung_for` for a limit too.
    if activity.hung_for is not None and (activity.oldest or 0) / 1000 >= HUNG_AFTER:
        found.append(Trouble.HANGING)
    if snapshot.state is CLOSED:
        if snapshot.is_failing:
            found.append(Trouble.FAILING)
        if not set(snapshot.elsewhere.values()) <= set(found):
            found.append(Trouble.OTHER_HOSTS)
    return worst_first(found)[0] if found else None


def began(snapshot: Snapshot) -> float | None:
    """When the incident that is going on began. A key goes by its own trip, not its family's."""
    if snapshot.key is not None and snapshot.state is not CLOSED:
        return snapshot.tripped_at
    latest = snapshot.incidents[-1:]
    if not latest or latest[0].is_over(snapshot.at - snapshot.to_unix):
        return None
    return latest[0].began + snapshot.to_unix


def unanswered(snapshot: Snapshot, *, has_trouble: bool) -> float | None:
    """The share of callers who get no answer, leaving out those from before things changed."""
    stats, now = snapshot.stats, snapshot.now
    if not snapshot.incidents:
        return stats.unanswered(now)
    latest, to_stats = snapshot.incidents[-1], now - snapshot.at + snapshot.to_unix
    changed_at = (latest.began if has_trouble else latest.last_seen) + to_stats
    if (share := stats.unanswered(now, changed_at)) is not None:
        return share
    # The only calls are in the step of the change itself.
    share = stats.unanswered(now, changed_at - STEP)
    if has_trouble:
        return share or None  # Its successes may all be from before a hang.
    return 0.0 if share is not None and stats.total.successes_in_a_row else None


def _of_circuit(snapshot: Snapshot) -> Trouble:
    if snapshot.override:
        return Trouble.FORCED_OPEN
    # A busy breaker is half-open at every probe, and that is no change in its trouble.
    is_rejecting = snapshot.state is OPEN or snapshot.stats.has_just_rejected(snapshot.now)
    return Trouble.REJECTING if is_rejecting else Trouble.UNTRIED
