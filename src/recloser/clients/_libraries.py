"""Tells a library from its fork, such as redis from valkey. They share names but no classes."""

import sys
from functools import lru_cache
from typing import Any


def library_of(thing: object, usual: str, fork: str) -> Any:
    """Return the module `fork` if this object or class derives from it, and otherwise `usual`."""
    cls: type = thing if isinstance(thing, type) else type(thing)
    return sys.modules[fork if _comes_from(cls, fork) else usual]


@lru_cache(maxsize=256)
def _comes_from(cls: type, library: str) -> bool:
    return any(str(base.__module__).partition(".")[0] == library for base in cls.__mro__)
