"""The kinds of value that settings take, each with the error that says so."""

import difflib
import inspect
import math
from collections.abc import Callable, Iterable
from datetime import timedelta
from types import UnionType
from typing import Any, Union, get_args, get_origin

Duration = float | timedelta
Check = Callable[[str, Any], Any]

LONGEST_NAME = 200
LONGEST_REASON = 500
# Locks and event loops overflow on much longer timeouts.
LONGEST_DURATION = 366 * 24 * 3600


def _refuse(setting: str, takes: str, value: object, *, right_type: bool) -> Exception:
    return (ValueError if right_type else TypeError)(f"{setting} takes {takes}, not {value!r}")


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def count(setting: str, value: Any) -> int:
    if not (_is_number(value) and 1 <= value < math.inf and value == int(value)):
        raise _refuse(setting, "a whole number, 1 or more", value, right_type=_is_number(value))
    return int(value)


def count_or_infinity(setting: str, value: Any) -> float:
    return math.inf if _is_number(value) and value == math.inf else count(setting, value)


def duration(setting: str, value: Any) -> float:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if not (_is_number(seconds) and 0 < seconds <= LONGEST_DURATION):
        takes = "seconds or a timedelta, above 0 and up to a year"
        raise _refuse(setting, takes, value, right_type=_is_number(seconds))
    return float(seconds)


def share(setting: str, value: Any) -> float:
    if not (_is_number(value) and 0 < value <= 1):
        takes = "a share above 0 and up to 1, such as 0.5 for 50%"
        raise _refuse(setting, takes, value, right_type=_is_number(value))
    return float(value)


def flag(setting: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise _refuse(setting, "True or False", value, right_type=False)
    return value


def _is_predicate(value: object) -> bool:
    is_error_type = isinstance(value, type) and issubclass(value, BaseException)
    return callable(value) and not is_error_type and not inspect.iscoroutinefunction(value)


def _of_one_argument(setting: str, value: Any, what: str) -> Any:
    try:
        inspect.signature(value).bind(None)
    except TypeError:
        raise _refuse(setting, f"a function of {what} alone", value, right_type=False) from None
    except ValueError:  # Some built-ins have no signature.
        pass
    return value


def predicate(setting: str, value: Any) -> Any:
    if not _is_predicate(value):
        raise _refuse(setting, "a plain function of the returned value", value, right_type=False)
    return _of_one_argument(setting, value, "the returned value")


def errors(setting: str, value: Any) -> Any:
    if get_origin(value) in (Union, UnionType):
        value = get_args(value)
    if _is_predicate(value) and not isinstance(value, type):
        return _of_one_argument(setting, value, "the exception")
    types = tuple(value) if isinstance(value, tuple | list | set | frozenset) else (value,)
    if not all(isinstance(each, type) and issubclass(each, BaseException) for each in types):
        takes = "exception types, or a plain function of the exception"
        raise _refuse(setting, takes, value, right_type=False)
    return types


def name(value: Any) -> str:
    is_text = isinstance(value, str)
    if not (is_text and value.strip() and value != "*" and len(value) <= LONGEST_NAME):
        takes = f"1 to {LONGEST_NAME} characters of text, other than '*'"
        raise _refuse("a breaker's name", takes, value, right_type=is_text)
    # In the breaker's URL, such a segment would lead to another of the app's routes.
    if {".", ".."} & set(value.split("/")):
        takes = "text that can be part of a URL's path, with no '.' or '..' for a segment"
        raise _refuse("a breaker's name", takes, value, right_type=True)
    return str.__str__(value)  # For a str enum, this gives the value and not the member's name.


def reason(value: Any) -> str | None:
    if value is not None and not isinstance(value, str):
        raise _refuse("reason", "text", value, right_type=False)
    if value is not None and len(value) > LONGEST_REASON:
        raise ValueError(f"reason takes up to {LONGEST_REASON} characters, not {len(value)}")
    return value


def clock(value: Any) -> Callable[[], float]:
    if not (callable(value) and _is_number(value())):
        raise _refuse("clock", "a function that returns seconds", value, right_type=False)
    checked: Callable[[], float] = value
    return checked


def nearest(wrong: str, valid: Iterable[str], prefix: str = "") -> str:
    """The end of an error message about a misspelling: the likeliest word, or the choices.

    A `prefix` that all the words have does not count as a likeness.
    """
    choices, start = list(valid), len(prefix)
    by_spelling = {choice[start:].lower(): choice for choice in choices}
    if close := difflib.get_close_matches(wrong[start:].lower(), by_spelling, n=1):
        return f"did you mean {by_spelling[close[0]]!r}?"
    listed = ", ".join(map(repr, choices[:20])) + (", ..." if len(choices) > 20 else "")
    return f"choose from {listed}" if choices else "there are none"
