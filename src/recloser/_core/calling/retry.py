"""The steps between one attempt at a call and the next."""

import time
from contextlib import AbstractContextManager, nullcontext

from .. import event_loops
from ..backoff import wait_before_retry
from ..errors import BreakerError
from ..permit import Permit
from ..rules.circuit import CLOSED
from ..transactions import follow_libraries
from ..transactions.loan import Loan


class Attempts:
    """Follows one call through its retries.

    Attributes:
        permit: The permit of the current attempt.
    """

    _loan: Loan | None = None

    def __init__(self, permit: Permit) -> None:
        self.permit = permit
        self._made = 1
        # Retries inside retries would multiply, so the outermost call does them.
        inside_retry = permit.parent is not None and permit.parent.retries
        self._retry = None if inside_retry else permit.settings.retry
        permit.retries = permit.settings.retry is not None
        if self._retry is not None:
            with permit.gate.lock:
                permit.gate.budget.earn(permit.started)

    def attempt(self) -> AbstractContextManager[object]:
        """Around each attempt, to see whether it works inside a database transaction."""
        self._loan = Loan(timed=False) if self._retry and follow_libraries() else None
        return self._loan or nullcontext()

    def again(self) -> bool:
        """After a settled attempt: if another is due, wait, and get its permit."""
        if (wait := self._wait()) is None:
            return False
        time.sleep(wait)
        try:
            return self._take(self.permit.gate.admit())
        except BreakerError:
            return False  # the caller gets the last attempt's ending, not "not attempted"

    async def again_async(self) -> bool:
        if (wait := self._wait()) is None:
            return False
        await event_loops.sleep(wait)
        try:
            return self._take(await self.permit.gate.admit_async())
        except BreakerError:
            return False

    def _wait(self) -> float | None:
        permit, gate = self.permit, self.permit.gate
        if (
            self._retry is None
            or not permit.failed
            or (self._loan and self._loan.holds_transaction())
        ):
            return None
        wait = wait_before_retry(self._retry, self._made, permit.hint)
        with gate.changing():
            flowing = gate.ruling().shown is CLOSED or gate.settings.shadow
            if wait is None or not flowing or not gate.budget.spend():
                return None
        return 0.0 if (gate.head or gate).skips_waits else wait

    def _take(self, permit: Permit) -> bool:
        self.permit, permit.retries = permit, True
        self._made += 1
        return True
