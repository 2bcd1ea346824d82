"""SQLite's wait for another connection's lock, which an interrupt does not end."""

import math
from contextlib import closing, suppress
from typing import Any


class LockWait:
    """The `busy_timeout` of one connection, which is shortened while there is a deadline."""

    _seconds: float | None = None
    _own = _ours = 0  # milliseconds

    def limit(self, connection: Any, seconds: float | None) -> None:
        """With None, give the connection its own back."""
        if seconds == self._seconds:
            return
        # If it is not ours, the program has set another since.
        if self._own > self._ours and _pragma(connection) == self._ours:
            _pragma(connection, f"= {self._own}")
        self._seconds, self._own, self._ours = seconds, 0, 0
        if seconds is not None:
            self._own, self._ours = _pragma(connection), math.ceil(seconds * 1000) + 1
            if self._own > self._ours:
                _pragma(connection, f"= {self._ours}")


def _pragma(connection: Any, assignment: str = "") -> int:
    with suppress(Exception), closing(connection.cursor()) as cursor:
        cursor.execute(f"PRAGMA busy_timeout {assignment}")
        return int(cursor.fetchone()[0])
    return 0  # whatever is wrong, the statement that follows will say
