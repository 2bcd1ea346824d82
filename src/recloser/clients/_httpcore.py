"""Makes the connection pools under httpx and httpx2 obey the limit."""

from typing import Any

from ._limit import connect, note_queued, shorten

_PIECE = 64 * 1024


def pools_of(transport: object, depth: int = 3) -> list[Any]:
    """The pool of a stock transport, or those of the transports that a user's own one wraps."""
    if hasattr(pool := getattr(transport, "_pool", None), "_network_backend"):
        return [pool]
    parts = getattr(transport, "__dict__", {}).values() if depth else ()
    inner = [p for p in parts if hasattr(p, "handle_request") or hasattr(p, "handle_async_request")]
    return [pool for part in inner for pool in pools_of(part, depth - 1)]


def fit(pool: Any) -> None:
    """Shorten each wait on a blocking pool's sockets. Outside a guarded request nothing changes."""
    if not isinstance(pool._network_backend, _Backend):
        pool._network_backend = _Backend(pool._network_backend)
        for connection in pool.connections:
            if connection.is_idle():  # it has a plain socket, so it must not be used again
                connection.close()


class Timeouts(dict[str, float | None]):
    """A request's own timeouts. httpcore asks for each as its phase begins."""

    blocking = False

    def get(self, phase: str, default: Any = None) -> Any:
        note_queued(phase == "pool")
        own = super().get(phase, default)
        return shorten(own) if self.blocking and phase == "pool" else own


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

    def start_tls(self, *args: Any, timeout: float | None = None, **kwargs: Any) -> "_Stream":
        try:
            timeout = shorten(timeout)
        except TimeoutError:
            self._inner.close()
            raise
        return _Stream(self._inner.start_tls(*args, timeout=timeout, **kwargs))
