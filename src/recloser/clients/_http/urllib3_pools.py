"""Makes urllib3's connection pools obey the deadline. Outside a guarded call nothing changes."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

from urllib3 import HTTPConnectionPool, Timeout, connectionpool

from ..._runtime.hooks import Method, require
from .._deadline import connect, note_queued, shorten
from .._timed import time_part
from .http_client import receive_in_time, send_in_time
from .urllib3_body import RELEASES, hook_bodies

T = TypeVar("T")

# Whether what urllib3 is asked to do now is part of a call already, as one of requests' is.
inside_a_call = ContextVar("recloser_inside_urllib3", default=False)


def as_one_call(send: Callable[[], T]) -> T:
    """Do the work of a client that is built on urllib3, which is then not guarded a second time."""
    token = inside_a_call.set(True)
    try:
        return send()
    finally:
        inside_a_call.reset(token)


def hook_urllib3() -> None:
    """Pools and connections are hooked as they are met, so their names are checked beforehand."""
    require(HTTPConnectionPool, "_get_conn", RELEASES)
    # By this module's name for the class, which VCR leaves alone.
    require(vars(connectionpool)["HTTPConnection"], "_new_conn _tunnel", RELEASES)
    hook_bodies()


def fit_found_pool(find: Method, _owner: Any, _: bool, /, *args: Any, **kwargs: Any) -> Any:
    """The wrapper for the method with which a client finds the pool for a request."""
    return fit_pool(find(*args, **kwargs))


def fit_pool(pool: Any) -> Any:
    if hasattr(type(pool), "_get_conn"):  # An adapter may have a kind of its own.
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
            send=send_in_time,
            getresponse=receive_in_time,
            _tunnel=receive_in_time,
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
