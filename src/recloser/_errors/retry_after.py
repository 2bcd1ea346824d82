"""How long a dependency has asked to be left alone."""

import time
from contextlib import suppress
from datetime import UTC

from .error_readers import retry_after_header
from .errors import causes


def retry_after_of(carrier: object) -> float | None:
    """The seconds in the `Retry-After` of a response, or of an error or one of its causes."""
    for link in causes(carrier) if isinstance(carrier, BaseException) else (carrier,):
        if (header := retry_after_header(link)) is not None:
            with suppress(Exception):  # A malformed header is ignored.
                return _seconds_until(header)
    return None


def _seconds_until(header: str) -> float:
    if header.strip().replace(".", "", 1).isdecimal():
        return float(header[:20])
    from email.utils import parsedate_to_datetime  # This is slow to import, and seldom needed.

    moment = parsedate_to_datetime(header)
    return max(0.0, moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - time.time())
