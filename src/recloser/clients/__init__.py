"""Put every request of an HTTP client through a breaker."""

import sys
from collections.abc import Callable
from functools import partial, wraps
from importlib import import_module
from typing import Any, TypeVar

from .._core.breaker import CircuitBreaker
from .._registry.family import Family

__all__ = ["guard"]

Client = TypeVar("Client")

# The library, its client, the method that every request goes through once, and our adapter.
_CLIENTS = (
    ("httpx", "Client", "send", "._httpx"),
    ("httpx", "AsyncClient", "send", "._httpx"),
    ("httpx2", "Client", "send", "._httpx"),
    ("httpx2", "AsyncClient", "send", "._httpx"),
    ("requests", "Session", "send", "._requests"),
    ("aiohttp", "ClientSession", "_request", "._aiohttp"),
)


def guard(client: Client, breaker: CircuitBreaker | Family) -> Client:
    """Make each request of `client` a call through `breaker`, and return that same client.

    Args:
        client: A `Client` or `AsyncClient` of httpx or httpx2, a requests `Session`, or an
            aiohttp `ClientSession`. It keeps its type and its settings.
        breaker: A breaker, or a family for a breaker per scheme, host and port.
    """
    for name, kind, method, adapter in _CLIENTS:
        # A client can only come from a library that has been imported already.
        if isinstance(client, getattr(library := sys.modules.get(name), kind, ())):
            _claim(client, breaker)
            send = import_module(adapter, __name__).adapt(library, client, breaker)
            _intercept(client, method, send, is_async=kind in ("AsyncClient", "ClientSession"))
            return client
    known = ", ".join(f"{name}.{kind}" for name, kind, *_ in _CLIENTS)
    given = f"the class {client.__name__}" if isinstance(client, type) else type(client).__name__
    raise TypeError(f"guard takes an instance of one of {known}; not {given}")


def _claim(client: object, breaker: CircuitBreaker | Family) -> None:
    if not isinstance(breaker, CircuitBreaker | Family):
        raise TypeError(f"guard takes a breaker or a family, as in registry[name], not {breaker!r}")
    if (first := vars(client).get("_recloser")) is not None:
        raise ValueError(f"this client is guarded by {first.name!r} already; guard it only once")
    vars(client)["_recloser"] = breaker


def _intercept(client: object, method: str, send: Callable[..., Any], *, is_async: bool) -> None:
    """Have this client's `method` call `send`, with the method that it replaces in front."""
    own = vars(client).get(method)

    def guarded(*args: Any, **kwargs: Any) -> Any:
        # Looked up each time, because mocks and instrumentation patch the class later.
        return send(own or partial(getattr(type(client), method), client), *args, **kwargs)

    async def guarded_async(*args: Any, **kwargs: Any) -> Any:
        return await guarded(*args, **kwargs)

    vars(client)[method] = wraps(getattr(client, method))(guarded_async if is_async else guarded)
