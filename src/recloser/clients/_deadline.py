"""One attempt's `call_timeout`, where the sockets under a blocking client can find it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import Any, cast

from .._core.calling.helper_thread import run_blocking
from .._core.errors import CallTimeoutError
from .._core.gate import Gate
from .._core.outcomes import IGNORED
from .._core.permit import Permit

_SLACK = 0.001  # so that a socket that waits out the deadline cannot wake just before it


class RequestDeadline:
    """The deadline of one attempt, in real time.

    Attributes:
        queued: Whether the request is waiting for a connection from the client's own pool.
    """

    def __init__(
        self, gate: Gate, permit: Permit, dress: Callable[[CallTimeoutError], CallTimeoutError]
    ):
        self._gate, self._permit, self._dress = gate, permit, dress
        seconds = permit.settings.call_timeout
        self._due = None if seconds is None else time.monotonic() + seconds
        self.queued = False

    @property
    def error(self) -> type[CallTimeoutError]:
        """Stands in for the timeout's class, and so runs just before the core counts one."""
        return cast("type[CallTimeoutError]", self._expire)

    def _expire(self, *args: Any, **kwargs: Any) -> CallTimeoutError:
        if self.queued:
            self._permit.settle(IGNORED)  # the dependency was not asked
        return self._dress(CallTimeoutError(*args, **kwargs))

    def left(self) -> float | None:
        return None if self._due is None else max(0.0, self._due - time.monotonic())

    @contextmanager
    def in_force(self) -> Iterator[None]:
        outer = _current.get()
        _current.set(self if self._due is not None else None)
        self._permit.enter()
        try:
            yield
        finally:
            self._permit.leave()
            _current.set(outer)

    def on_helper(self, work: Callable[[], Any], discard: Callable[[Any], object]) -> Any:
        """Do what no socket timeout can interrupt, on a thread that can be left behind."""
        if _helping.get() is self:
            return work()
        context = copy_context()
        context.run(_helping.set, self)
        return run_blocking(
            self._gate, self._permit, work, discard=discard, context=context, error=self.error
        )


_current: ContextVar[RequestDeadline | None] = ContextVar("recloser_limit", default=None)
_helping: ContextVar[RequestDeadline | None] = ContextVar("recloser_helping", default=None)


def shorten(own: float | None) -> float | None:
    """The timeout for one wait: the client's own, or the time left if that is less."""
    if (deadline := _current.get()) is None or (left := deadline.left()) is None:
        return own
    if not left:
        raise TimeoutError("call_timeout has run out")
    return left + _SLACK if own is None else min(own, left + _SLACK)


def note_queued(queued: bool) -> None:
    if (deadline := _current.get()) is not None:
        deadline.queued = queued


def connect(open_socket: Callable[[], Any]) -> Any:
    """Open a connection in time. It begins with a name look-up, which takes no timeout."""
    if (deadline := _current.get()) is None:
        return open_socket()
    return deadline.on_helper(open_socket, lambda late: late.close())
