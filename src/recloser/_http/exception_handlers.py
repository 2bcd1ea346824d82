"""The answer to a breaker's error, for the exception handler of a framework with no adapter."""

from typing import NamedTuple

from .._errors.error_log import ErrorLog
from .._errors.errors import BreakerError, breaker_error
from . import replies

unregistered_errors = ErrorLog()  # This log is for breakers that are in no known registry.
_LOGGED = "_was_logged"


class Refusal(NamedTuple):
    """A 503 or a 504, in terms that any framework's response takes."""

    status: int
    headers: dict[str, str]
    body: bytes


def refusal(error: BaseException, accept: str | None = None) -> Refusal | None:
    """The response for a breaker's error, or for one raised `from` it. None for any other.

    A timeout is logged to `recloser.errors`, since the response takes its place.

    Args:
        accept: The request's Accept header. With it, a browser gets a page instead of JSON.
    """
    if not isinstance(error, BaseException):
        raise TypeError(f"refusal takes an exception, not {error!r}")
    if not isinstance(accept, str | None):
        raise TypeError(f"accept takes the text of an Accept header, not {accept!r}")
    if (cause := breaker_error(error)) is None:
        return None
    log_timeout(unregistered_errors, error, cause)
    # Log it only once: a handler may ask again, or leave the answer to an adapter.
    vars(cause)[_LOGGED] = True
    status, headers, body = replies.refusal(cause, accept or "")
    return Refusal(status, dict(headers), body)


def log_timeout(log: ErrorLog, raised: BaseException, error: BreakerError) -> None:
    """Log the error that a response is about to replace, unless it has been logged already."""
    if _LOGGED not in vars(error):
        log.report(f"A request timed out at breaker {error.name!r}", raised)
