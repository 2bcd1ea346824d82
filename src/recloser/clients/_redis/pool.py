"""Makes a redis-py pool obey the deadline. Outside a guarded call nothing changes."""

import socket
from typing import Any

from ..._runtime.hooks import Method, require
from .._deadline import connect, current, note_queued, shorten, shorten_sleep, wait_on
from .._parts import hook_part, hooked_parts

RELEASES = "redis-py 4.6 to 8, and valkey-py 6"


def check_connections(library: Any) -> None:
    """Check the private names of a connection now, since each is hooked only when it is made."""
    require(library.Connection(), "_connect _sock _parser.on_connect retry._backoff", RELEASES)


def hook_pools(client: Any, blocking: bool) -> None:
    pool = client.connection_pool
    if not hooked_parts.get(pool) and hasattr(type(pool), "make_connection"):  # A mock has none.
        _hook_pool(pool, blocking)
    if blocking and client.connection is not None:
        _wrap_open_socket(client.connection)


def _hook_pool(pool: Any, blocking: bool) -> None:
    has_queue = hasattr(pool, "queue_class")
    lists = "_connections" if has_queue else "_available_connections _in_use_connections"
    require(pool, lists, RELEASES)
    if blocking:
        if has_queue and "timeout" in vars(pool):
            type(pool).timeout = _QUEUE_WAIT
        hook_part(pool, RELEASES, make_connection=_make, get_connection=_check_out)
    else:
        hook_part(pool, RELEASES, make_connection=_make_async, get_connection=_check_out_async)
    for name in lists.split():
        for connection in list(getattr(pool, name)):
            _hook_blocking_connection(connection) if blocking else _hook_async_connection(
                connection
            )


def _leave_queue(original: Method, _connection: Any, _: bool, /, *args: Any, **kwargs: Any) -> Any:
    """Note that the wait for the pool is over. A pool calls `connect` on what it hands out."""
    note_queued(False)
    return original(*args, **kwargs)


# An async call is cancelled at its deadline, so these hooks only note its wait for the pool.


async def _check_out_async(get: Method, _pool: Any, _: bool, /, *args: Any, **kwargs: Any) -> Any:
    note_queued(True)
    connection = await get(*args, **kwargs)
    note_queued(False)
    return connection


def _make_async(make: Method, _pool: Any, _: bool) -> Any:
    return _hook_async_connection(make())


def _hook_async_connection(connection: Any) -> Any:
    hook_part(connection, RELEASES, connect=_leave_queue)
    return connection


# Hooks for a blocking client


class _QueueWait:
    """The `timeout` of a blocking pool, which is shortened if it is read in a guarded call.

    The pool's queue is not hooked, because its class is the standard library's or gevent's.
    """

    def __get__(self, pool: Any, _kind: type | None = None) -> Any:
        if pool is None:
            return self
        if "timeout" not in vars(pool):
            raise AttributeError("timeout")
        seconds = vars(pool)["timeout"]
        return shorten(seconds) if hooked_parts.get(pool) else seconds

    def __set__(self, pool: Any, seconds: float | None) -> None:
        vars(pool)["timeout"] = seconds


_QUEUE_WAIT = _QueueWait()


def _check_out(get: Method, pool: Any, _: bool, /, *args: Any, **kwargs: Any) -> Any:
    note_queued(hasattr(pool, "queue_class"))
    connection = get(*args, **kwargs)
    note_queued(False)
    _wrap_open_socket(connection)
    return connection


def _make(make: Method, _pool: Any, _: bool) -> Any:
    return _hook_blocking_connection(make())


def _hook_blocking_connection(connection: Any) -> Any:
    real = _behind_cache(connection)
    if hasattr(type(real), "_connect"):  # A fake may have no sockets at all.
        hook_part(real, RELEASES, connect=_leave_queue, _connect=_open)
        _shorten_backoff(real)
    return connection


def _behind_cache(connection: Any) -> Any:
    return getattr(connection, "_conn", connection)


def _shorten_backoff(connection: Any) -> None:
    """The client's own retries are part of the call, and so are its sleeps between them."""
    hook_part(connection.retry._backoff, RELEASES, compute=shorten_sleep)


def _open(original: Method, connection: Any, _: bool) -> Any:
    _shorten_backoff(connection)  # `set_retry` may have replaced the backoff since.
    sock = connect(original)
    return _Socket(sock) if isinstance(sock, socket.socket) else sock


def _wrap_open_socket(connection: Any) -> None:
    """Wrap the socket of a connection that was opened before its client was guarded."""
    real = _behind_cache(connection)
    if isinstance(getattr(real, "_sock", None), socket.socket):
        real._sock = _Socket(real._sock)
        real._parser.on_connect(real)


class _Socket:
    """A socket that obeys the deadline. It times out as usual, so redis-py drops the connection."""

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
