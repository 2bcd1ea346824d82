"""The loggers, and how they name a breaker."""

import logging

log = logging.getLogger("recloser")
# An error's text may be private, so every traceback goes here, where it can be routed apart.
tracebacks = logging.getLogger("recloser.errors")


def label(name: str, key: str | None) -> str:
    """A breaker as the log names it, with control characters escaped."""
    return repr(name) if key is None else f"{name!r}[{key!r}]"
