"""`call_timeout` on a route: running the view with a helper thread in its request thread's place.

Under ASGI, cancelling is not enough. All of a request's blocking code runs on one thread, so the
504 would wait behind the hung view to get through any blocking middleware.
"""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from contextlib import suppress

from asgiref.sync import (
    SyncToAsync,
    _restore_context,
    async_to_sync,
    iscoroutinefunction,
    sync_to_async,
)
from django.http import HttpRequest, HttpResponseBase

from .._breaker import Call, Gate
from .._calling.helper_thread import run_blocking
from .._errors.errors import CallTimeoutError
from .._http.wsgi.environ import lend
from .._runtime import stacks


def run(
    gate: Gate,
    call: Call,
    request: HttpRequest,
    get_response: Callable[[HttpRequest], HttpResponseBase],
) -> HttpResponseBase:
    """Async code below stays on the server's event loop, and is cancelled at the deadline."""
    context = contextvars.copy_context()
    asgiref_state = dict(vars(SyncToAsync.threadlocal))
    tasks = asgiref_state.setdefault("task_context", [])

    def work() -> HttpResponseBase:
        vars(SyncToAsync.threadlocal).update(asgiref_state)
        return get_response(request)

    _lend_body(request)
    try:
        response = run_blocking(gate, call, work, lambda late: late.close(), context=context)
    except CallTimeoutError as error:
        if _has_async_view(request):  # The helper thread is only waiting for the view's task.
            for task in tasks[:1]:
                stacks.extend(error, stacks.of_coroutine(task.get_coro()))
        _cancel(tasks)
        raise
    _restore_context(context)
    return response


async def run_async(
    gate: Gate,
    call: Call,
    request: HttpRequest,
    get_response: Callable[[HttpRequest], Awaitable[HttpResponseBase]],
) -> HttpResponseBase:
    return await sync_to_async(run)(gate, call, request, async_to_sync(get_response))


def _has_async_view(request: HttpRequest) -> bool:
    return request.resolver_match is not None and iscoroutinefunction(request.resolver_match.func)


def _lend_body(request: HttpRequest) -> None:
    """Lend the body to the helper thread. Django has already taken it out of the environ."""
    if "wsgi.input" in request.META:
        lend(environ := {"wsgi.input": request._stream})
        request._stream = environ["wsgi.input"]


def _cancel(tasks: list[asyncio.Task[object]]) -> None:
    for task in tasks.copy():
        with suppress(RuntimeError):  # The task has ended meanwhile, and its loop is closed.
            task.get_loop().call_soon_threadsafe(task.cancel)
