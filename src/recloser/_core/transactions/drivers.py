"""Ending a driver's wait for its database, from another thread."""

import socket
import sys
import threading
from contextlib import suppress
from functools import partial
from typing import Any

from ..alarm import Alarm

# Seconds to wait for the server to be asked to cancel, and for that request to be given up.
CANCEL_WAIT, CANCEL_TIMEOUT = 0.02, 2.0
# Seconds for a rollback after a timeout, when the database may well be frozen.
ROLLBACK_WAIT = 0.5


def cut(connection: Any) -> None:
    """Make whatever waits on a PEP 249 connection raise. The server then rolls back."""
    with suppress(Exception):  # it has closed already, or has no socket to be found
        if hasattr(connection, "interrupt"):  # SQLite
            connection.interrupt()
            return
        _cancel(connection)
        shut_down(getattr(connection, "_sock", None) or getattr(connection, "_usock", connection))


def cut_after(seconds: float, connection: Any) -> Alarm:
    return Alarm(seconds, partial(cut, connection))


def shut_down(owner: Any) -> None:
    """End every wait on the socket that `owner.fileno()` names, if it is still open."""
    with suppress(Exception), socket.socket(fileno=socket.dup(number := owner.fileno())) as copy:
        if owner.fileno() == number:  # else it closed meanwhile, and this is another's socket
            copy.shutdown(socket.SHUT_RDWR)


def _cancel(connection: Any) -> None:
    """PostgreSQL goes on with a statement whose client has gone, and keeps its locks meanwhile.

    The drivers' older way to cancel holds the GIL while it waits for a frozen server.
    """

    def ask() -> None:
        with suppress(Exception):
            connection.cancel_safe(timeout=CANCEL_TIMEOUT)

    if hasattr(connection, "cancel_safe") and sys.modules["psycopg"].capabilities.has_cancel_safe():
        thread = threading.Thread(target=ask, name="recloser-cancel", daemon=True)
        with suppress(RuntimeError):
            thread.start()
            thread.join(CANCEL_WAIT)
