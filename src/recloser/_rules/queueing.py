"""Sending fewer calls at a time to a dependency whose queue makes its callers time out."""

import math
from collections import deque
from dataclasses import dataclass

from .operations import Timing

LATE = 1.5  # An answer was probably queued if it took this many times the usual time.
SHORTEST_LATE = 0.01  # An answer within this many seconds is never late.
RUN = 5  # The limit is cut after this many timeouts in a row.
MEMORY = 0.75  # Each answer decays the share of slow answers by this factor.
LONGEST_MEMORY = 0.95
ANSWERS_KEPT = 128
HEADROOM = 0.75  # The limit rises while answers take less than this share of the timeout.
TRY_MORE_AFTER = 100  # The limit also rises after this many answers with no timeout.
UNUSED_FOR = 10.0  # The limit is lifted once it has held nothing back for this many seconds.
# If `MOST_CUTS` cuts bring no run of `CALM` answers, our load is not the cause. The rule then
# switches off for `REST` seconds.
MOST_CUTS, CALM, REST = 3, 20, 300.0


def late_after(timing: Timing) -> float:
    """The seconds after which an answer is taken to have been in a queue."""
    return max(SHORTEST_LATE, LATE * timing.usual) if timing.answers else math.inf


@dataclass(slots=True)
class Queueing:
    """A limit on concurrent calls, which is cut after timeouts and raised by answers.

    Attributes:
        timeout: How long callers wait, as the latest run of timeouts showed.
        needed_at: When calls were last kept from the dependency.
    """

    limit: float = math.inf
    timeout: float = math.inf
    needed_at: float = -math.inf
    _cut_at: float = -math.inf
    _slow_share: float = 0.0
    _longest: float = 0.0  # This is a decaying maximum of the latest answers' times.
    _slow_answers: deque[float] | None = None
    _timeouts: int = 0
    _answers: int = 0
    _cuts: int = 0

    def __bool__(self) -> bool:
        return self.limit < math.inf

    def answered(self, now: float, times: list[float], timing: Timing) -> None:
        """Take one answer, or several that came in their usual time."""
        if len(times) == 1 and times[0] > late_after(timing):
            return self._answered_late(now, times[0])
        self._slow_share *= MEMORY ** len(times)
        self._longest *= LONGEST_MEMORY ** len(times)
        self._raise_limit(now, rise=len(times), answers=len(times))

    def _answered_late(self, now: float, duration: float) -> None:
        self._slow_share += (1 - self._slow_share) * (1 - MEMORY)
        if self._slow_answers is None:
            self._slow_answers = deque(maxlen=ANSWERS_KEPT)
        self._slow_answers.append(now)
        self._longest = max(duration, self._longest * LONGEST_MEMORY)
        # In a queue, one more place makes each answer that much slower.
        has_headroom = self._longest * (1 + 1 / (self.limit // 1)) < HEADROOM * self.timeout
        is_worth_a_try = self._answers % TRY_MORE_AFTER == TRY_MORE_AFTER - 1
        self._raise_limit(now, rise=1 / self.limit if has_headroom else is_worth_a_try)

    def _raise_limit(self, now: float, rise: float, answers: int = 1) -> None:
        self._timeouts, self._answers = 0, self._answers + answers
        if self._answers >= CALM:
            self._cuts = 0
        self.limit = math.inf if now - self.needed_at > UNUSED_FOR else self.limit + rise

    def timed_out(self, now: float, duration: float, timing: Timing) -> None:
        if duration <= late_after(timing):
            return
        self._answers = 0
        if now - duration < self._cut_at:  # The call was sent before the last cut.
            return
        self._timeouts += 1
        if self._timeouts < RUN or self._slow_share < 0.5:
            return
        if not (capacity := self._capacity(now, duration)):
            return
        self._timeouts = 0
        self._cuts += 1
        self._cut_at = now
        # By Little's law, this many concurrent calls can be answered in half the timeout.
        self.limit = max(1.0, min(capacity * duration, self.limit) / 2)
        self.timeout, self.needed_at = duration, now
        if self._cuts >= MOST_CUTS:
            self.limit = math.inf
            self._cuts = 0
            self._cut_at = now + REST

    def _capacity(self, now: float, timeout: float) -> float:
        """The answers per second just before timeouts began, or 0 if no answer is recent."""
        answers = self._slow_answers or deque([-math.inf])
        if now - answers[-1] > 2 * timeout + RUN:
            return 0.0
        last = [at for at in answers if at > answers[-1] - timeout]
        span = answers[-1] - last[0] if len(last) == ANSWERS_KEPT else timeout
        return len(last) / (span or timeout)
