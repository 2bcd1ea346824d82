"""`RECLOSER_DATABASES`: each query of a database as a call through a breaker."""

from collections.abc import Mapping
from typing import Any

from django.conf import settings
from django.db import connections

from ..._databases.private_names import RELEASES, require_private_names
from ..._runtime.hooks import Method, hook


def guard_databases() -> None:
    """Guard this thread's connections, and all that are made from now on. Once is enough.

    Each finds its breaker as it is used, so that `manage.py check` gets to report a mistake.
    """
    if getattr(settings, "RECLOSER_DATABASES", None):
        require_private_names("django")
        hook(type(connections), "create_connection", _create, _if_djangos, RELEASES["django"])
        for database in connections.all(initialized_only=True):
            _guard(database)


def _if_djangos(handler: object) -> object:
    return handler if handler is connections else None


def _create(unguarded: Method, _handler: object, _found: object, alias: str) -> Any:
    return _guard(unguarded(alias))


def _guard(database: Any) -> Any:
    if _should_guard(database.alias):
        from .hooks import guard  # Importing this wraps Django's methods, so it is put off.

        guard(database)
    return database


def _should_guard(alias: str) -> bool:
    """If the setting has a mistake, guard every database, so that the first query reports it."""
    named = getattr(settings, "RECLOSER_DATABASES", None) or {}
    return not isinstance(named, Mapping) or alias in named or bool(named.keys() - connections)
