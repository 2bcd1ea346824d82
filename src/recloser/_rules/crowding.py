"""Whether a call may take one more of the threads that serve requests.

It measures the harm and predicts nothing. docs/settings.md gives this rule in words.
"""

from enum import Enum, auto
from typing import NamedTuple

from .operations import SLOWER, Timing

SHARE = 0.75  # Any call may take a thread while less than this share is in use.
BRIEF = 0.25  # Visitors do not notice a delay of this many seconds.
STUCK = 1.5  # A slow call is stuck once it takes this many times its operation's longest answer.
BACKED_UP = 1.5  # Calls are refused once the server's queue has waited this many seconds.
LONGEST_WAIT = 5.0  # A call that has waited this many seconds is sent or refused.
# A call waits this many seconds for the last thread, behind calls that are not slow yet.
SHORT_WAIT = 2.0
HOLD = 3.0  # Refusals, and the time spent waiting, are remembered for this many seconds.
# A pool whose waits take more than this share of one thread's time is busy, and needs every thread.
WAITING_SHARE = 0.2
FEW = 3  # A healthy dependency's long calls can hold this many threads by chance.
LOST = 60.0  # Slow calls older than this many seconds may never end, so one more is let through.


class Verdict(Enum):
    GO = auto()
    WAIT = auto()
    REFUSE = auto()


GO, WAIT, REFUSE = Verdict


class PooledCall(NamedTuple):
    """A call that holds a thread, or wants one. Names are numbers, so that workers can share it.

    Attributes:
        operation: 0 for every operation that has no record.
        page: Its request's method and path.
        must_go: Whether it cannot be refused, being the rest of a request or of a transaction.
        slow_after: The age at which it is slow.
        ends_within: The age by which its operation's calls are known to end. It is 0 if nothing
            is known, and such a call is stuck as soon as it is slow.
        sent: When it was sent, or for one that wants a thread, the present time.
        is_between_calls: Whether the call ended, at `sent`, in a request that must be finished. Its
            thread stays reserved, because the request's next call cannot be refused.
    """

    dependency: int
    operation: int
    page: int
    must_go: bool
    slow_after: float
    ends_within: float
    is_between_calls: bool
    sent: float

    def is_slow(self, now: float) -> bool:
        return not self.is_between_calls and now - self.sent >= self.slow_after

    def is_undecided(self, now: float) -> bool:
        """Whether a short wait will show how it goes."""
        if self.is_between_calls:
            return now - self.sent < BRIEF
        return 0 < self.sent + self.slow_after - now < SHORT_WAIT


class Crowd(NamedTuple):
    """A pool of threads at one moment.

    Attributes:
        queued_for: How long the first request in the server's queue has waited, if there is one.
        refused_at: When a call to this dependency was last refused.
        waits_made_up_at: When the pool will have made up for the time that its calls have waited.
    """

    threads: int
    calls: list[PooledCall]
    queued_for: float | None
    refused_at: float
    waits_made_up_at: float


def judge(now: float, call: PooledCall, waited: float, crowd: Crowd) -> Verdict:
    """Decide whether a call goes, waits or is refused. It has waited for `waited` seconds."""
    if len(crowd.calls) < unrestricted_threads(crowd.threads) or crowd.threads == 1:
        return GO
    is_last_thread = len(crowd.calls) >= crowd.threads - 1
    is_refusing = now - crowd.refused_at < HOLD
    own = [each for each in crowd.calls if each.dependency == call.dependency]
    slow = [each for each in own if each.is_slow(now)]
    is_stuck = any(now - each.sent > STUCK * each.ends_within for each in slow)

    if against := _counting_against(call, slow, own):
        youngest = now - max(each.sent for each in against)
        if youngest > LOST and not is_last_thread:
            return GO
        if is_refusing and (is_stuck or crowd.queued_for is not None):
            return REFUSE
        is_backed_up = (crowd.queued_for or 0) > BACKED_UP and crowd.threads > FEW
        if is_backed_up or waited > LONGEST_WAIT:
            return REFUSE
        if not is_refusing and _are_stragglers(now, against):
            return GO
        return WAIT if is_last_thread or is_stuck else GO

    # A hang can fill the pool before any call is slow, and a call that is sent cannot be taken
    # back. So the last thread is kept while calls are about to be slow, and would then count.
    is_undecided = any(each.is_undecided(now) for each in own)
    if not (is_last_thread and is_undecided and _counting_against(call, own, own)):
        return GO
    if is_refusing or is_stuck:
        return WAIT if waited < LONGEST_WAIT else GO
    is_busy = crowd.waits_made_up_at - now > HOLD
    return WAIT if waited < SHORT_WAIT and not is_busy else GO


def _counting_against(
    call: PooledCall, slow: list[PooledCall], own: list[PooledCall]
) -> list[PooledCall]:
    """Those of a dependency's slow calls that are a reason to hold this one back."""
    # Slow calls must be most of the dependency's calls, even after this one is added.
    if len(slow) < len(own) and len(slow) <= (len(own) + 1) / 2:
        return []
    operations = {each.operation for each in slow}
    # A call that must go can be kept back only by stopping its request at an earlier call. If an
    # operation that has a record is slow in such calls on several pages, any page may lead to it.
    pages = {each.page for each in slow if each.must_go and each.operation != 0}
    if len(operations) > 1 or len(pages) > 1:
        return slow
    return [each for each in slow if each.operation == call.operation or each.page == call.page]


def _are_stragglers(now: float, slow: list[PooledCall]) -> bool:
    """Whether these are a few normal long calls, so that waiting would only back the queue up.

    If the oldest is about to outlast every answer, a moment's wait will tell.
    """
    ends_within = max(each.ends_within for each in slow)
    time_left = min(each.sent for each in slow) + ends_within - now
    return len(slow) <= FEW and BACKED_UP < ends_within < LONGEST_WAIT and time_left > BRIEF


def made_up_at_after(now: float, waited: float, made_up_at: float) -> float:
    """The new `waits_made_up_at`, after a call has waited `waited` seconds and then been sent."""
    return min(max(now, made_up_at) + waited / WAITING_SHARE, now + 2 * HOLD)


def unrestricted_threads(threads: int) -> int:
    """How many of a pool's threads any call may take."""
    return max(1, int(threads * SHARE))


def slow_after(timing: Timing) -> float:
    """The age at which a call of this operation is slow."""
    return max(BRIEF, SLOWER * timing.usual)


def slow_in_pool_after(timing: Timing, threads: int) -> float:
    """The age at which a call is slow, or 0 if its operation's latest calls were slow on average.

    In a tiny pool one long call looks like a hang, so there it has to outlast every answer by far.
    """
    if threads <= FEW:
        return max(BRIEF, SLOWER * timing.longest)
    after = slow_after(timing)
    return after if timing.lately <= after else 0.0


def ends_within(timing: Timing) -> float:
    """The operation's longest answer, or 0 if calls have lately run past that and failed."""
    return timing.longest if timing.lately <= timing.longest else 0.0
