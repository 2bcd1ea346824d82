"""What a new breaker makes of a call that raises."""

import pytest

from recloser import CircuitOpenError, Registry
from recloser.testing import ManualClock
from tests.core.scenes import calls, throw


def raised_by(work, *args, **kwargs):
    with pytest.raises(Exception) as caught:  # noqa: PT011
        work(*args, **kwargs)
    return caught.value


def outcome(error, **settings):
    registry = Registry(clock=ManualClock())
    assert raised_by(registry.register("dep", **settings).call, throw, error) is error
    [counted] = calls(registry)
    return counted


def wait_after(error):
    breaker = Registry(clock=ManualClock()).register("dep", failure_threshold=1)
    raised_by(breaker.call, throw, error)
    rejection = raised_by(breaker.call, int)
    assert isinstance(rejection, CircuitOpenError)
    return rejection.retry_after
