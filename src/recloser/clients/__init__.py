"""Put everything that a client does through a breaker."""

import sys
from importlib import import_module
from typing import Any, TypeVar

from .._calling.circuit_breaker import CircuitBreaker
from .._registry.family import Family
from ._guarded import guarded

__all__ = ["guard"]

Client = TypeVar("Client")

# A library's module, its clients, and our adapter. These can have a breaker for each host.
_HTTP_CLIENTS = (
    ("httpx", "Client AsyncClient", "._http.httpx"),
    ("httpx2", "Client AsyncClient", "._http.httpx"),
    ("requests", "Session", "._http.requests"),
    ("aiohttp", "ClientSession", "._http.aiohttp"),
)
_CLIENTS = (
    *_HTTP_CLIENTS,
    ("sqlalchemy", "Engine", "._sql.engine"),
    ("sqlalchemy.ext.asyncio", "AsyncEngine", "._sql.engine"),
    ("redis", "Redis", "._redis.client"),
    ("redis.asyncio", "Redis", "._redis.client"),
    ("valkey", "Valkey", "._redis.client"),
    ("valkey.asyncio", "Valkey", "._redis.client"),
    ("botocore.client", "BaseClient", "._botocore"),
    ("grpc", "Channel", "._grpc.blocking"),
    ("grpc.aio", "Channel", "._grpc.aio"),
    ("openai", "OpenAI AsyncOpenAI", "._llm"),
    ("anthropic", "Anthropic AsyncAnthropic", "._llm"),
    ("anthropic", "AnthropicBedrock AsyncAnthropicBedrock", "._llm"),
    ("anthropic", "AnthropicVertex AsyncAnthropicVertex", "._llm"),
)
_METHODS_OF_ANY = ("close", "aclose", "dispose")  # each client has one of these


def guard(client: Client, breaker: CircuitBreaker | Family) -> Client:
    """Make each operation of `client` a call through `breaker`, and return the client to use.

    That is the same object, with its type and its settings, for all but a gRPC channel.

    Args:
        client: A client of httpx, httpx2, requests, aiohttp, redis-py, valkey-py, boto3, OpenAI or
            Anthropic, a SQLAlchemy engine or a gRPC channel; blocking or async.
        breaker: A breaker, or for an HTTP client a family, for one per scheme, host and port.
    """
    if not isinstance(breaker, CircuitBreaker | Family):
        raise TypeError(f"guard takes a breaker or a family, as in registry[name], not {breaker!r}")
    for row in _CLIENTS:
        name, kinds, adapter = row
        library = sys.modules.get(name)  # a client's library has been imported already
        if not any(isinstance(client, getattr(library, kind, ())) for kind in kinds.split()):
            continue
        if isinstance(breaker, Family) and row not in _HTTP_CLIENTS:
            raise TypeError(f"a {name} client has one dependency; give guard one breaker for it")
        module = import_module(adapter, __name__)
        # What the client has in common with those that it was derived from.
        shared = getattr(module, "shared_part", lambda itself: itself)
        itself = _behind_proxy(client)
        if (first := guarded.get(shared(itself))) is not None:
            raise ValueError(
                f"this client is guarded by {first.name!r} already; guard it only once"
            )
        adapted: Client = module.adapt(itself, breaker, library)
        guarded[shared(adapted)] = breaker
        return client if adapted is itself else adapted
    known = ", ".join(f"{name}.{kind}" for name, kinds, _ in _CLIENTS for kind in kinds.split())
    given = f"the class {client.__name__}" if isinstance(client, type) else type(client).__name__
    raise TypeError(f"guard takes an instance of one of {known}; not {given}")


def _behind_proxy(client: Any) -> Any:
    """A hook sees the client itself, and not a proxy for it such as Django's `SimpleLazyObject`."""
    if type(client) is client.__class__:
        return client
    method = next(getattr(client, name) for name in _METHODS_OF_ANY if hasattr(client, name))
    return getattr(method, "__self__", client)
