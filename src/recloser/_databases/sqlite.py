"""SQLite's wait for another connection's lock, which an interrupt does not end."""

import math
from contextlib import closing, suppress
from typing import Any


class LockWait:
    """The `busy_timeout` of one connection, which is shortened while there is a deadline."""

    _seconds: float | None = None
    _original = _shortened = 0  # milliseconds

    def limit(self, connection: Any, seconds: float | None) -> None:
        """Wait no longer than this for a lock. None restores the connection's own setting."""
        if seconds == self._seconds:
            return
        # If the value is no longer ours, the program has set another since, and that stays.
        if self._original > self._shortened and _pragma(connection) == self._shortened:
            _pragma(connection, f"= {self._original}")
        self._seconds, self._original, self._shortened = seconds, 0, 0
        if seconds is not None:
            self._original, self._shortened = _pragma(connection), math.ceil(seconds * 1000) + 1
            if self._original > self._shortened:
                _pragma(connection, f"= {self._shortened}")


def _pragma(connection: Any, assignment: str = "") -> int:
    with suppress(Exception), closing(connection.cursor()) as cursor:
        cursor.execute(f"PRAGMA busy_timeout {assignment}")
        return int(cursor.fetchone()[0])
    return 0  # Whatever is wrong, the statement that follows will report it.
