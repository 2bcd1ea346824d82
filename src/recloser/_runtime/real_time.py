"""The clock that deadlines go by, which has to agree with the waits of sockets and locks.

`time.monotonic` does not always: freezegun stops it, and on Windows it may tick every 15.6 ms.
"""

import sys
import time
from functools import partial
from types import BuiltinFunctionType

if sys.platform == "win32":
    # The wrapper hides it from freezegun, which replaces it in every module.
    now = partial(time.perf_counter)
else:
    now = partial(time.clock_gettime, time.CLOCK_MONOTONIC)

# A wait that goes by `time.monotonic` can end this many seconds early.
TICK = time.get_clock_info("monotonic").resolution


def is_monotonic_replaced() -> bool:
    """Whether a test has taken over `time.monotonic`, and with it asyncio's timers."""
    return type(time.monotonic) is not BuiltinFunctionType
