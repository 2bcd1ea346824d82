"""asgiref's `Local`s, which hold Django's language, time zone, URL prefix and cache clients."""

import contextvars
import sys
from contextlib import suppress
from importlib import import_module


def move_here() -> None:
    """Move the context's `Local`s to this thread, since asgiref hides them from all others."""
    if "asgiref.local" in sys.modules:
        import_module("asgiref.sync")._restore_context(contextvars.copy_context())


def give_up_caches() -> None:
    """Drop Django's cache clients, since the abandoned call may still be using them.

    A memcached client cannot serve two threads.
    """
    caches = getattr(sys.modules.get("django.core.cache"), "caches", None)
    if caches is not None and sys.modules["django.conf"].settings.configured:
        for alias in caches:
            with suppress(AttributeError):  # This cache has not been used.
                del caches[alias]
