"""Keeps one attempt's `call_timeout` where a client's pools and sockets can find it."""

import math
import weakref
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import partial
from operator import methodcaller
from typing import Any, TypeVar, cast

from .._breaker import Call, Gate
from .._calling.helper_thread import may_risk_a_thread, run_blocking
from .._databases.connecting import ConnectingThread
from .._errors.errors import BreakerError, CallTimeoutError
from .._errors.outcomes import IGNORED
from .._runtime import real_time
from .._runtime.hooks import Method
from ._errors import blend

T = TypeVar("T")

_SLACK = 0.001 + real_time.TICK  # This keeps a wait from ending just before the deadline.
# A timeout may be blamed on the client's own pool if the call waited there for this share of it.
_QUEUED_SHARE = 0.1

_close = methodcaller("close")
_last_answers: "weakref.WeakKeyDictionary[Gate, float]" = weakref.WeakKeyDictionary()


class CallDeadline:
    """The deadline of one attempt, in real time.

    Args:
        timeout_class: The client's own class for a timeout, which ours is made a subclass of.
        request: The client's own request, for that error to carry.

    Attributes:
        seconds: The time for the whole attempt, or for each wait once it streams.
        refusal: The error for the caller, if the attempt could get no thread to connect on.
    """

    refusal: BreakerError | None = None
    _queued_since: float | None = None
    _late_by: float | None = None
    _queued_for = 0.0
    _for_each_wait = False

    def __init__(
        self,
        gate: Gate,
        attempt: Call,
        seconds: float | None,
        timeout_class: type[Exception],
        request: object,
    ) -> None:
        self.gate, self.attempt, self.seconds = gate, attempt, seconds
        self._timeout_class, self._request = timeout_class, request
        self._began = real_time.now()

    # The time that is left

    def left(self) -> float | None:
        if self.seconds is None:
            return None
        return 0.0 if self.refusal else max(0.0, self._began + self.seconds - real_time.now())

    def shorten(self, own_timeout: float | None) -> float | None:
        """Return the timeout for one wait: the client's own, or the time left if that is less."""
        if self._for_each_wait:
            self._began = real_time.now()
        if (left := self.left()) is None:
            return own_timeout
        if not left:
            raise TimeoutError("call_timeout has run out")
        return left + _SLACK if own_timeout is None else min(own_timeout, left + _SLACK)

    def restart_for_each_wait(self) -> None:
        self._for_each_wait, self._queued_for = True, 0.0

    def restart(self, seconds: float | None) -> None:
        """Start a new deadline, `seconds` from now, that all the following waits share."""
        self.seconds, self._began, self._for_each_wait = seconds, real_time.now(), False

    def continue_from(self, earlier: "CallDeadline", spent: float) -> None:
        """Continue a call whose first part has already taken `spent` seconds."""
        self._began -= spent
        self._queued_for = earlier._queued_for

    @property
    def age(self) -> float:
        return real_time.now() - self._began

    def __enter__(self) -> None:
        """Apply the deadline to the sockets and pools that are used in the block."""
        self._outer = current.get()
        current.set(self)

    def __exit__(self, _kind: object, _error: object, _traceback: object) -> None:
        if current.get() is self:  # If not, a coroutine is being collected in another's context.
            current.set(self._outer)

    # Whose fault a timeout is

    @property
    def queued(self) -> bool:
        """Whether the call is waiting for a connection from the client's own pool."""
        return self._queued_since is not None

    def note_queued(self, queued: bool) -> None:
        if self._queued_since is not None:
            self._queued_for += real_time.now() - self._queued_since
        self._queued_since = real_time.now() if queued else None
        self.attempt.excuse(math.inf if queued else self._queued_for)

    def note_timer_lateness(self, late_by: float) -> None:
        """Record how many seconds after the deadline the adapter's timer went off."""
        self._late_by = late_by

    def timed_out(self) -> CallTimeoutError:
        """Count the timeout and return its error. Call this as soon as the wait has ended."""
        late_by = self.age - (self.seconds or 0) if self._late_by is None else self._late_by
        return self.attempt.timed_out(self.error, late_by)

    def note_answer(self) -> None:
        _last_answers[self.gate] = real_time.now()

    @property
    def error(self) -> type[CallTimeoutError]:
        """A factory that the breaker calls as the timeout's class, just before it counts one."""
        return cast("type[CallTimeoutError]", self._expire)

    def _expire(self, *args: Any, **kwargs: Any) -> CallTimeoutError:
        # Time lost in the client's own pool is not the server's fault. But calls also queue when
        # the server is frozen, so one that got a connection is excused only if others got answers.
        queued_long = self._queued_for > _QUEUED_SHARE * (self.attempt.settings.call_timeout or 0)
        if self.queued or (queued_long and _last_answers.get(self.gate, 0) > self._began):
            self.attempt.settle(IGNORED)
        return blend(CallTimeoutError(*args, **kwargs), self._timeout_class, self._request)

    # Work that no socket's timeout can interrupt

    def run_on_helper(self, work: Callable[[], T], discard: Callable[[T], object]) -> T:
        """Run the whole attempt on a helper thread, which is abandoned at the deadline."""
        context = copy_context()
        context.run(_helper_deadline.set, self)
        return run_blocking(
            self.gate, self.attempt, work, discard=discard, context=context, error=self.error
        )

    def connect(self, opening: Callable[[], T], discard: Callable[[T], object] = _close) -> T:
        """Open a connection on a helper thread, which is abandoned at the deadline.

        `discard` is called with a connection that opens too late.
        """
        if (left := self.shorten(None)) is None or _helper_deadline.get() is self:
            return opening()
        context = copy_context()
        context.run(_helper_deadline.set, self)
        thread = ConnectingThread(
            context,
            opening,
            discard,
            on_abandon=partial(self.gate.abandon, self.attempt),
            on_late_end=partial(self.gate.reclaim, self.attempt),
        )
        self._start(thread)
        if not thread.wait(left):
            raise TimeoutError("call_timeout ran out while connecting")
        return thread.outcome()

    def _start(self, thread: ConnectingThread[Any]) -> None:
        if may_risk_a_thread(self.gate):
            with suppress(RuntimeError):
                return thread.start()
        self.refusal = self.gate.revoke(self.attempt)
        raise TimeoutError("there is no thread to connect on")


current: ContextVar[CallDeadline | None] = ContextVar("recloser_deadline", default=None)
# On a helper thread this is the deadline that it works for, so connecting needs no second thread.
_helper_deadline: ContextVar[CallDeadline | None] = ContextVar("recloser_helping", default=None)


# The hooks inside a client use these functions. Outside a guarded call they change nothing.


def shorten(own_timeout: float | None) -> float | None:
    return own_timeout if (deadline := current.get()) is None else deadline.shorten(own_timeout)


def shorten_sleep(
    seconds_of: Method, _owner: object, _found: object, /, *args: Any, **kwargs: Any
) -> float | None:
    """Wrap a method that gives a client's sleep between its own retries, as part of the call."""
    seconds = seconds_of(*args, **kwargs)
    return None if seconds is None else shorten(seconds)


def note_queued(queued: bool) -> None:
    if (deadline := current.get()) is not None:
        deadline.note_queued(queued)


def connect(opening: Callable[[], Any]) -> Any:
    """Open a connection within the deadline. That needs a thread, since DNS takes no timeout."""
    return opening() if (deadline := current.get()) is None else deadline.connect(opening)


def wait_in_pool(get: Callable[..., T], block: bool = True, timeout: float | None = None) -> T:
    """Call the `get` of the queue that holds a pool's connections, within the deadline."""
    if not block:
        return get(block, timeout)
    note_queued(True)
    found = get(block, shorten(timeout))
    note_queued(False)
    return found


def wait_on(sock: Any, deadline: CallDeadline | None, wait: Callable[..., T], *args: Any) -> T:
    """Run a send or a receive with the socket's timeout shortened to the time that is left."""
    if deadline is None or deadline.seconds is None:
        return wait(*args)
    own_timeout = sock.gettimeout()
    sock.settimeout(deadline.shorten(own_timeout))
    try:
        return wait(*args)
    finally:
        with suppress(OSError):  # It may have been closed.
            sock.settimeout(own_timeout)
