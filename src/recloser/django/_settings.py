"""The project's registry and options, as Django's settings give them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.urls import get_resolver
from django.utils.module_loading import import_string

from .._http import app_settings
from .._http.options import ANY, AdapterOptions, as_dict
from .._registry.registry import Registry


class Project:
    """What the settings said when they were last read."""

    def __init__(self, registry: Registry, values: dict[str, Any]) -> None:
        self.registry, self.values = registry, values
        self._keywords = app_settings.load(registry, values, "databases")
        self._databases = self._keywords.pop("databases", None)

    def adapter_options(self) -> AdapterOptions:
        keywords = dict(self._keywords)
        with _as_improperly_configured():
            fallbacks = as_dict("RECLOSER_FALLBACKS", keywords.pop("fallbacks", None))
            routes = as_dict("RECLOSER_ROUTES", keywords.get("routes"))
        fallbacks = {name: _imported(name, fallback) for name, fallback in fallbacks.items()}
        known = [ANY, *self.registry]
        if any(name not in known for name in (*fallbacks, *routes.values())):
            import_views()
        with _as_improperly_configured():
            return AdapterOptions(self.registry, fallbacks, False, **keywords)


_lock = threading.RLock()
_registry: Registry | None = None
_project: Project | None = None


def current() -> Project:
    """Settings that have not changed are not applied again, which would undo a `configure`."""
    global _registry, _project
    names = (name for name in dir(settings) if name.startswith(app_settings.PREFIX))
    values = {name: getattr(settings, name) for name in names}
    with _lock, _as_improperly_configured():
        if _registry is None:
            _registry = Registry()
        if _project is None or _project.values != values:
            _project = Project(_registry, values)
        return _project


def import_views() -> None:
    """They may register breakers, and Django leaves them until it first resolves a URL."""
    if getattr(settings, "ROOT_URLCONF", None):
        get_resolver().urlconf_module  # noqa: B018


def _imported(name: str, fallback: Any) -> Any:
    try:
        return import_string(fallback) if isinstance(fallback, str) else fallback
    except ImportError as error:
        raise ImproperlyConfigured(
            f"RECLOSER_FALLBACKS: the fallback for {name!r} must be a function or its dotted path; "
            f"{error}"
        ) from error


@contextmanager
def _as_improperly_configured() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as mistake:
        raise ImproperlyConfigured(str(mistake)) from None
