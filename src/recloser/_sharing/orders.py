"""Operators' orders, which hold for the whole fleet.

An order's number is its time on the store's clock, or later if it follows one with a later number.
So the later of two orders can be told with no store to ask.
"""

from collections.abc import Iterable
from typing import NamedTuple

from .._core.rules.circuit import Circuit, Override


class Orders(NamedTuple):
    """The latest order, and the latest reset, which a later override does not undo."""

    number: float = 0.0
    override: Override | None = None
    reset: float = 0.0

    def merged(self, other: "Orders") -> "Orders":
        latest = self if self.number >= other.number else other
        return latest._replace(reset=max(self.reset, other.reset))


class Given(NamedTuple):
    """An order on its worker's own clock. `after` is the latest number that the worker knew."""

    at: float
    override: Override | None
    after: float


def numbered(given: Iterable[Given], lead: float) -> Orders:
    orders = Orders()
    for at, override, after in given:
        number = max(at + lead, after + 0.001, orders.number + 0.001)
        orders = Orders(
            number, override and override.shifted(lead), orders.reset if override else number
        )
    return orders


def obey(circuit: Circuit, obeyed: float, orders: Orders, now: float) -> float:
    """Carry out what is newer than the order numbered `obeyed`, and give the latest number."""
    is_blank = not circuit.changes and circuit.evidence.is_clean
    if orders.reset > obeyed and not (is_blank and orders.reset < circuit.since):
        circuit.force(None, min(max(orders.reset, circuit.since), now))
    if orders.number > obeyed and (override := orders.override):
        has_ended = override.until is not None and override.until <= now
        if circuit.override or not has_ended:
            circuit.force(override, min(orders.number, now))
    return max(obeyed, orders.number)
