"""Telling apart libraries that have the same names but share no classes."""

import sys
from typing import Any

from .._errors.error_readers import class_of, lineage


def library_of(thing: object, usual: str, twin: str) -> Any:
    """The module that this object's class, or a base of it, comes from."""
    is_twins = any(library == twin for library, _name in lineage(class_of(thing)))
    return sys.modules[twin if is_twins else usual]
