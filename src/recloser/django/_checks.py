"""Mistakes in the settings, for `manage.py check`."""

from typing import Any

from django.conf import settings
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.utils.module_loading import import_string

from . import _settings
from ._middleware import CircuitBreakerMiddleware

MIDDLEWARE = "recloser.django.CircuitBreakerMiddleware"


def check_settings(**_: object) -> list[Any]:
    found = []
    try:
        _settings.current().adapter_options()
    except ImproperlyConfigured as mistake:
        found.append(checks.Error(str(mistake), id="recloser.E001"))
    if (listed := sum(map(_is_ours, settings.MIDDLEWARE))) > 1:
        found.append(checks.Error(f"{MIDDLEWARE} is in MIDDLEWARE twice.", id="recloser.E002"))
    elif not listed:
        found.append(
            checks.Warning(
                "Rejections will be 500s, with no fallbacks, guarded routes or status route.",
                hint=f"Add {MIDDLEWARE!r} to MIDDLEWARE.",
                id="recloser.W001",
            )
        )
    return found


def _is_ours(path: str) -> bool:
    try:
        middleware = import_string(path)
    except ImportError:  # which Django reports as it starts
        return False
    return isinstance(middleware, type) and issubclass(middleware, CircuitBreakerMiddleware)
