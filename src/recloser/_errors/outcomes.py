"""What the end of a call says about the dependency."""

from enum import StrEnum

from .._runtime.log import tracebacks
from .._settings.settings import ErrorFilter, Settings
from .errors import REJECTIONS, AbandonedError, Path, causes, leaves
from .known_errors import (
    ANSWERED,
    IN_TROUBLE,
    TROUBLED_STATUSES,
    Meaning,
    is_throttling_403,
    is_type_for,
    meaning_of,
)


class Outcome(StrEnum):
    SUCCESS = "success"
    FAILURE = "failure"
    IGNORED = "ignored"


SUCCESS, FAILURE, IGNORED = Outcome

_NOT_ATTEMPTED = (*REJECTIONS, AbandonedError)


def judge_status(status: int, response: object) -> Outcome:
    if status < 400:
        return SUCCESS
    if status == 403 and is_throttling_403(response):  # Only a 403 needs its headers read.
        return FAILURE
    # No standard has a status above 599, so it is no answer either.
    return FAILURE if status > 599 or TROUBLED_STATUSES.has(str(status)) else SUCCESS


def judge_result(settings: Settings, result: object) -> Outcome:
    try:
        return FAILURE if settings.fail_if is not None and settings.fail_if(result) else SUCCESS
    except Exception:
        tracebacks.exception("fail_if raised, so the call is ignored")
        return IGNORED


def judge_error(settings: Settings, error: BaseException) -> Outcome:
    return _judge(settings, error, ())


def _judge(settings: Settings, error: BaseException, outer: Path) -> Outcome:
    """Judge an error by its first known cause. `outer` holds the errors that led to this one."""
    path, meaning = outer, None
    for link in causes(error, outer):
        path = (*path, link)
        if _matches(settings.ignore, link, on_error=False) or isinstance(link, _NOT_ATTEMPTED):
            return IGNORED
        if isinstance(link, BaseExceptionGroup):
            outcomes = {_judge(settings, leaf, path) for leaf in leaves(link)}
            return next(worst for worst in (FAILURE, IGNORED, SUCCESS) if worst in outcomes)
        if not isinstance(link, Exception):
            return FAILURE if _is_named(settings.fail_on, link) else IGNORED
        if (meaning := meaning_of(link)) is not None:
            break
    errors = [link for link in path if not isinstance(link, BaseExceptionGroup)] or [error]
    return _apply_fail_on(settings.fail_on, errors, meaning or IN_TROUBLE)


def _apply_fail_on(fail_on: ErrorFilter, errors: list[BaseException], meaning: Meaning) -> Outcome:
    """`errors` runs from the one that was raised to the one that gave the meaning."""
    if not isinstance(fail_on, tuple):
        # A predicate sees no causes, since `not isinstance(error, Mine)` would be true of them.
        return FAILURE if _matches(fail_on, errors[0], on_error=True) else IGNORED
    named = [(kind, error) for kind in fail_on for error in errors if isinstance(error, kind)]
    if not named:
        return IGNORED
    if meaning is IN_TROUBLE or any(is_type_for(kind, meaning, error) for kind, error in named):
        return FAILURE
    return SUCCESS if meaning is ANSWERED else IGNORED


def _matches(wanted: ErrorFilter, error: BaseException, *, on_error: bool) -> bool:
    if isinstance(wanted, tuple):
        return isinstance(error, wanted)
    try:
        return isinstance(error, Exception) and bool(wanted(error))
    except Exception:
        tracebacks.exception("A fail_on or ignore predicate raised, so it is passed over")
        return on_error


def _is_named(fail_on: ErrorFilter, error: BaseException) -> bool:
    """Whether `fail_on` asks for this interruption by its own type, as with `gevent.Timeout`."""
    kinds = fail_on if isinstance(fail_on, tuple) else ()
    return any(kind is not BaseException and isinstance(error, kind) for kind in kinds)
