"""Whatever a pool's workers know and meet, the limit raises nothing but its refusals."""

import json
import math
import random
from contextlib import suppress
from functools import partial

import pytest

from benchmarks.simulated_site import Schedule
from recloser import BreakerError, CircuitBreaker
from recloser._http.wsgi.request import BlockingRequest
from recloser._threads.pool import Pool
from recloser._threads.pool_table import PoolTable

pytestmark = pytest.mark.slow

SECONDS = [0, 1e-6, 0.003, 0.1, 0.1, 1, 9, 100, 1e8]
ENDINGS = [None, None, None, TimeoutError, ConnectionError]
SETTINGS = [
    *[{}] * 5,
    {"shadow": True},
    {"slow_call": 1},
    {"failure_rate": 0.5},
    {"max_concurrency": math.inf},
]


def work(schedule, pool, dice, moods):
    """A worker that learns alone, and now and then is replaced by one that knows nothing."""

    def dependency(name):
        seconds, error = dice.choice(moods[name])
        schedule.sleep(seconds)
        if error:
            raise error

    for number in range(200):
        if number == 0 or dice.random() < 0.02:
            settings = dice.choice(SETTINGS)
            breakers = [CircuitBreaker(x, clock=schedule.clock, **settings) for x in "ab"]
        breaker = dice.choice(breakers)
        if dice.random() < 0.01:
            moods[breaker.name] = [(dice.choice(SECONDS), dice.choice(ENDINGS)) for _ in range(2)]
        request = BlockingRequest(dice.choice(["GET", "POST"]), dice.choice("xyz"), pool=pool)
        for _ in range(dice.choice([1, 1, 2])):
            with suppress(BreakerError, TimeoutError, ConnectionError):
                breaker.call(dependency, breaker.name)
        request.end()
        if dice.random() < 0.1:
            json.dumps(breaker.status(), allow_nan=False)
        schedule.sleep(dice.choice([0, 0.01, 0.3]))


@pytest.mark.parametrize("seed", range(40))
def test_calls_end_in_their_own_way_or_are_refused_and_leave_no_seat(seed):
    dice, schedule, table = random.Random(seed), Schedule(), PoolTable()
    workers, moods = dice.choice([2, 3, 4, 8]), {name: [(0.1, None)] for name in "ab"}
    for place in range(workers):
        queued = partial(dice.choice, [0, 0, 1, 2, 30, 2048])
        pool = Pool(workers, queued, table, [place], schedule.sleep, schedule.clock)
        schedule.start(partial(work, schedule, pool, dice, moods))
    schedule.run()
    assert table.calls() == {}
