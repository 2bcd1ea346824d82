"""`RECLOSER_DATABASES`: each query of a database as a call through a breaker."""

from collections.abc import Mapping
from typing import Any

from django.conf import settings
from django.db import connections

from ...clients._intercept import Method, intercept
from .connection import GuardedConnection

_KEY = "_recloser"


def guard_databases() -> None:
    """Guard this thread's connections, and all that are made from now on. Once is enough.

    Each finds its breaker as it is used, so that `manage.py check` gets to report a mistake.
    """
    if getattr(settings, "RECLOSER_DATABASES", None):
        intercept(connections, "create_connection", _create)
        for database in connections.all(initialized_only=True):
            _guard(database)


def _create(unguarded: Method, alias: str) -> Any:
    return _guard(unguarded(alias))


def _guard(database: Any) -> Any:
    if _KEY not in vars(database) and _may_be_meant(database.alias):
        vars(database)[_KEY] = GuardedConnection(database)
    return database


def _may_be_meant(alias: str) -> bool:
    """With a mistake in the setting any may be, and its first query raises that mistake."""
    named = getattr(settings, "RECLOSER_DATABASES", None) or {}
    return not isinstance(named, Mapping) or alias in named or bool(named.keys() - connections)
