"""How much an address that has no breaker is called, and how it could be guarded."""

import json
from typing import Any, NamedTuple

MOST_ADDRESSES = 100

# Under a country's domain these are not anybody's name, as in `example.co.uk`.
_PUBLIC_LABELS = {"ac", "co", "com", "gov", "net", "org"}


class Usage(NamedTuple):
    """The calls to one address. `seconds` is the time of all of them together."""

    calls: int = 0
    failed: int = 0
    seconds: float = 0.0
    longest: float = 0.0

    def plus(self, other: "Usage") -> "Usage":
        return Usage(
            self.calls + other.calls,
            self.failed + other.failed,
            self.seconds + other.seconds,
            max(self.longest, other.longest),
        )


def describe_usage(usage: dict[str, Usage], *, trusted: bool) -> dict[str, Any]:
    """The status's `unguarded`. Only a reader who is `trusted` sees any address."""
    busiest = sorted(usage.items(), key=lambda each: -each[1].calls)[:MOST_ADDRESSES]
    document: dict[str, Any] = {"calls": sum(each.calls for each in usage.values())}
    if trusted:
        document["addresses"] = [_describe(address, each) for address, each in busiest]
    return document


def _describe(address: str, usage: Usage) -> dict[str, Any]:
    quoted, name = json.dumps(address), json.dumps(_name_for(address))
    return {
        "address": address,
        "calls": usage.calls,
        "failed": usage.failed,
        "mean": round(usage.seconds / max(usage.calls, 1), 6),
        "longest": round(usage.longest, 6),
        "guard": f"guard({quoted}, registry.register({name}))",
    }


def _name_for(address: str) -> str:
    """A likely name for its breaker, such as `stripe` for `https://api.stripe.com`."""
    scheme, _, server = address.partition("://")
    host, _, port = server.rpartition(":") if ":" in server.rpartition("]")[2] else (server, "", "")
    if scheme == "unix":
        return "redis"
    if host.startswith("[") or host == "localhost" or host.replace(".", "").isdecimal():
        return f"{scheme}-{port}" if port else scheme
    labels = host.split(".")[:-1] or [host]
    return labels[-2] if len(labels) > 1 and labels[-1] in _PUBLIC_LABELS else labels[-1]
