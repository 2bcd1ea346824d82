"""Keeping database transactions whole when a call is timed out or retried."""

import sys
from functools import cache
from importlib import import_module

from ..._runtime.log import tracebacks
from ..private_names import require_private_names

# A module that shows a library to be in use, and the library, for which we have a module too.
_LIBRARIES = {"sqlalchemy.engine": "sqlalchemy", "django.db.transaction": "django"}


def follow_libraries() -> bool:
    """Have loans hear from the database libraries that the program uses. False if it uses none."""
    found = False
    for theirs, library in _LIBRARIES.items():
        if theirs in sys.modules:
            found = _follow(library) or found
    return found


@cache
def _follow(library: str) -> bool:
    """To raise would fail every timed call, though most have nothing to do with a database."""
    try:
        require_private_names(library)
        import_module(f".{library}", __name__)
    except (RuntimeError, ImportError, AttributeError) as error:
        tracebacks.error("Timed calls cannot keep %s's transactions whole: %s", library, error)
        return False
    return True
