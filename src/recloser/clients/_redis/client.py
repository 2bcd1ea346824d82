"""Guards a client of redis-py or valkey-py, blocking or async."""

from functools import partial
from importlib import import_module
from typing import Any

from ..._breaker import gate_of
from ..._breaker.events import delegate
from ..._calling.circuit_breaker import CircuitBreaker
from ..._runtime.hooks import Method, hook, require
from .._address import Origin, origin_of
from .._addresses import addresses
from .._guarded import guard_copies, guarded, hook_client
from . import derived
from .calls import Command, Housekeeping, redis_of
from .pool import RELEASES, check_connections, hook_pools

_MODULES = ("json", "ts", "ft")  # Each of these Redis modules makes its own pipelines.


def adapt(client: Any, _breaker: CircuitBreaker, library: Any) -> Any:
    if hasattr(client, "command_stack"):
        raise TypeError("guard the Redis client, and its pipelines are guarded too")
    is_pool = hasattr(client, "get_connection")
    hook_library(redis_of(client))
    if is_pool:
        return client
    hook_pools(client, _is_blocking(client))
    for name, wrapper in _wrappers_for(client):
        hook_client(client, name, wrapper, RELEASES, _breaker_of)
    guard_copies(client.__class__)
    return client


def hook_library(library: Any) -> None:
    check_connections(library)
    for module in (library, import_module(".asyncio", library.__name__)):
        require(module.client.Pipeline, " ".join(derived.PIPELINE), RELEASES)
        kind = module.Valkey if library.__name__ == "valkey" else module.client.Redis
        for name, wrapper in _wrappers_for(kind):
            hook(kind, name, wrapper, _breaker_of, RELEASES)
        _hook_release(import_module(".lock", module.__name__).Lock, blocking=module is library)


def _wrappers_for(client: object) -> list[tuple[str, Method]]:
    wrappers: dict[str, Method] = {
        "execute_command": _execute,
        "client": _single_client,
        "pipeline": _pipeline,
        "pubsub": _subscription,
        "lock": _lock,
    }
    return [*wrappers.items(), *((name, _module) for name in _MODULES if hasattr(client, name))]


def _breaker_of(client: Any) -> CircuitBreaker | None:
    """Return the breaker of the client, its pool or its server. Recloser's own store has none."""
    if delegate.get() is not None:  # Only the thread that talks to the store sets this.
        return None
    pool = getattr(client, "connection_pool", None)
    breaker: CircuitBreaker | None = guarded.get(client) or guarded.get(pool)
    if breaker is not None or not addresses.is_in_use:
        return breaker
    origin = _origin_of(pool)
    return None if origin is None else addresses.breaker_at(origin)


def _origin_of(pool: Any) -> Origin | None:
    """Return the pool's server, or None for a mock or a Sentinel pool, whose server changes."""
    options = getattr(pool, "connection_kwargs", None)
    if not isinstance(options, dict) or hasattr(pool, "sentinel_manager"):
        return None
    if "path" in options:
        return Origin("redis", str(options["path"]), 0)
    port = str(options.get("port", 6379))
    host = str(options.get("host", "localhost"))
    return origin_of("redis", host, int(port)) if port.isdecimal() else None


def _is_blocking(client: object) -> bool:
    """Whether a client or a pipeline is blocking, as opposed to async."""
    return not hasattr(client, "__aenter__")


def _hook_pool_if_timed(client: Any, breaker: CircuitBreaker) -> bool:
    """Hook the client's pool if the breaker times its calls. Return whether the client blocks."""
    blocking, settings = _is_blocking(client), gate_of(breaker).settings
    if settings.call_timeout or settings.slow_call:
        hook_pools(client, blocking)
    return blocking


def _execute(
    unguarded: Method, client: Any, breaker: CircuitBreaker, /, *args: Any, **options: Any
) -> Any:
    blocking = _hook_pool_if_timed(client, breaker)
    command = Command(client, breaker, partial(unguarded, *args, **options), args)
    return command.call() if blocking else command.call_async()


def _single_client(make: Method, client: Any, breaker: CircuitBreaker) -> Any:
    blocking = _hook_pool_if_timed(client, breaker)
    # A blocking client connects at once. An async one connects with its first command.
    made = Housekeeping(client, breaker, "client", make).call() if blocking else make()
    guarded[made] = breaker
    return made


def _pipeline(
    make: Method, _owner: Any, breaker: CircuitBreaker, /, *args: Any, **kwargs: Any
) -> Any:
    made = make(*args, **kwargs)
    blocking = _hook_pool_if_timed(made, breaker)
    wrappers = derived.PIPELINE if blocking else derived.ASYNC_PIPELINE
    return _guard(made, breaker, pipeline=_pipeline, **wrappers)


def _subscription(
    make: Method, client: Any, breaker: CircuitBreaker, /, *args: Any, **kwargs: Any
) -> Any:
    blocking = _hook_pool_if_timed(client, breaker)
    wrappers = derived.SUBSCRIPTION if blocking else derived.ASYNC_SUBSCRIPTION
    return _guard(make(*args, **kwargs), breaker, **wrappers)


def _lock(make: Method, client: Any, _breaker: object, /, *args: Any, **kwargs: Any) -> Any:
    made = make(*args, **kwargs)
    if hasattr(type(made), "do_release"):  # A `lock_class` may be anything.
        _hook_release(type(made), _is_blocking(client))
    return made


def _hook_release(kind: type, blocking: bool) -> None:
    release = derived.release if blocking else derived.release_async
    hook(kind, "do_release", release, lambda _lock: True, RELEASES)


def _module(
    make: Method, _client: Any, breaker: CircuitBreaker, /, *args: Any, **kwargs: Any
) -> Any:
    return _guard(make(*args, **kwargs), breaker, pipeline=_pipeline)


def _guard(made: Any, breaker: CircuitBreaker, **wrappers: Method) -> Any:
    for name, wrapper in wrappers.items():
        hook(type(made), name, wrapper, guarded.get, RELEASES)
    guarded[made] = breaker
    return made
