"""Chooses which of a family's breakers an HTTP request goes through."""

from collections.abc import Callable
from urllib.parse import urlsplit

from .._calling.circuit_breaker import CircuitBreaker
from .._registry.family import LONGEST_KEY, Family, Key

_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443}


def origin(url: str) -> str:
    """Return the default key: scheme, host and port. A bad URL is left for its client to refuse."""
    try:
        parts = urlsplit(url)
        host, port = parts.hostname or "", parts.port or _PORTS.get(parts.scheme)
    except ValueError:
        return "invalid"
    host = f"[{host}]" if ":" in host else host
    return f"{parts.scheme}://{host}{f':{port}' if port else ''}"[:LONGEST_KEY]


class KeyedFamily:
    """A family, with the function that gives its key for a request's URL."""

    def __init__(self, family: Family, key: Callable[[str], Key] | None) -> None:
        self.name, self._family, self._key = family.name, family, key or origin

    def breaker_for(self, url: object) -> CircuitBreaker:
        return self._family[self._key(str(url))]
