"""Doing something at a deadline, on behalf of a thread that is blocked until it is done."""

import math
import os
import queue
import threading
from collections.abc import Callable
from contextlib import suppress

from . import real_time
from .log import tracebacks


class Alarm:
    """Runs `action` on another thread after `seconds`, unless it is cancelled first.

    Attributes:
        late_by: Once it has rung, how long after its time that was.
    """

    late_by = 0.0

    def __init__(self, seconds: float, action: Callable[[], object]) -> None:
        self._action: Callable[[], object] | None = action
        self._ringing, self._rang = threading.Lock(), False
        self._timer = _timers.get(os.getpid()) or _start_timer()
        self._due = real_time.now() + seconds
        self._timer.add(self, self._due)

    def cancel(self) -> bool:
        """Return True if the action never ran. Either way, it is not running now and never will."""
        self._timer.pending.pop(self, None)
        with self._ringing:
            self._action = None
            return not self._rang

    def ring(self) -> None:
        with self._ringing:
            if self._action is not None:
                self._rang, self.late_by = True, real_time.now() - self._due
                try:
                    self._action()
                except Exception:
                    tracebacks.exception("Could not end a call at its deadline")


class _Timer:
    """One thread for all of a process's alarms. It takes no lock: a finalizer may set one."""

    def __init__(self) -> None:
        self.pending: dict[Alarm, float] = {}
        self._sooner: queue.SimpleQueue[float] = queue.SimpleQueue()
        self._wakes_at = math.inf

    def add(self, alarm: Alarm, due: float) -> None:
        self.pending[alarm] = due
        if due < self._wakes_at:
            self._sooner.put(due)

    def run(self) -> None:
        while True:
            if (wait := self._wakes_at - real_time.now()) <= 0:
                self._ring_those_due()
                continue
            with suppress(queue.Empty):
                due = self._sooner.get(timeout=min(wait, 3600))
                self._wakes_at = min(self._wakes_at, due)

    def _ring_those_due(self) -> None:
        # With no wake-up time, any alarm that is added during the scan reports its own.
        self._wakes_at = soonest = math.inf
        for alarm, due in self.pending.copy().items():
            if due > real_time.now():
                soonest = min(soonest, due)
            elif self.pending.pop(alarm, None) is not None:
                # Each gets a thread, because many fall due at once in an outage, and each may
                # block.
                try:
                    threading.Thread(target=alarm.ring, name="recloser-alarm", daemon=True).start()
                except RuntimeError:
                    alarm.ring()
        self._wakes_at = soonest


# The key is a process id, because uWSGI forks without running Python's hooks.
_timers: dict[int, _Timer] = {}


def _start_timer() -> _Timer:
    if (timer := _timers.setdefault(os.getpid(), new := _Timer())) is new:
        try:
            threading.Thread(target=timer.run, name="recloser-timer", daemon=True).start()
        except RuntimeError:  # A call without a deadline is better than no call.
            del _timers[os.getpid()]
            tracebacks.exception("Could not start the thread that ends calls at their deadlines")
    return timer
