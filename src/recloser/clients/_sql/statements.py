"""What a statement is to a breaker, whichever library sends it. It imports none of them."""

import math
import re
from collections.abc import Callable
from contextlib import suppress

from ..._breaker import Call, Gate, open_scopes, serving_request
from ..._errors.errors import CallTimeoutError
from ..._errors.outcomes import IGNORED
from ..._runtime.alarm import Alarm
from .._deadline import CallDeadline
from .names import Statement

STATEMENT_WAIT = 0.1  # seconds for which a attempt is kept for a first statement

_KINDS = re.compile(
    r"""\s*(?:
        (?P<begin>BEGIN[\s;]*$
            |BEGIN\s+(?:WORK|TRAN|TRANSACTION|DEFERRED|IMMEDIATE|EXCLUSIVE|ISOLATION|READ)\b
            |START\s+TRANSACTION)
        |(?P<commit>(?:COMMIT|END)(?:\s+(?:WORK|TRANSACTION))?[\s;]*$)
        |(?P<rollback>ROLLBACK(?:\s+(?:WORK|TRANSACTION))?[\s;]*$)
        |(?P<undo>ROLLBACK\s+(?:(?:WORK|TRANSACTION)\s+)?TO\b)
        |(?P<release>RELEASE\s|SELECT\s+(?:pg_advisory_unlock|RELEASE_(?:ALL_)?LOCK)\w*\s*\()
        |(?P<lock>SELECT\s+(?:pg_advisory(?:_xact)?_lock(?:_shared)?|GET_LOCK)\s*\()
    )""",
    re.IGNORECASE | re.VERBOSE,
)


def kind_of(sql: object) -> str | None:
    """`undo` ends a savepoint, and `release` one or a lock. A `lock` is meant to wait."""
    found = _KINDS.match(sql) if isinstance(sql, str) else None
    return found.lastgroup if found else None


def blocking_time_of(kind: str | None) -> float:
    return math.inf if kind == "lock" else 0.0


def tell_request(statement: Statement, in_transaction: Callable[[], bool]) -> None:
    """A request that writes, or that holds a transaction, changes things whatever its method."""
    if request := serving_request():
        if statement.writes:
            request.note_write()
        if in_transaction():
            request.hold_transaction(in_transaction)


def count_timeout(gate: Gate, operation: str, late_by: float) -> CallTimeoutError:
    """For something that is no call unless it times out, such as a rollback."""
    return gate.admit(operation, refusable=False).timed_out(late_by=late_by)


class BegunCall:
    """A call that has got its connection, and whose first statement is the rest of it.

    Connecting can fail but not succeed: a database that is too busy for queries still connects.
    """

    def __init__(self, gate: Gate, attempt: Call, deadline: CallDeadline) -> None:
        gate.note_connection(attempt)
        self._deadline, self._took = deadline, deadline.age
        self._unclaimed, self._around = [attempt], open_scopes()
        before_late = (attempt.settings.slow_call or math.inf) / 4
        self._lapse = Alarm(min(STATEMENT_WAIT, before_late), self._give_up)

    def claim(self) -> Call | None:
        """Its attempt, unless that has lapsed, or the statement is inside some other call."""
        self._lapse.cancel()
        if open_scopes() == self._around:
            with suppress(IndexError):
                return self._unclaimed.pop()
        self._give_up()
        return None

    def charge(self, deadline: CallDeadline) -> None:
        """Take the time that it used from that of the statement that claimed it."""
        deadline.carry_on(self._deadline, self._took)

    def drop(self) -> None:
        """No statement will follow."""
        self._lapse.cancel()
        self._give_up()

    def _give_up(self) -> None:
        with suppress(IndexError):
            self._unclaimed.pop().settle(IGNORED)
