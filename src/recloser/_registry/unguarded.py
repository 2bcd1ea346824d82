"""The addresses that a process calls with no breaker, as `observe` finds them."""

import math
import os
import sys
from dataclasses import dataclass, field
from functools import partial

from .._breaker.events import Event
from .._breaker.reporting.usage import MOST_ADDRESSES, Usage
from .._calling.circuit_breaker import CircuitBreaker
from .._runtime.lock import Lock

_NEVER = sys.maxsize  # No run of failures is this long.


@dataclass
class _Entry:
    """One address in the list.

    Attributes:
        head_start: The rank of the address whose place it took. Without that, two busy newcomers
            to a full list would keep pushing each other out.
    """

    counter: CircuitBreaker
    head_start: int
    usage: Usage = field(default_factory=Usage)

    @property
    def rank(self) -> int:
        return self.head_start + self.usage.calls


class Unguarded:
    """Counts and times the calls to each address, by way of a breaker that can never object."""

    def __init__(self) -> None:
        self._begin()

    def _begin(self) -> None:
        self._process, self._lock = os.getpid(), Lock()
        self._entries: dict[str, _Entry] = {}

    def _own_entries(self) -> dict[str, _Entry]:
        if self._process != os.getpid():  # Each worker would report its parent's calls again.
            self._begin()
        return self._entries

    def counter_for(self, address: str) -> CircuitBreaker:
        entry = self._own_entries().get(address) or self._lock.run(self._add, address)
        return entry.counter

    def usage(self) -> dict[str, Usage]:
        entries = self._own_entries().copy()
        return {address: each.usage for address, each in entries.items() if each.usage.calls}

    def _add(self, address: str) -> _Entry:
        entries, head_start = self._entries, 0
        if address in entries:
            return entries[address]
        if len(entries) >= MOST_ADDRESSES:
            head_start = entries.pop(min(entries, key=lambda each: entries[each].rank)).rank
        counter = CircuitBreaker(
            "unguarded", shadow=True, failure_threshold=_NEVER, max_concurrency=math.inf
        )
        counter._gate.only_observes = True
        count = partial(self._lock.run, self._count, address)
        counter.on("success", count)
        counter.on("failure", count)
        entries[address] = _Entry(counter, head_start)
        return entries[address]

    def _count(self, address: str, event: Event) -> None:
        if (entry := self._entries.get(address)) is not None:
            seconds = event.duration or 0.0
            entry.usage = entry.usage.plus(Usage(1, int(event.kind == "failure"), seconds, seconds))
