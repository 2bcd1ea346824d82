"""A client of redis-py or valkey-py, blocking or async."""

from functools import partial
from typing import Any

from ..._calling.circuit_breaker import CircuitBreaker
from ..._runtime.hooks import Method, hook, require
from .._guarded import guard_copies, guarded, hook_client
from . import derived
from .operation import Command, Housekeeping
from .pool import RELEASES, check_connections, fit

_MODULES = ("json", "ts", "ft")  # each has pipelines of its own


def adapt(client: Any, _breaker: CircuitBreaker, library: Any) -> Any:
    if hasattr(client, "command_stack"):
        raise TypeError("guard the Redis client, and its pipelines are guarded too")
    blocking = _is_blocking(client)
    require(library.client.Pipeline, " ".join(derived.PIPELINE), RELEASES)
    if blocking:
        check_connections(library)
    fit(client, blocking)
    hook_client(client, "execute_command", _execute, RELEASES)
    hook_client(client, "client", _single_client, RELEASES)
    hook_client(client, "pipeline", _pipeline, RELEASES)
    hook_client(client, "pubsub", _subscription, RELEASES)
    hook_client(client, "lock", _lock, RELEASES)
    for name in _MODULES:
        if hasattr(client, name):
            hook_client(client, name, _module, RELEASES)
    guard_copies(client.__class__)
    return client


def _is_blocking(client: object) -> bool:
    """A pipeline is a client too."""
    return not hasattr(client, "__aenter__")


def _execute(
    unguarded: Method, client: Any, breaker: CircuitBreaker, /, *args: Any, **options: Any
) -> Any:
    blocking = _is_blocking(client)
    fit(client, blocking)  # a copy may have been given another pool
    command = Command(client, breaker, partial(unguarded, *args, **options), args)
    return command.call() if blocking else command.call_async()


def _single_client(make: Method, client: Any, breaker: CircuitBreaker) -> Any:
    blocking = _is_blocking(client)
    fit(client, blocking)
    # A blocking one connects at once, and an async one with its first command.
    made = Housekeeping(client, breaker, "client", make).call() if blocking else make()
    guarded[made] = breaker
    return made


def _pipeline(
    make: Method, _owner: Any, breaker: CircuitBreaker, /, *args: Any, **kwargs: Any
) -> Any:
    made = make(*args, **kwargs)
    blocking = _is_blocking(made)
    fit(made, blocking)
    wrappers = derived.PIPELINE if blocking else derived.ASYNC_PIPELINE
    return _guard(made, breaker, pipeline=_pipeline, **wrappers)


def _subscription(
    make: Method, client: Any, breaker: CircuitBreaker, /, *args: Any, **kwargs: Any
) -> Any:
    blocking = _is_blocking(client)
    fit(client, blocking)
    wrappers = derived.SUBSCRIPTION if blocking else derived.ASYNC_SUBSCRIPTION
    return _guard(make(*args, **kwargs), breaker, **wrappers)


def _lock(make: Method, client: Any, breaker: CircuitBreaker, /, *args: Any, **kwargs: Any) -> Any:
    made = make(*args, **kwargs)
    if not hasattr(type(made), "do_release"):  # a `lock_class` may be anything
        return made
    release = derived.release if _is_blocking(client) else derived.release_async
    return _guard(made, breaker, do_release=release)


def _module(
    make: Method, _client: Any, breaker: CircuitBreaker, /, *args: Any, **kwargs: Any
) -> Any:
    return _guard(make(*args, **kwargs), breaker, pipeline=_pipeline)


def _guard(made: Any, breaker: CircuitBreaker, **wrappers: Method) -> Any:
    for name, wrapper in wrappers.items():
        hook(type(made), name, wrapper, guarded.get, RELEASES)
    guarded[made] = breaker
    return made
