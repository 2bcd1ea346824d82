"""Makes urllib3's connection pools obey the deadline. Outside a guarded call nothing changes."""

import io
from functools import partial
from typing import Any

from urllib3 import Timeout

from ..._core.alarm import Alarm
from ..._core.transactions.drivers import shut_down
from .._deadline import CallDeadline, connect, current, note_queued, shorten, wait_on
from .._intercept import Method, intercept


def fit_found_pool(find: Method, *args: Any, **kwargs: Any) -> Any:
    """To intercept the method with which a client finds the pool for a request."""
    pool = find(*args, **kwargs)
    if hasattr(pool, "_get_conn"):
        intercept(pool, "_get_conn", _check_out)
    return pool


def _check_out(own: Method, timeout: float | None = None) -> Any:
    try:
        wait = shorten(timeout)
    except TimeoutError:
        # urllib3 would take an OSError for a broken connection, and add one to the pool for it.
        wait = 0
    else:
        note_queued(True)
    connection = own(wait)
    note_queued(False)
    _fit(vars(connection).get("real_connection", connection))  # VCR's is only a front
    return connection


def _fit(connection: Any) -> None:
    if "_new_conn" in vars(connection) or not hasattr(type(connection), "_new_conn"):
        return
    intercept(connection, "_new_conn", partial(_open, connection))
    intercept(connection, "send", partial(_send, connection))
    intercept(connection, "response_class", _respond)
    if hasattr(connection, "_original_response_cls"):  # botocore's, which it goes back to
        intercept(connection, "_original_response_cls", _respond)
        intercept(connection, "_send_output", partial(_send_and_expect, connection))


def _open(connection: Any, own: Method) -> Any:
    # urllib3 1.26 has a plain object for "the default", and no way to resolve it.
    given = connection.timeout
    is_default = given is Timeout.DEFAULT_TIMEOUT
    if (timeout := shorten(None if is_default else given)) is None:
        return own()
    connection.timeout = timeout
    sock = connect(own)
    try:
        sock.settimeout(shorten(timeout))  # for the TLS handshake
    except TimeoutError:
        sock.close()
        raise
    return sock


def _send(connection: Any, own: Method, data: Any) -> None:
    wait_on(connection.sock, current.get() if connection.sock else None, own, data)


def _send_and_expect(connection: Any, own: Method, *args: Any, **kwargs: Any) -> None:
    """Before an upload botocore waits a second for "100 Continue", whatever the timeouts."""
    if (left := shorten(None)) is None or not connection._expect_header_set:
        return own(*args, **kwargs)  # type: ignore[no-any-return]
    alarm = Alarm(left, lambda: shut_down(connection.sock))
    try:
        own(*args, **kwargs)
    finally:
        alarm.cancel()


def _respond(own: Method, sock: Any, *args: Any, **kwargs: Any) -> Any:
    response, deadline = own(sock, *args, **kwargs), current.get()
    if deadline and isinstance(response.fp, io.BufferedReader):  # which a mocked socket's is not
        response.fp = io.BufferedReader(_Reader(response.fp.detach(), sock, deadline))
    return response


class _Reader(io.RawIOBase):
    """Sets the timeout for each read, so that a server cannot drip its way past the deadline."""

    def __init__(self, raw: Any, sock: Any, deadline: CallDeadline) -> None:
        self._raw, self._sock, self._deadline = raw, sock, deadline

    def readinto(self, buffer: Any) -> Any:
        return wait_on(self._sock, self._deadline, self._raw.readinto, buffer)

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return int(self._raw.fileno())

    def close(self) -> None:
        self._raw.close()
        super().close()
