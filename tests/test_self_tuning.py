"""The scorecard's targets, on a sample of its traffic."""

from statistics import mean, median

import pytest

from benchmarks.traffic import FLAKY, OUTAGES, play, recloser

pytestmark = pytest.mark.slow

SEEDS = {1: 20, 10: 5, 100: 1}


def scores(traffic, rate):
    return [play(traffic, recloser, rate, seed) for seed in range(SEEDS[rate])]


@pytest.mark.parametrize("rate", SEEDS)
@pytest.mark.parametrize("traffic", FLAKY, ids=lambda traffic: traffic.name)
def test_a_flaky_dependency_keeps_its_good_calls(traffic, rate):
    assert mean(score.refused for score in scores(traffic, rate)) <= 0.02


@pytest.mark.parametrize("rate", SEEDS)
@pytest.mark.parametrize("traffic", OUTAGES, ids=lambda traffic: traffic.name)
def test_an_outage_is_spared_and_soon_over(traffic, rate):
    played = scores(traffic, rate)
    assert max(score.reached for score in played) <= 90
    # In a brownout a probe can be unlucky any number of times.
    typical = median if traffic.errors(0) else max
    assert typical(score.delay for score in played) <= traffic.allowed_delay
