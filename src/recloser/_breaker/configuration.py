"""A breaker's own settings, with an operator's order on top of them."""

import math
from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any, NamedTuple

from .._settings.settings import CHECKS, RATE_DETAILS, Settings

# No order sets these. A retry may repeat a payment, `critical` can fail a health check, and the
# rest name code to import.
NEVER_ORDERED = ("retry", "critical", "fail_on", "ignore", "fail_if")
ORDERABLE = tuple(setting for setting in CHECKS if setting not in NEVER_ORDERED)
ORDERS_KEPT = 10  # This many are kept apart, so that one which arrives late finds its place.


class SettingsOrder(NamedTuple):
    """Settings that an operator gave at a time. An order with none lifts the one before it."""

    at: float
    until: float
    settings: Mapping[str, Any]
    reason: str | None = None

    def shifted(self, by: float) -> "SettingsOrder":
        return self._replace(at=self.at + by, until=self.until + by)

    def then(self, later: "SettingsOrder") -> "SettingsOrder":
        """Both as one order. The later adds to this one, unless it lifts it or this has ended."""
        if not (self.settings and later.settings and later.at < self.until):
            return later
        dropped = RATE_DETAILS if later.settings.get("failure_rate", True) is None else ()
        kept = {name: value for name, value in self.settings.items() if name not in dropped}
        settings = {**kept, **later.settings}
        return later._replace(settings=settings, reason=later.reason or self.reason)


def shortened(orders: Iterable[SettingsOrder]) -> tuple[SettingsOrder, ...]:
    """The same orders, with the oldest made into one if there are more than `ORDERS_KEPT`."""
    given = tuple(orders)
    oldest, latest = given[: 1 - ORDERS_KEPT], given[1 - ORDERS_KEPT :]
    return (reduce(SettingsOrder.then, oldest), *latest) if oldest else latest


class Configuration:
    """Use it under the gate's lock. A key has settings of its own, and obeys its family's order.

    Attributes:
        own: What the code, the app's configuration and the environment say.
        current_order: The order that had not ended when `resolve` last ran.
        conflict: Why that order is not obeyed here, if it is not.
        unsent: The orders that were given in this worker, until sharing takes them.
    """

    def __init__(self, own: Settings, family: "Configuration | None") -> None:
        self.own, self._order_holder = own, family or self
        self._based_on = self._resolved = own
        self.current_order: SettingsOrder | None = None
        self.conflict: str | None = None
        self.renew()

    def renew(self) -> None:
        self._order: SettingsOrder | None = None
        self.unsent: tuple[SettingsOrder, ...] = ()

    @property
    def steady_until(self) -> float:
        return self.current_order.until if self.current_order else math.inf

    def resolve(self, now: float) -> Settings:
        """The settings to go by. They are the same object for as long as nothing changes."""
        order = self._order_holder._order
        if order and not (order.settings and now < order.until):
            order = None
        if order is not self.current_order or self.own is not self._based_on:
            self.current_order, self._based_on = order, self.own
            try:
                self._resolved, self.conflict = self._with(order.settings if order else {}), None
            except (TypeError, ValueError) as error:
                self._resolved, self.conflict = self.own, str(error)
        return self._resolved

    def _with(self, settings: Mapping[str, Any]) -> Settings:
        for setting in settings:
            if setting not in ORDERABLE:
                raise ValueError(f"this worker takes no order to set {setting!r}")
        return self.own.changed(settings) if settings else self.own

    def give(
        self, now: float, settings: Mapping[str, Any], seconds: float, reason: str | None
    ) -> None:
        """Add to the order in force, or with no settings lift it. A contradiction raises."""
        order = SettingsOrder(now, now + seconds, settings, reason)
        total = self._order.then(order) if self._order else order
        self._with(total.settings)
        self._order, self.unsent = total, shortened([*self.unsent, order])

    def take_unsent(self) -> tuple[SettingsOrder, ...]:
        unsent, self.unsent = self.unsent, ()
        return unsent

    def adopt(self, shared: list[SettingsOrder]) -> None:
        """Take all the workers' orders from the store, with those it has yet to hear of on top."""
        self._order = reduce(SettingsOrder.then, [*shared, *self.unsent])
