"""The limit that a breaker sets itself while its dependency is late."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from .in_flight import InFlight
from .nesting import serving_request
from .outcomes import FAILURE, SUCCESS, Outcome
from .permit import Permit
from .pool_table import dependency_number
from .rules import silence
from .rules.crowding import AFTER_REFUSAL, GO, REFUSE, Verdict
from .rules.latency import Latency, Lessons
from .rules.queueing import Queueing

GIVEN_UP_AFTER = 1.0
TOGETHER = 0.1  # seconds within which cancellations are taken to have one cause
_EXITS = (GeneratorExit, KeyboardInterrupt, SystemExit)

CROWDING = "late calls are filling the threads that serve requests"
QUEUEING = "calls time out and answers are slow"
BULKHEAD = "that is its max_concurrency"
SILENCE = "nothing has answered for some time"


class Binding(NamedTuple):
    """A limit that has refused a call."""

    calls: int
    why: str
    since: float
    at: float  # of the latest refusal

    def has_ended(self, now: float) -> bool:
        """For one that ends with time alone."""
        return self.why in (CROWDING, BULKHEAD) and now - self.at > AFTER_REFUSAL


class Limit:
    """Feeds one gate's calls to the rules about lateness, and asks them. The gate's lock guards it.

    Attributes:
        heard_at: When the dependency last answered. Any thread may set it.
        next_look: Silence cannot begin before this time.
    """

    __slots__ = (
        "_flows_since", "_given_up_at", "_in_flight", "_last_duration", "_lessons", "binding",
        "dependency", "heard_at", "latency", "next_look", "queueing", "silence",
    )  # fmt: skip

    def __init__(self, name: str, key: str | None, in_flight: InFlight) -> None:
        self.dependency, self._in_flight = dependency_number(name, key), in_flight
        self.latency, self._lessons, self._last_duration = Latency(), Lessons(), 0.0
        self.heard_at = self._given_up_at = self._flows_since = -math.inf
        self.forget_trouble()

    def forget_trouble(self) -> None:
        self.silence, self.queueing, self.next_look = silence.Silence(), Queueing(), -math.inf
        self.binding: Binding | None = None

    @property
    def steady_until(self) -> float:
        """Until when only a full pool can keep a call back."""
        return -math.inf if self.silence or self.queueing else self.next_look

    @property
    def far(self) -> float:
        """The age at which a call is far past usual."""
        return max(silence.SOONEST, 2 * self.latency.longest_expected(), 2 * self._last_duration)

    # Learning

    def answered(self, at: float, durations: list[float], instant: int = 0) -> None:
        """Take answers that were not late."""
        self.heard_at = max(self.heard_at, at)
        self._last_duration = durations[-1] if durations else 0.0
        self.queueing.answered_on_time(at, len(durations) + instant)
        self._learn(at, Lessons.of(durations, instant))

    def ended(self, now: float, permit: Permit, outcome: Outcome) -> None:
        """Take the real end of a call, whatever it was counted as before."""
        duration = permit.duration(now)
        is_late = duration > self.latency.late_after
        is_far = duration > 2 * self.latency.late_after  # not every timeout is a `TimeoutError`
        if outcome is SUCCESS or (outcome is FAILURE and not (is_late or permit.timeout_like)):
            heard_before, self.heard_at = self.heard_at, now
        else:
            heard_before = self.heard_at
        if permit.patient or permit.parent:
            return
        if is_late and heard_before > permit.started + self.latency.late_after:
            self._note_if_hung(now, duration)
        if outcome is SUCCESS and not is_late:
            self.answered(now, [duration])
        elif outcome is SUCCESS:
            self._last_duration = duration
            self.queueing.answered_late(now, duration)
            is_filling = permit.fills_pool or bool(self.queueing)
            self._learn(now, Lessons(are_filling=True) if is_filling else Lessons.of([duration]))
        elif outcome is FAILURE and is_late and (permit.timeout_like or is_far):
            self.queueing.timed_out(now, duration)

    def _learn(self, now: float, lessons: Lessons) -> None:
        self.latency.take(now, lessons)
        self._lessons.add(lessons)

    def take_lessons(self) -> Lessons:
        """What it has learnt since it was last asked, for the host's other workers."""
        lessons, self._lessons = self._lessons, Lessons()
        return lessons

    def _note_if_hung(self, now: float, age: float) -> None:
        if age > silence.SOONEST and age > 2 * self.latency.late_after:
            self.silence.patchy_at = now

    def shows_hang(self, now: float, permit: Permit, error: BaseException | None) -> bool:
        """Whether a call that is ignored was given up on while nothing answered."""
        if error is None or isinstance(error, (Exception, *_EXITS)) or permit.patient:
            return False
        ignored = permit.settings.ignore
        usual = self.latency.late_after if self.latency.late_after < math.inf else 0.0
        if (
            now - permit.started < max(GIVEN_UP_AFTER, usual)
            or self.heard_at > permit.started
            or now - self._given_up_at < TOGETHER
            or (isinstance(ignored, tuple) and isinstance(error, ignored))
        ):
            return False
        self._given_up_at = now
        return True

    def follow_time(self, now: float, *, is_flowing: bool) -> None:
        """`is_flowing` says whether the circuit lets every call through."""
        if not is_flowing:  # the circuit has taken over, and its probes are the trials
            self.silence.began, self.queueing.needed_at = math.inf, now
            self.next_look, self._flows_since = now + silence.QUIET, now
        self.silence.follow(now, self.heard_at)
        if now >= self.next_look and not self.silence:
            self.next_look = self._look_for_silence(now)

    def review_binding(self, now: float) -> Binding | None:
        if binding := self.binding:
            lasts = {QUEUEING: bool(self.queueing), SILENCE: bool(self.silence)}
            self.binding = binding if lasts.get(binding.why, not binding.has_ended(now)) else None
        return self.binding

    def _look_for_silence(self, now: float) -> float:
        if now - self.heard_at < silence.QUIET:
            return self.heard_at + silence.QUIET
        if self.latency.late_after == math.inf:
            return now + silence.QUIET
        requests: dict[object, float] = {}
        since = max(self.heard_at, self._flows_since)
        for permit in self._unanswered():
            if permit.started < self.heard_at - self.latency.late_after:
                self._note_if_hung(now, now - permit.started)
            elif permit.started >= since and (request := serving_request(permit)):
                requests[request] = min(requests.get(request, now), permit.started)
        return self.silence.look(now, sorted(requests.values()), self.far)

    def _unanswered(self) -> Iterable[Permit]:
        calls = self._in_flight.seated.copy()
        return (each for each in calls if each.is_waiting)

    # Deciding

    def ask(self, now: float, permit: Permit, *, is_routine: bool) -> Verdict:
        """Whether a call may go. A probe, or a call under an override, is not `is_routine`."""
        if is_routine and (queueing := self.queueing):
            sent = sum(now - each.started < 2 * queueing.timeout for each in self._unanswered())
            if sent >= int(queueing.limit):
                queueing.needed_at = now
                return self.refuse(now, int(queueing.limit), QUEUEING)
        is_trial = is_routine and self.silence and serving_request(permit)
        if is_trial and not permit.is_trial:
            if not self.silence.lets_through(now):
                return self.refuse(now, 0, SILENCE)
            permit.is_trial = True
        if (pooled := permit.pooled) is None:
            return GO
        if (verdict := pooled.ask()) is REFUSE:
            return self.refuse(now, pooled.limit, CROWDING)
        return verdict

    def refuse(self, now: float, calls: int, why: str) -> Verdict:
        self.binding = Binding(calls, why, self.binding.since if self.binding else now, now)
        return REFUSE
