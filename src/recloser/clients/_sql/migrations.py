"""Knowing when Alembic runs a migration. To build an index takes as long as it takes."""

import sys
from contextvars import ContextVar
from typing import Any

from ..._runtime.hooks import Method, hook

_migrating = ContextVar("recloser_migrating", default=False)


def follow_alembic() -> None:
    """It is slow to import, so we wait for the program to do that, and look at each checkout."""
    if kind := getattr(sys.modules.get("alembic.runtime.migration"), "MigrationContext", None):
        hook(kind, "run_migrations", _run, lambda _context: True, "Alembic 1")


def is_migrating() -> bool:
    """It goes by the context, so that a migration's own sessions are part of it too."""
    return _migrating.get()


def _run(run: Method, _context: object, _found: object, /, **kwargs: Any) -> Any:
    token = _migrating.set(True)
    try:
        return run(**kwargs)
    finally:
        _migrating.reset(token)
