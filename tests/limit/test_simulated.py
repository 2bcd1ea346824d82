"""The scorecard's targets for calls that take time, on a sample of its traffic."""

from dataclasses import replace
from functools import partial
from statistics import mean

import pytest

from benchmarks.simulated_site import Site, recloser
from benchmarks.slow_scenes import (
    ASYNC,
    HANG,
    HEALTHY,
    MIXES,
    POOLS,
    SYNC_4,
    THREADS_8,
    THREADS_16,
    THREADS_40,
    TINY_POOLS,
    TROUBLES,
    Scene,
    about,
    changing,
    cold_start,
    everyday,
    lasting_slowdown,
    logins_beside_reports,
    lost_capacity,
    mix,
    slowdown_of_callers_too,
    trouble,
)
from recloser._threads.listen_queue import UNCOUNTED

pytestmark = pytest.mark.slow

# docs/scorecard.md publishes these two, and says why.
MISSES = [("Two dependencies hang", SYNC_4), ("The same, on ten routes", SYNC_4)]


def on_each(servers):
    return pytest.mark.parametrize("server", servers, ids=lambda server: server.name)


def expect_a_miss(request, why):
    """The target stands, and the test fails once it is met, so that the scorecard is corrected."""
    request.applymarker(pytest.mark.xfail(reason=why, strict=True, raises=AssertionError))


def play(scene, server, seed=0, **settings):
    return Site(scene, server, partial(recloser, **settings), seed).play()


@pytest.mark.parametrize("rate", [5, 20])
@pytest.mark.parametrize(
    ("kind", "server"),
    [
        pytest.param(kind, server, id=f"{kind}-{server.name}")
        for kind in TROUBLES
        for server in (*POOLS, THREADS_16)
        if (kind, server) not in MISSES and (server != THREADS_16 or kind in MIXES)
    ],
)
def test_home_pages_outlive_a_slow_dependency(request, kind, server, rate):
    if (kind, server, rate) == ("30% slow to 3 s", SYNC_4, 5):
        expect_a_miss(request, "calls of 3 s pass for a healthy dependency's long calls")
    assert play(replace(TROUBLES[kind](server, rate), length=70), server).home >= 0.98


def test_on_average_they_outlive_slow_calls_that_could_be_healthy():
    scene = TROUBLES["30% slow to 3 s"](SYNC_4, 5)
    assert mean(play(scene, SYNC_4, seed).home for seed in range(6)) >= 0.98


@on_each(TINY_POOLS)
@pytest.mark.parametrize("share", [1, 0.5])
def test_on_a_tiny_pool_they_outlive_a_hang_after_its_first_seconds(request, server, share):
    if server.size == 2:
        expect_a_miss(request, "a hang takes both workers if it begins while they count as busy")
    scene = trouble(share, HANG)(server, 5)
    assert mean(play(scene, server, seed).home for seed in range(8)) >= 0.95


@pytest.mark.parametrize("share", [1, 0.5])
def test_two_workers_that_are_seldom_busy_outlive_a_hang(share):
    server, usual = TINY_POOLS[0], about(0.04)
    scene = Scene(5, changing(usual, mix(usual, share, about(HANG))))
    assert mean(play(scene, server, seed).home for seed in range(8)) >= 0.95


@pytest.mark.parametrize("seconds", [1, 2, 4])
def test_they_do_when_other_pages_take_time_too(seconds):
    scene = replace(trouble(1, seconds)(SYNC_4, 5), page_seconds=0.06)
    assert mean(play(scene, SYNC_4, seed).home for seed in range(8)) >= 0.98


@on_each([SYNC_4, THREADS_8])
@pytest.mark.parametrize(("share", "seconds"), [(1, 1), (0.2, HANG)])
def test_they_do_seconds_after_the_server_has_started(server, share, seconds):
    usual = about(0.08)
    scene = Scene(10, changing(usual, mix(usual, share, about(seconds)), at=5), warm_up=5)
    assert mean(play(scene, server, seed).home for seed in range(8)) >= 0.98


@on_each(POOLS)
def test_they_do_in_a_surge_that_slows_the_dependency(server):
    scene = Scene(server.size / 4, changing(about(0.1), about(1)), surge=10)
    assert play(scene, server).home >= 0.98


def test_with_no_limit_they_do_not():
    scene = TROUBLES["All calls slow to 9 s"](THREADS_8, 5)
    assert play(scene, THREADS_8, max_concurrency=float("inf")).home < 0.1


@on_each([THREADS_8, THREADS_40])
def test_a_partial_hang_passes_half_of_what_the_best_bulkhead_would(server):
    scene = TROUBLES["20% hang"](server, 20)
    best = mean(play(scene, server, n, max_concurrency=server.size - 1).good for n in range(2))
    assert mean(play(scene, server, n).good for n in range(2)) >= best / 2


@on_each([SYNC_4, THREADS_40, ASYNC])
@pytest.mark.parametrize("rate", [5, 20])
def test_a_dependency_that_queues_is_sent_what_it_can_answer(server, rate):
    assert play(lost_capacity(server, rate), server).good >= 0.7 * rate / 3


@pytest.mark.parametrize("rate", [1, 20])
def test_an_async_apps_visitors_get_their_fallback_at_once_in_a_hang(rate):
    scene = TROUBLES["All calls hang"](ASYNC, rate)
    assert mean(play(scene, ASYNC, seed).prompt for seed in range(3)) >= 0.9


@on_each([*TINY_POOLS, *POOLS, ASYNC])
@pytest.mark.parametrize("traffic", HEALTHY)
def test_healthy_traffic_is_not_refused(traffic, server):
    for rate in (1, 10):
        if scene := HEALTHY[traffic](server, rate):
            refused = play(replace(scene, length=120), server).refused
            assert refused <= (0.01 if server in TINY_POOLS else 0.005)


@on_each([*TINY_POOLS, *POOLS])
def test_every_login_is_served_in_time_beside_reports(server):
    assert play(logins_beside_reports(server, 10), server).good_share == 1


@on_each([*TINY_POOLS, SYNC_4])
def test_a_slowdown_that_a_few_workers_have_room_for_is_not_refused(server):
    assert mean(play(lasting_slowdown(server, 5), server, n).refused for n in range(3)) <= 0.005


@on_each([TINY_POOLS[0], *POOLS])
@pytest.mark.parametrize("by", [2, 4, 10])
def test_nor_is_one_whose_callers_slow_down_with_it(server, by):
    scene = replace(slowdown_of_callers_too(server, 10, by), length=60)
    seeds = range(3 if server is THREADS_40 else 12)
    assert mean(play(scene, server, seed).refused for seed in seeds) <= 0.005


@on_each([TINY_POOLS[0], SYNC_4, THREADS_8])
def test_a_pool_that_needs_its_last_thread_every_day_keeps_up(server):
    score = play(everyday(server, 0.75), server)
    assert (score.home, score.good_share, score.held_back < 0.015) == (1, 1, True)


@pytest.mark.parametrize(
    ("server", "scene"),
    [
        (SYNC_4, Scene(0.8, changing(about(0.2), about(0.4)), surge=10)),
        (TINY_POOLS[0], Scene(14, changing(about(0.02), about(0.1)))),
    ],
    ids=["a surge", "a slight slowdown"],
)
def test_a_busy_pool_that_keeps_up_is_not_held_back(server, scene):
    score = play(scene, server)
    assert (score.home >= 0.98, score.refused <= 0.005) == (True, True)


def test_a_queue_that_cannot_be_counted_still_tells_trouble_from_stragglers(monkeypatch):
    count = Site._queued
    monkeypatch.setattr(Site, "_queued", lambda site: count(site) and UNCOUNTED)
    for seconds in (1, 9, HANG):
        assert mean(play(trouble(1, seconds)(SYNC_4, 5), SYNC_4, n).home for n in range(6)) >= 0.98
    for traffic in ("A long tail", "5 ms, with 3 s in 2%", "Half-second stalls"):
        assert play(HEALTHY[traffic](SYNC_4, 10), SYNC_4).refused <= 0.005


def test_a_cold_dependency_gets_to_warm_up():
    scene = cold_start(ASYNC, 20)
    assert play(scene, ASYNC).good > 15 > 3 * play(scene, ASYNC, open_timeout=1).good


def test_shadow_refuses_nothing():
    assert play(TROUBLES["All calls hang"](THREADS_8, 5), THREADS_8, shadow=True).refused == 0
