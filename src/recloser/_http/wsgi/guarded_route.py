"""A guarded route: the app's whole response as one call through a breaker."""

import contextvars
import io
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from ..._breaker import Call, Gate, innermost
from ..._calling.helper_thread import run_blocking
from ..._errors.outcomes import IGNORED, SUCCESS
from .. import route_outcomes
from .environ import lend, on_servers_thread
from .response_tracker import Headers, ResponseTracker, close

T = TypeVar("T")


class GuardedRoute(ResponseTracker):
    """A request that a gate must admit. The call ends with the response's body."""

    _given_up = False

    def __init__(self, environ: WSGIEnvironment, start_response: StartResponse, gate: Gate) -> None:
        super().__init__(environ, start_response)
        self._gate = gate

    def run(self, app: WSGIApplication) -> Iterable[bytes]:
        call = self._call = self._gate.admit(route_outcomes.OPERATION)
        context = None
        if call.settings.call_timeout is not None:
            lend(self._environ)
            # A generator must resume in the context where it began.
            context = contextvars.copy_context()
        try:
            work, discard = partial(self._begin, app), partial(_run, context, close)
            body: Iterable[bytes] = run_blocking(
                self._gate, call, work, discard=discard, context=context
            )
            status, headers = self._commit(body)
        except BaseException as error:
            self._given_up = True
            call.raised(error)
            raise
        route_outcomes.responded(call, int(status[:3]))
        if isinstance(body, list | tuple) or self._is_file(body):
            call.settle(SUCCESS)
            return body
        content_type = next((v for name, v in headers if name.lower() == "content-type"), "")
        return GuardedBody(body, call, content_type, context)

    def _is_file(self, body: object) -> bool:
        """Whether the body is a file. Wrapping one would stop the server from using sendfile."""
        wrapper = self._environ.get("wsgi.file_wrapper")
        is_wrapper = isinstance(wrapper, type) and isinstance(body, wrapper)
        return is_wrapper or hasattr(body, "filelike") or isinstance(body, io.IOBase)

    def _capture(
        self, status: str, headers: Headers, exc_info: Any = None
    ) -> Callable[[bytes], object]:
        return self._write_now if self._given_up else super()._capture(status, headers, exc_info)

    def _write_now(self, data: bytes) -> None:
        on_servers_thread(self._write_chunk, data)

    def _write_chunk(self, data: bytes) -> None:
        if self._given_up:
            raise ConnectionAbortedError("the request has timed out")
        self._commit(())
        try:
            self._write(data)
        except OSError:
            self._call.settle(IGNORED)  # The client has left.
            raise


class BodyJudge:
    """Settles a route's call from its streamed body. Fetch each chunk inside its `with` block."""

    def __init__(self, call: Call, content_type: str) -> None:
        self._call = call
        is_probe = call.is_probe
        self._ends_at_first_chunk = is_probe and route_outcomes.is_endless(content_type)

    def __enter__(self) -> None:
        self._token = innermost.set(self._call)

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        try:
            if isinstance(error, StopIteration | StopAsyncIteration):
                self._call.settle(SUCCESS)
            elif error is not None:
                self._call.raised(error)
            elif self._ends_at_first_chunk:
                self._call.settle(SUCCESS)
        finally:
            innermost.reset(self._token)

    def leave_unfinished(self) -> None:
        self._call.settle(IGNORED)


class GuardedBody:
    """A streamed body that settles its route's call. One that is left unfinished is ignored."""

    def __init__(
        self,
        body: Iterable[Any],
        call: Call,
        content_type: str,
        context: contextvars.Context | None = None,
    ) -> None:
        self._body, self._judge, self._context = body, BodyJudge(call, content_type), context
        self._chunks: Iterator[bytes] | None = None

    def __iter__(self) -> Iterator[bytes]:
        return self

    def __next__(self) -> bytes:
        return _run(self._context, self._pull)

    def _pull(self) -> bytes:
        with self._judge:
            if self._chunks is None:
                self._chunks = iter(self._body)
            return next(self._chunks)

    def close(self) -> None:
        self._judge.leave_unfinished()
        _run(self._context, close, self._body)

    def __del__(self) -> None:
        self._judge.leave_unfinished()


def _run(context: contextvars.Context | None, work: Callable[..., T], *arguments: object) -> T:
    return work(*arguments) if context is None else context.run(work, *arguments)
