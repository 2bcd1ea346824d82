"""Making attempts at a call until it needs no other."""

import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from typing import TypeVar

from .._breaker.gate import Gate
from .._breaker.permit import Permit
from .._databases.lending import follow_libraries
from .._databases.lending.loan import Loan
from .._errors.errors import BreakerError
from .._rules.backoff import wait_before_retry
from .._rules.circuit import CLOSED
from .._runtime import event_loops

A = TypeVar("A")
T = TypeVar("T")


def repeat(gate: Gate, permit: Permit, attempt: Callable[[Permit, A], T], work: A) -> T:
    """Call `attempt(permit, work)`, which settles the permit, and again while that is due.

    The caller gets the last attempt's own ending, never "not attempted". An interruption is never
    followed by another attempt, whatever it counts as, and nor is work that a loan shows to have
    been inside a database transaction.
    """
    try:
        while True:
            permit.retries, loan = True, Loan(timed=False) if follow_libraries() else None
            try:
                if loan is None:  # `nullcontext` would be a tenth of the call's cost
                    result = attempt(permit, work)
                else:
                    with loan:
                        result = attempt(permit, work)
            except Exception:
                if not (another := _another(gate, permit, loan)):
                    raise
            else:
                if not (permit.failure and (another := _another(gate, permit, loan))):
                    return result
            permit = another
    except BaseException:
        permit.done = True
        raise


async def repeat_async(
    gate: Gate, permit: Permit, attempt: Callable[[Permit, A], Awaitable[T]], work: A
) -> T:
    while True:
        permit.retries, loan = True, Loan(timed=False) if follow_libraries() else None
        try:
            with loan or nullcontext():
                result = await attempt(permit, work)
        except Exception:
            if not (another := await _another_async(gate, permit, loan)):
                raise
        else:
            if not (permit.failure and (another := await _another_async(gate, permit, loan))):
                return result
        permit = another


def _wait_for_another(gate: Gate, permit: Permit, loan: Loan | None) -> float | None:
    """The seconds before the next attempt, or None if there is to be none."""
    if not permit.failure or permit.inside_retry or (loan and loan.holds_transaction()):
        return None
    wait = wait_before_retry(permit.settings.retry, permit.attempt, permit.failure.retry_after)
    if wait is None:
        return None

    def may_spend(now: float) -> bool:
        flowing = gate.ruling().shown is CLOSED or gate.settings.shadow
        return flowing and gate.budget.spend(now)

    if not gate.update(may_spend):
        return None
    return 0.0 if (gate.head or gate).skips_waits else wait


def _another(gate: Gate, permit: Permit, loan: Loan | None) -> Permit | None:
    if (wait := _wait_for_another(gate, permit, loan)) is not None:
        time.sleep(wait)
        with suppress(BreakerError):
            return _following(permit, gate.admit(permit.name))
    return None


async def _another_async(gate: Gate, permit: Permit, loan: Loan | None) -> Permit | None:
    if (wait := _wait_for_another(gate, permit, loan)) is not None:
        await event_loops.sleep(wait)
        with suppress(BreakerError):
            return _following(permit, await gate.admit_async(permit.name))
    return None


def _following(last: Permit, permit: Permit) -> Permit:
    permit.attempt = last.attempt + 1
    return permit
