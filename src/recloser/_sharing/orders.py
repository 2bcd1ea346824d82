"""Operators' orders, which hold for the whole fleet.

An order's number is its time on the store's clock, raised if need be to exceed the previous number.
That way two orders can be compared without asking the store.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from .._rules.circuit import Circuit, Override
from .journal import SKEW

# A reset this many seconds before a circuit's history began does not apply to the circuit, even
# allowing for clock error.
LONG_BEFORE = 2.0
TICK = 0.001  # Two orders' numbers differ by at least this much.


class Orders(NamedTuple):
    """The latest order, and the latest reset, which a later override does not undo."""

    number: float = 0.0
    override: Override | None = None
    reset: float = 0.0

    def merged(self, other: "Orders") -> "Orders":
        latest = self if self.number >= other.number else other
        return latest._replace(reset=max(self.reset, other.reset))

    def then(self, at: float, override: Override | None) -> "Orders":
        """These orders with one more added. An `override` of None is a reset."""
        number = max(at, self.number + TICK)
        return Orders(number, override, self.reset if override else number)


@dataclass(slots=True)
class OrderBook:
    """One gate's orders.

    Attributes:
        given: Orders given in this worker. They get numbers once the store's clock is known.
        obeyed: The number of the last order that the gate has carried out.
        family: For a key, the family's order book. A family's reset is also an order to the key,
            with the same number. The key has already obeyed it by the time it appears there.
        floor: The least number for the next order, so that it comes after those of its keys.
    """

    known: Orders = field(default_factory=Orders)
    given: list[tuple[float, Override | None]] = field(default_factory=list)
    obeyed: float = 0.0
    family: "OrderBook | None" = None
    floor: float = 0.0

    def give(self, at: float, override: Override | None) -> None:
        resets = [each for each in self.given if override and not each[1]]
        self.given = [*resets, (at, override)]

    def follow_reset(self) -> None:
        self.given = []
        if self.family:
            self.family.floor = max(self.family.floor, self.known.number + TICK)

    def latest(self, clock_offset: float) -> Orders:
        reset = self.family.latest(clock_offset).reset if self.family else 0.0
        latest = self.known.merged(Orders(reset, None, reset))
        self.obeyed = max(self.obeyed, reset)
        for at, override in self.given:
            latest = latest.then(
                max(at + clock_offset, self.floor), override and override.shifted(clock_offset)
            )
            self.known, self.obeyed = latest, latest.number
        self.given = []
        return latest


def is_reset_by(circuit: Circuit, reset_at: float) -> bool:
    began = circuit.changes[0].at if circuit.changes else circuit.since
    tripped_since = circuit.tripped_by is not None and circuit.tripped_at > reset_at + SKEW
    return circuit.override is not None or (reset_at > began - LONG_BEFORE and not tripped_since)


def obey(
    circuit: Circuit, obeyed: float, orders: Orders, now: float, clock_offset: float = 0.0
) -> float:
    """Carry out what is newer than the order numbered `obeyed`, and give the latest number.

    The store's clock is `clock_offset` seconds ahead of the circuit's.
    """
    reset_at = orders.reset - clock_offset
    if orders.reset > obeyed and is_reset_by(circuit, reset_at):
        circuit.force(None, min(max(reset_at, circuit.since), now))
    if orders.number > obeyed and orders.override:
        override = orders.override.shifted(-clock_offset)
        if circuit.override or override.until is None or override.until > now:
            circuit.force(override, min(orders.number - clock_offset, now))
    return max(obeyed, orders.number)
