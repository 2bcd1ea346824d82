"""How long a dependency has asked to be left alone."""

import time
from contextlib import suppress
from datetime import UTC
from typing import Any

from .errors import causes


def retry_after_of(carrier: object) -> float | None:
    """The seconds in the `Retry-After` of a response, or of an error or one of its causes."""
    for link in causes(carrier) if isinstance(carrier, BaseException) else (carrier,):
        for place in (None, "response", "meta"):  # `meta` is Elasticsearch's
            with suppress(Exception):  # a missing or malformed header asks for nothing
                headers = _headers_of(getattr(link, place, None) if place else link)
                for name, value in headers.items():
                    if name.lower() == "retry-after":
                        return _seconds_until(str(value))
    return None


def _headers_of(holder: Any) -> Any:
    if isinstance(holder, dict):  # botocore
        return holder["ResponseMetadata"]["HTTPHeaders"]
    if hasattr(holder, "get_headers"):  # Werkzeug, which makes the header of `retry_after`
        return dict(holder.get_headers())
    return getattr(holder, "headers", None) or {}


def _seconds_until(header: str) -> float:
    if header.strip().replace(".", "", 1).isdecimal():
        return float(header[:20])
    from email.utils import parsedate_to_datetime  # slow to import, and seldom needed

    moment = parsedate_to_datetime(header)
    return max(0.0, moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - time.time())
