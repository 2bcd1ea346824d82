"""Names for routes and operations. They go into the log, so what looks like an id is folded."""

import re
from functools import lru_cache, partial
from types import FrameType
from typing import Any

LONGEST_PATH = 200
# A segment of a path is kept only if it is a short word. Any other may be an id or a secret.
_NOT_A_WORD = re.compile(r"(?<![^/])(?![A-Za-z_.-]{1,19}(?![^/]))[^/]+")
_METHOD = re.compile(r"[A-Z]{1,12}")


def of_request(method: str, path: str) -> str:
    """Such as `GET /orders/*/items`. The path must have no query."""
    if len(path) > LONGEST_PATH:
        # Cut at a slash, since the start of a secret could look like a word.
        path = path[:LONGEST_PATH].rpartition("/")[0]
    return _of_request(method[:LONGEST_PATH], path)


@lru_cache(maxsize=1024)
def _of_request(method: str, path: str) -> str:
    return f"{of_method(method)} {_NOT_A_WORD.sub('*', path) or '/'}"


def of_method(method: str) -> str:
    return method if _METHOD.fullmatch(method) else "*"


def of_function(fn: Any) -> str:
    try:
        module, name = fn.__module__, fn.__qualname__
        return _within(module, f"{name}:{fn.__code__.co_firstlineno}" if name[-1] == ">" else name)
    except (AttributeError, TypeError, IndexError):  # It is not a function or a method.
        return _of_callable(fn)


def _of_callable(fn: Any) -> str:
    if isinstance(fn, partial):
        return of_function(fn.func)
    if not isinstance(name := getattr(fn, "__qualname__", None), str):
        fn, name = type(fn), type(fn).__qualname__
    return _within(str(getattr(fn, "__module__", None) or ""), name)


def of_block(frame: FrameType) -> str:
    """The name of the function that the block is in."""
    return _within(frame.f_globals.get("__name__"), frame.f_code.co_qualname)


@lru_cache(maxsize=1024)
def _within(module: str | None, name: str) -> str:
    """A qualified name, cut to leave room for a route. The end is kept, being the distinct part."""
    name = name.replace("<locals>.", "")
    return (f"{module}.{name}" if module else name)[-60:]
