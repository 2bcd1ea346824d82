"""What the end of a call says about the dependency."""

import time
from contextlib import suppress
from datetime import UTC
from enum import StrEnum
from http import HTTPStatus
from typing import Any

from .errors import REJECTIONS, leaves
from .events import log
from .settings import ErrorFilter, Settings


class Outcome(StrEnum):
    SUCCESS = "success"
    FAILURE = "failure"
    IGNORED = "ignored"


SUCCESS, FAILURE, IGNORED = Outcome


def judge_status(status: int) -> Outcome:
    """A 4xx is an answer, unless it says that the dependency is slow (408) or swamped (429)."""
    return FAILURE if status >= 500 or status in (408, 429) else SUCCESS


def judge_result(settings: Settings, result: object) -> Outcome:
    try:
        return FAILURE if settings.fail_if is not None and settings.fail_if(result) else SUCCESS
    except Exception:
        log.exception("fail_if raised, so the call is ignored")
        return IGNORED


def judge_error(settings: Settings, error: BaseException) -> Outcome:
    if _matches(settings.ignore, error, on_error=False):
        return IGNORED
    if isinstance(error, BaseExceptionGroup):
        outcomes = {judge_error(settings, leaf) for leaf in leaves(error)}
        return next(worst for worst in (FAILURE, IGNORED, SUCCESS) if worst in outcomes)
    if not isinstance(error, Exception):
        return FAILURE if _is_named(settings.fail_on, error) else IGNORED
    if isinstance(error, REJECTIONS):
        return IGNORED
    counted = _matches(settings.fail_on, error, on_error=True)
    if not counted:
        return IGNORED
    return SUCCESS if _is_answer(error) and not _singled_out(settings.fail_on, error) else FAILURE


def _matches(wanted: ErrorFilter, error: BaseException, *, on_error: bool) -> bool:
    if isinstance(wanted, tuple):
        return isinstance(error, wanted)
    try:
        return isinstance(error, Exception) and bool(wanted(error))
    except Exception:
        log.exception("A fail_on or ignore predicate raised, so it is passed over")
        return on_error


def _is_named(fail_on: ErrorFilter, error: BaseException) -> bool:
    """Whether `fail_on` asks for this interruption by its own type, as with `gevent.Timeout`."""
    kinds = fail_on if isinstance(fail_on, tuple) else ()
    return any(kind is not BaseException and isinstance(error, kind) for kind in kinds)


def _singled_out(fail_on: ErrorFilter, error: Exception) -> bool:
    """Whether `fail_on` asks for this 4xx itself, as `NotFound` does and `HTTPError` does not."""
    if not isinstance(fail_on, tuple):
        return True
    return any(isinstance(error, kind) and _is_answer(kind) for kind in fail_on)


def _is_answer(error: Any) -> bool:
    """Whether an error, or its class, carries a 4xx status where HTTP libraries put one."""
    # aiohttp reports an answer that it cannot parse as a 400 of its own making.
    if "HttpProcessingError" in _lineage(getattr(error, "__cause__", None)):
        return False
    with suppress(Exception):  # the attributes may be anyone's properties
        for holder in (error, getattr(error, "response", None)):
            if isinstance(holder, dict):  # botocore
                status = holder["ResponseMetadata"]["HTTPStatusCode"]
            else:
                status = getattr(holder, "status_code", None) or getattr(holder, "status", None)
            if isinstance(status, int) or isinstance(status := _http_code(holder), int):
                return status >= 400 and judge_status(status) is SUCCESS
    return False


def _http_code(holder: Any) -> object:
    """Werkzeug's and Google's `code`, but not a database driver's, which may also be 4xx."""
    code = getattr(holder, "code", None)
    is_http = isinstance(code, HTTPStatus) or any("HTTP" in name for name in _lineage(holder))
    return code if is_http else None


def _lineage(thing: object) -> list[str]:
    return [kind.__name__ for kind in (thing if isinstance(thing, type) else type(thing)).__mro__]


def retry_after_of(carrier: object) -> float | None:
    """The seconds in the `Retry-After` header of a response, or of an error that carries one."""
    with suppress(Exception):  # a missing or malformed header asks for nothing
        for holder in (carrier, getattr(carrier, "response", None)):
            if (headers := getattr(holder, "headers", None)) is not None:
                return _seconds_until(str(headers.get("Retry-After") or headers["retry-after"]))
    return None


def _seconds_until(header: str) -> float:
    if header.strip().replace(".", "", 1).isdecimal():
        return float(header[:20])
    from email.utils import parsedate_to_datetime  # slow to import, and seldom needed

    moment = parsedate_to_datetime(header)
    return max(0.0, moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - time.time())
