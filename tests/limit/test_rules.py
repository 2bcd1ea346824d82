"""The self-tuned limit, through a breaker on a manual clock."""

import logging
import math
from contextlib import suppress
from contextvars import Context

import pytest

from recloser import BulkheadFullError, CircuitBreaker, Registry
from recloser._core.breaker import gate_of
from recloser._core.nesting import Request
from recloser._core.pool import Pool
from recloser._core.rules.latency import Latency, Lessons
from recloser._http.wsgi.request import BlockingRequest
from tests.core.scenes import Call, calls, settings, status


class Visit:
    """A call that is made while serving a request, and ends when it is told to."""

    def __init__(self, breaker, pool=None):
        self.context = Context()
        self.request = self.context.run(lambda: BlockingRequest(pool) if pool else Request())
        self.permit = self.context.run(gate_of(breaker).admit)

    def succeed(self):
        self.permit.returned(None)


def visit(breaker, pool=None):
    with suppress(BulkheadFullError):
        return Visit(breaker, pool)


def warm(breaker, clock, pool=None, seconds=0.1):
    for _ in range(100):
        call = Visit(breaker, pool)
        clock.advance(seconds)
        call.succeed()


def hang(breaker, clock, count, pool=None, apart=0.1):
    visits = []
    for _ in range(count):
        visits.append(visit(breaker, pool))
        clock.advance(apart)
    return visits


@pytest.fixture
def breaker(registry):
    return registry.register("dep")


@pytest.fixture
def pool(clock):
    return Pool(8, lambda: 1, sleep=clock.advance, clock=clock)


# What is usual


def teach(latency, start, end, duration):
    for now in range(start, end):
        latency.take(now, Lessons.of([duration] * 5))


def test_slower_answers_become_usual_within_about_ten_minutes():
    teach(latency := Latency(), 0, 3600, 0.2)
    teach(latency, 3600, 3890, 2)
    assert latency.late_after < 0.4
    teach(latency, 3890, 4220, 2)
    assert latency.late_after > 2


def test_a_young_breakers_late_answers_are_usual_once_one_is_on_time_again():
    latency = Latency()
    for now in range(10):
        latency.take(10 * now, Lessons.of([0.2]))
    for now in (91, 92, 93):
        latency.take(now, Lessons.of([2]))
    assert latency.late_after < 0.4
    latency.take(94, Lessons.of([0.2]))
    assert latency.late_after > 2


def test_nothing_is_late_with_no_history(breaker, clock, pool):
    assert all(hang(breaker, clock, 8, pool, apart=10))


# Threads


def test_a_worker_that_knows_nothing_yet_keeps_to_the_limit(breaker, clock, pool):
    warm(breaker, clock, pool)
    running = hang(breaker, clock, 7, pool)
    assert [bool(each) for each in running] == [True] * 6 + [False]
    newcomer = CircuitBreaker("dep", clock=clock)
    assert not any(hang(newcomer, clock, 1000, pool, apart=0.02))


def test_breakers_whose_clocks_disagree_share_a_pool(breaker, clock, pool):
    ahead = CircuitBreaker("dep", clock=lambda: clock() + 300)
    for each in (breaker, ahead):
        warm(each, clock, pool)
    began, running = clock(), hang(breaker, clock, 6, pool, apart=0)
    assert (len(running), bool(visit(ahead, pool)), clock()) == (6, True, began)


def test_late_calls_hold_three_quarters_of_the_threads(breaker, clock, pool, caplog):
    caplog.set_level(logging.INFO)
    warm(breaker, clock, pool)
    running = hang(breaker, clock, 6, pool)
    began = clock()
    assert visit(breaker, pool) is None
    assert 1 <= clock() - began < 1.1
    began = clock()
    assert (visit(breaker, pool), clock()) == (None, began)
    for call in running:
        call.succeed()
    warm(breaker, clock, pool)
    warm(breaker, clock, pool)
    assert caplog.messages == [
        "Breaker 'dep' limits calls to 6 at a time: "
        "late calls are filling the threads that serve requests",
        "Breaker 'dep' no longer limits calls",
    ]


def test_a_hiccup_refuses_nothing(breaker, clock):
    running = []

    def sleep(seconds):
        clock.advance(seconds)
        if clock() > stall_ends:
            running.pop().succeed()

    warm(breaker, clock, pool := Pool(8, lambda: 1, sleep=sleep, clock=clock))
    running += hang(breaker, clock, 6, pool)
    stall_ends = clock() + 0.5
    assert visit(breaker, pool)
    assert clock() >= stall_ends


def test_answers_that_fill_the_pool_never_become_usual(breaker, clock, pool):
    warm(breaker, clock, pool)
    for _ in range(200):
        running = hang(breaker, clock, 40, pool)
        assert sum(map(bool, running)) == 6
        for call in filter(None, running):
            call.succeed()


def test_a_healthy_dependency_and_a_healthy_key_keep_their_calls(registry, clock, pool):
    family, other = registry.family("dep"), registry.register("other")
    for each in (family["hangs"], family["works"], other):
        warm(each, clock, pool)
    assert not all(hang(family["hangs"], clock, 20, pool))
    began = clock()
    assert (bool(visit(family["works"], pool)), bool(visit(other, pool))) == (True, True)
    assert clock() == began


def test_calls_inside_each_other_hold_one_thread(registry, breaker, pool):
    inner = registry.register("inner")

    def serve():
        BlockingRequest(pool)
        return breaker.call(lambda: (inner.call(pool.held), pool.held())), pool.held()

    assert Context().run(serve) == ((1, 1), 0)


def test_a_stream_lets_its_thread_go_at_its_first_item(breaker, pool):
    def serve():
        BlockingRequest(pool)
        return [(held, pool.held()) for held in breaker(lambda: (yield pool.held()))()]

    assert Context().run(serve) == [(1, 0)]


def test_a_request_gives_back_the_seat_of_a_call_that_was_never_settled(breaker, pool):
    call = Visit(breaker, pool)
    call.context.run(call.request.end)
    assert pool.held() == 0


def test_threads_that_never_come_back_do_not_shut_a_dependency_out(breaker, clock, pool):
    warm(breaker, clock, pool)
    hang(breaker, clock, 6, pool)
    first = next(filter(None, (clock.advance(0.2) or visit(breaker, pool) for _ in range(1000))))
    first.succeed()
    warm(breaker, clock, pool)


@pytest.mark.parametrize(("given", "sent"), [(7, 7), (math.inf, 20)])
def test_a_max_concurrency_that_is_set_stays_exact(breaker, clock, pool, given, sent):
    breaker.configure(max_concurrency=given)
    warm(breaker, clock, pool)
    began = clock()
    assert sum(map(bool, hang(breaker, clock, 20, pool, apart=1))) == sent
    assert clock() == pytest.approx(began + 20)


@pytest.mark.parametrize(
    ("typed", "shown"), [("off", "off"), (" OFF ", "off"), ("inf", "off"), ("auto", None), ("3", 3)]
)
def test_max_concurrency_as_text(monkeypatch, typed, shown):
    monkeypatch.setenv("RECLOSER_BREAKERS__DEP__MAX_CONCURRENCY", typed)
    (registry := Registry()).register("dep", max_concurrency=9)
    assert settings(registry)["max_concurrency"] == shown


def test_shadow_neither_waits_nor_refuses(registry, breaker, clock, pool):
    breaker.configure(shadow=True)
    warm(breaker, clock, pool)
    began = clock()
    assert all(hang(breaker, clock, 60, pool))
    assert clock() == pytest.approx(began + 6)
    assert status(registry)["would_reject"] > 0


# Silence


@pytest.fixture
def silent(breaker, clock):
    warm(breaker, clock)
    running = hang(breaker, clock, 40)
    assert all(running)
    clock.advance(0.1)
    assert visit(breaker) is None
    return running


def test_in_silence_only_a_trial_goes_now_and_then(breaker, clock, silent):
    assert 10 <= sum(map(bool, hang(breaker, clock, 600))) <= 30


def test_any_answer_however_late_ends_a_silence(breaker, clock, silent):
    silent[0].succeed()
    assert all(hang(breaker, clock, 20))


def test_a_job_is_never_refused_for_silence(registry, breaker, silent):
    for call in [Call(breaker) for _ in range(20)]:
        call.succeed()
    assert calls(registry)["rejected"] == 1


@pytest.mark.parametrize("in_request", [False, True], ids=["a job", "one request"])
def test_a_fan_out_of_long_calls_is_no_silence(breaker, clock, in_request):
    warm(breaker, clock)
    context = Context()
    context.run(Request if in_request else int)
    batch = [context.run(gate_of(breaker).admit) for _ in range(200)]
    clock.advance(60)
    assert (len(batch), bool(visit(breaker))) == (200, True)


def test_calls_that_are_meant_to_block_are_no_silence(breaker, clock, pool):
    warm(breaker, clock, pool)
    for _ in range(20):
        Visit(breaker, pool).permit.be_patient()
        clock.advance(1)
    assert (pool.held(), bool(visit(breaker, pool))) == (0, True)


@pytest.mark.parametrize("way", ["reset", "force_closed", "nobody calls"])
def test_a_silence_does_not_outlast(breaker, clock, silent, way):
    for call in silent:
        call.permit.raised(SystemExit())
    clock.advance(120) if way == "nobody calls" else getattr(breaker, way)()
    assert all(hang(breaker, clock, 10))


# Queueing


def end_after(breaker, clock, seconds, count, error=None):
    running = []
    for _ in range(count):
        with suppress(BulkheadFullError):
            running.append(Call(breaker))
    clock.advance(seconds)
    for call in running:
        call.fail(error) if error else call.succeed()
    return len(running)


def test_a_queueing_dependency_gets_fewer_calls_and_then_more_again(breaker, clock):
    breaker.configure(failure_threshold=1000)
    warm(breaker, clock)
    end_after(breaker, clock, 1.8, 20)
    end_after(breaker, clock, 2, 20, TimeoutError())
    assert end_after(breaker, clock, 1, 100) == 10
    assert [end_after(breaker, clock, 0.1, 100) for _ in range(12)][-1] == 100


def test_timeouts_among_quick_answers_are_no_queue(breaker, clock):
    breaker.configure(failure_threshold=1000)
    warm(breaker, clock)
    end_after(breaker, clock, 2, 20, TimeoutError())
    assert end_after(breaker, clock, 0.1, 100) == 100


def test_the_limit_goes_if_fewer_calls_time_out_just_as_often(breaker, clock):
    breaker.configure(failure_threshold=1000)
    warm(breaker, clock)
    for _ in range(10):
        end_after(breaker, clock, 1.8, 15)
        sent = end_after(breaker, clock, 2, 100, TimeoutError())
        for _ in range(5):
            end_after(breaker, clock, 2, 1, TimeoutError())
    assert sent == 100


def test_the_limit_goes_when_answers_are_on_time_again_however_short_the_timeout(breaker, clock):
    breaker.configure(failure_threshold=1000)
    warm(breaker, clock)
    end_after(breaker, clock, 0.2, 4)
    end_after(breaker, clock, 0.21, 5, TimeoutError())
    assert end_after(breaker, clock, 0.15, 20) < 5
    assert [end_after(breaker, clock, 0.15, 20) for _ in range(8)][-1] == 20
