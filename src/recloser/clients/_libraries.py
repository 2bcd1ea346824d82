"""Telling apart libraries that have the same names but share no classes."""

import sys
from functools import lru_cache
from typing import Any


def library_of(thing: object, usual: str, twin: str) -> Any:
    """The module that this object or class, or a base of it, comes from."""
    kind: type = thing if isinstance(thing, type) else type(thing)
    return sys.modules[twin if _comes_from(kind, twin) else usual]


@lru_cache(maxsize=256)
def _comes_from(kind: type, library: str) -> bool:
    return any(str(base.__module__).partition(".")[0] == library for base in kind.__mro__)
