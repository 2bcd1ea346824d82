"""The scorecard's targets for calls that take time, on a sample of its traffic."""

from dataclasses import replace
from functools import partial
from statistics import mean

import pytest

from benchmarks.simulated_site import Scene, Server, Site, recloser
from benchmarks.slow_scenes import (
    ASYNC,
    FEW_WORKERS,
    HANG,
    HEALTHY,
    POOLS,
    SYNC_4,
    THREADS_8,
    THREADS_40,
    TROUBLES,
    about,
    changing,
    cold_start,
    everyday,
    lasting_slowdown,
    lost_capacity,
    mix,
    slowdown_of_callers_too,
    trouble,
)
from recloser._core.rules.backlog import UNCOUNTED

pytestmark = pytest.mark.slow

TWO_WORKERS = FEW_WORKERS[1]

each_pool = pytest.mark.parametrize("server", POOLS, ids=lambda server: server.name)


def play(scene, server, seed=0, **settings):
    return Site(scene, server, partial(recloser, **settings), seed).play()


@each_pool
@pytest.mark.parametrize("rate", [5, 20])
@pytest.mark.parametrize("kind", TROUBLES)
def test_home_pages_outlive_a_late_dependency(kind, server, rate):
    assert play(replace(TROUBLES[kind](server, rate), length=70), server).home >= 0.98


@pytest.mark.parametrize(("share", "seconds"), [(1, 9), (1, HANG), (0.5, HANG), (0.2, HANG)])
def test_they_do_on_two_workers(share, seconds):
    scene = trouble(share, seconds)(TWO_WORKERS, 5)
    assert mean(play(scene, TWO_WORKERS, seed).home for seed in range(16)) >= 0.98


@pytest.mark.parametrize(("share", "seconds", "rate"), [(0.2, 1, 20), (0.5, 2, 5)])
def test_one_late_call_after_another_is_no_straggler_on_two_workers(share, seconds, rate):
    scene = trouble(share, seconds)(TWO_WORKERS, rate)
    assert mean(play(scene, TWO_WORKERS, seed).home for seed in range(12)) >= 0.98


@pytest.mark.parametrize("seconds", [1, 2, 4])
def test_they_do_when_other_pages_take_time_too(seconds):
    scene = replace(trouble(1, seconds)(SYNC_4, 5), page_seconds=0.06)
    assert mean(play(scene, SYNC_4, seed).home for seed in range(8)) >= 0.98


@pytest.mark.parametrize("server", [TWO_WORKERS, SYNC_4, THREADS_8], ids=lambda server: server.name)
def test_a_pool_that_needs_its_last_thread_every_day_does_not_pause_before_it(server):
    assert play(everyday(server, 0.75), server).held_back < 0.005


def test_nor_does_one_that_has_come_to_need_it():
    three = Server("3 sync workers", 3, 1)
    scene = trouble(1, 0.5)(three, 5)
    assert mean(play(scene, three, seed).home for seed in range(12)) >= 0.98


@pytest.mark.parametrize("seed", [3, 16, 32])
def test_a_second_dependency_does_not_take_the_last_worker_before_its_calls_are_late(seed):
    scene = replace(TROUBLES["Two dependencies hang"](SYNC_4, 5), length=40)
    assert play(scene, SYNC_4, seed).home >= 0.98


@pytest.mark.parametrize("warm_up", [15, 30])
def test_young_breakers_see_two_dependencies_hang(warm_up):
    dependency = changing(about(0.2, 0.1), about(HANG), at=warm_up)
    scene = Scene(5, dependency, dependencies=2, warm_up=warm_up, length=60)
    assert mean(play(scene, SYNC_4, seed).home for seed in range(30)) >= 0.98


def test_the_stragglers_of_two_healthy_dependencies_are_no_hang():
    draw = mix(about(0.005), 0.02, about(3))
    scene = Scene(33, changing(draw, draw), dependencies=2, timeout=HANG, length=180)
    assert mean(play(scene, SYNC_4, seed).refused for seed in range(8)) <= 0.005


def test_a_young_breaker_does_not_take_answers_that_fill_the_pool_for_usual():
    scene = Scene(5, changing(about(0.08), about(1), at=12), warm_up=12, length=60)
    assert mean(play(scene, SYNC_4, seed).home for seed in range(20)) >= 0.98


@pytest.mark.parametrize("server", [SYNC_4, THREADS_8], ids=lambda server: server.name)
def test_a_young_breaker_sees_a_partial_hang(server):
    usual = about(0.08)
    scene = Scene(5, changing(usual, mix(usual, 0.2, lambda _: HANG), at=10), warm_up=10)
    assert mean(play(scene, server, seed).home for seed in range(20)) >= 0.98


def test_a_young_breaker_on_two_workers_sees_a_slowdown_within_a_minute():
    scene = Scene(0.5, changing(about(0.1), about(9), at=120), surge=10, warm_up=120, length=300)
    lost = 1 - mean(play(scene, TWO_WORKERS, seed).home for seed in range(6))
    assert lost * scene.length < 60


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


@pytest.mark.parametrize("server", [TWO_WORKERS, SYNC_4], ids=lambda server: server.name)
@pytest.mark.parametrize(("share", "seconds"), [(0.02, 3), (0.1, 3), (0.3, 3), (0.3, 45)])
def test_long_calls_are_not_refused_while_the_first_of_them_are_running(server, share, seconds):
    draw, rate = mix(about(0.005), share, about(seconds)), 0.5 * server.size / (share * seconds)
    scene = Scene(rate, changing(draw, draw), timeout=HANG, warm_up=0, length=20 * seconds)
    assert mean(play(scene, server, seed).refused for seed in range(12)) <= 0.005


@pytest.mark.parametrize("server", [*FEW_WORKERS, SYNC_4], ids=lambda server: server.name)
def test_a_slowdown_that_a_few_workers_have_room_for_is_not_refused(server):
    assert mean(play(lasting_slowdown(server, 5), server, n).refused for n in range(3)) <= 0.005


@pytest.mark.parametrize("server", [THREADS_8, THREADS_40], ids=lambda server: server.name)
def test_nor_is_one_whose_callers_slow_down_with_it(server):
    scene = Scene(2.5 * server.size, changing(about(0.05), about(2, 0.2)), length=60, surge=0.1)
    assert mean(play(scene, server, n).refused for n in range(6)) <= 0.005


@pytest.mark.parametrize("server", [TWO_WORKERS, *POOLS], ids=lambda server: server.name)
@pytest.mark.parametrize("by", [2, 4, 10])
def test_however_far_they_slow_down(server, by):
    scene = replace(slowdown_of_callers_too(server, 10, by), length=60)
    seeds = range(3 if server is THREADS_40 else 12)
    assert mean(play(scene, server, seed).refused for seed in seeds) <= 0.005


@each_pool
def test_home_pages_outlive_a_surge_that_slows_the_dependency(server):
    scene = Scene(server.size / 4, changing(about(0.1), about(1)), surge=10)
    assert play(scene, server).home >= 0.98


def test_a_surge_that_a_full_pool_hides_is_found():
    scene = Scene(1, changing(about(0.1), about(4)), surge=10, length=400)
    assert play(scene, SYNC_4, seed=1).home >= 0.98


def test_a_quiet_young_breaker_does_not_take_the_slow_answers_of_a_surge_for_usual():
    scene = Scene(0.4, changing(about(0.1), about(2)), surge=10, length=80)
    assert mean(play(scene, SYNC_4, seed).home for seed in range(16)) >= 0.98


@pytest.mark.parametrize("server", [TWO_WORKERS, SYNC_4], ids=lambda server: server.name)
def test_a_queue_that_cannot_be_counted_still_tells_an_overload_from_a_slowdown(
    server, monkeypatch
):
    count = Site._queued
    monkeypatch.setattr(Site, "_queued", lambda site: count(site) and UNCOUNTED)
    assert mean(play(trouble(1, 1)(server, 5), server, n).home for n in range(6)) >= 0.98
    assert mean(play(lasting_slowdown(server, 5), server, n).refused for n in range(6)) <= 0.005


def test_a_cold_dependency_gets_to_warm_up():
    scene = cold_start(ASYNC, 20)
    assert play(scene, ASYNC).good > 15 > 3 * play(scene, ASYNC, open_timeout=1).good


def test_shadow_refuses_nothing():
    assert play(TROUBLES["All calls hang"](THREADS_8, 5), THREADS_8, shadow=True).refused == 0


@pytest.mark.parametrize(
    ("server", "scene"),
    [
        (SYNC_4, Scene(0.8, changing(about(0.2), about(0.4)), surge=10)),
        (TWO_WORKERS, Scene(14, changing(about(0.02), about(0.1)))),
    ],
    ids=["a surge", "a slight slowdown"],
)
def test_a_busy_pool_that_keeps_up_is_not_held_back(server, scene):
    score = play(scene, server)
    assert (score.home >= 0.98, score.refused <= 0.005) == (True, True)
