"""Kinds of trouble, and how sightings of them add up to incidents."""

import operator
from collections.abc import Callable, Iterable
from enum import StrEnum
from typing import NamedTuple

INCIDENTS_KEPT = 20
LASTING_RECOVERY = 60.0  # An incident is over after this many seconds with no trouble.
MOST_LISTED = 10  # An incident lists this many each of its hosts, operations, keys and orders.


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


def worst_first(kinds: Iterable[str]) -> list[Trouble]:
    """Each kind once. One that only a newer release knows is left out."""
    given = set(kinds)
    return [kind for kind in Trouble if kind in given]


class GivenOrder(NamedTuple):
    at: float
    action: str
    reason: str | None


class Incident(NamedTuple):
    """One spell of trouble, or the part of one that a worker has seen.

    Attributes:
        last_seen: When there last was trouble. That is its end, unless the trouble soon returns.
        last_error: The class of its last failure.
        keys: The keys of a family that it was about.
    """

    began: float
    last_seen: float
    troubles: frozenset[str] = frozenset()
    failed: int = 0
    refused: int = 0
    last_error: str | None = None
    hosts: tuple[str, ...] = ()
    operations: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()
    orders: tuple[GivenOrder, ...] = ()

    def is_over(self, now: float) -> bool:
        return now - self.last_seen >= LASTING_RECOVERY

    def covers(self, other: "Incident") -> bool:
        """Whether this could be the same incident, as it was then or later."""
        is_as_long = self.began <= other.began and self.last_seen >= other.last_seen
        has_its_calls = self.failed >= other.failed and self.refused >= other.refused
        return is_as_long and has_its_calls and set(self.orders) >= set(other.orders)

    def plus(self, other: "Incident", count: Callable[[int, int], int]) -> "Incident":
        """Both as one incident. `count` combines their numbers of calls."""
        return Incident(
            min(self.began, other.began),
            max(self.last_seen, other.last_seen),
            self.troubles | other.troubles,
            count(self.failed, other.failed),
            count(self.refused, other.refused),
            other.last_error or self.last_error,
            _first_few(self.hosts, other.hosts),
            _first_few(self.operations, other.operations),
            _first_few(self.keys, other.keys),
            tuple(sorted({*self.orders, *other.orders}, key=lambda x: x.at))[-MOST_LISTED:],
        )

    def shifted(self, by: float) -> "Incident":
        """A copy for a clock that is `by` seconds ahead."""
        orders = tuple(order._replace(at=order.at + by) for order in self.orders)
        return self._replace(began=self.began + by, last_seen=self.last_seen + by, orders=orders)


def _first_few(names: tuple[str, ...], more: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names + more))[:MOST_LISTED]


def merged(
    incidents: Iterable[Incident],
    more: Iterable[Incident],
    count: Callable[[int, int], int] = operator.add,
) -> tuple[Incident, ...]:
    """The latest incidents, oldest first. Parts with no lasting recovery between them are one."""
    result = list(incidents)
    for part in more:
        later = []
        while result and not result[-1].is_over(part.began):
            if part.is_over((latest := result.pop()).began):
                later.append(latest)
            else:
                part = latest.plus(part, count)
        result += [part, *reversed(later)]
    return _kept(result)


def _kept(incidents: list[Incident]) -> tuple[Incident, ...]:
    """The latest, and the latest that refused calls, so that small scares push out no outage."""
    if len(incidents) <= INCIDENTS_KEPT:
        return tuple(incidents)
    refusing = [each for each in incidents if each.refused][-INCIDENTS_KEPT:]
    older = [each for each in incidents[:-INCIDENTS_KEPT] if each in refusing]
    return (*older, *incidents[-INCIDENTS_KEPT:])
