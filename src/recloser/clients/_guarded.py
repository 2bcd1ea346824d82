"""Records each guarded client's breaker, and passes it on to the client's copies."""

import copy
from typing import Any

from .._calling.circuit_breaker import CircuitBreaker
from .._runtime.hooks import Find, Method, Table, hook, with_hook
from ._addresses import Addresses, addresses
from ._deadline import current
from ._keys import KeyedFamily

# A guard is anything that can choose the breaker for an HTTP request.
Guard = CircuitBreaker | KeyedFamily | Addresses

# This holds the breaker or keyed family of each client that is guarded directly, not by address.
guarded: Table[Any] = Table()


def guard_of(client: object) -> Guard | None:
    """Return the client's own guard, or else the table of addresses if that is in use."""
    return guarded.get(client) or (addresses if addresses.is_in_use else None)


def breaker_for(guard: Guard, url: object, is_nested: bool = False) -> CircuitBreaker | None:
    """Return the breaker for a request, or None if the request is to be left alone.

    Args:
        is_nested: Whether the request is made inside a call of the same client, as a redirect is.
            It is then a part of that call, unless that call is only observed.
    """
    if not is_nested:
        return guard if isinstance(guard, CircuitBreaker) else guard.breaker_for(url)
    is_observed = (outer := current.get()) is not None and outer.gate.only_observes
    return addresses.breaker_for(url, may_observe=False) if is_observed else None


def hook_client(
    client: object, name: str, wrapper: Method, releases: str, find: Find = guarded.get
) -> None:
    """Hook a method of the class of a client that is being guarded.

    The method may have been replaced on the instance, for example with a `partial`. The
    replacement may call the method from before the hook, so it is wrapped as well.
    """
    hook(client.__class__, name, wrapper, find, releases)
    patch = vars(client).get(name)
    if patch is None or getattr(patch, "__func__", None) is getattr(client.__class__, name):
        return

    def wrap(method: Method) -> Method:
        return lambda *args, **kwargs: wrapper(method, client, guarded.get(client), *args, **kwargs)

    vars(client)[name] = with_hook(patch, wrap)


def guard_copies(cls: type) -> None:
    """Have `copy.copy` of a guarded object of this class give one with the same breaker."""
    if not hasattr(cls, "__copy__"):
        cls.__copy__ = _plain_copy  # type: ignore[attr-defined]
    hook(cls, "__copy__", guard_result, guarded.get, "every release")


def guard_result(make: Method, _owner: object, breaker: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wrap a method so that the object it returns has the same breaker as the method's owner."""
    made = make(*args, **kwargs)
    guarded[made] = breaker
    return made


def _plain_copy(original: object) -> Any:
    return copy.copy(_Reduced(original))


class _Reduced:
    """Makes `copy.copy` treat an object as if its class had no `__copy__`."""

    def __init__(self, original: object) -> None:
        self._original = original

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._original.__reduce_ex__(protocol)
