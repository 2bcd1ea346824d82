"""Which breaker each guarded client has, and passing that on to the clients that it makes."""

import copy
from typing import Any

from .._calling.circuit_breaker import CircuitBreaker
from .._registry.unguarded import is_counter
from .._runtime.hooks import Find, Method, Table, hook, with_hook
from ._addresses import Addresses, addresses
from ._deadline import current
from ._keys import KeyedFamily

# What gives an HTTP client's request its breaker.
Guard = CircuitBreaker | KeyedFamily | Addresses

# The breaker or keyed family of each client that is guarded by itself.
guarded: Table[Any] = Table()


def guard_of(client: object) -> Guard | None:
    """Its own breaker comes before any that an address has. None if there can be neither."""
    return guarded.get(client) or (addresses if addresses.is_in_use else None)


def breaker_for(guard: Guard, url: object, is_nested: bool = False) -> CircuitBreaker | None:
    """None if the request is to be left alone.

    Args:
        is_nested: Whether it is made inside a call of the same client, as for a redirect. It is
            then a part of that call, unless that is only observed.
    """
    if not is_nested:
        return guard if isinstance(guard, CircuitBreaker) else guard.breaker_for(url)
    is_observed = (outer := current.get()) is not None and is_counter(outer.gate)
    return addresses.breaker_for(url, may_observe=False) if is_observed else None


def hook_client(
    client: object, name: str, wrapper: Method, releases: str, find: Find = guarded.get
) -> None:
    """Hook a method of the class of a client that is being guarded.

    Someone may have replaced the method on the client itself, as with a `partial` of it. That may
    hold the method from before the hook, so it is wrapped as well.
    """
    hook(client.__class__, name, wrapper, find, releases)
    own = vars(client).get(name)
    if own is None or getattr(own, "__func__", None) is getattr(client.__class__, name):
        return

    def wrap(method: Method) -> Method:
        return lambda *args, **kwargs: wrapper(method, client, guarded.get(client), *args, **kwargs)

    vars(client)[name] = with_hook(own, wrap)


def guard_copies(kind: type) -> None:
    """Have `copy.copy` of a guarded object of this class give one with the same breaker."""
    if not hasattr(kind, "__copy__"):
        kind.__copy__ = _plain_copy  # type: ignore[attr-defined]
    hook(kind, "__copy__", guard_result, guarded.get, "every release")


def guard_result(make: Method, _owner: object, breaker: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The wrapper for a method whose result is to have the same breaker as its owner."""
    made = make(*args, **kwargs)
    guarded[made] = breaker
    return made


def _plain_copy(original: object) -> Any:
    return copy.copy(_Reduced(original))


class _Reduced:
    """Has `copy.copy` do with an object what it does when the class has no `__copy__`."""

    def __init__(self, original: object) -> None:
        self._original = original

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._original.__reduce_ex__(protocol)
