"""Opening a connection in time, or getting one from psycopg's pool."""

from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

from ..._databases import drivers
from ...clients._deadline import CallDeadline

_pool_users: "WeakValueDictionary[int, Any]" = WeakValueDictionary()


def open_in_time(database: Any, deadline: CallDeadline, opening: Callable[[], Any]) -> Any:
    if database.vendor == "sqlite":  # It is only a file.
        return opening()
    if (pool := getattr(database, "pool", None)) is None or database.vendor != "postgresql":
        return deadline.connect(opening)
    _pool_users[id(database)] = database
    deadline.note_queued(True)
    connection = None
    try:
        connection = deadline.connect(opening, drivers.discard)
        return connection
    finally:
        # A full pool and a server that is down cause the same wait. If there is room in the pool,
        # the server is to blame.
        if connection is not None or _connections_in_use(database.alias) < pool.max_size:
            deadline.note_queued(False)


def _connections_in_use(alias: str) -> int:
    users = filter(None, (user() for user in _pool_users.valuerefs()))
    return sum(user.alias == alias and user.connection is not None for user in users)
