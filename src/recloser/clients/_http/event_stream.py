"""Finding the errors among the server-sent events of an httpx or httpx2 response."""

import json
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, suppress
from typing import Any

from .._hooks import Method, Table, hook
from .httpcore import RELEASES

Report = Callable[[Any, dict[str, Any]], object]  # takes the response and the error's body


def watch_for_errors(response: Any, report: Report) -> None:
    """`report` is a method of the operation, which the response keeps alive while it counts."""
    if response.headers.get("content-type", "").startswith("text/event-stream"):
        hook(type(response), "iter_bytes", _iter_bytes, _watches.get, RELEASES)
        hook(type(response), "aiter_bytes", _aiter_bytes, _watches.get, RELEASES)
        _watches[response] = _Watch(report)


class _Watch:
    def __init__(self, report: Report) -> None:
        self._report = weakref.WeakMethod(report)
        self._unfinished_line = b""

    def look_at(self, response: Any, chunk: bytes) -> None:
        if (report := self._report()) is None:
            return
        *lines, self._unfinished_line = (self._unfinished_line + chunk).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and b'"error"' in line and (body := _error_in(line[5:])):
                report(response, body)


_watches: Table[_Watch] = Table()


def _iter_bytes(
    own: Method, response: Any, watch: _Watch, /, *args: Any, **kwargs: Any
) -> Iterator[bytes]:
    for chunk in own(*args, **kwargs):
        watch.look_at(response, chunk)
        yield chunk


async def _aiter_bytes(
    own: Method, response: Any, watch: _Watch, /, *args: Any, **kwargs: Any
) -> AsyncIterator[bytes]:
    async with aclosing(own(*args, **kwargs)) as chunks:
        async for chunk in chunks:
            watch.look_at(response, chunk)
            yield chunk


def _error_in(data: bytes) -> dict[str, Any] | None:
    with suppress(ValueError, AttributeError):  # it is not a JSON object
        event = json.loads(data)
        if event.get("type") == "response.failed":  # OpenAI's Responses API
            event = event.get("response")
        error = event.get("error") or (event if event.get("type") == "error" else None)
        return {"message": error} if error and not isinstance(error, dict) else error
    return None
