"""Put everything that a client does through a breaker."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar, overload

from .._calling.circuit_breaker import CircuitBreaker
from .._registry.family import Family, Key
from .._registry.registry import Registry
from ._addresses import Undo, addresses
from ._guarded import guarded
from ._keys import KeyedFamily

__all__ = ["guard", "observe"]

Client = TypeVar("Client")

# Each row has a library's module, its client classes and our adapter. Only HTTP can use a family.
_HTTP_CLIENTS = (
    ("httpx", "Client AsyncClient", "._http.httpx"),
    ("httpx2", "Client AsyncClient", "._http.httpx"),
    ("requests", "Session", "._http.requests"),
    ("aiohttp", "ClientSession", "._http.aiohttp"),
    ("urllib3", "PoolManager", "._http.urllib3"),
)
_CLIENTS = (
    *_HTTP_CLIENTS,
    ("sqlalchemy", "Engine", "._sql.engine"),
    ("sqlalchemy.ext.asyncio", "AsyncEngine", "._sql.engine"),
    ("redis", "Redis ConnectionPool", "._redis.client"),
    ("redis.asyncio", "Redis ConnectionPool", "._redis.client"),
    ("valkey", "Valkey ConnectionPool", "._redis.client"),
    ("valkey.asyncio", "Valkey ConnectionPool", "._redis.client"),
    ("botocore.client", "BaseClient", "._botocore"),
    ("grpc", "Channel", "._grpc.blocking"),
    ("grpc.aio", "Channel", "._grpc.aio"),
    ("openai", "OpenAI AsyncOpenAI", "._llm"),
    ("anthropic", "Anthropic AsyncAnthropic", "._llm"),
    ("anthropic", "AnthropicBedrock AsyncAnthropicBedrock", "._llm"),
    ("anthropic", "AnthropicVertex AsyncAnthropicVertex", "._llm"),
)
# Every supported client has at least one of these methods.
_CLOSING_METHODS = ("close", "aclose", "dispose", "disconnect", "clear")


@overload
def guard(
    client: str, breaker: CircuitBreaker | Family, *, key: Callable[[str], Key] | None = None
) -> Undo: ...
@overload
def guard(
    client: Client, breaker: CircuitBreaker | Family, *, key: Callable[[str], Key] | None = None
) -> Client: ...
def guard(
    client: Any, breaker: CircuitBreaker | Family, *, key: Callable[[str], Key] | None = None
) -> Any:
    """Put a client's calls, or all of this process's calls to an address, through a breaker.

    Args:
        client: An address, such as `"https://api.stripe.com"` or `"redis://cache:6379"`. Or a
            client of httpx, httpx2, requests, aiohttp, urllib3, redis-py, valkey-py, boto3, OpenAI
            or Anthropic, a SQLAlchemy engine or a gRPC channel; blocking or async.
        breaker: A breaker, or for HTTP a family.
        key: Gives the family's key for a request's URL. Left out, it is the scheme, host and port.

    Returns:
        The client to use, which is the same object for all but a gRPC channel. For an address, an
        object with which a test can `remove()` the guard.
    """
    if not isinstance(breaker, CircuitBreaker | Family):
        raise TypeError(f"guard takes a breaker or a family, as in registry[name], not {breaker!r}")
    if key is not None and not (isinstance(breaker, Family) and callable(key)):
        raise TypeError("key takes a function of the URL, and needs a family from registry.family")
    chosen = KeyedFamily(breaker, key) if isinstance(breaker, Family) else breaker
    if isinstance(client, str):
        return addresses.guard(client, chosen)
    return _guard_client(client, chosen)


def observe(registry: Registry) -> Undo:
    """Count and time this process's calls to every address that has no breaker.

    The registry's status lists them as `unguarded`. No such call is ever refused, delayed or cut.

    Returns:
        An object with which a test can `remove()` it.
    """
    if not isinstance(registry, Registry):
        raise TypeError(f"observe takes a recloser.Registry, not {registry!r}")
    return addresses.observe(registry._observe())


def _guard_client(client: Client, breaker: CircuitBreaker | KeyedFamily) -> Client:
    for row in _CLIENTS:
        name, kinds, adapter = row
        library = sys.modules.get(name)  # If the client is from this library, it is imported.
        if not any(isinstance(client, getattr(library, kind, ())) for kind in kinds.split()):
            continue
        if isinstance(breaker, KeyedFamily) and row not in _HTTP_CLIENTS:
            raise TypeError(f"a {name} client has one dependency; give guard one breaker for it")
        module = import_module(adapter, __name__)
        # Clients that derive from one another, as engines do, are recorded by the part they share.
        shared = getattr(module, "shared_part", lambda real_client: real_client)
        real_client = _behind_proxy(client)
        if (first := guarded.get(shared(real_client))) is not None:
            raise ValueError(
                f"this client is guarded by {first.name!r} already; guard it only once"
            )
        adapted: Client = module.adapt(real_client, breaker, library)
        guarded[shared(adapted)] = breaker
        return client if adapted is real_client else adapted
    known = ", ".join(f"{name}.{kind}" for name, kinds, _ in _CLIENTS for kind in kinds.split())
    given = f"the class {client.__name__}" if isinstance(client, type) else type(client).__name__
    raise TypeError(f"guard takes an address, or an instance of one of {known}; not {given}")


def _behind_proxy(client: Any) -> Any:
    """Unwrap a proxy such as Django's `SimpleLazyObject`, since hooks see only the real client."""
    if type(client) is client.__class__:
        return client
    method = next(getattr(client, name) for name in _CLOSING_METHODS if hasattr(client, name))
    return getattr(method, "__self__", client)
