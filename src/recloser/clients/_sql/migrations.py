"""Knowing when Alembic runs a migration. To build an index takes as long as it takes."""

import sys
from contextvars import ContextVar
from typing import Any

from ..._runtime.context_variables import SetWithin
from ..._runtime.hooks import Method, hook

_migrating = ContextVar("recloser_migrating", default=False)


def follow_alembic() -> None:
    """Hook Alembic if the program has imported it. It is too slow for us to import ourselves."""
    if kind := getattr(sys.modules.get("alembic.runtime.migration"), "MigrationContext", None):
        hook(kind, "run_migrations", _run, lambda _context: True, "Alembic 1")


def is_migrating() -> bool:
    """This follows the context, so that the sessions that a migration opens are part of it."""
    return _migrating.get()


def _run(run: Method, _context: object, _found: object, /, **kwargs: Any) -> Any:
    with SetWithin(_migrating, True):
        return run(**kwargs)
