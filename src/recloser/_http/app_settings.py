"""The `RECLOSER_` names in Flask's `app.config` and in Django's settings."""

from collections.abc import Mapping
from typing import Any

from .._registry import config
from .._registry.registry import Registry
from .options import AdapterKeywords

PREFIX = "RECLOSER_"
_KEYS = ("breakers", "store", "namespace", "host", "fallbacks", *AdapterKeywords.__annotations__)


def load(registry: Registry, settings: Mapping[str, Any], *own_keys: str) -> dict[str, Any]:
    """Give the registry its part of the settings, and return the adapter's options from them.

    Args:
        own_keys: The options that only this adapter has.
    """
    found = config.prefixed(settings, PREFIX, (*_KEYS, *own_keys))
    registry._share(found.pop("store", None), found.pop("namespace", None), found.pop("host", None))
    registry._configure("RECLOSER_BREAKERS", found.pop("breakers", {}))
    return found
