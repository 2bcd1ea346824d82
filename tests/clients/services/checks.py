"""What the tests of these clients assert again and again."""

import time
from contextlib import contextmanager

import pytest

from recloser import CallTimeoutError
from tests.clients.counts import counted

LIMIT = 0.2
GRACE = 0.7  # for a busy machine. Every wait that a test cuts short would last a second or more


def only(*services):
    return pytest.mark.parametrize("service", services, indirect=True)


def verdicts(breaker):
    """Less what was ignored, as a checkout is if the machine is slow to run its statement."""
    return {outcome: count for outcome, count in counted(breaker).items() if outcome != "ignored"}


def warmed_up(service, breaker, call_timeout=LIMIT):
    """Imports and a first connection take long, so they come before the limit."""
    service.ask()
    breaker.configure(call_timeout=call_timeout)
    return breaker


@contextmanager
def at_the_deadline(service, seconds=LIMIT):
    started = time.monotonic()
    with pytest.raises(CallTimeoutError) as caught:
        yield
    assert seconds <= time.monotonic() - started < seconds + GRACE
    assert isinstance(caught.value, service.timeout_error)
