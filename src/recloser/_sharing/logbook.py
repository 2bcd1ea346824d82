"""Syncing a breaker's logbook: its incidents, and the orders that change its settings.

It is a record of its own, so that workers of an older release never read or rewrite it.
"""

import math
from itertools import chain
from operator import attrgetter

from .._breaker import Gate
from .._breaker.configuration import ORDERS_KEPT, SettingsOrder, shortened
from .._rules.incidents import merged
from . import encoding
from .channel import Channel, Stored
from .encoding import DamagedRecordError, NewerRecordError
from .keys import Keys
from .merge import Batch, Sender, is_unseen
from .orders import TICK
from .record import Logbook
from .stores.protocol import Swap

# While an incident goes on, a worker with no calls to report exchanges this often, in seconds.
KEEP_UP_EVERY = 10.0


class LogbookChannel(Channel[Logbook]):
    """A breaker that has had no incident or order has no logbook, and reads it only as it joins.

    Attributes:
        orders: The latest orders to change settings that this worker knows, on the store's clock.
    """

    def __init__(self, gate: Gate, keys: Keys) -> None:
        super().__init__(gate, keys.logbook)
        self.orders: tuple[SettingsOrder, ...] = ()
        self._exchanged_at = -math.inf

    @property
    def is_delivered(self) -> bool:
        is_stored = self.last is not None and self.last.orders == self.orders
        return is_stored and not self._gate.configuration.unsent

    @property
    def is_quiet(self) -> bool:
        """Whether no incident is going on or unsent. Then every change to it is announced."""
        log = self._gate.incidents
        return not (log.unsent or log.current(self._gate.clock()))

    def _has_news(self) -> bool:
        gate = self._gate
        if self.is_urgent or self._batch or gate.configuration.unsent:
            return True
        if self.is_quiet:
            return False
        known = self.last.incidents[-1:] if self.last else ()
        for part in gate.incidents.unsent:
            is_more_of_the_same = known and part.troubles <= known[0].troubles
            if part.failed or part.refused or part.orders or not is_more_of_the_same:
                return True
        return gate.clock() >= self._exchanged_at + KEEP_UP_EVERY

    def _pack(self, number: int) -> Batch:
        self._exchanged_at = self._gate.clock()
        return Batch(number, incidents=self._gate.incidents.take_unsent())

    def merge(self, stored: Stored, sender: Sender) -> Swap | None:
        gate, batch, offset = self._gate, self._batch, sender.clock_offset
        assert batch is not None
        gate.lock.run(self._stamp_new_orders, offset)
        now, old = gate.clock() + offset, stored[self._key]
        self._merged = None
        try:
            found = self._decoded(old, encoding.decode_logbook)
        except DamagedRecordError:
            found = None
        except NewerRecordError:
            self.last = None
            return None
        if not (old or batch.incidents or self.orders or self.last):
            return None
        record = found or Logbook(key=None, written=now, since=gate.incidents.kept_since + offset)
        before, headline = (record.incidents, record.orders), _headline(record, now)
        self._restore(record)
        if batch.incidents and is_unseen(record, batch, sender):
            parts = [part.shifted(offset) for part in batch.incidents]
            record.incidents = merged(record.incidents, parts)
        record.orders = combined_orders(record.orders, self.orders)
        self._merged = record
        if found and before == (record.incidents, record.orders):
            return None
        record.written = now
        # While an incident goes on, the others read its counts when they need them.
        is_news = headline is None or headline != _headline(record, now)
        return Swap(self._key, old, encoding.encode_logbook(record), record.life, is_news)

    def _restore(self, record: Logbook) -> None:
        """Put back what the store has lost. Each worker does, so the counts must not add up."""
        seen = self.last.incidents if self.last else ()
        lost = [each for each in seen if not any(kept.covers(each) for kept in record.incidents)]
        record.incidents = merged(record.incidents, lost, max)

    def _stamp_new_orders(self, clock_offset: float) -> None:
        for given in self._gate.configuration.take_unsent():
            order = given.shifted(clock_offset)
            after = self.orders[-1].at + TICK if self.orders else 0.0
            self.orders = shortened([*self.orders, order._replace(at=max(order.at, after))])

    def _adopt(self, now: float, record: Logbook, clock_offset: float) -> None:
        gate = self._gate
        gate.incidents.adopt([each.shifted(-clock_offset) for each in record.incidents])
        gate.incidents.reach_back(record.since - clock_offset)
        if record.orders != self.orders:
            gate.configuration.adopt([order.shifted(-clock_offset) for order in record.orders])
        self.orders = record.orders


def combined_orders(*lists: tuple[SettingsOrder, ...]) -> tuple[SettingsOrder, ...]:
    """Orders are kept apart and by time, so that their sum is the same however they arrive."""
    # The first of a full list sums up all before it, among which there may have been a lift.
    sums = [orders[0] for orders in lists if len(orders) >= ORDERS_KEPT]
    combined = [max(sums, key=attrgetter("at"))] if sums else []
    summed_until = combined[0].at if sums else -math.inf
    for order in sorted(chain(*lists), key=attrgetter("at")):
        if order.at > summed_until and order not in combined:
            combined.append(order)
    return shortened(combined)


def _headline(record: Logbook, now: float) -> object:
    """What every worker must hear of at once, or None if no incident is going on."""
    if not record.incidents or record.incidents[-1].is_over(now):
        return None
    return record.orders, len(record.incidents), record.incidents[-1].troubles
