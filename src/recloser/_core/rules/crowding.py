"""Whether a call may take one more of the threads that serve requests."""

import math
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from .backlog import Backlog
from .latency import LATE, Latency
from .traffic import Traffic

SHARE = 0.75  # of the threads, for all late dependencies together
# Trouble begins when chance would make so many calls so late less often than this. A refusal
# takes longer odds, less so beside another dependency's late calls, or else many late calls.
ODDS, ODDS_TO_REFUSE, ODDS_BESIDE_ANOTHER, MANY_LATE = 1e-3, 3e-5, 2e-4, 6
SPARSE = 0.125  # late calls that are fewer than this share may be of a kind that is always slow
QUICK_SHARE = 0.85  # if calls take less than a hiccup, the other pages wait little for a thread
HICCUP = 1.0  # seconds of trouble in which nothing is refused
# A call waits for as long as it takes so many more to arrive, from a hiccup up to the longest.
WAIT_CALLS, LONGEST_WAIT = 6, 4.0
# A spell's first refusal waits for so many calls, while its late calls are young enough to answer.
FIRST_WAIT_CALLS, YOUNG = 10, 2.5
# Trouble lasts this long past a refusal or a long call, or else the calls that replace hung ones,
# being young, would take every thread.
AFTER_REFUSAL = 10.0
FORGOTTEN_AFTER = 60.0
DURATION_MEMORY = 50  # calls
NOTICEABLE = 0.05  # seconds: calls that take less are never refused, whatever is usual
# A call has to get the processor back this many times, so that much delay may be our own.
WAKINGS = 20
LOST_AFTER = 30.0
# A young breaker may be meeting a dependency's first long calls, unless the odds are this long.
ODDS_OF_CHANGE = 0.005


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
class Trouble:
    """A spell in which a dependency's calls run well past usual.

    Attributes:
        began: When, or infinity if there is none.
        seen_at: The last time that its calls were too late for chance.
        long_call_at: When a late call last ended that was more than a hiccup.
        calls: Those that have ended in it. Older ones weigh less, as in the next two.
        late_answer: How long the last late call to end took, if it was answered.
        on_time: Whether the last call to end was not late.
        late_after: The age at which a call was late when it began.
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
    late_after: float = math.inf
    demand: float = 0.0

    def __bool__(self) -> bool:
        return self.began < math.inf

    def is_refusing(self, now: float) -> bool:
        return now - self.refused_at < AFTER_REFUSAL

    def measure(self, known: Latency) -> Latency:
        """What to judge lateness by. A worker that knows nothing yet goes by the spell's."""
        is_new = known.late_after == math.inf > self.late_after
        return Latency.with_late_after(self.late_after) if is_new else known

    def ended(self, now: float, duration: float, answered: bool, latency: Latency) -> None:
        kept = 1 - 1 / DURATION_MEMORY
        self.calls, self.seconds = self.calls * kept + 1, self.seconds * kept + duration
        is_late = duration > latency.late_after
        self.late_endings = self.late_endings * kept + is_late
        if is_late:
            self.late_answer = duration * answered
        if is_late and duration > HICCUP and self.seen_at == now:
            self.long_call_at = now
        self.on_time = not is_late


class Calls(NamedTuple):
    """One dependency's calls that hold threads.

    Attributes:
        ages: Oldest first.
        sent: How many calls have gone since the oldest did, these included.
        last: The number of the last call that went.
    """

    ages: list[float]
    sent: float
    last: float

    @property
    def oldest(self) -> float:
        return self.ages[0] if self.ages else 0.0

    def late_in(self, trouble: Trouble, latency: Latency) -> float:
        """How many of the spell's calls have been late, or 0 if they are too sparse to matter."""
        late = trouble.late_endings + sum(age > latency.late_after for age in self.ages)
        share = SPARSE + 3 * latency.share_longer_than(2 * latency.late_after, may_be_unseen=False)
        return late if late >= share * max(self.sent, trouble.calls + len(self.ages)) else 0.0

    def take(self, trouble: Trouble, latency: Latency) -> float:
        """How long a call now takes on average, by these and by those that have ended."""
        if not (trouble.late_endings and trouble.calls):
            return sum(self.ages) / max(self.sent, 1)
        like_last = min(trouble.late_answer, trouble.seconds / trouble.late_endings)
        seconds = sum(max(age, like_last * (age > latency.late_after)) for age in self.ages)
        return max(seconds / max(self.sent, 1), trouble.seconds / trouble.calls)

    def are_too_late(self, latency: Latency, ahead: float = 0.0, odds: float = ODDS) -> bool:
        """Whether chance would seldom make them so late, or as late as they will be `ahead`."""
        ways = 1.0
        for late, age in enumerate((age + ahead for age in self.ages), 1):
            if age <= latency.late_after / LATE:
                break
            ways *= (self.sent - late + 1) / late
            is_sparse = late < SPARSE * self.sent
            if ways * latency.share_longer_than(age, may_be_unseen=is_sparse) ** late < odds:
                return True
        return False

    def chance_of_coming_last(self, latency: Latency) -> float:
        """That so many long calls would all be this recent, if there had always been such calls."""
        ever = max(self.last, self.sent, latency.answers + len(self.ages))
        return math.prod((self.sent - each) / (ever - each) for each in range(len(self.ages)))


def review(trouble: Trouble, now: float, own: Calls, latency: Latency) -> Trouble:
    """Begin a spell of trouble, carry it on, or end it."""
    is_stale = now - max(trouble.seen_at, trouble.refused_at) > FORGOTTEN_AFTER
    if not own.are_too_late(latency):
        is_calm = now - max(trouble.refused_at, trouble.long_call_at) >= AFTER_REFUSAL
        is_over = is_stale or (trouble.on_time and is_calm)
        return Trouble() if is_over else trouble
    if not trouble:
        ended = min(own.sent - len(own.ages), DURATION_MEMORY)
        trouble = Trouble(now, calls=ended, seconds=ended * latency.mean)
        trouble.late_after = latency.late_after
    trouble.seen_at = now
    return trouble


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
    traffic: Traffic,
    latency: Latency,
    backlog: Backlog,
) -> Verdict:
    """What becomes of a call to a late dependency. It updates `trouble`."""
    takes, oldest = own.take(trouble, latency), own.oldest
    is_refusing, is_quick = trouble.is_refusing(now), trouble.late_answer < HICCUP
    is_answering = trouble.late_answer > 0 and oldest <= 2 * trouble.late_answer
    over = 2 * takes  # one burst is no rate
    likely, least = backlog.rates(traffic, over)
    # Calls that are answered get the benefit of the doubt.
    rate = least if is_answering else max(least, min(likely, traffic.least_rate(now, over)))
    trouble.demand = takes * rate
    room = crowd.threads * (QUICK_SHARE if is_answering and is_quick else SHARE)
    keeps_up = trouble.demand + crowd.others_demand <= room
    if keeps_up and is_answering:
        return GO
    is_early = 0 < oldest < YOUNG and waiter.waited * likely < FIRST_WAIT_CALLS
    is_first = not (is_answering or is_refusing or crowd.others_late)
    if now - trouble.began < HICCUP or (is_early and is_first):
        return WAIT
    busiest = max(likely, traffic.rate(now))
    if own.ages and (verdict := _unless_plain(now, waiter, crowd, own, trouble, latency, busiest)):
        return verdict
    well_past = max(2 * latency.mean, NOTICEABLE, WAKINGS * waiter.overslept)
    if own.ages and max(takes, oldest) < well_past and not is_refusing:
        return GO
    if takes >= well_past and not keeps_up:
        any_late = crowd.others_late or oldest > latency.late_after
        is_plain = any_late and (is_refusing or waiter.waited)
        return REFUSE if is_plain or waiter.waited >= HICCUP else WAIT
    # By the figures the pool keeps up, and yet no place comes free.
    patience = max(HICCUP, WAIT_CALLS / max(traffic.least_rate(now), WAIT_CALLS / LONGEST_WAIT))
    is_stuck = min(own.ages, default=math.inf) >= patience
    return REFUSE if is_stuck and (is_refusing or waiter.waited >= patience) else WAIT


def _unless_plain(
    now: float,
    waiter: Waiter,
    crowd: Crowd,
    own: Calls,
    trouble: Trouble,
    latency: Latency,
    rate: float,
) -> Verdict | None:
    """What to do while the late calls may be the long ones of every day. None once they are not."""
    is_refusing, chance = trouble.is_refusing(now), own.chance_of_coming_last(latency)
    has_failed = trouble.late_endings and not trouble.late_answer
    are_most = trouble.late_endings > max(1, trouble.calls / 2)
    is_settled = is_refusing or has_failed or (are_most and trouble.late_endings > MANY_LATE / 2)
    hangs_too = crowd.others_late and len(own.ages) >= own.sent / 2
    may_be_first = chance > ODDS_OF_CHANGE and not (is_settled or hangs_too)
    # A busy server has more to lose and takes shorter odds, unless few of its calls are long.
    shortest_odds = min(ODDS_OF_CHANGE * rate**2, len(own.ages) / own.sent / 2)
    if may_be_first and chance > shortest_odds:
        return GO
    odds = ODDS_BESIDE_ANOTHER if crowd.others_late else ODDS_TO_REFUSE
    late = own.late_in(trouble, latency)
    are_many = late >= (1.5 if are_most else MANY_LATE) or (is_refusing and late > 0.5)
    if not (are_many or own.are_too_late(latency, 0.0, odds)):
        return WAIT if own.are_too_late(latency, max(0.0, HICCUP - waiter.waited), odds) else GO
    has_company = crowd.others_late or are_most or late >= MANY_LATE
    is_doubtful = (may_be_first or len(own.ages) == 1) and not has_company
    return WAIT if is_doubtful and own.oldest < LONGEST_WAIT and not is_refusing else None
