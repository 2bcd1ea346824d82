"""SQLite's wait for another connection's lock, which an interrupt does not end."""

import math
from contextlib import closing, suppress
from typing import Any

_KEY = "recloser.busy_timeout"


def shorten_lock_wait(connection: Any, seconds: float | None) -> None:
    if seconds is None or _KEY in connection.info:
        return restore_lock_wait(connection) if seconds is None else None
    own, ours = _pragma(connection), math.ceil(seconds * 1000) + 1
    connection.info[_KEY] = own, ours
    if own > ours:
        _pragma(connection, f"= {ours}")


def restore_lock_wait(connection: Any) -> None:
    own, ours = connection.info.pop(_KEY, (0, 0))
    if own > ours and _pragma(connection) == ours:  # else the program has set another since
        _pragma(connection, f"= {own}")


def _pragma(connection: Any, assignment: str = "") -> int:
    with suppress(Exception), closing(connection.cursor()) as cursor:
        cursor.execute(f"PRAGMA busy_timeout {assignment}")
        return int(cursor.fetchone()[0])
    return 0  # whatever is wrong, the statement that follows will say
