"""Guards an aiohttp `ClientSession`. It returns at the headers, so every body is followed."""

import asyncio
import re
import weakref
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import aiohttp
from aiohttp.helpers import TimerContext
from aiohttp.http import HttpProcessingError

from ..._calling.timeouts import Deadline
from ..._errors.outcomes import IGNORED, Outcome
from ..._runtime.hooks import Method, hook, require
from .._deadline import note_queued
from .._errors import Errors
from .._guarded import Guard, breaker_for, guard_copies, guard_of, hook_client
from .._parts import hook_part, hooked_parts
from .request import GuardedRequest

_OLDEST = (3, 10, 11)
_RELEASES = f"aiohttp {'.'.join(map(str, _OLDEST))} or later"
_PUBLIC_METHODS = ("request", "get", "options", "head", "post", "put", "patch", "delete")


def adapt(session: Any, _breaker: Guard, _library: object) -> Any:
    hook_library(aiohttp)
    hook_client(session, "_request", _send, _RELEASES, guard_of)
    guard_copies(session.__class__)
    return session


def hook_library(_library: object) -> None:
    if tuple(map(int, re.findall(r"\d+", aiohttp.__version__)[:3])) < _OLDEST:
        raise RuntimeError(f"guard needs {_RELEASES}, not {aiohttp.__version__}")
    require(aiohttp.ClientSession, "_build_url", _RELEASES)
    unused: Any = object()
    require(aiohttp.StreamReader(unused, 1, loop=unused), "_timer", _RELEASES)
    require(TimerContext(unused), "_cancelled", _RELEASES)
    hook(
        aiohttp.BaseConnector, "_wait_for_available_connection", _queue, hooked_parts.get, _RELEASES
    )
    hook(aiohttp.ClientSession, "_request", _send, guard_of, _RELEASES)
    for name in _PUBLIC_METHODS:
        hook(aiohttp.ClientSession, name, _begin_request, guard_of, _RELEASES)


def _begin_request(
    original: Method, _session: Any, _guard: Guard, /, *args: Any, **kwargs: Any
) -> Any:
    """Hook `_request` again, since VCR replaces it with a function that never calls our hook."""
    hook(aiohttp.ClientSession, "_request", _send, guard_of, _RELEASES, over_patch=True)
    return original(*args, **kwargs)


def _send(
    unguarded: Method,
    session: Any,
    guard: Guard,
    /,
    method: str,
    str_or_url: Any,
    **options: Any,
) -> Any:
    try:
        url = session._build_url(str_or_url)
    except (TypeError, ValueError):
        return unguarded(method, str_or_url, **options)  # aiohttp raises its own error for the URL.
    if (breaker := breaker_for(guard, url)) is None:
        return unguarded(method, str_or_url, **options)
    if session.connector is not None:  # A closed session has none.
        hook_part(session.connector, _RELEASES)
    work = partial(unguarded, method, str_or_url, **options)
    call = _Request(breaker, method, url.raw_path, work)
    call.prepare(session, options)
    return call.call_async()


async def _queue(wait: Method, _connector: Any, _: bool, /, *args: Any, **kwargs: Any) -> None:
    note_queued(True)
    await wait(*args, **kwargs)
    note_queued(False)


class _Request(GuardedRequest):
    errors = Errors(
        refusal=aiohttp.ClientConnectionError,
        timeout=aiohttp.ServerTimeoutError,
        faults=(aiohttp.ClientError, HttpProcessingError),
    )
    status_error = aiohttp.ClientResponseError

    _failed_response: Any = None
    _reading = False

    def prepare(self, session: Any, options: dict[str, Any]) -> None:
        asked = options.get("raise_for_status")
        self._check = session.raise_for_status if asked is None else asked
        self.repeatable &= _in_memory(options.get("data")) and not options.get("upload_tracker")

    async def run_async(self) -> Any:
        self._failed_response = None
        return await (self.send(raise_for_status=self._run_check) if self._check else self.send())

    async def _run_check(self, response: aiohttp.ClientResponse) -> None:
        """Apply `raise_for_status` and keep the response, which aiohttp's error does not carry."""
        try:
            await self._check(response) if callable(self._check) else response.raise_for_status()
        except Exception:
            self._failed_response = response
            raise

    def status_of(self, response: Any) -> int:
        return int(response.status)

    def response_in(self, error: BaseException) -> Any:
        return self._failed_response

    def judge_error(self, error: BaseException) -> Outcome:
        cause = error.__cause__
        # aiohttp wraps an error from the caller's request body in a plain `ClientConnectionError`.
        own_body = type(error) is aiohttp.ClientConnectionError and not isinstance(cause, OSError)
        if self.deadline.queued or (own_body and cause is not None):
            return IGNORED
        return super().judge_error(error)

    def follow(self, response: Any) -> Any:
        connection = getattr(response, "connection", None)  # A test's stand-in has none.
        if connection is None or response.content.is_eof() or response.status == 101:
            self.finish()
            return response
        content = response.content
        self._left_at_headers = self.deadline.left()
        proxy = object.__new__(_proxy_class(type(response)))  # type: ignore[arg-type,var-annotated]
        proxy.__dict__, proxy._guarded = vars(response), (response, self)
        if not self.attempt.done:
            content.on_eof(self.finish)
            connection.add_callback(partial(self._on_release, content, self.settle_closed))
            dropped = partial(self.attempt.settle, IGNORED)
            weakref.finalize(proxy, self._on_release, content, dropped).atexit = False
            asyncio.get_running_loop().call_soon(self._stop_clock)
        return proxy

    def _stop_clock(self) -> None:
        if not self._reading and not self.attempt.done:  # The caller is streaming the body.
            self.attempt.answered()

    def _on_release(self, content: Any, otherwise: Callable[[], None]) -> None:
        if self._reading or self.attempt.done:
            return
        error = content.exception()
        if getattr(content._timer, "_cancelled", False):  # The session's total timeout has expired.
            self.settle_error(TimeoutError())
        elif error is not None and type(error) is not aiohttp.ClientConnectionError:
            self.settle_error(error)  # The plain class, skipped here, only marks a release.
        else:
            otherwise()

    async def read(self, response: Any) -> Any:
        """Read the whole body, in the time that was left at the headers."""
        left = None if response.content.is_eof() else self._left_at_headers
        self._reading = True
        try:
            with Deadline(self.gate, self.attempt, left, error=self.deadline.error):
                return await response.read()
        except BaseException as error:
            self.settle_error(error)
            raise
        finally:
            self._reading = False


@cache
def _proxy_class(kind: type) -> type:
    """Return the class of a proxy that shares the attributes of a response that is still arriving.

    aiohttp keeps such a response alive, so only a proxy can show when the caller has dropped it.
    """

    async def read(proxy: Any) -> Any:
        response, call = proxy._guarded
        return await call.read(response)

    members = {"__slots__": ("_guarded",), "read": read, "__del__": lambda proxy: None}
    return type(kind.__name__, (kind,), members)


def _in_memory(data: object) -> bool:
    if isinstance(data, Mapping):
        data = list(data.values())
    if isinstance(data, list | tuple):
        return all(map(_in_memory, data))
    return isinstance(data, bytes | bytearray | memoryview | str | int | float | None)
