"""Why a circuit changes state, and how that is put into words."""

from enum import Enum
from typing import NamedTuple


class Reason(Enum):
    ONE_FAILURE = "1 failure"
    RUN = "{} failures in a row"
    UNUSUAL_RUN = "{} failures in a row, too many for its usual error rate of {:.0%}"
    RATE = "{:.0f} of {:.0f} calls failed within {:g} s"
    WAIT_OVER = "the wait is over"
    PROBE_FAILED = "a probe failed"
    PROBE_PASSED = "1 probe succeeded"
    PROBES_PASSED = "{} probes succeeded"
    PROBES_IGNORED = "{} probes in a row said nothing either way"
    OUT_OF_DATE = "the trouble was long ago, and calls are waiting"
    OTHERS_ANSWER = "what failed is no longer called, and the other operations answer"
    RAMP = "traffic is coming back gradually after a relapse"
    FORCED_OPEN = "forced open"
    FORCED_CLOSED = "forced closed"
    RESET = "reset"
    OVERRIDE_ENDED = "the override ended"
    OTHER_HOSTS = "calls fail on several hosts, and none has succeeded since"
    A_HOST_SUCCEEDED = "a host's call succeeded"
    OTHER_WORKERS = "so are the other workers"
    RECORDED = "{}"  # A cause that is read from a store has only its text.


class Cause(NamedTuple):
    reason: Reason
    figures: tuple[float | str, ...] = ()

    def __str__(self) -> str:
        return str(self.reason.value.format(*self.figures))
