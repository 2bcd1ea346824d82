"""Parses guarded addresses and requests' URLs into one form, so that they can be compared."""

import re
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit

from .._registry.config import bare

_MAX_LENGTH = 2000

# This maps each spelling of a scheme to its protocol and its default ports.
_SCHEMES = {
    **dict.fromkeys(("http", "ws"), ("http", (80,))),
    **dict.fromkeys(("https", "wss"), ("https", (443,))),
    **dict.fromkeys(("redis", "rediss", "valkey", "valkeys"), ("redis", (6379,))),
    **dict.fromkeys(("smtp", "smtp+tls"), ("smtp", (25, 465, 587))),
    **dict.fromkeys(("smtps", "smtp+ssl"), ("smtp", (465,))),
}
_EXAMPLES = "such as https://api.example.com, redis://cache:6379 or smtp://mail:587"

# This matches an "@" that neither begins a path segment nor is in a query parameter's value.
_MAY_END_A_PASSWORD = re.compile(r"^[^=]*(?<!/)@")


class Origin(NamedTuple):
    """A server. For a Unix socket the host is its path, and the port is 0."""

    protocol: str
    host: str
    port: int

    def __str__(self) -> str:
        if not self.port:
            return f"unix://{self.host}"
        host = f"[{self.host}]" if ":" in self.host else self.host
        is_usual = (self.protocol, self.port) in (("http", 80), ("https", 443))
        return f"{self.protocol}://{host}" + ("" if is_usual else f":{self.port}")


class Address(NamedTuple):
    """A server and a path, without any password. The path is lower case, with no final slash."""

    origin: Origin
    path: str = ""

    def __str__(self) -> str:
        return f"{self.origin}{self.path}"


def read_address(text: str) -> list[Address]:
    """Return an `Address` for each port that the text means. No error quotes the text."""
    if len(text) > _MAX_LENGTH:
        raise ValueError(f"an address has at most {_MAX_LENGTH} characters")
    scheme, separator, rest = bare(text).partition("://")
    if not separator:
        raise ValueError(f"an address begins with its scheme, {_EXAMPLES}")
    if (scheme := scheme.lower()) == "unix":
        if (parts := _split(rest)) is None or not parts.path:
            raise ValueError("a socket's address has its whole path, as in unix:///run/redis.sock")
        return [Address(Origin("redis", unquote(parts.path), 0))]
    if scheme not in _SCHEMES:
        raise ValueError(
            f"guard takes an address for HTTP, Redis or SMTP, {_EXAMPLES}; "
            "guard a database by its engine, or with RECLOSER_DATABASES"
        )
    protocol, ports = _SCHEMES[scheme]
    is_http = protocol.startswith("http")
    if (parts := _split(rest)) is None or not parts.hostname:
        parts = _split(rest.rpartition("@")[2])  # Its password may have a character such as "/".
    elif _MAY_END_A_PASSWORD.search(rest[len(parts.netloc) :]):
        raise ValueError('an address has an "@" after its host; percent-encode its password')
    if parts is None or not parts.hostname or set(parts.hostname) & set(" *,"):
        raise ValueError(
            f"an address has one host, and may have a port from 1 to 65535, {_EXAMPLES}"
        )
    path = _normal_path(parts.path) if is_http else ""  # A Redis URL has its database there.
    ports = (parts.port,) if parts.port else ports
    return [Address(origin_of(protocol, parts.hostname, port), path) for port in ports]


def address_of(url: object) -> Address | None:
    """Return an HTTP request's address, or None if the URL is malformed or is not for HTTP."""
    scheme, _, rest = str(url).partition("://")
    protocol, ports = _SCHEMES.get(scheme.lower(), ("", (0,)))
    if not protocol.startswith("http") or (parts := _split(rest)) is None or not parts.hostname:
        return None
    origin = origin_of(protocol, parts.hostname, parts.port or ports[0])
    return Address(origin, _normal_path(parts.path))


@lru_cache(maxsize=256)
def origin_of(protocol: str, host: str, port: int) -> Origin:
    host = host.strip("[]").removesuffix(".").lower()
    if not host.isascii():  # Clients send such a name in its ASCII form.
        labels = (
            x if x.isascii() else f"xn--{x.encode('punycode').decode()}" for x in host.split(".")
        )
        host = ".".join(labels)
    return Origin(protocol, host[:255], port)


def _split(after_scheme: str) -> SplitResult | None:
    try:
        parts = urlsplit(f"//{after_scheme}")
        return None if parts.port == 0 else parts
    except ValueError:
        return None


def _normal_path(path: str) -> str:
    return unquote(path).lower().rstrip("/")
