"""Opening a connection in time, or getting one from psycopg's pool."""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from ...clients._deadline import CallDeadline

_pool_users: "WeakValueDictionary[int, Any]" = WeakValueDictionary()


class _Lent(NamedTuple):
    pool: Any
    connection: Any

    def close(self) -> None:
        """For one that comes too late. To close it in earnest would lose the pool a place."""
        self.pool.putconn(self.connection)


def open_in_time(database: Any, deadline: CallDeadline, opening: Callable[[], Any]) -> Any:
    if database.vendor == "sqlite":  # which is only a file
        return opening()
    if (pool := getattr(database, "pool", None)) is None or database.vendor != "postgresql":
        return deadline.connect(opening)
    _pool_users[id(database)] = database
    deadline.note_queued(True)
    lent: _Lent | None = None
    try:
        lent = deadline.connect(lambda: _Lent(pool, opening()))
        return lent.connection
    finally:
        # The wait is the same for a server that cannot be reached, but then there is room.
        if lent is not None or _count_lent(database.alias) < pool.max_size:
            deadline.note_queued(False)


def _count_lent(alias: str) -> int:
    users = filter(None, (user() for user in _pool_users.valuerefs()))
    return sum(user.alias == alias and user.connection is not None for user in users)
