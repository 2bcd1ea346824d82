"""Makes the connection pools under httpx and httpx2 obey the deadline."""

from functools import partial
from typing import Any

from ..._runtime.hooks import Method, require
from .._deadline import connect, note_queued, shorten
from .._parts import hook_part, hooked_parts

RELEASES = "httpx 0.28 on httpcore 1.0.3 or later, and httpx2 2.18"

_WRITE_SIZE = 64 * 1024


def hook_pools(client: Any, blocking: bool) -> None:
    """Hook a client's pools so that the deadline ends each wait. Other clients are not affected."""
    require(client, "_transport _mounts _transport_for_url", RELEASES)
    for transport in (client._transport, *client._mounts.values()):
        if _is_built_in(transport):
            require(transport, "_pool._network_backend", RELEASES)
        for pool in _pools_of(transport):
            _hook_pool(pool, blocking)


def obeys_deadline(client: Any, url: object) -> bool:
    """Whether a blocking request to this URL goes straight to a pool that has been hooked."""
    transport = client._transport_for_url(url)
    return _is_built_in(transport) and bool(hooked_parts.get(transport._pool))


def _is_built_in(transport: object) -> bool:
    kind = type(transport)
    is_named_so = kind.__name__ in ("HTTPTransport", "AsyncHTTPTransport")
    return is_named_so and kind.__module__.startswith("httpx")


def time_pool_wait(client: Any, request: Any, blocking: bool) -> None:
    """Tell the deadline when this request waits for the pool, and limit a blocking wait."""
    if _pools_of(client._transport_for_url(request.url)):
        timeouts = _Timeouts(request.extensions.get("timeout", client.timeout.as_dict()))
        timeouts.blocking = blocking
        request.extensions = {**request.extensions, "timeout": timeouts}


def _pools_of(transport: object, depth: int = 3) -> list[Any]:
    """Return a built-in transport's pool, or the pools under a custom transport."""
    if hasattr(pool := getattr(transport, "_pool", None), "_network_backend"):
        return [pool]
    parts = getattr(transport, "__dict__", {}).values() if depth else ()
    inner = [p for p in parts if hasattr(p, "handle_request") or hasattr(p, "handle_async_request")]
    return [pool for part in inner for pool in _pools_of(part, depth - 1)]


def _hook_pool(pool: Any, blocking: bool) -> None:
    if blocking:
        hook_part(
            pool._network_backend,
            RELEASES,
            connect_tcp=_connect_tcp,
            connect_unix_socket=_connect_unix_socket,
            sleep=_sleep,
        )
    else:
        hook_part(pool._network_backend, RELEASES, connect_tcp=_connect_tcp_async)
    for connection in pool.connections if blocking else ():
        _hook_open_connection(connection)
    require(pool, "_requests _connections", RELEASES)
    hook_part(pool, RELEASES, _assign_requests_to_connections=_drop_orphans)


def _hook_open_connection(connection: Any) -> None:
    """Hook a connection that is older than its pool's hooks. A proxy connection wraps another."""
    while connection is not None and not hasattr(connection, "_network_stream"):
        connection = getattr(connection, "_connection", None)
    if connection is not None and not hooked_parts.get(connection._network_stream):
        _hook_stream(connection._network_stream)


def _drop_orphans(assign: Method, pool: Any, _: bool) -> list[Any]:
    """Remove connections whose request timed out just as it got them, or they would stay forever.

    This runs under the pool's lock, and returns the connections that the pool must close.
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


# Hooks for a blocking pool's network backend, and for the streams that it opens


def _connect_tcp(
    original: Method,
    _backend: Any,
    _: bool,
    /,
    *args: Any,
    timeout: float | None = None,
    **kwargs: Any,
) -> Any:
    return _hook_stream(connect(partial(original, *args, timeout=shorten(timeout), **kwargs)))


def _connect_unix_socket(
    original: Method,
    _backend: Any,
    _: bool,
    /,
    *args: Any,
    timeout: float | None = None,
    **kwargs: Any,
) -> Any:
    return _hook_stream(original(*args, timeout=shorten(timeout), **kwargs))


def _sleep(original: Method, _backend: Any, _: bool, /, seconds: float) -> None:
    original(shorten(seconds))


def _hook_stream(stream: Any) -> Any:
    hook_part(stream, RELEASES, read=_read, write=_write, start_tls=_start_tls)
    return stream


def _read(
    original: Method, _stream: Any, _: bool, /, max_bytes: int, timeout: float | None = None
) -> Any:
    return original(max_bytes, shorten(timeout))


def _write(
    original: Method, _stream: Any, _: bool, /, buffer: bytes, timeout: float | None = None
) -> None:
    # Write in pieces, because httpcore restarts the timeout whenever the server accepts any bytes.
    for start in range(0, len(buffer), _WRITE_SIZE):
        original(buffer[start : start + _WRITE_SIZE], shorten(timeout))


def _start_tls(
    original: Method,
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
    return _hook_stream(original(ssl_context, server_hostname, timeout))


# Hooks for an async pool's network backend


async def _connect_tcp_async(
    original: Method, _backend: Any, _: bool, /, *args: Any, **kwargs: Any
) -> Any:
    stream = await original(*args, **kwargs)
    hook_part(stream, RELEASES, start_tls=_start_tls_async)
    return stream


async def _start_tls_async(
    original: Method, stream: Any, _: bool, /, *args: Any, **kwargs: Any
) -> Any:
    try:
        return await original(*args, **kwargs)
    except BaseException as error:
        if not isinstance(error, Exception | GeneratorExit):
            await stream.aclose()  # httpcore leaves a cancelled handshake's socket open.
        raise
