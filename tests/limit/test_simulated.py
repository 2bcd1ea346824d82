"""The scorecard's targets for calls that take time, on a sample of its traffic."""

from dataclasses import replace
from functools import partial
from statistics import mean

import pytest

from benchmarks.simulated_site import Scene, Site, recloser
from benchmarks.slow_scenes import (
    ASYNC,
    FEW_WORKERS,
    HEALTHY,
    POOLS,
    SYNC_4,
    THREADS_8,
    THREADS_40,
    TROUBLES,
    about,
    changing,
    cold_start,
    lasting_slowdown,
    lost_capacity,
)

pytestmark = pytest.mark.slow

each_pool = pytest.mark.parametrize("server", POOLS, ids=lambda server: server.name)


def play(scene, server, seed=0, **settings):
    return Site(scene, server, partial(recloser, **settings), seed).play()


@each_pool
@pytest.mark.parametrize("rate", [5, 20])
@pytest.mark.parametrize("trouble", TROUBLES)
def test_home_pages_outlive_a_late_dependency(trouble, server, rate):
    assert play(replace(TROUBLES[trouble](server, rate), length=70), server).home >= 0.98


@pytest.mark.parametrize("seed", [3, 16, 32])
def test_a_second_dependency_does_not_take_the_last_worker_before_its_calls_are_late(seed):
    scene = replace(TROUBLES["Two dependencies hang"](SYNC_4, 5), length=40)
    assert play(scene, SYNC_4, seed).home >= 0.98


def test_with_no_limit_they_do_not():
    scene = TROUBLES["All calls slow to 9 s"](THREADS_8, 5)
    assert play(scene, THREADS_8, max_concurrency=float("inf")).home < 0.1


@pytest.mark.parametrize("server", [THREADS_8, THREADS_40], ids=lambda server: server.name)
def test_a_partial_hang_passes_half_of_what_the_best_bulkhead_would(server):
    scene = TROUBLES["20% hang"](server, 20)
    best = mean(play(scene, server, n, max_concurrency=server.size - 1).good for n in range(2))
    assert mean(play(scene, server, n).good for n in range(2)) >= best / 2


@pytest.mark.parametrize("server", [SYNC_4, THREADS_40, ASYNC], ids=lambda server: server.name)
@pytest.mark.parametrize("rate", [5, 20])
def test_a_dependency_that_queues_is_sent_what_it_can_answer(server, rate):
    assert play(lost_capacity(server, rate), server).good >= 0.7 * rate / 3


@pytest.mark.parametrize("rate", [1, 20])
def test_an_async_apps_visitors_get_their_fallback_at_once_in_a_hang(rate):
    scene = TROUBLES["All calls hang"](ASYNC, rate)
    assert mean(play(scene, ASYNC, seed).prompt for seed in range(3)) >= 0.9


@pytest.mark.parametrize("server", [*POOLS, ASYNC], ids=lambda server: server.name)
@pytest.mark.parametrize("traffic", HEALTHY)
def test_healthy_traffic_is_not_refused(traffic, server):
    for rate in (1, 10):
        if scene := HEALTHY[traffic](server, rate):
            assert play(replace(scene, length=120), server).refused <= 0.005


@pytest.mark.parametrize("server", [*FEW_WORKERS, SYNC_4], ids=lambda server: server.name)
def test_a_slowdown_that_a_few_workers_have_room_for_is_not_refused(server):
    assert mean(play(lasting_slowdown(server, 5), server, n).refused for n in range(3)) <= 0.005


@pytest.mark.parametrize("server", [THREADS_8, THREADS_40], ids=lambda server: server.name)
def test_nor_is_one_whose_callers_slow_down_with_it(server):
    scene = Scene(2.5 * server.size, changing(about(0.05), about(2, 0.2)), length=60, surge=0.1)
    assert mean(play(scene, server, n).refused for n in range(6)) <= 0.005


@pytest.mark.parametrize("server", [THREADS_8, THREADS_40], ids=lambda server: server.name)
def test_home_pages_outlive_a_surge_that_slows_the_dependency(server):
    scene = Scene(server.size / 4, changing(about(0.1), about(1)), surge=10)
    assert play(scene, server).home >= 0.98


def test_a_surge_that_a_full_pool_hides_is_found():
    scene = Scene(1, changing(about(0.1), about(4)), surge=10, length=400)
    assert play(scene, SYNC_4, seed=1).home >= 0.85


def test_a_cold_dependency_gets_to_warm_up():
    scene = cold_start(ASYNC, 20)
    assert play(scene, ASYNC).good > 15 > 3 * play(scene, ASYNC, open_timeout=1).good


def test_shadow_refuses_nothing():
    assert play(TROUBLES["All calls hang"](THREADS_8, 5), THREADS_8, shadow=True).refused == 0


@pytest.mark.parametrize(
    ("server", "scene"),
    [
        (SYNC_4, Scene(0.8, changing(about(0.2), about(0.4)), surge=10)),
        (FEW_WORKERS[1], Scene(14, changing(about(0.02), about(0.1)))),
    ],
    ids=["a surge", "a slight slowdown"],
)
def test_a_busy_pool_that_keeps_up_is_not_held_back(server, scene):
    score = play(scene, server)
    assert (score.home >= 0.98, score.refused <= 0.005) == (True, True)
