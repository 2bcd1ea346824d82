"""The self-tuned limit, through a breaker on a manual clock."""

import logging
import math
from contextlib import suppress
from contextvars import Context

import pytest

from recloser import BulkheadFullError, CircuitBreaker, Registry
from recloser._breaker import Request, gate_of
from recloser._http.wsgi.request import BlockingRequest
from recloser._threads.pool import Pool
from recloser._threads.pool_table import PoolTable
from tests.core.scenes import Call, calls, fail, settings, status


class Visit:
    """A request with one call in progress, which ends when it is told to."""

    def __init__(self, breaker, pool=None, operation="call", line=None):
        method, path = (line or f"GET /{operation}").split()
        self.context, self.breaker = Context(), breaker
        self.request = self.context.run(BlockingRequest, method, path, pool=pool)
        try:
            self.call(operation)
        except BulkheadFullError:
            self.context.run(self.request.end)
            raise

    def call(self, operation):
        self.latest = self.context.run(gate_of(self.breaker).admit, operation, by_route=False)

    def succeed(self):
        self.latest.returned(None)
        self.context.run(self.request.end)

    def go_on_to(self, operation):
        self.latest.returned(None)
        self.call(operation)
        return self


def visit(*args, **kwargs):
    with suppress(BulkheadFullError):
        return Visit(*args, **kwargs)


def warm(breaker, clock, pool=None, seconds=0.1, operation="call"):
    for _ in range(100):
        call = Visit(breaker, pool, operation)
        clock.advance(seconds)
        call.succeed()


def hang(breaker, clock, count, pool=None, apart=0.1, **about):
    visits = []
    for _ in range(count):
        visits.append(visit(breaker, pool, **about))
        clock.advance(apart)
    return visits


@pytest.fixture
def breaker(registry):
    return registry.register("dep")


@pytest.fixture
def pool(clock):
    return Pool(8, lambda: 1, sleep=clock.advance, clock=clock)


# Threads


def test_it_needs_no_history(breaker, clock, pool):
    assert [bool(each) for each in hang(breaker, clock, 8, pool, apart=1)] == [True] * 6 + [
        False
    ] * 2


def test_a_new_worker_knows_the_operations_that_the_others_have_timed(clock):
    table = PoolTable()
    pools = [Pool(4, lambda: 1, table, [n], clock.advance, clock) for n in range(4)]
    *old, new = [(CircuitBreaker("dep", clock=clock), pool) for pool in pools]
    warm(old[0][0], clock, old[0][1], operation="login")
    running = [Visit(*worker, "report") for worker in old]
    clock.advance(1)
    assert (len(running), visit(*new, "report"), bool(visit(*new, "login"))) == (3, None, True)


def test_breakers_whose_clocks_disagree_share_a_pool(breaker, clock, pool):
    ahead = CircuitBreaker("dep", clock=lambda: clock() + 300)
    for each in (breaker, ahead):
        warm(each, clock, pool)
    began, running = clock(), hang(breaker, clock, 6, pool, apart=0)
    assert (len(running), bool(visit(ahead, pool)), clock()) == (6, True, began)


def test_slow_calls_hold_three_quarters_of_the_threads(breaker, clock, pool, caplog):
    caplog.set_level(logging.INFO)
    warm(breaker, clock, pool)
    running = hang(breaker, clock, 6, pool, apart=0.2)
    began = clock()
    assert visit(breaker, pool) is None
    assert 1.5 <= clock() - began < 1.6
    began = clock()
    assert (visit(breaker, pool), clock()) == (None, began)
    for call in running:
        call.succeed()
    warm(breaker, clock, pool)
    warm(breaker, clock, pool)
    assert caplog.messages == [
        "Breaker 'dep' limits calls to 6 at a time: "
        "slow calls are filling the threads that serve requests; "
        "it refused operation 'call' for 'GET /call'",
        "Breaker 'dep' no longer limits calls",
    ]


def test_with_nobody_queueing_a_call_waits_five_seconds_for_a_thread(breaker, clock):
    pool = Pool(8, lambda: 0, sleep=clock.advance, clock=clock)
    hang(breaker, clock, 6, pool, apart=0.4)
    began = clock()
    assert (visit(breaker, pool), round(clock() - began, 1)) == (None, 5)


def test_a_queue_that_keeps_moving_is_not_backed_up(breaker, clock):
    def sleep(seconds):
        clock.advance(seconds)
        pool.table.count_request()

    pool = Pool(8, lambda: 20, sleep=sleep, clock=clock)
    hang(breaker, clock, 6, pool, apart=0.4)
    began = clock()
    assert (visit(breaker, pool), round(clock() - began, 1)) == (None, 5)


@pytest.mark.parametrize(
    ("slow", "operation", "line", "goes"),
    [
        (["a"], "b", "GET /b", True),
        (["a"], "a", "GET /b", False),
        (["a"], "b", "GET /a", False),
        (["a", "b"], "c", "GET /c", False),
        (["new", "newer"], "a", "GET /a", True),
        (["new", "newer"], "newest", "GET /a", False),
    ],
)
def test_what_slow_calls_count_against(breaker, clock, pool, slow, operation, line, goes):
    for each in "abc":
        warm(breaker, clock, pool, operation=each)
    running = [Visit(breaker, pool, each) for each in slow * (6 // len(slow))]
    clock.advance(1)
    assert (len(running), bool(visit(breaker, pool, operation, line))) == (6, goes)


@pytest.mark.parametrize(("operation", "waits"), [("a", True), ("b", False)])
def test_the_last_thread_is_kept_only_from_calls_that_the_young_ones_would_count_against(
    breaker, clock, operation, waits
):
    pool = Pool(4, lambda: 0, sleep=clock.advance, clock=clock)
    for each in "ab":
        warm(breaker, clock, pool, seconds=0.5, operation=each)
    hang(breaker, clock, 3, pool, operation="a")
    began = clock()
    visit(breaker, pool, operation)
    assert (clock() > began) is waits


def test_calls_are_slow_by_their_own_operations_usual_time(breaker, clock, pool):
    warm(breaker, clock, pool, seconds=12, operation="report")
    assert all(hang(breaker, clock, 8, pool, apart=1, operation="report"))


@pytest.mark.parametrize("given", [{}, {"failure_threshold": 5}])
@pytest.mark.parametrize(("method", "goes"), [("POST", True), ("GET", False)])
def test_a_request_that_changes_things_is_finished(breaker, clock, pool, given, method, goes):
    breaker.configure(**given)
    order = Visit(breaker, pool, line=f"{method} /order")
    order.latest.returned(None)
    hang(breaker, clock, 7, pool, apart=1)
    began = clock()
    with suppress(BulkheadFullError):
        order.call("call")
    assert (not order.latest.done, clock()) == (goes, began)


def test_such_a_request_counts_as_holding_its_thread_between_calls(breaker, pool):
    order = Visit(breaker, pool, line="POST /order")
    order.latest.returned(None)
    assert pool.held() == 1
    order.context.run(order.request.end)
    assert pool.held() == 0


def test_threads_between_calls_hold_up_no_other_dependency(registry, breaker, clock):
    pool = Pool(4, lambda: 0, sleep=clock.advance, clock=clock)
    warm(api := registry.register("api"), clock, pool)
    for _ in range(2):
        Visit(breaker, pool, line="POST /order").latest.returned(None)
    running, began = Visit(api, pool), clock()
    assert (bool(running), bool(visit(api, pool)), clock()) == (True, True, began)


def test_nor_do_they_make_one_long_call_most_of_a_dependencys(breaker, clock):
    warm(breaker, clock, pool := Pool(4, lambda: 0, sleep=clock.advance, clock=clock))
    for _ in range(2):
        Visit(breaker, pool, line="POST /upload").latest.returned(None)
    hang(breaker, clock, 1, pool, apart=2)
    began = clock()
    assert (bool(visit(breaker, pool)), clock()) == (True, began)


@pytest.mark.parametrize(("routes", "goes"), [("a", True), ("ab", False)])
def test_calls_that_must_go_and_are_slow_on_two_routes_count_against_all(
    breaker, clock, pool, routes, goes
):
    for each in ("session", "call"):
        warm(breaker, clock, pool, operation=each)
    for route in routes * (6 // len(routes)):
        Visit(breaker, pool, "session", f"POST /{route}").go_on_to("call")
    clock.advance(1)
    assert bool(visit(breaker, pool, "session", "POST /c")) is goes


def test_two_registries_breakers_of_one_name_are_told_apart(clock, pool):
    slow, other = (Registry(namespace=x, clock=clock).register("db") for x in ("a", "b"))
    assert not all(hang(slow, clock, 7, pool, apart=1))
    began = clock()
    assert (bool(visit(other, pool)), clock()) == (True, began)


def test_a_hiccup_refuses_nothing(breaker, clock):
    running = []

    def sleep(seconds):
        clock.advance(seconds)
        if clock() > stall_ends:
            running.pop().succeed()

    warm(breaker, clock, pool := Pool(8, lambda: 1, sleep=sleep, clock=clock))
    running += hang(breaker, clock, 6, pool, apart=0.2)
    stall_ends = clock() + 0.5
    assert visit(breaker, pool)
    assert clock() >= stall_ends


def test_answers_that_fill_the_pool_never_become_usual(breaker, clock, pool):
    warm(breaker, clock, pool)
    for _ in range(200):
        running = hang(breaker, clock, 20, pool, apart=0.2)
        assert sum(map(bool, running)) < 8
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
        BlockingRequest("GET", "/", pool=pool)
        return breaker.call(lambda: (inner.call(pool.held), pool.held())), pool.held()

    assert Context().run(serve) == ((1, 1), 0)


def test_a_stream_lets_its_thread_go_at_its_first_item(breaker, pool):
    def serve():
        BlockingRequest("GET", "/", pool=pool)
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


def test_operations_with_no_record_start_no_silence(breaker, clock):
    warm(breaker, clock, operation="embed")
    assert all(hang(breaker, clock, 20, apart=2, operation="complete"))


def test_silence_goes_by_each_operations_own_time(breaker, clock):
    warm(breaker, clock, seconds=40, operation="complete")
    warm(breaker, clock, operation="embed")
    assert all(hang(breaker, clock, 20, apart=2, operation="complete"))


@pytest.mark.parametrize("has_record", [True, False])
def test_the_send_that_would_answer_four_long_polls_goes(breaker, clock, has_record):
    for operation in ("poll", "send") if has_record else ("poll",):
        warm(breaker, clock, operation=operation)
    assert all(hang(breaker, clock, 4, operation="poll"))
    clock.advance(10)
    assert visit(breaker, operation="poll") is None
    assert visit(breaker, operation="send")


def test_in_silence_spared_calls_go_one_at_a_time_until_three_have_failed(breaker, clock):
    for operation in "abcde":
        warm(breaker, clock, operation=operation)
    hang(breaker, clock, 4, operation="a")
    clock.advance(10)
    first = Visit(breaker, operation="b")
    assert visit(breaker, operation="c") is None
    for operation in "cd":
        clock.advance(1)
        first.latest.raised(TimeoutError())
        first = Visit(breaker, operation=operation)
    clock.advance(1)
    first.latest.raised(TimeoutError())
    assert visit(breaker, operation="e") is None


def test_a_request_that_changes_things_is_finished_in_a_silence(breaker, clock):
    warm(breaker, clock)
    order = Visit(breaker, line="POST /order")
    order.latest.returned(None)
    assert not all(hang(breaker, clock, 50))
    order.call("call")
    assert not order.latest.done


def test_a_job_is_never_refused_for_silence(registry, breaker, silent):
    for call in [Call(breaker) for _ in range(20)]:
        call.succeed()
    assert calls(registry)["rejected"] == 1


@pytest.mark.parametrize("in_request", [False, True], ids=["a job", "one request"])
def test_a_fan_out_of_long_calls_is_no_silence(breaker, clock, in_request):
    warm(breaker, clock)
    context = Context()
    context.run(Request if in_request else int)
    batch = [context.run(gate_of(breaker).admit, "call", by_route=False) for _ in range(200)]
    clock.advance(60)
    assert (len(batch), bool(visit(breaker))) == (200, True)


def test_calls_that_are_meant_to_block_are_no_silence(breaker, clock, pool):
    warm(breaker, clock, pool)
    for _ in range(20):
        Visit(breaker, pool).latest.mark_long_poll()
        clock.advance(1)
    assert (pool.held(), bool(visit(breaker, pool))) == (0, True)


@pytest.mark.parametrize("way", ["reset", "force_closed", "nobody calls"])
def test_a_silence_does_not_outlast(breaker, clock, silent, way):
    for call in silent:
        call.latest.raised(SystemExit())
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


def warm_up(breaker, clock):
    for _ in range(100):
        end_after(breaker, clock, 0.1, 1)


def test_a_queueing_dependency_gets_fewer_calls_and_then_more_again(breaker, clock):
    breaker.configure(failure_threshold=1000)
    warm_up(breaker, clock)
    end_after(breaker, clock, 1.8, 20)
    end_after(breaker, clock, 2, 20, TimeoutError())
    assert end_after(breaker, clock, 1, 100) == 10
    assert [end_after(breaker, clock, 0.1, 100) for _ in range(12)][-1] == 100


def test_timeouts_among_quick_answers_are_no_queue(breaker, clock):
    breaker.configure(failure_threshold=1000)
    warm_up(breaker, clock)
    end_after(breaker, clock, 2, 20, TimeoutError())
    assert end_after(breaker, clock, 0.1, 100) == 100


def test_the_limit_goes_if_fewer_calls_time_out_just_as_often(breaker, clock):
    breaker.configure(failure_threshold=1000)
    warm_up(breaker, clock)
    for _ in range(10):
        end_after(breaker, clock, 1.8, 15)
        sent = end_after(breaker, clock, 2, 100, TimeoutError())
        for _ in range(5):
            end_after(breaker, clock, 2, 1, TimeoutError())
    assert sent == 100


def test_the_limit_goes_when_answers_are_on_time_again_however_short_the_timeout(breaker, clock):
    breaker.configure(failure_threshold=1000)
    warm_up(breaker, clock)
    end_after(breaker, clock, 0.2, 4)
    end_after(breaker, clock, 0.21, 5, TimeoutError())
    assert end_after(breaker, clock, 0.15, 20) < 5
    assert [end_after(breaker, clock, 0.15, 20) for _ in range(8)][-1] == 20


def test_a_probe_is_not_late_for_having_waited_for_a_thread(registry, clock):
    """Another call holds the pool's one free thread, and ends while it waits."""
    running = []

    def sleep(seconds):
        clock.advance(seconds + 1)
        while running:
            running.pop().succeed()

    pool = Pool(2, lambda: 0, sleep=sleep, clock=clock)
    breaker = registry.register("dep", slow_call=0.5, failure_threshold=1, open_timeout=0.1)
    running.append(Visit(breaker, pool))
    fail(breaker)
    clock.advance(0.1)
    began = clock()
    probe = Visit(breaker, pool)
    probe.succeed()
    assert (clock() - began > 0.5, probe.latest.is_probe) == (True, True)
    assert probe.latest.outcome == "success"
