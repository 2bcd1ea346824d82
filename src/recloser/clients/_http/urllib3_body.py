"""Follows the body of a urllib3 response to its end."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from urllib3 import HTTPResponse
from urllib3.exceptions import ProtocolError

from ..._runtime.hooks import Method, Table, hook, require
from .._call import ClientCall

RELEASES = "urllib3 1.26 and 2"

# This turns a urllib3 error into the one that the client will raise, which `fail_on` may name.
Translation = Callable[[BaseException], BaseException]


@dataclass
class _Body:
    call: ClientCall
    as_raised: Translation
    is_being_read: bool = False


_bodies: Table[_Body] = Table()


def hook_bodies() -> None:
    """urllib3 enters `_error_catcher` for each read, and calls `release_conn` at the body's end."""
    require(HTTPResponse(), "_original_response", RELEASES)
    hook(HTTPResponse, "_error_catcher", _read, _bodies.get, RELEASES)
    hook(HTTPResponse, "release_conn", _release, _bodies.get, RELEASES)


def follow_body(raw: Any, call: ClientCall, as_raised: Translation) -> None:
    is_open = isinstance(raw, HTTPResponse) and not raw.isclosed()
    # If an observed request was redirected to a guarded address, that call follows the body.
    if not is_open or raw.length_remaining == 0 or _bodies.get(raw):
        call.finish()
    elif not call.attempt.done:
        _bodies[raw] = _Body(call, as_raised)
        call.begin_stream(raw)


@contextmanager
def _read(catch_errors: Method, raw: Any, body: _Body) -> Iterator[None]:
    call, body.is_being_read = body.call, True
    try:
        with catch_errors():
            yield
    except BaseException as error:
        if call.deadline.left() == 0:
            call.settle_and_raise(error)
        call.settle_error(body.as_raised(error))
        raise
    finally:
        body.is_being_read = False
    if not raw.isclosed():
        return
    if getattr(raw._original_response, "length", 0):  # Not every client checks the body's length.
        call.settle_error(body.as_raised(ProtocolError("the body was cut short")))
    call.finish()


def _release(release: Method, raw: Any, body: _Body) -> None:
    if not body.is_being_read:
        body.call.settle_closed()
    _bodies.discard(raw)
    release()
