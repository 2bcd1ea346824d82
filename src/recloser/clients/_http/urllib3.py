"""Makes urllib3's connection pools obey the deadline. Outside a guarded call nothing changes."""

import io
from functools import partial
from typing import Any

from urllib3 import HTTPConnectionPool, Timeout, connectionpool

from ..._runtime.hooks import Method, require
from .._deadline import CallDeadline, connect, current, note_queued, shorten, wait_on
from .._timed import time_part
from .urllib3_body import RELEASES, hook_bodies


def hook_urllib3() -> None:
    """Pools and connections are hooked as they are met, so their names are checked beforehand."""
    require(HTTPConnectionPool, "_get_conn", RELEASES)
    # By this module's name for the class, which VCR leaves alone.
    require(vars(connectionpool)["HTTPConnection"], "_new_conn _tunnel", RELEASES)
    hook_bodies()


def fit_found_pool(find: Method, _owner: Any, _: bool, /, *args: Any, **kwargs: Any) -> Any:
    """The wrapper for the method with which a client finds the pool for a request."""
    pool = find(*args, **kwargs)
    if hasattr(type(pool), "_get_conn"):  # an adapter may have a kind of its own
        time_part(pool, RELEASES, _get_conn=_check_out)
    return pool


def _check_out(own: Method, _pool: Any, _: bool, /, timeout: float | None = None) -> Any:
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
    if hasattr(type(connection), "_new_conn"):  # a pool may have a kind of its own
        time_part(
            connection,
            RELEASES,
            _new_conn=_open,
            send=_send,
            getresponse=_receive,
            _tunnel=_receive,
        )


def _open(own: Method, connection: Any, _: bool) -> Any:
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


def _send(own: Method, connection: Any, _: bool, /, data: Any) -> None:
    wait_on(connection.sock, current.get() if connection.sock else None, own, data)


def _receive(own: Method, connection: Any, _: bool, /, *args: Any, **kwargs: Any) -> Any:
    """http.client makes a response and reads its head in one step, so it is lent our maker."""
    if (deadline := current.get()) is None:
        return own(*args, **kwargs)
    attributes = vars(connection)
    its_own = attributes.get("response_class")  # as botocore's connections have
    attributes["response_class"] = partial(_respond, connection.response_class, deadline)
    try:
        return own(*args, **kwargs)
    finally:
        if its_own is None:
            del attributes["response_class"]
        else:
            attributes["response_class"] = its_own


def _respond(make: Method, deadline: CallDeadline, sock: Any, *args: Any, **kwargs: Any) -> Any:
    response = make(sock, *args, **kwargs)
    if isinstance(response.fp, io.BufferedReader):  # which a mocked socket's is not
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
