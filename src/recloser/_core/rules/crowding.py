"""Whether a call may take one more of the threads that serve requests."""

import math
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from .latency import Latency

SHARE = 0.75  # of the threads, for all late dependencies together
# Trouble begins when chance would make so many calls so late less often than this. A refusal
# takes longer odds, unless another dependency is in trouble or the last call to end was late too.
ODDS, ODDS_TO_REFUSE = 1e-3, 3e-5
HICCUP = 1.0  # seconds of trouble in which nothing is refused
# A call waits for as long as it takes so many more to arrive, from a hiccup up to the longest.
WAIT_CALLS, LONGEST_WAIT = 6, 4.0
# Trouble lasts this long past a refusal or a long call, or else the calls that replace hung ones,
# being young, would take every thread.
AFTER_REFUSAL = 10.0
FORGOTTEN_AFTER = 60.0
RATE_MEMORY = 30.0  # seconds
SHORTEST_PAUSE = 0.25
DURATION_MEMORY = 50  # calls
NOTICEABLE = 0.05  # seconds: calls that take less are never refused, whatever is usual
# A call has to get the processor back this many times, so that much delay may be our own.
WAKINGS = 20
LOST_AFTER = 30.0


class Verdict(Enum):
    GO = auto()
    WAIT = auto()
    REFUSE = auto()


GO, WAIT, REFUSE = Verdict


class Seat(NamedTuple):
    """A thread that is waiting for a dependency. `number` counts that dependency's calls."""

    dependency: float
    number: float
    started: float
    late_at: float


@dataclass(slots=True)
class Traffic:
    """The calls that want a dependency, sent or not. Older ones weigh less."""

    since: float
    latest: float
    calls: float = 0.0

    def has_paused(self, now: float) -> bool:
        """Whether it has been quiet for longer than happens at the rate that there was."""
        gap = now - self.latest
        return gap > SHORTEST_PAUSE and gap * self.calls > 10 * self._span(self.latest)

    def arrived(self, now: float) -> None:
        kept = math.exp((self.latest - now) / RATE_MEMORY) if now > self.latest else 1.0
        self.calls, self.latest = self.calls * kept + 1, now

    def least_rate(self, now: float) -> float:
        """Calls a second, less what luck may have added."""
        return max(0.0, self.calls - 1.5 * math.sqrt(self.calls)) / self._span(now)

    def _span(self, now: float) -> float:
        return max(1.0, -RATE_MEMORY * math.expm1(min(0.0, self.since - now) / RATE_MEMORY))


@dataclass(slots=True)
class Trouble:
    """A spell in which a dependency's calls run well past usual.

    Attributes:
        began: When, or infinity if there is none.
        seen_at: The last time that its calls were too late for chance.
        long_call_at: When a late call last ended that was more than a hiccup.
        calls: Those that have ended in it. Older ones weigh less, as in `seconds`.
        late_answer: Whether the last late call to end was answered, and did not fail.
        on_time: How many of the latest in a row were not late.
        demand: The threads that the dependency would hold, when that was last worked out.
    """

    began: float = math.inf
    seen_at: float = -math.inf
    refused_at: float = -math.inf
    long_call_at: float = -math.inf
    calls: float = 0.0
    seconds: float = 0.0
    late_endings: float = 0.0
    late_answer: float = 0.0
    on_time: float = 0.0
    demand: float = 0.0

    def __bool__(self) -> bool:
        return self.began < math.inf

    def is_refusing(self, now: float) -> bool:
        return now - self.refused_at < AFTER_REFUSAL

    def ended(self, now: float, duration: float, answered: bool, latency: Latency) -> None:
        kept = 1 - 1 / DURATION_MEMORY
        self.calls, self.seconds = self.calls * kept + 1, self.seconds * kept + duration
        is_late = duration > latency.late_after
        if is_late:
            self.late_endings, self.late_answer = self.late_endings + 1, answered
        if is_late and duration > HICCUP and self.seen_at == now:
            self.long_call_at = now
        self.on_time = 0 if is_late else self.on_time + 1


class Calls(NamedTuple):
    """One dependency's calls that hold threads.

    Attributes:
        ages: Oldest first.
        sent: How many calls have gone since the oldest did, these included.
    """

    ages: list[float]
    sent: float

    def are_too_late(self, latency: Latency, ahead: float = 0.0, odds: float = ODDS) -> bool:
        """Whether chance would seldom make them so late, or as late as they will be `ahead`."""
        ways = 1.0
        for late, age in enumerate((age + ahead for age in self.ages), 1):
            if age <= latency.late_after / 1.5:
                break
            ways *= (self.sent - late + 1) / late
            if ways * latency.share_longer_than(age) ** late < odds:
                return True
        return False


def review(trouble: Trouble, now: float, own: Calls, latency: Latency) -> Trouble:
    """Begin a spell of trouble, carry it on, or end it."""
    is_stale = now - max(trouble.seen_at, trouble.refused_at) > FORGOTTEN_AFTER
    if not own.are_too_late(latency):
        is_calm = now - max(trouble.refused_at, trouble.long_call_at) >= AFTER_REFUSAL
        is_over = is_stale or (trouble.on_time and is_calm)
        return Trouble() if is_over else trouble
    if not trouble:
        ended = min(own.sent - len(own.ages), DURATION_MEMORY)
        trouble = Trouble(began=now, calls=ended, seconds=ended * latency.mean)
    trouble.seen_at = now
    return trouble


def pauses_at_the_brim(held: int, waited: float, own: Calls, rate: float, latency: Latency) -> bool:
    """Whether a call should wait a moment before it takes one of the last threads.

    A hang can fill a small pool before any call is late. So it waits for one of the `held` calls
    to end, if it would be trouble that none did. Not if everyday traffic needs those threads.
    """
    if not own.ages or waited >= HICCUP:
        return False
    is_spare = rate * latency.mean < held * SHARE - 0.5 and held > 1
    is_suspect = own.ages[-1] > latency.late_after / 1.5
    return (is_spare or is_suspect) and own.are_too_late(latency, HICCUP - waited)


def seats_for(threads: int, oldest: float = 0.0, *, keeps_two: bool = False) -> int:
    """How many of the threads late calls may hold.

    Threads that never come back must not shut a dependency out for good. So it gets one more each
    time that its oldest call's age doubles, but never the last.

    Args:
        keeps_two: For a pool that other dependencies use, since one of them may be about to hang.
    """
    seats = max(1, min(int(threads * SHARE), threads - 1 - keeps_two))
    more = int(math.log2(max(1.0, oldest / LOST_AFTER)))
    return max(seats, min(seats + more, threads - 1))


class Crowd(NamedTuple):
    """The pool, when late dependencies hold all the seats that they may.

    Attributes:
        others_demand: That of the other late dependencies.
        others_late: Whether any of their calls is late yet.
    """

    threads: int
    others_demand: float
    others_late: bool


class Waiter(NamedTuple):
    """A call that found no room. `overslept` is by how much its pauses have run over, each."""

    waited: float
    overslept: float


def judge(
    now: float,
    waiter: Waiter,
    crowd: Crowd,
    own: Calls,
    trouble: Trouble,
    rate: float,
    latency: Latency,
) -> Verdict:
    """What becomes of a call to a late dependency. It updates `trouble`."""
    so_far = sum(own.ages) / max(own.sent, 1)
    lately = trouble.seconds / trouble.calls if trouble.late_endings else 0.0
    takes = max(so_far, lately)
    trouble.demand = rate * takes
    if now - trouble.began < HICCUP:
        return WAIT
    is_confirmed = trouble.late_endings and not trouble.on_time
    odds = ODDS if crowd.others_late else ODDS_TO_REFUSE
    if own.ages and not (is_confirmed or own.are_too_late(latency, 0.0, odds)):
        ahead = max(0.0, HICCUP - waiter.waited)  # these may be the long calls of every day
        return WAIT if own.are_too_late(latency, ahead, odds) else GO
    is_refusing, oldest = trouble.is_refusing(now), max(own.ages, default=0.0)
    well_past = max(2 * latency.mean, NOTICEABLE, WAKINGS * waiter.overslept)
    if own.ages and max(takes, oldest) < well_past and not is_refusing:
        return GO
    if takes >= well_past and trouble.demand + crowd.others_demand > crowd.threads * SHARE:
        any_late = crowd.others_late or oldest > latency.late_after
        is_plain = any_late and (is_refusing or waiter.waited)
        return REFUSE if is_plain or waiter.waited >= HICCUP else WAIT
    # The pool can keep up, unless the calls in flight are worse than those that were answered.
    if trouble.late_answer and so_far <= lately and (waiter.waited >= HICCUP or not is_refusing):
        return GO
    patience = max(HICCUP, WAIT_CALLS / max(rate, WAIT_CALLS / LONGEST_WAIT))
    is_stuck = min(own.ages, default=math.inf) >= patience
    if is_stuck and (is_refusing or waiter.waited >= patience):
        return REFUSE
    return WAIT if waiter.waited < LONGEST_WAIT else GO
