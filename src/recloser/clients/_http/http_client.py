"""Makes a connection of `http.client`, or of a subclass, obey the deadline once it is open."""

import io
from functools import partial
from typing import Any

from ..._runtime.hooks import Method
from .._deadline import CallDeadline, current, wait_on


def send_in_time(original: Method, connection: Any, _: bool, /, data: Any) -> None:
    wait_on(connection.sock, current.get() if connection.sock else None, original, data)


def receive_in_time(
    original: Method, connection: Any, _: bool, /, *args: Any, **kwargs: Any
) -> Any:
    """Swap `response_class`, since http.client creates a response and reads its headers at once."""
    if (deadline := current.get()) is None:
        return original(*args, **kwargs)
    attributes = vars(connection)
    own_class = attributes.get("response_class")  # botocore's connections have their own.
    attributes["response_class"] = partial(_respond, connection.response_class, deadline)
    try:
        return original(*args, **kwargs)
    finally:
        if own_class is None:
            del attributes["response_class"]
        else:
            attributes["response_class"] = own_class


def _respond(make: Method, deadline: CallDeadline, sock: Any, *args: Any, **kwargs: Any) -> Any:
    response = make(sock, *args, **kwargs)
    if isinstance(response.fp, io.BufferedReader):  # A mocked socket may have another kind of file.
        response.fp = io.BufferedReader(_Reader(response.fp.detach(), sock, deadline))
    return response


class _Reader(io.RawIOBase):
    """Sets the timeout for each read, so that a trickle of bytes cannot outlast the deadline."""

    def __init__(self, raw: Any, sock: Any, deadline: CallDeadline) -> None:
        self._raw, self._sock, self._deadline = raw, sock, deadline

    def readinto(self, buffer: Any) -> Any:
        return wait_on(self._sock, self._deadline, self._raw.readinto, buffer)

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return int(self._raw.fileno())

    def close(self) -> None:
        self._raw.close()
        super().close()
