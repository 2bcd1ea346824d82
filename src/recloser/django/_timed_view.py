"""`call_timeout` on a route: running the view with a helper thread in its request thread's place.

Under ASGI, to cancel would not do. A request's blocking code all runs on one thread, so the 504
would wait behind a hung view for its turn in any other middleware.
"""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from asgiref.sync import SyncToAsync, _restore_context, async_to_sync, sync_to_async
from django.core.cache import caches
from django.http import HttpRequest, HttpResponseBase

from .._core.calling.helper_thread import run_blocking
from .._core.errors import CallTimeoutError
from .._core.gate import Gate
from .._core.permit import Permit
from .._core.transactions.loan import open_loans
from .._http.wsgi.environ import lend


def run(
    gate: Gate,
    permit: Permit,
    request: HttpRequest,
    get_response: Callable[[HttpRequest], HttpResponseBase],
) -> HttpResponseBase:
    context, way_to_the_loop = contextvars.copy_context(), dict(vars(SyncToAsync.threadlocal))

    def work() -> HttpResponseBase:
        # asgiref hides its `Local`s, such as the language, from a thread that it did not start.
        _restore_context(contextvars.copy_context())
        vars(SyncToAsync.threadlocal).update(way_to_the_loop)
        return get_response(request)

    _lend_body(request)
    try:
        response = run_blocking(gate, permit, work, lambda late: late.close(), context=context)
    except CallTimeoutError:
        _give_up_caches()
        raise
    _restore_context(context)
    return response


async def run_async(
    gate: Gate,
    permit: Permit,
    request: HttpRequest,
    get_response: Callable[[HttpRequest], Awaitable[HttpResponseBase]],
) -> HttpResponseBase:
    """Async code stays on the server's event loop, and is cancelled at the deadline."""
    task: asyncio.Task[Any] | None = None
    has_left = False

    async def on_the_loop(request: HttpRequest) -> HttpResponseBase:
        nonlocal task
        if has_left:
            raise asyncio.CancelledError
        task = asyncio.current_task()
        try:
            return await get_response(request)
        finally:
            task = None

    try:
        return await sync_to_async(partial(run, gate, permit, request))(async_to_sync(on_the_loop))
    finally:
        has_left = True
        if task is not None:
            task.cancel()


def is_abandoned() -> bool:
    """Whether this code is part of a call that has timed out, and that its caller has left."""
    return any(loan.revoked and loan.caller for loan in open_loans())


def _lend_body(request: HttpRequest) -> None:
    """Django has taken the body from the environ already."""
    if "wsgi.input" in request.META:
        lend(environ := {"wsgi.input": request._stream})
        request._stream = environ["wsgi.input"]


def _give_up_caches() -> None:
    """The abandoned view keeps them, and a client for memcached cannot serve two threads."""
    for alias in caches:
        with suppress(AttributeError):  # it has not been used
            del caches[alias]
