"""The answer to a breaker's error, for the exception handler of a framework with no adapter."""

from typing import NamedTuple

from .._core.errors import breaker_error
from . import replies


class Refusal(NamedTuple):
    """A 503 or a 504, in terms that any framework's response takes."""

    status: int
    headers: dict[str, str]
    body: bytes


def refusal(error: BaseException) -> Refusal | None:
    """The response for a breaker's error, or for one raised `from` it. None for any other."""
    if not isinstance(error, BaseException):
        raise TypeError(f"refusal takes an exception, not {error!r}")
    if (cause := breaker_error(error)) is None:
        return None
    status, headers, body = replies.refusal(cause)
    return Refusal(status, dict(headers), body)
