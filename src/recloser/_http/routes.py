"""Which paths the guarded routes cover."""

import re
from collections.abc import Mapping

from .._breaker import Gate
from .._settings import checks

# Starlette's {name:type} and Flask's <type:name>.
_PARAMETER = re.compile(r"\{\w+(?::(\w+))?\}|<(?:(\w+):)?\w+>")
_TYPES = {
    "str": "[^/]+",
    "string": "[^/]+",
    "int": "[0-9]+",
    "float": r"[0-9]+(?:\.[0-9]+)?",
    "uuid": "-?".join(f"[0-9a-fA-F]{{{digits}}}" for digits in (8, 4, 4, 4, 12)),
    "path": ".*",
}


class Routes:
    """Patterns and their gates."""

    def __init__(self, gates: Mapping[str, Gate]) -> None:
        self._gates = list(gates.values())
        self._pattern = re.compile("|".join(f"({_regex(route)})" for route in gates), re.DOTALL)

    def match(self, path: str) -> Gate | None:
        """The gate of the first route that covers the path."""
        found = self._pattern.fullmatch(path or "/")
        return self._gates[found.lastindex - 1] if found and found.lastindex else None


def _regex(route: str) -> str:
    text = _PARAMETER.sub("", route) if isinstance(route, str) else ""
    if not text.startswith("/") or re.search(r"[{}<>*?]", text):
        raise ValueError(
            f"routes takes paths such as '/reports/{{id}}' or '/files/{{rest:path}}', not {route!r}"
        )
    regex, done = "", 0
    for parameter in _PARAMETER.finditer(route):
        if (kind := parameter[1] or parameter[2] or "str") not in _TYPES:
            raise ValueError(
                f"route {route!r}: there is no type {kind!r}; {checks.nearest(kind, _TYPES)}"
            )
        regex += re.escape(route[done : parameter.start()]) + _TYPES[kind]
        done = parameter.end()
    return regex + re.escape(route[done:])
