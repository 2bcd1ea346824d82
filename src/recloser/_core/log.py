"""The logger, and how it names a breaker."""

import logging

log = logging.getLogger("recloser")


def label(name: str, key: str | None) -> str:
    """A breaker as the log names it, with control characters escaped."""
    return repr(name) if key is None else f"{name!r}[{key!r}]"
