"""`retry`: repeating a call that has failed."""

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from .._breaker import Call, Gate
from .._databases.attempts import TransactionWatch, watch_attempt
from .._errors.errors import BreakerError
from .._rules.backoff import wait_before_retry
from .._rules.circuit import CLOSED
from .._runtime import event_loops

T = TypeVar("T")

# The running attempts that may be repeated. A call that is part of one is not repeated as well.
_running: set[Call] = set()


def repeat(gate: Gate, call: Call, attempt: Callable[[Call], T]) -> T:
    """Run `attempt`, which settles the call that it is given, and repeat it as `retry` allows.

    The caller gets the last attempt's result or error, and never a rejection in its place. Nothing
    is repeated after an interruption, or if it was part of a larger database transaction.
    """
    attempts = _Attempts(gate, call)
    try:
        while True:
            try:
                attempts.begin()
                result = attempt(attempts.latest)
            except Exception:
                if not attempts.admit_another():
                    raise
            else:
                if not (attempts.latest.failure and attempts.admit_another()):
                    return result
    except BaseException:
        attempts.latest.done = True
        raise
    finally:
        attempts.end()


async def repeat_async(gate: Gate, call: Call, attempt: Callable[[Call], Awaitable[T]]) -> T:
    attempts = _Attempts(gate, call)
    try:
        while True:
            try:
                attempts.begin()
                result = await attempt(attempts.latest)
            except Exception:
                if not await attempts.admit_another_async():
                    raise
            else:
                if not (attempts.latest.failure and await attempts.admit_another_async()):
                    return result
    finally:
        attempts.end()


class _Attempts:
    """The attempts at one call."""

    _made = 0
    _watch: TransactionWatch | None = None

    def __init__(self, gate: Gate, first: Call) -> None:
        self._gate, self.latest = gate, first

    def begin(self) -> None:
        call = self.latest
        self._made += 1
        self._is_inner = call.standing.is_part_of_parent and call.parent in _running
        _running.add(call)
        self._watch = watch_attempt()

    def end(self) -> None:
        _running.discard(self.latest)
        if self._watch is not None:
            self._watch.stop()

    def admit_another(self) -> bool:
        if (wait := self._wait_for_another()) is not None:
            time.sleep(wait)
            with suppress(BreakerError):
                self.latest = self._gate.admit(self.latest.operation.name, by_route=False)
                return True
        return False

    async def admit_another_async(self) -> bool:
        if (wait := self._wait_for_another()) is not None:
            await event_loops.sleep(wait)
            with suppress(BreakerError):
                self.latest = await self._gate.admit_async(
                    self.latest.operation.name, by_route=False
                )
                return True
        return False

    def _wait_for_another(self) -> float | None:
        """End the latest attempt. Return the seconds before the next, or None if there is none."""
        self.end()
        gate, failure = self._gate, self.latest.failure
        if not failure or self._is_inner:
            return None
        if self._watch is not None and self._watch.was_in_larger_transaction():
            return None
        wait = wait_before_retry(self.latest.settings.retry, self._made, failure.retry_after)
        if wait is None or not gate.update(self._spend_budget):
            return None
        return 0.0 if (gate.family or gate).skips_waits else wait

    def _spend_budget(self, now: float) -> bool:
        gate = self._gate
        admits_calls = gate.circuits.deciding().shown is CLOSED or gate.settings.shadow
        return admits_calls and gate.tally.retry_budget.spend(now)
