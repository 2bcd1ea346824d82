"""What kind of failure an error or a response shows."""

import re
from contextlib import suppress
from typing import NamedTuple

from . import error_readers as read
from .errors import LONGEST_CHAIN, causes
from .known_errors import is_throttling_403
from .retry_after import retry_after_of

# These match class names in the standard library and in clients. Database drivers, redis-py and
# gRPC have no class for a failure to connect, so their messages are matched instead.
_CANNOT_CONNECT = re.compile(
    r"ConnectionRefusedError|gaierror|Connect(ion)?Timeout(Error)?|ServerSelectionTimeoutError"
    r"|PoolTimeout|(Connect|NewConnection|ClientConnector|EndpointConnection)Error"
)
_CANNOT_CONNECT_TEXT = re.compile(
    r"connection (to server .*)?failed|(could not|can't|failed to) connect|connecting to",
    re.IGNORECASE,
)


class Failure(NamedTuple):
    """The facts of a failure, read outside the gate's lock because an error can run any code.

    Attributes:
        kind: The name of the error's class.
        text: The start of its message.
        retry_after: The seconds for which the dependency has asked to be left alone.
        is_timeout: Whether the client stopped waiting. A 504 comes from the server, so it is not
            one.
        is_throttled: Whether it is a 429, a 403 with `Retry-After`, or gRPC's equal.
    """

    kind: str = "BadResult"
    text: str = "the result counts as a failure"
    retry_after: float | None = None
    is_timeout: bool = False
    is_throttled: bool = False
    could_connect: bool = True


SLOW_CALL = Failure("SlowCall", "a call ran late")


def failure_in(cause: object) -> Failure:
    """`cause` is an error, a result that counts as a failure, or None."""
    if not isinstance(cause, BaseException):
        return Failure(retry_after=retry_after_of(cause), is_throttled=_is_throttled(cause))
    text = ""
    with suppress(Exception):
        text = str(cause)[:200]
    chain = list(causes(cause))
    codes = {code for link in chain for code in _codes(link)}
    has_timer = any("Timeout" in name for link in chain for name in _class_names(link))
    return Failure(
        type(cause).__name__,
        text,
        retry_after_of(cause),
        is_timeout="DEADLINE_EXCEEDED" in codes or (has_timer and not codes),
        is_throttled=any(map(_is_throttled, chain)),
        could_connect=not (_CANNOT_CONNECT_TEXT.search(text) or _came_from_connecting(cause)),
    )


def _is_throttled(subject: object) -> bool:
    codes = _codes(subject)
    return 429 in codes or "RESOURCE_EXHAUSTED" in codes or is_throttling_403(subject)


def _codes(subject: object) -> list[object]:
    """The HTTP status or gRPC code of an error or a response."""
    for reader in (read.http_status, read.grpc_code):
        with suppress(Exception):
            if codes := [code for code in reader(subject) if isinstance(code, int | str)]:
                return list(codes)
    return []


def _class_names(error: BaseException) -> list[str]:
    return [name for _library, name in read.lineage(read.class_of(error))]


def _came_from_connecting(error: BaseException | None) -> bool:
    """requests and urllib raise their errors while they handle the socket's, with no `from`."""
    for _ in range(LONGEST_CHAIN):
        if error is None:
            break
        if any(map(_CANNOT_CONNECT.fullmatch, _class_names(error))):
            return True
        error = error.__cause__ or error.__context__
    return False
