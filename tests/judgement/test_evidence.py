"""What says nothing against a dependency, though a call has not been answered."""

import asyncio
import random
import signal
import subprocess
import sys
import time

import anyio
import httpx
import pytest
import requests

from recloser import CallTimeoutError, Registry
from recloser.clients import guard
from tests.clients.counts import counted
from tests.clients.server import Handler, serve
from tests.core.scenes import Call, HTTPError, fail


@pytest.fixture
def breaker(registry):
    return registry.register("dep")


@pytest.fixture
def steady(breaker, clock):
    """One operation that always takes 300 ms, unless its caller raises first."""

    @breaker
    def ask(seconds=0.3, error=None):
        clock.advance(seconds)
        if error:
            raise error

    for _ in range(10):
        ask()
    return ask


def test_five_empty_long_polls_that_wait_for_ends_open_nothing(breaker, clock):
    @breaker
    async def poll():
        clock.advance(30)
        await asyncio.Event().wait()

    async def main():
        for _ in range(5):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(poll(), 0.01)

    asyncio.run(main())
    assert (breaker.state, counted(breaker)) == ("closed", {"ignored": 5})


# A caller's short timeout


@pytest.mark.parametrize(
    ("seconds", "error", "outcome"),
    [
        (0.05, TimeoutError(), "ignored"),
        (0.05, httpx.ReadTimeout(""), "ignored"),
        (0.05, requests.ReadTimeout(), "ignored"),
        (0.5, httpx.ReadTimeout(""), "failure"),
        (0.05, httpx.ConnectTimeout(""), "failure"),
        (0.05, requests.ConnectTimeout(), "failure"),
        (0.05, TimeoutError("Timeout connecting to server"), "failure"),
        (0.05, type("GatewayTimeout", (HTTPError,), {})(504), "failure"),
        (0.05, ConnectionResetError(), "failure"),
    ],
    ids=repr,
)
def test_a_timeout_shorter_than_usual_is_ignored_unless_it_came_while_connecting(
    breaker, steady, seconds, error, outcome
):
    with pytest.raises(type(error)):
        steady(seconds, error)
    assert counted(breaker) == {"success": 10, outcome: 1}


def test_so_is_that_of_a_caller_whose_operation_has_never_been_answered(breaker, steady):
    fail(breaker, 5, TimeoutError())
    assert (breaker.state, counted(breaker)["ignored"]) == ("closed", 5)


def time_out_early(steady, times):
    for _ in range(times):
        with pytest.raises(TimeoutError):
            steady(0.05, TimeoutError())


def test_a_function_that_now_only_times_out_early_is_shown_as_failing_but_goes_on(breaker, steady):
    time_out_early(steady, 100)
    assert counted(breaker) == {"success": 10, "ignored": 10, "failure": 90}
    assert (breaker.state, breaker.status()["trouble"]) == ("closed", "failing")


def test_it_does_open_a_circuit_that_has_a_threshold(breaker, steady):
    breaker.configure(failure_threshold=3)
    time_out_early(steady, 13)
    assert counted(breaker) == {"success": 10, "ignored": 10, "failure": 3}
    assert breaker.state == "open"


def test_a_function_that_is_answered_now_and_then_is_always_excused(breaker, steady):
    for _ in range(3):
        time_out_early(steady, 10)
        steady()
    assert counted(breaker) == {"success": 13, "ignored": 30}


def test_so_is_a_guarded_client_and_a_function_that_has_never_been_answered(breaker, clock):
    def answer(request):
        clock.advance(min(0.3, request.extensions["timeout"]["read"]))
        if request.extensions["timeout"]["read"] < 0.3:
            raise httpx.ReadTimeout("")
        return httpx.Response(200)

    with guard(httpx.Client(transport=httpx.MockTransport(answer)), breaker) as client:
        client.get("http://dep/")
        for _ in range(30):
            with pytest.raises(httpx.ReadTimeout):
                client.get("http://dep/", timeout=0.05)
    fail(breaker, 30, TimeoutError())
    assert counted(breaker) == {"success": 1, "ignored": 60}


@pytest.mark.slow
@pytest.mark.parametrize("make", [httpx.Client, requests.Session])
def test_one_callers_50_ms_timeout_does_not_open_a_300_ms_service(make, monkeypatch):
    monkeypatch.setattr(Handler, "do_GET", lambda it: time.sleep(0.3) or it.reply(200, {}))
    with serve() as service, guard(make(), breaker := Registry().register("dep")) as client:
        client.get(service.url)
        for _ in range(5):
            with pytest.raises((httpx.ReadTimeout, requests.ReadTimeout)):
                client.get(service.url, timeout=0.05)
    assert (breaker.state, counted(breaker)) == ("closed", {"success": 1, "ignored": 5})


# Our own stall


@pytest.mark.slow
@pytest.mark.anyio
@pytest.mark.parametrize(("stall", "outcome"), [(0.6, "ignored"), (0, "failure")])
async def test_timeouts_that_the_apps_own_loop_held_up_are_no_failures(stall, outcome):
    async def call():
        with pytest.raises(CallTimeoutError):
            await breaker.call(anyio.sleep_forever)

    for _ in range(5):  # A busy machine can hold the loop up when the test does not.
        breaker, began = Registry().register("dep", call_timeout=0.25), time.monotonic()
        async with anyio.create_task_group() as tasks:
            for _ in range(10):
                tasks.start_soon(call)
            await anyio.wait_all_tasks_blocked()
            time.sleep(stall)
        if stall or time.monotonic() - began < 0.35:
            break
    assert counted(breaker) == {outcome: 10}


STOPPED = """
import socket, sys, threading, httpx, sqlalchemy
from contextlib import suppress
from recloser import CallTimeoutError, Registry
from recloser.clients import guard

style, address = sys.argv[1:]
breaker = Registry().register("dep", call_timeout=1)
if style == "sql":
    engine = guard(sqlalchemy.create_engine(address, pool_size=10), breaker)
    for connection in [engine.connect() for _ in range(10)]:
        connection.close()
else:
    client = guard(httpx.Client(), breaker) if style == "client" else httpx.Client()

def ask():
    with suppress(CallTimeoutError):
        if style == "sql":
            with engine.connect() as connection:
                connection.exec_driver_sql("SELECT pg_sleep(0.8)")
        else:
            client.get(address) if style == "client" else breaker.call(client.get, address)

threads = [threading.Thread(target=ask) for _ in range(10)]
for thread in threads:
    thread.start()
print("sent", flush=True)
for thread in threads:
    thread.join()
print(breaker.state, breaker.status()["calls"]["failure"])
"""


@pytest.mark.slow
@pytest.mark.parametrize("style", ["function", "client", "sql"])
def test_nor_are_those_of_a_process_that_was_stopped_while_its_answers_came(
    style, request, monkeypatch
):
    monkeypatch.setattr(Handler, "do_GET", lambda it: time.sleep(0.8) or it.reply(200, {}))
    with serve() as service:
        address = service.url
        if style == "sql":
            address = request.getfixturevalue("postgres").url.replace(":", "+psycopg:", 1)
        command = [sys.executable, "-c", STOPPED, style, address]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
            assert child.stdout.readline() == "sent\n"
            time.sleep(0.2)
            child.send_signal(signal.SIGSTOP)
            time.sleep(3)
            child.send_signal(signal.SIGCONT)
            assert child.stdout.read().split() == ["closed", "0"]


# Failures that are not in a row


@pytest.mark.parametrize("seed", range(20))
def test_a_burst_of_which_three_in_ten_hang_until_the_clients_timeout_opens_nothing(
    breaker, clock, seed
):
    dice = random.Random(seed)
    for _ in range(3):
        burst = [(Call(breaker), dice.random() < 0.3) for _ in range(100)]
        clock.advance(0.05)
        for call in (call for call, hangs in burst if not hangs):
            call.succeed()
        clock.advance(5)
        for call in (call for call, hangs in burst if hangs):
            call.fail(TimeoutError())
        assert breaker.state == "closed"


def test_a_burst_that_all_hangs_does_open_it(breaker, clock):
    answered, burst = Call(breaker), [Call(breaker) for _ in range(5)]
    answered.succeed()
    clock.advance(5)
    for call in burst:
        call.fail(TimeoutError())
    assert breaker.state == "open"


@pytest.mark.anyio
async def test_the_failures_of_tasks_that_outlive_the_call_that_began_them_are_a_run(registry):
    breaker, may_end = registry.register("dep", failure_threshold=3), anyio.Event()

    @breaker
    async def send():
        await may_end.wait()
        raise ConnectionError

    async def try_to_send():
        with pytest.raises(ConnectionError):
            await send()

    async with anyio.create_task_group() as tasks:
        async with breaker:
            for _ in range(3):
                tasks.start_soon(try_to_send)
            await anyio.wait_all_tasks_blocked()
        may_end.set()
    assert breaker.state == "open"
