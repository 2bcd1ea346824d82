"""Makes the connection pools under httpx and httpx2 obey the deadline."""

from functools import partial
from typing import Any

from .._deadline import connect, note_queued, shorten
from .._intercept import Method, intercept, require

_PIECE = 64 * 1024


def fit(client: Any, blocking: bool) -> None:
    """Have the deadline end each wait on a client's sockets. Other requests are not affected."""
    require(client, "_transport _mounts _transport_for_url", "httpx 0.28 and httpx2 2.18")
    for transport in (client._transport, *client._mounts.values()):
        for pool in _pools_of(transport):
            _fit_pool(pool, blocking)


def keeps_time(client: Any, url: object) -> bool:
    """Whether a blocking request to this URL goes straight to a pool that `fit` has seen to."""
    kind = type(transport := client._transport_for_url(url))
    stock = kind.__name__ == "HTTPTransport" and kind.__module__.startswith("httpx")
    return stock and bool(_pools_of(transport))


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
    if not isinstance(pool._network_backend, _Wrapper):
        pool._network_backend = (_Backend if blocking else _AsyncBackend)(pool._network_backend)
        if hasattr(pool, "_assign_requests_to_connections"):
            intercept(pool, "_assign_requests_to_connections", partial(_drop_orphans, pool))
        for connection in pool.connections:
            if blocking and connection.is_idle():  # its socket is plain, so it must not be reused
                connection.close()


def _drop_orphans(pool: Any, assign: Method) -> list[Any]:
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


class _Wrapper:
    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)


class _Backend(_Wrapper):
    def connect_tcp(self, *args: Any, timeout: float | None = None, **kwargs: Any) -> "_Stream":
        kwargs["timeout"] = shorten(timeout)
        return _Stream(connect(lambda: self._inner.connect_tcp(*args, **kwargs)))

    def connect_unix_socket(self, *, timeout: float | None = None, **kwargs: Any) -> "_Stream":
        return _Stream(self._inner.connect_unix_socket(timeout=shorten(timeout), **kwargs))

    def sleep(self, seconds: float) -> None:
        self._inner.sleep(shorten(seconds))


class _Stream(_Wrapper):
    def read(self, max_bytes: int, timeout: float | None = None) -> Any:
        return self._inner.read(max_bytes, shorten(timeout))

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        # In pieces, because httpcore starts the timeout afresh whenever the server takes a little.
        for start in range(0, len(buffer), _PIECE):
            self._inner.write(buffer[start : start + _PIECE], shorten(timeout))

    def start_tls(
        self, ssl_context: Any, server_hostname: str | None = None, timeout: float | None = None
    ) -> "_Stream":
        try:
            timeout = shorten(timeout)
        except TimeoutError:
            self._inner.close()
            raise
        return _Stream(self._inner.start_tls(ssl_context, server_hostname, timeout))


class _AsyncBackend(_Wrapper):
    async def connect_tcp(self, *args: Any, **kwargs: Any) -> Any:
        return _AsyncStream(await self._inner.connect_tcp(*args, **kwargs))


class _AsyncStream(_Wrapper):
    async def start_tls(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return await self._inner.start_tls(*args, **kwargs)
        except BaseException as error:
            if not isinstance(error, Exception | GeneratorExit):
                await self._inner.aclose()  # httpcore leaves a cancelled handshake's socket open
            raise
