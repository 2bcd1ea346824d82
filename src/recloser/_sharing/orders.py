"""Operators' orders, which hold for the whole fleet.

An order's number is its time on the store's clock, or later if it follows one with a later number.
So the later of two orders can be told with no store to ask.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from .._core.rules.circuit import Circuit, Override

# A reset this long before a circuit's history began is not about it, however its clock errs.
LONG_BEFORE = 2.0


class Orders(NamedTuple):
    """The latest order, and the latest reset, which a later override does not undo."""

    number: float = 0.0
    override: Override | None = None
    reset: float = 0.0

    def merged(self, other: "Orders") -> "Orders":
        latest = self if self.number >= other.number else other
        return latest._replace(reset=max(self.reset, other.reset))

    def then(self, at: float, override: Override | None) -> "Orders":
        """With one more order. No override is a reset."""
        number = max(at, self.number + 0.001)
        return Orders(number, override, self.reset if override else number)


@dataclass(slots=True)
class OrderBook:
    """One gate's orders.

    Attributes:
        given: This worker's, on its own clock, until it knows the store's and can number them.
        obeyed: The number of the last that the gate has carried out.
    """

    known: Orders = field(default_factory=Orders)
    given: list[tuple[float, Override | None]] = field(default_factory=list)
    obeyed: float = 0.0

    def give(self, at: float, override: Override | None) -> None:
        resets = [each for each in self.given if override and not each[1]]
        self.given = [*resets, (at, override)]

    def latest(self, lead: float) -> Orders:
        for at, override in self.given:
            self.known = self.known.then(at + lead, override and override.shifted(lead))
            self.obeyed = self.known.number
        self.given = []
        return self.known


def obey(circuit: Circuit, obeyed: float, orders: Orders, now: float, lead: float = 0.0) -> float:
    """Carry out what is newer than the order numbered `obeyed`, and give the latest number.

    The store's clock is `lead` seconds ahead of the circuit's.
    """
    reset_at = orders.reset - lead
    began = circuit.changes[0].at if circuit.changes else circuit.since
    if orders.reset > obeyed and (circuit.override or reset_at > began - LONG_BEFORE):
        circuit.force(None, min(max(reset_at, circuit.since), now))
    if orders.number > obeyed and orders.override:
        override = orders.override.shifted(-lead)
        if circuit.override or override.until is None or override.until > now:
            circuit.force(override, min(orders.number - lead, now))
    return max(obeyed, orders.number)
