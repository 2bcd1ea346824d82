"""One suite over every client: its server is stopped, frozen, in trouble and brought back."""

import asyncio
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from harness.servers import wait_for
from recloser import BreakerError, BulkheadFullError, CallTimeoutError, CircuitOpenError, Retry
from recloser.clients import guard
from tests.clients.counts import counted
from tests.clients.services.checks import LIMIT, at_the_deadline, only, verdicts, warmed_up
from tests.clients.services.drivers import (
    AWS,
    GRPC,
    INDIRECT_REDIS,
    LLMS,
    POSTGRES,
    REDIS,
    SERVICES,
    SQLITE,
)

pytestmark = pytest.mark.slow


def fails(service, act="ok"):
    """With the client's own error, and not one of ours."""
    with pytest.raises(Exception) as caught:  # noqa: PT011
        service.ask(act)
    assert not isinstance(caught.value, BreakerError)
    return caught.value


def test_only_trouble_counts_against_it(service, guarded):
    breaker = guarded()
    service.ask()
    fails(service, "wrong")
    assert verdicts(breaker) == {"success": 2}
    fails(service, "trouble")
    assert verdicts(breaker) == {"success": 2, "failure": 1}


@only(*(name for name in SERVICES if name != "grpc-async"))  # which sends an empty message
def test_what_cannot_be_sent_does_not_count(service, guarded):
    breaker = guarded()
    fails(service, "unsendable")
    assert verdicts(breaker) == {}


def test_ignore_takes_the_error_that_the_caller_sees(service, guarded):
    breaker = guarded()
    breaker.configure(ignore=type(fails(service, "trouble")))
    fails(service, "trouble")
    assert verdicts(breaker) == {"failure": 1}


def test_it_is_stopped_and_brought_back(service, guarded, clock):
    breaker = guarded(failure_threshold=3, open_timeout=10)
    service.ask()
    service.stop()
    for _ in range(3):
        fails(service)
    with pytest.raises(CircuitOpenError):
        service.ask()
    assert verdicts(breaker) == {"success": 1, "failure": 3, "rejected": 1}
    service.bring_back()

    def probe():
        clock.advance(60)
        with suppress(service.connection_error):  # gRPC reconnects in its own time
            service.ask()
        return breaker.state == "closed"

    assert wait_for(probe, 3)


def test_it_is_frozen_and_brought_back(service, guarded):
    breaker = warmed_up(service, guarded())
    service.freeze()
    for _kept_and_then_new_connection in range(2):
        with at_the_deadline(service):
            service.ask()
    assert verdicts(breaker) == {"success": 1, "failure": 2}
    service.bring_back()
    breaker.configure(call_timeout=30)
    service.ask()
    assert verdicts(breaker) == {"success": 2, "failure": 2}


def test_it_is_frozen_from_the_start(service, guarded):
    breaker = guarded(call_timeout=LIMIT)
    service.freeze()
    with pytest.raises(CallTimeoutError):
        service.ask()
    assert verdicts(breaker) == {"failure": 1}


def test_a_rejection_is_the_clients_error_too_and_reaches_no_server(service, guarded):
    breaker = guarded()
    service.freeze()
    breaker.force_open(duration=30)
    with pytest.raises(CircuitOpenError) as caught:
        service.ask()
    for error in caught.value, pickle.loads(pickle.dumps(caught.value)):
        assert isinstance(error, service.connection_error)
        assert (error.name, error.retry_after) == ("it", 30)
        assert "'it' is open" in str(error)
    assert counted(breaker) == {"rejected": 1}


@only(*(name for name in SERVICES if not name.endswith(("address", "address-async", "pool"))))
def test_it_is_guarded_once_and_by_one_breaker(service, guarded, registry):
    breaker = guarded()
    with pytest.raises(ValueError, match="guarded by 'it' already"):
        guard(service.client, breaker)
    with pytest.raises(TypeError, match="give guard one breaker"):
        guard(service.client, registry.family("many"))


@only(*POSTGRES, *SQLITE, *REDIS, *LLMS)
def test_a_derived_client_stays_guarded(service, guarded):
    breaker = guarded()
    service.ask(client=service.derive())
    derived = service.derive()
    breaker.force_open()
    with pytest.raises(CircuitOpenError):
        service.ask(client=derived)
    assert verdicts(breaker) == {"success": 1, "rejected": 1}


@only(*REDIS, *INDIRECT_REDIS, *AWS, *LLMS)
def test_the_clients_own_retries_are_one_call_and_end_at_the_deadline(service, guarded):
    breaker = warmed_up(service, guarded({"own_retries": True}))
    service.stop()
    with at_the_deadline(service):
        service.ask()
    breaker.force_open()
    with pytest.raises(CircuitOpenError):
        service.ask()
    assert counted(breaker) == {"success": 1, "failure": 1, "rejected": 1}


@only("boto3", *GRPC, *LLMS)
def test_retry_does_not_repeat_a_write(service, guarded):
    breaker = guarded(retry=Retry(attempts=3, backoff=0.001))
    with pytest.raises(Exception, match=r"503|UNAVAILABLE"):
        service.write("trouble")
    assert (len(service.server.seen), counted(breaker)) == (1, {"failure": 1})


@only(*POSTGRES, *SQLITE, *REDIS)
def test_retry_does_not_repeat_a_statement_or_a_command_that_writes(service, guarded):
    breaker = guarded(retry=Retry(attempts=3, backoff=0.001))
    fails(service, "trouble")
    assert verdicts(breaker) == {"failure": 1}


@only(*(name for name in SERVICES if name not in GRPC))
def test_retry_repeats_connecting_and_reading(service, guarded):
    breaker = guarded(retry=Retry(attempts=2, backoff=0.001))
    service.stop()
    fails(service)
    assert verdicts(breaker) == {"failure": 2}


def at_once(service, count, act, stagger=0.0):
    """How each of `count` calls ends, if one begins every `stagger` seconds."""

    async def one_async(number):
        await asyncio.sleep(number * stagger)
        return await service.send(service.client, act)

    async def all_async():
        return await asyncio.gather(*map(one_async, range(count)), return_exceptions=True)

    def one(number):
        time.sleep(number * stagger)
        return service.ask(act)

    if service.is_async:
        return service.run(all_async())
    with ThreadPoolExecutor(count) as threads:
        return [each.exception() for each in [threads.submit(one, n) for n in range(count)]]


POOLED = ("psycopg", "asyncpg", "openai", "anthropic-async")


@only(*POOLED)
def test_a_queue_for_a_healthy_servers_pool_is_bounded_and_no_failure(service, guarded):
    breaker = warmed_up(service, guarded({"pool": 1}), call_timeout=0.8)
    started = time.monotonic()
    endings = at_once(service, 10, "slow", stagger=0.02)
    assert time.monotonic() - started < 2
    assert sum(isinstance(each, CallTimeoutError) for each in endings) >= 5
    assert "failure" not in counted(breaker)


@only(*POOLED, *REDIS)
def test_a_queue_does_not_hide_a_frozen_server(service, guarded):
    breaker = warmed_up(service, guarded({"pool": 1}, failure_threshold=100), call_timeout=0.3)
    service.freeze()
    endings = at_once(service, 4, "ok", stagger=0.1)
    assert all(isinstance(each, CallTimeoutError) for each in endings)
    assert counted(breaker)["failure"] >= 2


@only("psycopg", "sqlite", "redis", "boto3", "grpc", "openai")
def test_a_timed_call_on_a_kept_connection_starts_no_thread_of_its_own(
    service, guarded, monkeypatch
):
    warmed_up(service, guarded(), call_timeout=30)
    service.ask()
    started, start = [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda it: started.append(it.name) or start(it))
    service.ask()
    assert [name for name in started if name.startswith("recloser")] == []


def test_a_call_inside_a_function_of_the_same_breaker_counts_once(service, guarded):
    breaker = guarded(max_concurrency=1, call_timeout=30)

    async def work_async():
        await service.send(service.client, "ok")

    service.run(breaker(work_async if service.is_async else service.ask)())
    assert verdicts(breaker) == {"success": 1}


@only("psycopg", "redis", "boto3", "anthropic")
def test_a_call_that_can_get_no_thread_to_connect_on_is_rejected(service, guarded, monkeypatch):
    breaker = guarded(call_timeout=30)
    monkeypatch.setattr("recloser._calling.helper_thread.MOST_ABANDONED", 0)
    with pytest.raises(BulkheadFullError) as caught:
        service.ask()
    assert isinstance(caught.value, service.connection_error)
    assert counted(breaker) == {"rejected": 1}
