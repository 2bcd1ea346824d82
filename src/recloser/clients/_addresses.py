"""The addresses that this process guards or observes, whichever client calls them."""

import threading
from collections.abc import Callable
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, Self

from .._calling.circuit_breaker import CircuitBreaker
from .._registry.unguarded import Unguarded
from .._runtime.imports import when_imported
from ._address import Address, Origin, address_of, read_address
from ._keys import KeyedFamily

# These map the libraries that speak each protocol to our adapter for each library.
_HTTP = {
    "httpx": "._http.httpx",
    "httpx2": "._http.httpx",
    "requests": "._http.requests",
    "aiohttp": "._http.aiohttp",
    "urllib3": "._http.urllib3",
    "urllib.request": "._http.urllib",
    "botocore.client": "._botocore",
}
_LIBRARIES = {
    "http": _HTTP,
    "https": _HTTP,
    "redis": {"redis": "._redis.client", "valkey": "._redis.client"},
    "smtp": {"smtplib": "._smtp"},
}


class Undo:
    """Removes what `observe`, or `guard` for an address, set up. Dropping it removes nothing.

    A test can call `remove`, or use this in a `with` statement, which calls `remove` at its end.
    """

    def __init__(self, remove: Callable[[], None]) -> None:
        self._remove = remove

    def remove(self) -> None:
        self._remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


class Addresses:
    """Finds the breaker for a call. Its table is replaced and never changed, so calls need no lock.

    Attributes:
        is_in_use: Whether any address is guarded or observed.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self.forget()

    def forget(self) -> None:
        # The inner key is the path.
        self._guards: dict[Origin, dict[str, CircuitBreaker | KeyedFamily]] = {}
        self._unguarded: Unguarded | None = None
        self.is_in_use = False

    def breaker_for(self, url: object, *, may_observe: bool = True) -> CircuitBreaker | None:
        """Return the breaker for an HTTP request, or None to leave it alone."""
        if (address := address_of(url)) is None:
            return None
        found = self._guard_at(address)
        if found is None and may_observe:
            return self._observer_at(address.origin)
        return found.breaker_for(url) if isinstance(found, KeyedFamily) else found

    def breaker_at(self, origin: Origin) -> CircuitBreaker | None:
        """Return the breaker for a Redis or mail server, or None to leave it alone."""
        found = self._guard_at(Address(origin)) or self._observer_at(origin)
        assert not isinstance(found, KeyedFamily)
        return found

    def depends_on_path(self, url: object) -> bool:
        """Whether the breaker for a request to this URL's server depends on the request's path."""
        address = address_of(url)
        return address is not None and any(self._guards.get(address.origin, ()))

    def _guard_at(self, address: Address) -> CircuitBreaker | KeyedFamily | None:
        by_path, path = self._guards.get(address.origin, {}), f"{address.path}/"
        covering = [each for each in by_path if path.startswith(f"{each}/")]
        return by_path[max(covering, key=len)] if covering else None

    def _observer_at(self, origin: Origin) -> CircuitBreaker | None:
        unguarded = self._unguarded
        return None if unguarded is None else unguarded.counter_for(str(origin))

    def guard(self, text: str, breaker: CircuitBreaker | KeyedFamily) -> Undo:
        """Guard an address. A breaker may replace one of the same name, as each test's app does."""
        addresses = read_address(text)
        protocol = addresses[0].origin.protocol
        if isinstance(breaker, KeyedFamily) and not protocol.startswith("http"):
            raise TypeError(f"{addresses[0]} is one dependency; give guard one breaker for it")
        _hook_libraries(protocol)
        with self._lock:
            for address in addresses:
                first = self._guards.get(address.origin, {}).get(address.path)
                if first is not None and first.name != breaker.name:
                    raise ValueError(
                        f"{address.origin} is guarded by {first.name!r} already"
                        + (", on that path" if address.path else "")
                    )
            for address in addresses:
                self._put(address, breaker)

        def remove() -> None:
            with self._lock:
                for address in addresses:
                    if self._guards.get(address.origin, {}).get(address.path) is breaker:
                        self._put(address, None)

        return Undo(remove)

    def _put(self, address: Address, breaker: CircuitBreaker | KeyedFamily | None) -> None:
        by_path = {**self._guards.get(address.origin, {}), address.path: breaker}
        kept = {path: each for path, each in by_path.items() if each is not None}
        guards = {**self._guards, address.origin: kept}
        self._guards = {origin: paths for origin, paths in guards.items() if paths}
        self.is_in_use = bool(self._guards or self._unguarded)

    def observe(self, unguarded: Unguarded) -> Undo:
        for protocol in _LIBRARIES:
            _hook_libraries(protocol)
        with self._lock:
            self._unguarded, self.is_in_use = unguarded, True

        def remove() -> None:
            with self._lock:
                if self._unguarded is unguarded:
                    self._unguarded, self.is_in_use = None, bool(self._guards)

        return Undo(remove)


addresses = Addresses()


def _hook_libraries(protocol: str) -> None:
    for library, ours in _LIBRARIES[protocol].items():
        when_imported(library, _hook_action_for(ours))


@cache  # `when_imported` skips an action only if it is the same object as one that is waiting.
def _hook_action_for(ours: str) -> Callable[[ModuleType], Any]:
    return lambda library: import_module(ours, __package__).hook_library(library)
