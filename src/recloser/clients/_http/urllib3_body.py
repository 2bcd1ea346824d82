"""Following the body of a urllib3 response to its end."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from urllib3 import HTTPResponse
from urllib3.exceptions import ProtocolError

from ..._runtime.hooks import Method, Table, hook, require
from .._call import ClientCall

RELEASES = "urllib3 1.26 and 2"

# Gives the error that the client will make of one of urllib3's, which is what `fail_on` names.
Translation = Callable[[BaseException], BaseException]


@dataclass
class _Body:
    operation: ClientCall
    as_raised: Translation
    is_being_read: bool = False


_bodies: Table[_Body] = Table()


def hook_bodies() -> None:
    """One of these methods is around each read of a response, and the other is at its end."""
    require(HTTPResponse(), "_original_response", RELEASES)
    hook(HTTPResponse, "_error_catcher", _read, _bodies.get, RELEASES)
    hook(HTTPResponse, "release_conn", _release, _bodies.get, RELEASES)


def follow_body(raw: Any, operation: ClientCall, as_raised: Translation) -> None:
    is_open = isinstance(raw, HTTPResponse) and not raw.isclosed()
    # If an observed request was redirected to a guarded address, that call follows the body.
    if not is_open or raw.length_remaining == 0 or _bodies.get(raw):
        operation.finish()
    elif not operation.attempt.done:
        _bodies[raw] = _Body(operation, as_raised)
        operation.streams(raw)


@contextmanager
def _read(catch_errors: Method, raw: Any, body: _Body) -> Iterator[None]:
    operation, body.is_being_read = body.operation, True
    try:
        with catch_errors():
            yield
    except BaseException as error:
        if operation.deadline.left() == 0:
            operation.fail(error)
        operation.broke(body.as_raised(error))
        raise
    finally:
        body.is_being_read = False
    if not raw.isclosed():
        return
    if getattr(raw._original_response, "length", 0):  # not every client has it checked
        operation.broke(body.as_raised(ProtocolError("the body was cut short")))
    operation.finish()


def _release(release: Method, raw: Any, body: _Body) -> None:
    if not body.is_being_read:
        body.operation.closed()
    _bodies.discard(raw)
    release()
