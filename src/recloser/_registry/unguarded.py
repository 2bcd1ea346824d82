"""The addresses that a process calls with no breaker, as `observe` finds them."""

import math
import sys
from functools import partial

from .._breaker.events import Event
from .._breaker.reporting.usage import MOST_ADDRESSES, Usage
from .._calling.circuit_breaker import CircuitBreaker
from .._runtime.lock import Lock


class Unguarded:
    """Counts and times the calls to each address, by way of a breaker that can never object."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._counters: dict[str, CircuitBreaker] = {}
        self._usage: dict[str, Usage] = {}

    def counter_for(self, address: str) -> CircuitBreaker:
        return self._counters.get(address) or self._lock.run(self._add, address)

    def usage(self) -> dict[str, Usage]:
        return {address: each for address, each in self._usage.copy().items() if each.calls}

    def _add(self, address: str) -> CircuitBreaker:
        if address in self._counters:
            return self._counters[address]
        if len(self._counters) >= MOST_ADDRESSES:
            # A flood of addresses that are each called once must not push out the everyday ones.
            least_called = min(self._usage, key=lambda each: self._usage[each].calls)
            del self._counters[least_called], self._usage[least_called]
        counter = CircuitBreaker(
            "unguarded", shadow=True, failure_threshold=sys.maxsize, max_concurrency=math.inf
        )
        count = partial(self._lock.run, self._count, address)
        counter.on("success", count)
        counter.on("failure", count)
        self._counters[address], self._usage[address] = counter, Usage()
        return counter

    def _count(self, address: str, event: Event) -> None:
        if address in self._usage:
            seconds = event.duration or 0.0
            call = Usage(1, int(event.kind == "failure"), seconds, seconds)
            self._usage[address] = self._usage[address].plus(call)
