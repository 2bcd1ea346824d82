"""The base class that turns one request, command or query into a call through a breaker."""

import math
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from .._breaker import Call, Gate
from .._calling.retry import repeat, repeat_async
from .._calling.timeouts import Deadline
from .._errors.errors import REJECTIONS, AbandonedError, BulkheadFullError, CallTimeoutError
from .._errors.known_errors import NOT_ASKED, meaning_of
from .._errors.outcomes import IGNORED, SUCCESS, Outcome, judge_error, judge_result
from .._runtime.timed_work import abandoned_work, innermost_work, note_change
from ._deadline import CallDeadline
from ._errors import Errors, blend


class ClientCall:
    """Admits `send`, runs it under a deadline, and judges how it ends.

    A blocking `send` stays on its caller's thread, so the client's adapter must make each wait
    obey the deadline. An async `send` is cancelled at the deadline.

    Attributes:
        name: The operation, which is the breaker's name for this kind of call, such as "GET".
        repeatable: Whether sending it twice is known to be harmless, so that it may be retried.
        changes_things: Whether it may make a change that lasts. If so, a timed call around it is
            allowed to finish.
        refusable: False if it continues something that has begun, such as a transaction.
        interruptible: False if the caller must learn how it ends. No deadline then stops it.
        cancellable: False if its adapter has a better way to end it than cancelling its task.
        blocks_for: The seconds for which it may block on purpose. They are added to its timeout.
        request: The client's own request, which our errors carry just as the client's errors do.
        connected: The attempt that got the connection, if this call is the first to use it.
        attempt: The breaker's record of the latest attempt. Each retry has a new one.
        deadline: That attempt's deadline.
    """

    errors: Errors
    repeatable = False
    changes_things = refusable = interruptible = cancellable = True
    blocks_for = 0.0
    request: Any = None
    connected: Call | None = None
    attempt: Call
    deadline: CallDeadline
    _result: Any = None  # This holds the latest attempt's result until the caller has it.

    def __init__(self, gate: Gate, name: str, send: Callable[..., Any]) -> None:
        self.gate, self.name, self.send = gate, name, send

    # Methods that an adapter may override

    def run(self) -> Any:
        return self.send()

    async def run_async(self) -> Any:
        return await self.send()

    def conclude(self, result: Any) -> Any:
        """Return the caller's result. Settle the call now, or else when its stream ends."""
        self.settle(judge_result(self.attempt.settings, result), result)
        return result

    def discard(self, result: Any) -> None:
        """Free a result that the caller will not get."""

    async def discard_async(self, result: Any) -> None:
        self.discard(result)

    def is_fault(self, error: BaseException) -> bool:
        return isinstance(error, (*self.errors.faults, ConnectionError, TimeoutError))

    def judge_error(self, error: BaseException) -> Outcome:
        if (outcome := self._outcome_if_asked(error)) is IGNORED:
            return IGNORED
        # An error from the caller's own hook or argument counts only if `fail_on` asks for it.
        return (
            outcome if self.is_fault(error) or "fail_on" in self.attempt.settings.given else IGNORED
        )

    def _outcome_if_asked(self, error: BaseException) -> Outcome:
        not_asked = meaning_of(error) is NOT_ASKED
        return IGNORED if not_asked else judge_error(self.attempt.settings, error)

    # Settling the call

    def settle(self, outcome: Outcome, cause: object = None) -> None:
        if outcome is SUCCESS and self.attempt.settings.call_timeout and not self.attempt.done:
            self.deadline.note_answer()
        self.attempt.settle(outcome, cause, failed_in_client=True)

    def finish(self) -> None:
        """Count a success, as when a stream has ended or the caller has read all that it wants."""
        self.settle(SUCCESS)

    def settle_error(self, error: BaseException) -> None:
        if isinstance(error, GeneratorExit):
            self.finish()
        elif not self.attempt.done:
            self.settle(self.judge_error(error), error)

    def settle_closed(self) -> None:
        """Count a closed stream as a success, unless a cancellation or a timeout closed it."""
        cause = sys.exception()
        cancelled = not isinstance(cause, Exception | GeneratorExit | None)
        self.settle(IGNORED if cancelled or isinstance(cause, TimeoutError) else SUCCESS)

    def settle_and_raise(self, error: BaseException) -> NoReturn:
        """Count an error and raise it. If the deadline caused it, raise our own error instead."""
        attempt, deadline = self.attempt, self.deadline
        refusal = (
            error if attempt.done and isinstance(error, BulkheadFullError) else deadline.refusal
        )
        if isinstance(error, Exception) and refusal:  # No helper thread was available.
            raise blend(refusal, self.errors.refusal, self.request) from None
        is_counted_timeout = attempt.done and isinstance(error, CallTimeoutError)
        if deadline.left() == 0 and isinstance(error, Exception) and not is_counted_timeout:
            raise deadline.timed_out() from error
        self.settle_error(error)
        try:
            raise error
        finally:
            del error, refusal  # The traceback refers to this frame, which would make a cycle.

    @classmethod
    def uncounted_timeout(cls, gate: Gate) -> BaseException:
        """Return the error for a use of a connection that an earlier timeout has cut."""
        error = CallTimeoutError(gate.name, gate.settings.call_timeout, key=gate.key)
        return blend(error, cls.errors.timeout)

    def count_unadmitted(self, error: BaseException) -> None:
        """Count the error of something that was never admitted, such as a wait for a message."""
        self._begin(self.gate.admit(self.name, by_route=False, refusable=False))
        self.settle_error(error)

    # Streaming

    def judge_stream_start(self, result: object) -> None:
        """Apply `fail_if` as a stream starts. If the stream passes, its end decides the outcome."""
        if (outcome := judge_result(self.attempt.settings, result)) is not SUCCESS:
            self.settle(outcome, result)

    def begin_stream(self, holder: object) -> None:
        """Keep the call open until the stream ends or `holder` is collected."""
        if not self.attempt.done:
            self.attempt.answered()
            self.attempt.tie_to(holder)
            del self.send  # It refers to the client, and so might keep `holder` alive.
        self.deadline.restart_for_each_wait()

    def next_wait_deadline(self) -> Deadline:
        """Return a block that cancels one async wait for a stream if it takes too long."""
        return Deadline(self.gate, self.attempt, self.deadline.seconds, self.deadline.error)

    # Calling

    def _refuse_if_abandoned(self) -> None:
        """Refuse a call from timed work whose caller has left, unless it has changed something."""
        if not self.refusable or self.gate.settings.shadow or not (work := abandoned_work()):
            return
        if self.connected is not None:
            self.connected.settle(IGNORED)
        error = AbandonedError(work.breaker.name, work.seconds, key=work.breaker.key)
        raise blend(error, self.errors.timeout, self.request)

    def call(self) -> Any:
        if innermost_work.get() is not None:
            self._refuse_if_abandoned()
        try:
            attempt = self.gate.admit(
                self.name,
                by_route=False,
                interruptible=self.interruptible,
                refusable=self.refusable,
                connected=self.connected,
            )
        except REJECTIONS as error:
            raise blend(error, self.errors.refusal, self.request) from None
        try:
            if attempt.settings.retry and self.repeatable:
                return repeat(self.gate, attempt, self._attempt)
            return self._attempt(attempt)
        except BaseException:
            attempt.settle(IGNORED)  # It is settled already, unless a signal handler raised.
            if self._result is not None:
                self.discard(self._take_result())
            raise
        finally:
            self._result = None

    async def call_async(self) -> Any:
        if innermost_work.get() is not None:
            self._refuse_if_abandoned()
        try:
            attempt = await self.gate.admit_async(
                self.name,
                by_route=False,
                interruptible=self.interruptible,
                refusable=self.refusable,
                connected=self.connected,
            )
        except REJECTIONS as error:
            raise blend(error, self.errors.refusal, self.request) from None
        try:
            if attempt.settings.retry and self.repeatable:
                return await repeat_async(self.gate, attempt, self._attempt_async)
            return await self._attempt_async(attempt)
        except BaseException:
            attempt.settle(IGNORED)
            if self._result is not None:
                await self.discard_async(self._take_result())
            raise
        finally:
            self._result = None

    def _take_result(self) -> Any:
        result, self._result = self._result, None
        return result

    def _attempt(self, attempt: Call) -> Any:
        deadline = self._begin(attempt)
        try:
            if self._result is not None:
                self.discard(self._take_result())
            attempt.enter()
            try:
                with deadline:
                    self._result = self.run()
            finally:
                attempt.leave()
            self._result = self.conclude(self._result)
        except BaseException as error:
            self.settle_and_raise(error)
        return self._result

    async def _attempt_async(self, attempt: Call) -> Any:
        deadline = self._begin(attempt)
        seconds = deadline.seconds if self.cancellable else None
        try:
            if self._result is not None:
                await self.discard_async(self._take_result())
            attempt.enter()
            try:
                with Deadline(self.gate, attempt, seconds, deadline.error), deadline:
                    self._result = await self.run_async()
            finally:
                attempt.leave()
            self._result = self.conclude(self._result)
        except BaseException as error:
            self.settle_and_raise(error)
        return self._result

    def _begin(self, attempt: Call) -> CallDeadline:
        in_timed_work = innermost_work.get() is not None
        if in_timed_work and self.changes_things and not self.gate.only_observes:
            note_change()
        if self.blocks_for:
            attempt.mark_long_poll()
        limit = attempt.settings.call_timeout
        has_deadline = self.interruptible and self.blocks_for < math.inf
        seconds = limit + self.blocks_for if limit is not None and has_deadline else None
        self.attempt = attempt
        self.deadline = CallDeadline(self.gate, attempt, seconds, self.errors.timeout, self.request)
        return self.deadline
