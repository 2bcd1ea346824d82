"""What a breaker has counted, and a way to run a test on some of the clients."""

import pytest


def counted(breaker):
    """Its totals that are not zero."""
    calls = breaker._read(None).stats.total.calls
    return {outcome: count for outcome, count in calls.items() if count}


def only(*clients):
    return pytest.mark.parametrize("http", clients, indirect=True)
