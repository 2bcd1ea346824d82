"""Asking PostgreSQL to cancel a statement, while its caller goes on.

The server carries on with a statement whose client has gone, and keeps its locks meanwhile. The
request goes over a connection of its own. pgbouncer forgets it if the statement's connection
closes first, so a copy of that socket keeps it open for a while after the driver has let go.
"""

import selectors
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from .._runtime import real_time
from .._runtime.alarm import Alarm

# Seconds for which the statement's connection stays open, and with it the transaction's locks.
KEEP_OPEN = 2.0
# Seconds before a request is given up. pgbouncer 1.18 exits if one closes before it has answered.
GIVE_UP = 600.0
# Each request takes a thread and a socket, and a frozen server answers none of them.
MOST_AT_ONCE = 64
# Seconds of head start for the request over TLS, where libpq tells the server when it disconnects.
TLS_HEAD_START = 0.1

# SHUT_RD wakes the driver and tells the server nothing. On Windows only SHUT_RDWR is known to work.
_WAKE = socket.SHUT_RD if sys.platform != "win32" else socket.SHUT_RDWR
_THREAD = "recloser-cancel"


def start(send: Callable[[], object], copy: socket.socket, wake_after: float | None = None) -> bool:
    """Send a request from a thread of its own, and then hang up. False if no thread is free.

    Args:
        send: Sends it and waits for the answer, for `GIVE_UP` at most.
        copy: A copy of the socket of the statement that it is to cancel.
        wake_after: The seconds after which to end the driver's wait, if nobody else will.
    """

    def run() -> None:
        alarms = [Alarm(KEEP_OPEN, partial(hang_up, copy))]
        if wake_after is not None:
            alarms.append(Alarm(wake_after, partial(_wake, copy)))
        with suppress(Exception):  # The caller has gone on, so there is nobody to tell.
            send()
        for alarm in alarms:
            alarm.cancel()
        hang_up(copy)

    if sum(each.name == _THREAD for each in threading.enumerate()) < MOST_AT_ONCE:
        with suppress(RuntimeError):
            threading.Thread(target=run, name=_THREAD, daemon=True).start()
            return True
    return False


def start_for_psycopg(connection: Any, copy: socket.socket) -> bool:
    """False for psycopg2 or an old libpq, which would hold the GIL while the server is frozen."""
    with suppress(Exception):
        if _can_cancel(connection):
            # Make the request now, before the caller wakes and closes the connection.
            request = connection.pgconn.cancel_conn()
            head_start = TLS_HEAD_START if connection.pgconn.ssl_in_use else 0.0
            return start(partial(_send, request), copy, head_start)
    return False


def hang_up(copy: socket.socket) -> None:
    with copy, suppress(OSError):
        copy.shutdown(socket.SHUT_RDWR)


def _can_cancel(connection: Any) -> bool:
    if not hasattr(connection, "cancel_safe"):
        return False
    psycopg = sys.modules["psycopg"]
    is_busy = connection.pgconn.transaction_status == psycopg.pq.TransactionStatus.ACTIVE
    return bool(is_busy and psycopg.capabilities.has_cancel_safe())


def _wake(copy: socket.socket) -> None:
    with suppress(OSError):
        copy.shutdown(_WAKE)


def _send(request: Any) -> None:
    """psycopg's `cancel_safe` would not do, since it needs the connection to be open still."""
    status, give_up = sys.modules["psycopg"].pq.PollingStatus, real_time.now() + GIVE_UP
    waits = {status.READING: selectors.EVENT_READ, status.WRITING: selectors.EVENT_WRITE}
    request.start()
    wanted = status.WRITING
    while wanted in waits:
        with selectors.DefaultSelector() as selector:
            selector.register(request.socket, waits[wanted])
            if not selector.select(give_up - real_time.now()):
                return
        wanted = request.poll()
