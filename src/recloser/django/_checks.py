"""Mistakes in the settings, for `manage.py check`."""

from itertools import takewhile
from typing import Any

from django.conf import settings
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.utils.module_loading import import_string

from . import _settings
from ._middleware import CircuitBreakerMiddleware

MIDDLEWARE = "recloser.django.CircuitBreakerMiddleware"
# These make no query for the status route. Users and messages are loaded only if used.
_HARMLESS = (
    "django.middleware.",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.",
    "corsheaders.",
    "whitenoise.",
)


def check_settings(**_: object) -> list[Any]:
    found, has_status = [], False
    try:
        has_status = _settings.current().adapter_options().status_path is not None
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
    elif has_status and (above := _may_query_first()):
        found.append(
            checks.Warning(
                "The status route, with its dashboard and controls, will fail while the database "
                f"is down if a middleware above Recloser's makes a query: {', '.join(above)}.",
                hint=f"Move {MIDDLEWARE!r} above {above[0]!r} in MIDDLEWARE.",
                id="recloser.W002",
            )
        )
    return found


def _may_query_first() -> list[str]:
    above = takewhile(lambda path: not _is_ours(path), settings.MIDDLEWARE)
    return [path for path in above if _may_query(path)]


def _may_query(path: str) -> bool:
    if path.startswith("django.contrib.sessions."):
        return bool(settings.SESSION_SAVE_EVERY_REQUEST or settings.CSRF_USE_SESSIONS)
    if path.startswith("django.middleware.cache."):  # A cache may be kept in the database.
        return True
    return not path.startswith(_HARMLESS)


def _is_ours(path: str) -> bool:
    try:
        middleware = import_string(path)
    except ImportError:  # Django reports this itself when it starts.
        return False
    return isinstance(middleware, type) and issubclass(middleware, CircuitBreakerMiddleware)
