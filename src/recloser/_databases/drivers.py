"""Ending a driver's wait for its database, from another thread."""

import os
import socket
import sys
import weakref
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

from .._runtime.alarm import Alarm
from . import cancelling

# Seconds for a rollback after a timeout, when the database may well be frozen.
ROLLBACK_WAIT = 0.5


class _NotedSocket(NamedTuple):
    number: int
    inode: int

    def fileno(self) -> int:
        """The inode shows whether the number has gone to some other file since."""
        return self.number if os.fstat(self.number).st_ino == self.inode else -1


_noted: "weakref.WeakKeyDictionary[Any, _NotedSocket]" = weakref.WeakKeyDictionary()


def note_socket(connection: Any) -> None:
    """Call this before a wait that `cut` may end. mysqlclient hides its socket during a query."""
    mysqlclient = sys.modules.get("MySQLdb.connections")
    if isinstance(connection, getattr(mysqlclient, "Connection", ())):
        with suppress(Exception):  # It may have closed.
            number = connection.fileno()  # type: ignore[union-attr]
            _noted[connection] = _NotedSocket(number, os.fstat(number).st_ino)


def cut(connection: Any) -> None:
    """Make whatever waits on a PEP 249 connection raise. The server then rolls back."""
    with suppress(Exception):  # It may have closed, or have no socket that we can find.
        if hasattr(connection, "interrupt"):  # SQLite
            connection.interrupt()
            return
        copy = copy_socket(_socket_owner(connection))
        if not cancelling.start_for_psycopg(connection, copy):
            cancelling.hang_up(copy)


def cut_after(seconds: float, connection: Any) -> Alarm:
    note_socket(connection)
    return Alarm(seconds, partial(cut, connection))


def discard(connection: Any) -> None:
    """Get rid of an unused connection. To close one from psycopg's pool would shrink the pool."""
    pool: Any = getattr(connection, "_pool", None)
    if hasattr(pool, "putconn"):
        pool.putconn(connection)
    else:
        connection.close()


def shut_down(owner: Any) -> None:
    """End every wait on the socket that `owner.fileno()` names, if it is still open."""
    with suppress(Exception):
        cancelling.hang_up(copy_socket(owner))


def copy_socket(owner: Any) -> socket.socket:
    """Duplicate the socket that `owner.fileno()` names. Raise if that has closed."""
    with ExitStack() as on_error:
        copy = on_error.enter_context(socket.socket(fileno=socket.dup(number := owner.fileno())))
        if owner.fileno() != number:
            raise OSError("the socket closed meanwhile, and its number was reused")
        on_error.pop_all()
    return copy


def _socket_owner(connection: Any) -> Any:
    if connection in _noted:
        return _noted[connection]
    return getattr(connection, "_sock", None) or getattr(connection, "_usock", connection)
