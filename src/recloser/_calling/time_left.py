"""The deadline, for code that has to hand it on to a driver."""

import math

from .._breaker import Call, open_scopes
from .._runtime import real_time
from .._runtime.timed_work import all_work


def time_left() -> float | None:
    """The seconds until the nearest `call_timeout` around here runs out, or None if there is none.

    It is 0 once that has run out. Take care: some drivers take 0 to mean that there is no limit.
    """
    now = real_time.now()
    left = [work.due - now for work in all_work() if work.due > now or work.is_late()]
    left += [call.time_until_late() for call in open_scopes() if isinstance(call, Call)]
    nearest = min(left, default=math.inf)
    return None if nearest == math.inf else max(0.0, nearest)
