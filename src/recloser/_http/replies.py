"""The responses that Recloser makes itself."""

import json
import math
from collections.abc import Iterable, Mapping
from http import HTTPStatus
from typing import Any, NamedTuple

from .._errors.errors import BreakerError, CallTimeoutError, CircuitOpenError
from .accept import preferred_format

# It has no style or script, which a site's Content-Security-Policy might forbid.
_PAGE = """\
<!doctype html>
<html lang="en">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>{heading}</title>
<h1>{heading}</h1>
<p>{advice}</p>
<p><small>Error {status}</small></p>
</html>
"""
_WORDS_FOR_VISITORS = {
    503: ("Temporarily unavailable", "This page is not available just now. Please try again soon."),
    504: (
        "This took too long",
        "If you were sending something, check whether it arrived before you try again.",
    ),
}


class Reply(NamedTuple):
    status: int
    headers: list[tuple[str, str]]
    body: bytes

    @property
    def status_line(self) -> str:
        return f"{self.status} {HTTPStatus(self.status).phrase}"

    def to(self, method: str) -> "Reply":
        """This reply as sent for a method. Not every server leaves the body out for HEAD."""
        return self._replace(body=b"") if method == "HEAD" else self


def reply(
    status: int, content_type: str, body: bytes, headers: Mapping[str, str] | None = None
) -> Reply:
    always = {
        "Content-Type": content_type,
        "Content-Length": str(len(body)),
        "Cache-Control": "no-store",
        "X-Content-Type-Options": "nosniff",
    }
    return Reply(status, [*always.items(), *(headers or {}).items()], body)


def json_reply(status: int, document: Any, headers: Mapping[str, str] | None = None) -> Reply:
    return reply(status, "application/json", json.dumps(document).encode() + b"\n", headers)


def problem(
    status: int, detail: str, headers: Mapping[str, str] | None = None, **members: object
) -> Reply:
    """An RFC 9457 problem."""
    title = HTTPStatus(status).phrase
    document = {"type": "about:blank", "title": title, "status": status, "detail": detail}
    body = json.dumps(document | members).encode() + b"\n"
    return reply(status, "application/problem+json", body, headers)


def retry_after(seconds: float | None) -> dict[str, str]:
    # Rounding first keeps a float's last digit from making 30 s into 31.
    return {"Retry-After": str(max(1, math.ceil(round(seconds or 0, 6))))}


def refusal(error: BreakerError, accept: str = "") -> Reply:
    """The answer to a breaker error that has no fallback. It never includes the error's text."""
    if isinstance(error, CallTimeoutError):
        status = 504
        headers = {}
        detail = "A dependency did not answer in time."
    elif isinstance(error, CircuitOpenError):
        status = 503
        headers = _retry_after_for(error)
        detail = "A dependency is unavailable."
    else:
        status, headers = 503, _retry_after_for(error)
        detail = "A dependency has too many calls in progress."
    if preferred_format(accept) == "html":
        return reply(status, "text/html; charset=utf-8", _page(status), headers)
    return problem(status, detail, headers, breaker=error.name)


def _page(status: int) -> bytes:
    heading, advice = _WORDS_FOR_VISITORS[status]
    return _PAGE.format(status=status, heading=heading, advice=advice).encode()


def fallback_headers(
    error: BreakerError, status: int, names: Iterable[str]
) -> list[tuple[str, str]]:
    """What to add to a fallback's headers: its 503 says when to come back, like every other."""
    if status != 503 or "retry-after" in map(str.lower, names):
        return []
    return list(_retry_after_for(error).items())


def _retry_after_for(error: BreakerError) -> dict[str, str]:
    return retry_after(error.retry_after if isinstance(error, CircuitOpenError) else None)
