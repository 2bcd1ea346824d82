"""Finds the errors among the events of an httpx or httpx2 response."""

import json
import re
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, suppress
from typing import Any

from ..._runtime.hooks import Method, Table, hook
from .httpcore import RELEASES

Report = Callable[[Any, dict[str, Any]], object]  # It takes the response and the error's body.

# This header marks a binary Bedrock event as an error. The two wildcards are its value's length.
_AWS_ERROR = re.compile(rb":exception-type\x07..(\w+Exception)", re.DOTALL)
_LONGEST_AWS_ERROR = 100


def watch_for_errors(response: Any, report: Report) -> None:
    """Report each error event. `report` is a bound method of the call, and is held weakly."""
    kind = response.headers.get("content-type", "").partition(";")[0].strip()
    if kind in _WATCH_FOR:
        hook(type(response), "iter_bytes", _iter_bytes, _watches.get, RELEASES)
        hook(type(response), "aiter_bytes", _aiter_bytes, _watches.get, RELEASES)
        _watches[response] = _WATCH_FOR[kind](report)


class _Watch:
    """Looks for errors in server-sent events."""

    def __init__(self, report: Report) -> None:
        self._report = weakref.WeakMethod(report)
        self._unfinished = b""

    def look_at(self, response: Any, chunk: bytes) -> None:
        if (report := self._report()) is not None:
            for body in self._errors_in(self._unfinished + chunk):
                report(response, body)

    def _errors_in(self, data: bytes) -> Iterator[dict[str, Any]]:
        *lines, self._unfinished = data.split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and b'"error"' in line and (body := _error_in(line[5:])):
                yield body


class _BedrockWatch(_Watch):
    def _errors_in(self, data: bytes) -> Iterator[dict[str, Any]]:
        self._unfinished = data[-_LONGEST_AWS_ERROR:]
        if found := _AWS_ERROR.search(data):
            name = found[1].decode()
            blames_request = name == "validationException"
            yield {"type": "invalid_request_error" if blames_request else name, "message": name}


_WATCH_FOR = {"text/event-stream": _Watch, "application/vnd.amazon.eventstream": _BedrockWatch}
_watches: Table[_Watch] = Table()


def _iter_bytes(
    original: Method, response: Any, watch: _Watch, /, *args: Any, **kwargs: Any
) -> Iterator[bytes]:
    for chunk in original(*args, **kwargs):
        watch.look_at(response, chunk)
        yield chunk


async def _aiter_bytes(
    original: Method, response: Any, watch: _Watch, /, *args: Any, **kwargs: Any
) -> AsyncIterator[bytes]:
    async with aclosing(original(*args, **kwargs)) as chunks:
        async for chunk in chunks:
            watch.look_at(response, chunk)
            yield chunk


def _error_in(data: bytes) -> dict[str, Any] | None:
    with suppress(ValueError, AttributeError):  # The data may not be a JSON object.
        event = json.loads(data)
        if event.get("type") == "response.failed":  # OpenAI's Responses API nests its error.
            event = event.get("response")
        error = event.get("error") or (event if event.get("type") == "error" else None)
        return {"message": error} if error and not isinstance(error, dict) else error
    return None
