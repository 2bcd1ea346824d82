"""asgiref's `Local`s, which hold Django's language, time zone, URL prefix and cache clients."""

import contextvars
import sys
from contextlib import suppress
from importlib import import_module


def move_here() -> None:
    """asgiref hides those of a context from any thread but the one that it last moved them to."""
    if "asgiref.local" in sys.modules:
        import_module("asgiref.sync")._restore_context(contextvars.copy_context())


def give_up_caches() -> None:
    """An abandoned call keeps them, and a client for memcached cannot serve two threads."""
    caches = getattr(sys.modules.get("django.core.cache"), "caches", None)
    if caches is not None and sys.modules["django.conf"].settings.configured:
        for alias in caches:
            with suppress(AttributeError):  # it has not been used
                del caches[alias]
