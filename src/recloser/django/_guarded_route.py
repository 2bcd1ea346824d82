"""A guarded route: all that is below the middleware, to the end of the body, as one call."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Self

from django.http import HttpRequest, HttpResponseBase

from .._breaker import Call, Gate
from .._errors.errors import breaker_error
from .._errors.outcomes import SUCCESS
from .._http import route_outcomes
from .._http.wsgi.guarded_route import BodyJudge, GuardedBody
from . import _timed_view

_CALL, _ERROR = "_recloser_call", "_recloser_error"


def serve(
    gate: Gate, request: HttpRequest, get_response: Callable[[HttpRequest], HttpResponseBase]
) -> HttpResponseBase:
    call = gate.admit(route_outcomes.OPERATION)
    with _inside(call, request):
        if call.settings.call_timeout is None:
            response = get_response(request)
        else:
            response = _timed_view.run(gate, call, request, get_response)
        return _judged(call, request, response)


async def serve_async(
    gate: Gate,
    request: HttpRequest,
    get_response: Callable[[HttpRequest], Awaitable[HttpResponseBase]],
) -> HttpResponseBase:
    call = await gate.admit_async(route_outcomes.OPERATION)
    with _inside(call, request):
        if call.settings.call_timeout is None:
            response = await get_response(request)
        else:
            response = await _timed_view.run_async(gate, call, request, get_response)
        return _judged(call, request, response)


def note_error(request: HttpRequest, error: Exception) -> None:
    """Hear of an error that Django is about to make a response of."""
    if (call := vars(request).get(_CALL)) is not None:
        if breaker_error(error):
            # Settle now, so that a fallback's time does not count as the call's.
            call.raised(error)
        vars(request)[_ERROR] = error


@contextmanager
def _inside(call: Call, request: HttpRequest) -> Iterator[None]:
    try:
        vars(request)[_CALL] = call
        call.enter()
        yield
    except BaseException as error:
        call.raised(error)
        raise
    finally:
        call.leave()
        vars(request).pop(_CALL, None)
        vars(request).pop(_ERROR, None)


def _judged(call: Call, request: HttpRequest, response: HttpResponseBase) -> HttpResponseBase:
    route_outcomes.responded(call, response.status_code, vars(request).get(_ERROR))
    # Wrapping a file would stop the server from using sendfile.
    is_file = getattr(response, "file_to_stream", None) is not None
    if call.done or is_file or not response.streaming:
        call.settle(SUCCESS)
    else:
        kind = _GuardedAsyncBody if response.is_async else GuardedBody
        content_type = response.get("Content-Type", "")
        response.streaming_content = kind(response.streaming_content, call, content_type)
    return response


class _GuardedAsyncBody:
    """`GuardedBody`, for an async iterator."""

    _has_begun = False

    def __init__(self, chunks: AsyncIterator[bytes], call: Call, content_type: str) -> None:
        self._chunks, self._judge = chunks, BodyJudge(call, content_type)
        call.tie_to(self)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if not self._has_begun and (sender := asyncio.current_task()):
            self._has_begun = True
            sender.add_done_callback(self._close_after)
        with self._judge:
            return await anext(self._chunks)

    def close(self) -> None:
        self._judge.leave_unfinished()

    def _close_after(self, sender: asyncio.Task[object]) -> None:
        """Django closes no response whose client has left in the middle of a `send`."""
        # A task that gives a chunk was only fetching that one for the sender.
        if sender.cancelled() or sender.exception() or not isinstance(sender.result(), bytes):
            self.close()
