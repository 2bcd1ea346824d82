"""Keeping database transactions whole when a call is timed out or retried."""

import sys
from functools import cache
from importlib import import_module

from ..log import tracebacks

# A module that shows a library to be in use, and our module for that library.
_LIBRARIES = {"sqlalchemy.engine": ".sqlalchemy", "django.db.transaction": ".django"}


def follow_libraries() -> bool:
    """Have loans hear from the database libraries that the program uses. False if it uses none."""
    found = False
    for theirs in _LIBRARIES:
        if theirs in sys.modules:
            found = _follow(theirs) or found
    return found


@cache
def _follow(theirs: str) -> bool:
    try:
        import_module(_LIBRARIES[theirs], __name__)
    except (ImportError, AttributeError):
        tracebacks.exception(
            "This release of %s is not one whose transactions Recloser knows", theirs
        )
        return False
    return True
