"""Finding the errors among the server-sent events of an httpx or httpx2 response."""

import json
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, suppress
from typing import Any

from .._intercept import Mixin, mix_in

Report = Callable[[Any, dict[str, Any]], object]  # takes the response and the error's body


def watch_for_errors(response: Any, report: Report) -> None:
    if response.headers.get("content-type", "").startswith("text/event-stream"):
        mix_in(_Watched, response, _recloser_report=report)


class _Watched(Mixin):
    _recloser_report: Report
    _unfinished_line = b""

    def iter_bytes(self, *args: Any, **kwargs: Any) -> Iterator[bytes]:
        for chunk in self._unguarded("iter_bytes", *args, **kwargs)():
            self._look_at(chunk)
            yield chunk

    async def aiter_bytes(self, *args: Any, **kwargs: Any) -> AsyncIterator[bytes]:
        async with aclosing(self._unguarded("aiter_bytes", *args, **kwargs)()) as chunks:
            async for chunk in chunks:
                self._look_at(chunk)
                yield chunk

    def _look_at(self, chunk: bytes) -> None:
        *lines, self._unfinished_line = (self._unfinished_line + chunk).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and b'"error"' in line and (body := _error_in(line[5:])):
                self._recloser_report(self, body)


def _error_in(data: bytes) -> dict[str, Any] | None:
    with suppress(ValueError, AttributeError):  # it is not a JSON object
        event = json.loads(data)
        if event.get("type") == "response.failed":  # OpenAI's Responses API
            event = event.get("response")
        error = event.get("error") or (event if event.get("type") == "error" else None)
        return {"message": error} if error and not isinstance(error, dict) else error
    return None
