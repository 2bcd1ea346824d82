"""The project's registry and options, as Django's settings give them."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from typing import Any

import asgiref
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.urls import get_resolver
from django.utils.module_loading import import_string

from .._breaker import Gate, gate_of
from .._http import app_settings
from .._http.options import ANY, AdapterOptions, as_dict
from .._registry.family import Family
from .._registry.registry import Registry
from .._settings import checks
from ..clients._app_settings import ADDRESS_KEYS, guard_addresses

_DATABASES = "RECLOSER_DATABASES"


class Project:
    """What the settings said when they were last read."""

    def __init__(self, registry: Registry, values: dict[str, Any]) -> None:
        self.registry, self.values = registry, values
        self._keywords = app_settings.load(registry, values, "databases", *ADDRESS_KEYS)
        self._databases = self._keywords.pop("databases", None)
        self._addresses = [self._keywords.pop(key, None) for key in ADDRESS_KEYS]

    def guard_addresses(self) -> None:
        """Guard those that the settings name, in place of those that earlier settings did."""
        global _guarding
        with _lock, _as_improperly_configured():
            if _guarding[0] is not self:
                _guarding[1].close()
                _guarding = self, guard_addresses(self.registry, *self._addresses)

    @cached_property
    def database_gates(self) -> dict[str, Gate]:
        gates = {}
        with _as_improperly_configured():
            for alias, name in as_dict(_DATABASES, self._databases).items():
                if alias not in settings.DATABASES:
                    hint = checks.nearest(str(alias), settings.DATABASES)
                    raise ValueError(f"{_DATABASES}: DATABASES has no {alias!r}; {hint}")
                gates[alias] = self._gate_named(name)
        return gates

    def _gate_named(self, name: object) -> Gate:
        if not isinstance(name, str):
            raise TypeError(f"{_DATABASES} takes a breaker's name, not {name!r}")
        if name not in self.registry:
            hint = checks.nearest(name, self.registry)
            raise ValueError(f"{_DATABASES}: RECLOSER_BREAKERS has no {name!r}; {hint}")
        if isinstance(self.registry._entry(name), Family):
            raise TypeError(f"{_DATABASES}: {name!r} is a family, and a query has no key for it")
        return gate_of(self.registry[name])

    def adapter_options(self) -> AdapterOptions:
        """The middleware's options. This checks the database settings too."""
        self.database_gates  # noqa: B018
        self.guard_addresses()
        keywords = dict(self._keywords)
        with _as_improperly_configured():
            fallbacks = as_dict("RECLOSER_FALLBACKS", keywords.pop("fallbacks", None))
            routes = as_dict("RECLOSER_ROUTES", keywords.get("routes"))
        fallbacks = {name: _imported(name, fallback) for name, fallback in fallbacks.items()}
        if routes:
            _require_asgiref()
        known = [ANY, *self.registry]
        if any(name not in known for name in (*fallbacks, *routes.values())):
            import_views()
        with _as_improperly_configured():
            return AdapterOptions(self.registry, fallbacks, False, **keywords)


_lock = threading.RLock()
_registry: Registry | None = None
_project: Project | None = None
# The project whose addresses are guarded, and what undoes that.
_guarding: tuple[Project | None, ExitStack] = None, ExitStack()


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


def follow_addresses() -> None:
    """Guard the settings' addresses in every process, also one that has no middleware.

    A mistake is left for `manage.py check` and the middleware to report.
    """
    names = (app_settings.PREFIX + key.upper() for key in ADDRESS_KEYS)
    if _guarding[0] is not None or any(hasattr(settings, name) for name in names):
        with suppress(ImproperlyConfigured):
            current().guard_addresses()


def database_gate(alias: str) -> Gate | None:
    """The gate for a database. Every query calls this, so it rereads only one setting."""
    project = _project
    if project is None or project.values.get(_DATABASES) != getattr(settings, _DATABASES, None):
        project = current()
    return project.database_gates.get(alias)


def import_views() -> None:
    """Import the views, which may register breakers.

    Django would wait for its first URL look-up.
    """
    if getattr(settings, "ROOT_URLCONF", None):
        get_resolver().urlconf_module  # noqa: B018


def _require_asgiref() -> None:
    """Before asgiref 3.9, contexts share `Local`s, and a request with a timed view can hang."""
    if tuple(map(int, asgiref.__version__.split(".")[:2])) < (3, 9):
        raise ImproperlyConfigured(
            f"RECLOSER_ROUTES needs asgiref 3.9 or later, not {asgiref.__version__}; "
            "install Recloser with its extra: recloser[django]"
        )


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
