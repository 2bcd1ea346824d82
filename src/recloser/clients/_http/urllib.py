"""Guards `urllib.request` by address. It returns at the headers, so every body is followed."""

import socket
from contextvars import ContextVar
from functools import partial
from http.client import HTTPException, HTTPResponse, IncompleteRead
from typing import Any
from urllib.error import HTTPError, URLError

from ..._runtime.context_variables import SetWithin
from ..._runtime.hooks import Method, Table, hook, require
from .._deadline import connect, current, shorten
from .._errors import Errors
from .._guarded import Guard, breaker_for, guard_of
from .._parts import hook_part
from .http_client import receive_in_time, send_in_time
from .request import GuardedRequest, path_of

_RELEASES = "Python 3.11 to 3.14"

# An opener calls its own `open` again for each redirect, and to answer a challenge.
_opening: ContextVar[object] = ContextVar("recloser_opening", default=None)
_bodies: Table["_Request"] = Table()


def hook_library(library: Any) -> None:
    require(
        library.http.client.HTTPConnection("never-opened"), "_create_connection _tunnel", _RELEASES
    )
    hook(library.OpenerDirector, "open", _open, guard_of, _RELEASES)
    hook(library.AbstractHTTPHandler, "do_open", _open_in_time, _deadline_of, _RELEASES)
    for name in ("read", "read1", "readinto", "readline"):
        hook(HTTPResponse, name, _read_all if name == "read" else _read, _bodies.get, _RELEASES)
    hook(HTTPResponse, "close", _close, _bodies.get, _RELEASES)


def _open(
    unguarded: Method,
    opener: Any,
    guard: Guard,
    /,
    fullurl: Any,
    data: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    send = partial(unguarded, fullurl, data, *args, **kwargs)
    url = getattr(fullurl, "full_url", fullurl)
    if (breaker := breaker_for(guard, url, _opening.get() is opener)) is None:
        return send()

    failed: list[HTTPError] = []  # Such an error is also an open response.

    def work() -> Any:
        if failed:  # This is a retry, so the caller will never get that one.
            failed.pop().close()
        try:
            with SetWithin(_opening, opener):
                return send()
        except HTTPError as error:
            failed.append(error)
            raise

    body = getattr(fullurl, "data", None) if data is None else data
    usual = "GET" if body is None else "POST"
    method = fullurl.get_method() if data is None and url is not fullurl else usual
    request = _Request(breaker, getattr(fullurl, "method", None) or method, path_of(url), work)
    request.repeatable &= isinstance(body, bytes | None)
    try:
        return request.call()
    finally:
        failed.clear()  # The error's traceback holds this frame, which would make a cycle.


# The deadline


def _deadline_of(handler: Any) -> object:
    deadline = current.get() if _opening.get() is getattr(handler, "parent", False) else None
    return deadline if deadline and deadline.seconds is not None else None


def _open_in_time(
    original: Method,
    _handler: Any,
    _deadline: object,
    /,
    http_class: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Hook the connection that urllib makes for this request. No other request will use it."""

    def make_connection(*arguments: Any, **options: Any) -> Any:
        connection = http_class(*arguments, **options)
        if hasattr(connection, "_create_connection"):  # A test's fake may have no socket.
            connection._create_connection = partial(_open_socket, connection._create_connection)
            hook_part(
                connection,
                _RELEASES,
                connect=_connect,
                send=send_in_time,
                getresponse=receive_in_time,
                _tunnel=receive_in_time,
            )
        return connection

    return original(make_connection, *args, **kwargs)


def _seconds_in(timeout: object) -> float | None:
    """Return a timeout in seconds. urllib passes a sentinel object to mean the default."""
    return timeout if isinstance(timeout, int | float | None) else socket.getdefaulttimeout()


def _open_socket(create: Method, address: Any, timeout: Any, *args: Any) -> Any:
    return connect(partial(create, address, shorten(_seconds_in(timeout)), *args))


def _connect(original: Method, connection: Any, _: bool) -> None:
    """Connect, and then restore the caller's timeout, which was shortened for the TLS handshake."""
    original()
    connection.sock.settimeout(_seconds_in(connection.timeout))


# The body


def _read_all(
    original: Method, response: Any, request: "_Request", /, amt: int | None = None
) -> Any:
    """A read of the whole body must finish in the time that was left when the headers arrived."""
    if amt is None or amt < 0:
        request.deadline.restart(request.left_at_headers)
    return _read(original, response, request, amt)


def _read(
    original: Method, response: Any, request: "_Request", /, *args: Any, **kwargs: Any
) -> Any:
    _bodies.discard(response)  # One of these methods may use another.
    try:
        data = original(*args, **kwargs)
    except BaseException as error:
        response.close()
        request.settle_and_raise(error)
    if not response.isclosed():
        _bodies[response] = request
    elif response.length:
        request.settle_error(IncompleteRead(b"", response.length))
    else:
        request.finish()
    return data


def _close(original: Method, response: Any, request: "_Request") -> None:
    _bodies.discard(response)
    request.settle_closed()
    original()


class _Error(URLError):
    """It has the attribute that urllib's constructor would have set."""

    reason = property(str)


class _Request(GuardedRequest):
    errors = Errors(_Error, _Error, faults=(OSError, HTTPException))
    left_at_headers: float | None = None

    def sockets_obey_deadline(self) -> bool:
        return True

    def status_of(self, response: Any) -> int:
        return int(getattr(response, "status", None) or response.code)

    def response_in(self, error: BaseException) -> Any:
        return error if isinstance(error, HTTPError) else None

    def follow(self, response: Any) -> Any:
        is_open = isinstance(response, HTTPResponse) and not response.isclosed()
        # If an observed request was redirected to a guarded address, that call follows the body.
        if not is_open or response.length == 0 or _bodies.get(response):
            self.finish()
        elif not self.attempt.done:
            self.left_at_headers, _bodies[response] = self.deadline.left(), self
            self.begin_stream(response)
        return response
