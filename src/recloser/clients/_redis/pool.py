"""Makes a redis-py pool obey the deadline. Outside a guarded call nothing changes."""

import socket
from functools import partial
from typing import Any

from .._deadline import connect, current, note_queued, shorten, wait_in_pool, wait_on
from .._intercept import Method, intercept, require

RELEASES = "redis-py 4.6 to 8"


def fit(client: Any, blocking: bool) -> None:
    pool = client.connection_pool
    if vars(pool).get("_recloser_fitted") is None:
        fit_connection = _fit_blocking if blocking else _fit_async
        for name in ("_available_connections", "_in_use_connections", "_connections"):
            for connection in list(getattr(pool, name, ())):
                fit_connection(connection)
        intercept(pool, "make_connection", lambda make: fit_connection(make()))
        intercept(pool, "get_connection", partial(_check_out, pool) if blocking else _queue)
        vars(pool)["_recloser_fitted"] = True
    if blocking and client.connection is not None:
        _adopt_socket(client.connection)


# An async client is cancelled, so all there is to know is when it waits for its pool.


async def _queue(get: Method, *args: Any, **kwargs: Any) -> Any:
    note_queued(True)
    connection = await get(*args, **kwargs)
    note_queued(False)
    return connection


def _fit_async(connection: Any) -> Any:
    intercept(connection, "connect", _leave_queue)
    return connection


def _leave_queue(own: Method, *args: Any, **kwargs: Any) -> Any:
    note_queued(False)
    return own(*args, **kwargs)


def _check_out(pool: Any, get: Method, *args: Any, **kwargs: Any) -> Any:
    if hasattr(pool, "queue_class"):  # it gets a new queue after a fork
        intercept(pool.pool, "get", wait_in_pool)
    connection = get(*args, **kwargs)
    _adopt_socket(connection)
    return connection


def _fit_blocking(connection: Any) -> Any:
    real = _behind_cache(connection)
    if hasattr(type(real), "_connect"):  # a fake may have no sockets at all
        require(real, "_sock _parser.on_connect retry", RELEASES)
        intercept(real, "_connect", partial(_open, real))
        _shorten_backoff(real)
    return connection


def _behind_cache(connection: Any) -> Any:
    return getattr(connection, "_conn", connection)


def _shorten_backoff(connection: Any) -> None:
    """The client's own retries are part of the call, and so are its sleeps between them."""
    require(connection.retry, "_backoff", RELEASES)
    intercept(connection.retry._backoff, "compute", _sleep_for)


def _sleep_for(compute: Method, failures: int) -> float | None:
    return shorten(compute(failures))


def _open(connection: Any, own: Method) -> Any:
    _shorten_backoff(connection)  # `set_retry` may have replaced it, and each retry connects
    sock = connect(own)
    return _Socket(sock) if isinstance(sock, socket.socket) else sock


def _adopt_socket(connection: Any) -> None:
    """For an idle connection that was opened before its client was guarded."""
    real = _behind_cache(connection)
    if isinstance(getattr(real, "_sock", None), socket.socket):
        real._sock = _Socket(real._sock)
        real._parser.on_connect(real)


class _Socket:
    """Its timeouts are raised where redis-py expects them, so that it drops the connection."""

    def __init__(self, sock: socket.socket) -> None:
        self._sock = sock

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sock, name)

    def recv(self, *args: Any) -> bytes:
        return wait_on(self._sock, current.get(), self._sock.recv, *args)

    def recv_into(self, *args: Any) -> int:
        return wait_on(self._sock, current.get(), self._sock.recv_into, *args)

    def sendall(self, *args: Any) -> None:
        wait_on(self._sock, current.get(), self._sock.sendall, *args)
