"""Makes urllib3's connection pools obey the deadline. Outside a guarded call nothing changes."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

from urllib3 import HTTPConnectionPool, Timeout, connectionpool

from ..._runtime.context_variables import SetWithin
from ..._runtime.hooks import Method, require
from .._deadline import connect, note_queued, shorten
from .._parts import hook_part
from .http_client import receive_in_time, send_in_time
from .urllib3_body import RELEASES, hook_bodies

T = TypeVar("T")

# This is true while urllib3 works for a call that is already guarded, such as one from requests.
inside_a_call = ContextVar("recloser_inside_urllib3", default=False)


def as_one_call(send: Callable[[], T]) -> T:
    """Run `send` so that the urllib3 requests that it makes are not guarded a second time."""
    with SetWithin(inside_a_call, True):
        return send()


def hook_urllib3() -> None:
    """Hook response bodies. Pools and connections are hooked on first use, so check them now."""
    require(HTTPConnectionPool, "_get_conn", RELEASES)
    # The class is looked up in `connectionpool`, where VCR does not replace it.
    require(vars(connectionpool)["HTTPConnection"], "_new_conn _tunnel", RELEASES)
    hook_bodies()


def hook_found_pool(find: Method, _owner: Any, _: bool, /, *args: Any, **kwargs: Any) -> Any:
    """Wrap the method with which a client finds a request's pool, and hook that pool."""
    return hook_pool(find(*args, **kwargs))


def hook_pool(pool: Any) -> Any:
    if hasattr(type(pool), "_get_conn"):  # An adapter may use its own pool class.
        hook_part(pool, RELEASES, _get_conn=_check_out)
    return pool


def _check_out(original: Method, _pool: Any, _: bool, /, timeout: float | None = None) -> Any:
    try:
        wait = shorten(timeout)
    except TimeoutError:
        # urllib3 would take an OSError for a broken connection, and add one to the pool for it.
        wait = 0
    else:
        note_queued(True)
    connection = original(wait)
    note_queued(False)
    _hook_connection(vars(connection).get("real_connection", connection))  # VCR wraps the real one.
    return connection


def _hook_connection(connection: Any) -> None:
    if hasattr(type(connection), "_new_conn"):  # A pool may use its own connection class.
        hook_part(
            connection,
            RELEASES,
            _new_conn=_open,
            send=send_in_time,
            getresponse=receive_in_time,
            _tunnel=receive_in_time,
        )


def _open(original: Method, connection: Any, _: bool) -> Any:
    # urllib3 1.26 uses a sentinel object for the default timeout, and has no way to resolve it.
    given = connection.timeout
    is_default = given is Timeout.DEFAULT_TIMEOUT
    if (timeout := shorten(None if is_default else given)) is None:
        return original()
    connection.timeout = timeout
    sock = connect(original)
    try:
        sock.settimeout(shorten(timeout))  # This limits the TLS handshake.
    except TimeoutError:
        sock.close()
        raise
    return sock
