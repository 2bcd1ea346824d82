"""Making attempts at a call until it needs no other."""

import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from typing import TypeVar

from .._breaker.call import Call
from .._breaker.gate import Gate
from .._databases.lending import follow_libraries
from .._databases.lending.loan import Loan
from .._errors.errors import BreakerError
from .._rules.backoff import wait_before_retry
from .._rules.circuit import CLOSED
from .._runtime import event_loops

A = TypeVar("A")
T = TypeVar("T")


def repeat(gate: Gate, call: Call, attempt: Callable[[Call, A], T], work: A) -> T:
    """Call `attempt(call, work)`, which settles the call, and again while that is due.

    The caller gets the last attempt's own ending, never "not attempted". An interruption is never
    followed by another attempt, whatever it counts as, and nor is work that a loan shows to have
    been inside a database transaction.
    """
    try:
        while True:
            call.retries, loan = True, Loan(timed=False) if follow_libraries() else None
            try:
                if loan is None:  # `nullcontext` would be a tenth of the call's cost
                    result = attempt(call, work)
                else:
                    with loan:
                        result = attempt(call, work)
            except Exception:
                if not (another := _another(gate, call, loan)):
                    raise
            else:
                if not (call.failure and (another := _another(gate, call, loan))):
                    return result
            call = another
    except BaseException:
        call.done = True
        raise


async def repeat_async(
    gate: Gate, call: Call, attempt: Callable[[Call, A], Awaitable[T]], work: A
) -> T:
    while True:
        call.retries, loan = True, Loan(timed=False) if follow_libraries() else None
        try:
            with loan or nullcontext():
                result = await attempt(call, work)
        except Exception:
            if not (another := await _another_async(gate, call, loan)):
                raise
        else:
            if not (call.failure and (another := await _another_async(gate, call, loan))):
                return result
        call = another


def _wait_for_another(gate: Gate, call: Call, loan: Loan | None) -> float | None:
    """The seconds before the next attempt, or None if there is to be none."""
    if not call.failure or call.inside_retry or (loan and loan.holds_transaction()):
        return None
    wait = wait_before_retry(call.settings.retry, call.attempt, call.failure.retry_after)
    if wait is None:
        return None

    def may_spend(now: float) -> bool:
        flowing = gate.deciding().shown is CLOSED or gate.settings.shadow
        return flowing and gate.budget.spend(now)

    if not gate.update(may_spend):
        return None
    return 0.0 if (gate.family or gate).skips_waits else wait


def _another(gate: Gate, call: Call, loan: Loan | None) -> Call | None:
    if (wait := _wait_for_another(gate, call, loan)) is not None:
        time.sleep(wait)
        with suppress(BreakerError):
            return _following(call, gate.admit(call.name))
    return None


async def _another_async(gate: Gate, call: Call, loan: Loan | None) -> Call | None:
    if (wait := _wait_for_another(gate, call, loan)) is not None:
        await event_loops.sleep(wait)
        with suppress(BreakerError):
            return _following(call, await gate.admit_async(call.name))
    return None


def _following(last: Call, call: Call) -> Call:
    call.attempt = last.attempt + 1
    return call
