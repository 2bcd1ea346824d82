"""`call_timeout` for a blocking call: running it on a thread that can be left behind."""

import contextvars
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from ..errors import BulkheadFullError, CallTimeoutError
from ..events import log
from ..permit import Permit

T = TypeVar("T")

MOST_ABANDONED = 64
MOST_ABANDONED_IN_FAMILY = 512


class _HelperThread(Generic[T]):
    """A blocking call on a thread of its own, so that no queue eats its time."""

    result: T

    def __init__(
        self, permit: Permit, work: Callable[[], T], discard: Callable[[T], object] | None
    ) -> None:
        self.permit, self.work, self.discard = permit, work, discard
        self.error: BaseException | None = None
        self.ended = threading.Event()
        self.is_over = False

    def run(self) -> None:
        permit, gate = self.permit, self.permit.gate
        permit.enter()
        try:
            self.result = self.work()
        except BaseException as error:
            self.error = error
        with gate.lock:
            self.is_over = True
            abandoned = gate.reclaim(permit)
        self.ended.set()
        if abandoned and self.discard and self.error is None:
            try:
                self.discard(self.result)
            except Exception:
                log.exception("Could not clean up after a late call through %r", gate.name)

    def abandon(self) -> bool:
        """Leave the call to run on, unless it has just ended."""
        with self.permit.gate.lock:
            if not self.is_over:
                self.permit.gate.abandon(self.permit)
            return not self.is_over


def run_blocking(
    permit: Permit,
    work: Callable[[], T],
    *,
    discard: Callable[[T], object] | None = None,
    context: contextvars.Context | None = None,
    error: type[CallTimeoutError] = CallTimeoutError,
) -> T:
    """Do `work` inside the permit, and within its `call_timeout`. Only a timeout settles it.

    Args:
        discard: Takes the result of a call that ends after its caller has left.
        context: Where a helper thread runs, if not in a new copy of the caller's context.
        error: The kind of error for a timeout.
    """
    if permit.settings.call_timeout is None:
        permit.enter()
        try:
            return work()
        finally:
            permit.leave()
    helper = _HelperThread(permit, work, discard)
    _start(helper, context or contextvars.copy_context())
    try:
        helper.ended.wait(permit.settings.call_timeout)
    finally:
        abandoned = helper.abandon()
    if abandoned:
        raise permit.timed_out(error)
    if helper.error is not None:
        try:
            raise helper.error
        finally:
            helper.error = None  # its traceback leads back to the helper
    return helper.result


def _start(helper: _HelperThread[T], context: contextvars.Context) -> None:
    gate = helper.permit.gate
    in_family = len(gate.head.abandoned) if gate.head else 0
    if len(gate.abandoned) < MOST_ABANDONED and in_family < MOST_ABANDONED_IN_FAMILY:
        # A daemon, so that a call that hangs for good does not keep the process alive.
        thread = threading.Thread(
            target=context.run, args=(helper.run,), name="recloser-call", daemon=True
        )
        try:
            return thread.start()
        except RuntimeError:
            log.exception("Could not start a thread for a call through %r", gate.name)
    raise gate.revoke(helper.permit, BulkheadFullError(gate.name, key=gate.key))
