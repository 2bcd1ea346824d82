"""A guarded route: the app's whole response as one call through a breaker."""

import inspect
import math
import sys
import threading
import weakref
from collections.abc import Awaitable
from contextlib import nullcontext
from types import TracebackType
from typing import Any

from ..._breaker import Call, Gate
from ..._calling.decorators import kind_of
from ..._calling.timeouts import Deadline
from ..._calling.watchdog import Watchdog
from ..._databases.lending import follow_libraries
from ..._databases.lending.loan import Loan
from ..._errors.errors import CallTimeoutError
from ..._errors.outcomes import FAILURE, IGNORED, SUCCESS
from ..._runtime import real_time, stacks
from .. import route_outcomes
from ..options import AdapterOptions
from .refusals import refuse
from .response_tracker import PRELUDES, App, ResponseTracker

# A cancelled app has this many seconds to end before the client is answered without it.
GRACE = 0.05

_STARTS = frozenset({"http.response.start", "websocket.http.response.start"})
_BODIES = frozenset({"http.response.body", "http.response.pathsend", "http.response.zerocopysend"})

# These gates have had a request go to one of Starlette's `def` endpoints.
_gates_of_def_endpoints: "weakref.WeakSet[Gate]" = weakref.WeakSet()


class GuardedRoute:
    """Settles a call by what goes to the client. The call ends with the response's body."""

    _timeout: CallTimeoutError | None = None
    _loan: Loan | None = None
    _running: Awaitable[None] | None = None
    _stuck_at: TracebackType | None = None
    _ends_at_first_chunk = _abandoned = False

    def __init__(self, gate: Gate, call: Call, tracker: ResponseTracker) -> None:
        self._call, self._tracker, self._deliver = call, tracker, tracker.deliver
        self._gate, seconds = gate, call.settings.call_timeout
        self._due = math.inf if seconds is None else real_time.now() + seconds
        self._deadline = Deadline(gate, call, seconds, on_expiry=lambda _late_by: self._expire())

    @classmethod
    async def admit(cls, gate: Gate, tracker: ResponseTracker) -> "GuardedRoute":
        with tracker.expecting_thread() if gate in _gates_of_def_endpoints else nullcontext():
            call = await gate.admit_async(route_outcomes.OPERATION)
        return cls(gate, call, tracker)

    async def run(self, app: App, scope: Any, options: AdapterOptions) -> None:
        call = self._call
        if (seconds := call.settings.call_timeout) is None:
            return await self._serve(app, scope)
        watchdog = Watchdog(seconds + GRACE, lambda: self._abandon(scope, options))
        follow_libraries()
        self._loan = Loan()
        self._loan.event_loop_thread = threading.get_ident()
        try:
            await self._serve(app, scope)
        except Exception:
            if not self._abandoned:
                raise
        finally:
            watchdog.call_off()
            if self._abandoned:
                self._gate.reclaim(call)
        await watchdog.wait()

    def _expire(self) -> None:
        """Note where the app is, and stop any database work that no cancellation reaches."""
        self._stuck_at = self._stuck_at or stacks.as_traceback(stacks.of_coroutine(self._running))
        if self._loan and not self._loan.revoked:
            self._loan.revoke()

    async def _abandon(self, scope: Any, options: AdapterOptions) -> None:
        """Answer for an app that cannot be cancelled, as while a sync endpoint's thread runs."""
        call, tracker = self._call, self._tracker
        if call.done or tracker.answered:
            return
        self._gate.abandon(call)
        self._expire()
        self._timeout = call.timed_out(late_by=self._deadline.late_by)
        self._locate(self._timeout, scope)
        tracker.drop_held()
        self._abandoned = tracker.committed = True
        await refuse(options, self._timeout, self._timeout, scope, tracker)

    async def _serve(self, app: App, scope: Any) -> None:
        call, tracker = self._call, self._tracker
        tracker.deliver = self._judge
        try:
            with self._loan or nullcontext(), self._deadline:
                call.enter()
                self._running = app(scope, tracker.receive, self._send_in_time)
                await self._running
            await tracker.release()
        except BaseException as error:
            if not tracker.client_left:
                call.raised(error)
            if call.has_timed_out and not self._abandoned:
                self._locate(self._timeout or error, scope)
            if self._timeout and isinstance(error, Exception):
                # Raise the timeout, whatever error the app has turned it into.
                raise self._timeout from None
            raise
        else:
            if not (tracker.answered or tracker.client_left):
                call.settle(FAILURE)  # The server answers 500 for an app that sends nothing.
        finally:
            tracker.deliver = self._deliver
            call.settle(IGNORED)
            endpoint = scope.get("endpoint")
            if inspect.isfunction(endpoint) and not kind_of(endpoint):
                _gates_of_def_endpoints.add(self._gate)

    def _locate(self, timeout: BaseException, scope: Any) -> None:
        """Have the timeout show the endpoint, which is on another thread or task, or has ended."""
        if not isinstance(timeout, CallTimeoutError):
            return
        timeout.__traceback__, self._stuck_at = self._stuck_at or timeout.__traceback__, None
        if code := getattr(inspect.unwrap(scope.get("endpoint")), "__code__", None):
            place = f"{code.co_filename}:{code.co_firstlineno}"
            timeout.add_note(f"The endpoint is {code.co_qualname}, at {place}")

    async def _send_in_time(self, message: Any) -> None:
        # Code that blocks, or is shielded, outlives its cancellation and answers all the same.
        if real_time.now() >= self._due and not self._tracker.answered:
            self._timeout = self._call.timed_out(late_by=self._deadline.late_by)
        if self._timeout is not None:
            raise self._timeout
        await self._tracker.send(message)

    async def _judge(self, message: Any) -> None:
        call, kind = self._call, message["type"]
        if kind not in PRELUDES:
            self._deadline.lift()
        if call.done or kind in PRELUDES:
            return await self._deliver(message)
        if self._tracker.client_left:
            call.settle(IGNORED)
        elif kind in _STARTS:
            route_outcomes.responded(call, message["status"], sys.exception())
            if call.is_probe:
                self._ends_at_first_chunk = route_outcomes.is_endless(_content_type(message))
        is_last = kind in _BODIES and (self._ends_at_first_chunk or not message.get("more_body"))
        if is_last or kind.startswith("websocket."):
            # Settle before sending, so that the client's next request finds it counted.
            call.settle(SUCCESS)
        try:
            await self._deliver(message)
        except OSError:
            call.settle(IGNORED)
            raise


def _content_type(start: Any) -> str:
    # The headers may be an iterator, which reading would use up.
    start["headers"] = headers = list(start.get("headers", ()))
    return next((v.decode("latin-1") for name, v in headers if name.lower() == b"content-type"), "")
