"""Makes the connection pools under httpx and httpx2 obey the deadline."""

from functools import partial
from typing import Any

from ..._runtime.hooks import Method, require
from .._deadline import connect, note_queued, shorten
from .._timed import time_part, timed

RELEASES = "httpx 0.28 on httpcore 1.0.3 or later, and httpx2 2.18"

_PIECE = 64 * 1024


def fit(client: Any, blocking: bool) -> None:
    """Have the deadline end each wait on a client's sockets. Other requests are not affected."""
    require(client, "_transport _mounts _transport_for_url", RELEASES)
    for transport in (client._transport, *client._mounts.values()):
        if _is_stock(transport):
            require(transport, "_pool._network_backend", RELEASES)
        for pool in _pools_of(transport):
            _fit_pool(pool, blocking)


def keeps_time(client: Any, url: object) -> bool:
    """Whether a blocking request to this URL goes straight to a pool that `fit` has seen to."""
    transport = client._transport_for_url(url)
    return _is_stock(transport) and bool(timed.get(transport._pool))


def _is_stock(transport: object) -> bool:
    kind = type(transport)
    is_named_so = kind.__name__ in ("HTTPTransport", "AsyncHTTPTransport")
    return is_named_so and kind.__module__.startswith("httpx")


def time_pool_wait(client: Any, request: Any, blocking: bool) -> None:
    """Have the deadline hear when this request waits for the pool, and end that wait."""
    if _pools_of(client._transport_for_url(request.url)):
        timeouts = _Timeouts(request.extensions.get("timeout", client.timeout.as_dict()))
        timeouts.blocking = blocking
        request.extensions = {**request.extensions, "timeout": timeouts}


def _pools_of(transport: object, depth: int = 3) -> list[Any]:
    """The pool of a stock transport, or those of the transports that a user's own one wraps."""
    if hasattr(pool := getattr(transport, "_pool", None), "_network_backend"):
        return [pool]
    parts = getattr(transport, "__dict__", {}).values() if depth else ()
    inner = [p for p in parts if hasattr(p, "handle_request") or hasattr(p, "handle_async_request")]
    return [pool for part in inner for pool in _pools_of(part, depth - 1)]


def _fit_pool(pool: Any, blocking: bool) -> None:
    if blocking:
        time_part(
            pool._network_backend,
            RELEASES,
            connect_tcp=_connect_tcp,
            connect_unix_socket=_connect_unix_socket,
            sleep=_sleep,
        )
    else:
        time_part(pool._network_backend, RELEASES, connect_tcp=_connect_tcp_async)
    for connection in pool.connections if blocking else ():
        _fit_open_connection(connection)
    require(pool, "_requests _connections", RELEASES)
    time_part(pool, RELEASES, _assign_requests_to_connections=_drop_orphans)


def _fit_open_connection(connection: Any) -> None:
    """For one that was opened before its pool was seen to. A proxy's has another inside it."""
    while connection is not None and not hasattr(connection, "_network_stream"):
        connection = getattr(connection, "_connection", None)
    if connection is not None and not timed.get(connection._network_stream):
        _fit_stream(connection._network_stream)


def _drop_orphans(assign: Method, pool: Any, _: bool) -> list[Any]:
    """A connection whose request timed out just as it was given it would keep its place for good.

    This runs under the pool's lock, and gives the connections that the pool is to close.
    """
    wanted = {request.connection for request in pool._requests}
    orphans = [each for each in pool._connections if not (each in wanted or each.is_idle())]
    for orphan in orphans:
        pool._connections.remove(orphan)
    return [*(each for each in orphans if not each.is_closed()), *assign()]


class _Timeouts(dict[str, float | None]):
    """A request's own timeouts. Which one httpcore asks for shows what it is about to wait on."""

    blocking = False

    def get(self, phase: str, default: Any = None) -> Any:
        timeout = super().get(phase, default)
        if phase == "pool" and self.blocking:
            timeout = shorten(timeout)
        note_queued(phase == "pool")
        return timeout


# A blocking pool's network backend, and the streams that it opens


def _connect_tcp(
    own: Method, _backend: Any, _: bool, /, *args: Any, timeout: float | None = None, **kwargs: Any
) -> Any:
    return _fit_stream(connect(partial(own, *args, timeout=shorten(timeout), **kwargs)))


def _connect_unix_socket(
    own: Method, _backend: Any, _: bool, /, *args: Any, timeout: float | None = None, **kwargs: Any
) -> Any:
    return _fit_stream(own(*args, timeout=shorten(timeout), **kwargs))


def _sleep(own: Method, _backend: Any, _: bool, /, seconds: float) -> None:
    own(shorten(seconds))


def _fit_stream(stream: Any) -> Any:
    time_part(stream, RELEASES, read=_read, write=_write, start_tls=_start_tls)
    return stream


def _read(
    own: Method, _stream: Any, _: bool, /, max_bytes: int, timeout: float | None = None
) -> Any:
    return own(max_bytes, shorten(timeout))


def _write(
    own: Method, _stream: Any, _: bool, /, buffer: bytes, timeout: float | None = None
) -> None:
    # In pieces, because httpcore starts the timeout afresh whenever the server takes a little.
    for start in range(0, len(buffer), _PIECE):
        own(buffer[start : start + _PIECE], shorten(timeout))


def _start_tls(
    own: Method,
    stream: Any,
    _: bool,
    /,
    ssl_context: Any,
    server_hostname: str | None = None,
    timeout: float | None = None,
) -> Any:
    try:
        timeout = shorten(timeout)
    except TimeoutError:
        stream.close()
        raise
    return _fit_stream(own(ssl_context, server_hostname, timeout))


# An async pool's


async def _connect_tcp_async(
    own: Method, _backend: Any, _: bool, /, *args: Any, **kwargs: Any
) -> Any:
    stream = await own(*args, **kwargs)
    time_part(stream, RELEASES, start_tls=_start_tls_async)
    return stream


async def _start_tls_async(own: Method, stream: Any, _: bool, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return await own(*args, **kwargs)
    except BaseException as error:
        if not isinstance(error, Exception | GeneratorExit):
            await stream.aclose()  # httpcore leaves a cancelled handshake's socket open
        raise
