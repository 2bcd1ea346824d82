"""The Django app and middleware, and the project's `registry`."""

from typing import TYPE_CHECKING

from .._extras import needs
from .._registry.registry import Registry

with needs("django"):
    import django  # noqa: F401

from . import _settings
from ._middleware import CircuitBreakerMiddleware

__all__ = ["CircuitBreakerMiddleware", "registry"]

registry: Registry

if not TYPE_CHECKING:

    def __getattr__(name):
        # Django imports an app before it can report on settings, so they are read at first use.
        if name == "registry":
            return _settings.current().registry
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
