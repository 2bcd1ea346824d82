"""Keeping database transactions whole when a call times out."""

import sys
from functools import cache
from importlib import import_module

from ..._runtime.log import tracebacks
from ..private_names import require_private_names

# For each module that shows a library to be in use, the name of our module for that library.
_LIBRARIES = {"sqlalchemy.engine": "sqlalchemy", "django.db.transaction": "django"}


def follow_libraries() -> None:
    """Hook the database libraries that the program has imported, so that loans hear from them."""
    for module, library in _LIBRARIES.items():
        if module in sys.modules:
            _follow(library)


@cache
def _follow(library: str) -> None:
    """To raise would fail every timed call, though most have nothing to do with a database."""
    try:
        require_private_names(library)
        import_module(f".{library}", __name__)
    except (RuntimeError, ImportError, AttributeError) as error:
        tracebacks.error("Timed calls cannot keep %s's transactions whole: %s", library, error)
