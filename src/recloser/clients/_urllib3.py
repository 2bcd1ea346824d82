"""Makes the connection pools under requests obey the deadline."""

import io
from collections.abc import Callable
from functools import partial
from typing import Any

from urllib3 import Timeout

from ._deadline import connect, note_queued, shorten


def fit(adapter: object) -> bool:
    """Shorten each wait on an adapter's sockets. Outside a guarded request nothing changes."""
    return _wrap(adapter, "get_connection_with_tls_context", _find_pool)


def _wrap(owner: object, method: str, wrapper: Callable[..., Any]) -> bool:
    """Put `wrapper` around one object's method, once. False if it has no such method."""
    own = getattr(owner, method, None)
    if own is not None and getattr(own, "func", None) is not wrapper:
        setattr(owner, method, partial(wrapper, owner, own))
    return own is not None


def _find_pool(_adapter: object, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    pool = own(*args, **kwargs)
    _wrap(pool, "_get_conn", _check_out)
    return pool


def _check_out(_pool: object, own: Callable[..., Any], timeout: float | None = None) -> Any:
    try:
        wait = shorten(timeout)
    except TimeoutError:
        # urllib3 would take an OSError for a broken connection, and add one to the pool for it.
        wait = 0
    else:
        note_queued(True)
    connection = own(wait)
    note_queued(False)
    _wrap(connection, "_new_conn", _open)
    _wrap(connection, "send", _send)
    _wrap(connection, "response_class", _respond)
    return connection


def _open(connection: Any, own: Callable[[], Any]) -> Any:
    connection.timeout = shorten(_timeout_of(connection))
    sock = connect(own)
    try:
        sock.settimeout(shorten(connection.timeout))  # for the TLS handshake
    except TimeoutError:
        sock.close()
        raise
    return sock


def _send(connection: Any, own: Callable[[Any], None], data: Any) -> None:
    if connection.sock is not None:
        connection.sock.settimeout(shorten(_timeout_of(connection)))
    own(data)


def _respond(connection: Any, own: Callable[..., Any], sock: Any, *args: Any, **kwargs: Any) -> Any:
    response = own(sock, *args, **kwargs)
    if isinstance(response.fp, io.BufferedReader):  # which a mocked socket's is not
        response.fp = io.BufferedReader(
            _Reader(response.fp.detach(), sock, _timeout_of(connection))
        )
    return response


def _timeout_of(connection: Any) -> float | None:
    return Timeout.resolve_default_timeout(connection.timeout)


class _Reader(io.RawIOBase):
    """Sets the timeout for each read, so that a server cannot drip its way past the deadline."""

    def __init__(self, raw: Any, sock: Any, timeout: float | None) -> None:
        self._raw, self._sock, self._timeout = raw, sock, timeout

    def readinto(self, buffer: Any) -> Any:
        self._sock.settimeout(shorten(self._timeout))
        return self._raw.readinto(buffer)

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return int(self._raw.fileno())

    def close(self) -> None:
        self._raw.close()
        super().close()
