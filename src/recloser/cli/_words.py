"""The status's values, as a terminal shows them."""

from datetime import datetime

from rich.text import Text

from .._breaker.reporting.status import Document
from ._errors import printable

_TROUBLES = {"keys": "tripped keys", "forced_open": "forced open", "shadow": "tripped in shadow"}


def plain(text: object, style: str = "") -> Text:
    """A server's text, which can neither be markup nor control the terminal."""
    return Text(printable(text), style)


def breakers_in(document: Document) -> Document:
    breakers: Document = document.get("breakers", {document.get("name"): document})
    return breakers


def named(trouble: str) -> str:
    return _TROUBLES.get(trouble, trouble)


def moment(utc: str) -> str:
    return f"{datetime.fromisoformat(utc).astimezone():%d %b %H:%M:%S %Z}"


def span(seconds: float) -> str:
    if 0 < seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.3g} s"
