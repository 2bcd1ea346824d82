"""An open circuit that tunes itself refuses what is failing, and sends the rest."""

import asyncio
import json
import logging
from collections import Counter
from contextlib import contextmanager, suppress
from contextvars import Context

import httpx
import openai
import pytest

from harness.servers import wait_for
from recloser import CircuitOpenError, Registry
from recloser._breaker import Request
from recloser.clients import guard
from tests.clients.server import Handler, serve
from tests.core.scenes import Call, DownError, HTTPError, status

ANSWERED, FAILED, REFUSED = "answered", "failed", "refused"


class Dependency:
    """Each letter is an operation: a function of its own."""

    def __init__(self, breaker):
        self.breaker, self.errors = breaker, {}

    def operation(self, letter):
        def work():
            if error := self.errors.get(letter):
                raise error

        work.__qualname__ = letter
        return work

    def ask(self, letters):
        """How the last of these calls ended."""
        for letter in letters:
            try:
                self.breaker.call(self.operation(letter))
                ending = ANSWERED
            except CircuitOpenError:
                ending = REFUSED
            except Exception:
                ending = FAILED
        return ending

    def trip(self, letter="a", error=None):
        self.errors[letter] = error or DownError()
        assert REFUSED in (self.ask([letter]) for _ in range(20))


@pytest.fixture
def dep(registry):
    (dependency := Dependency(registry.register("dep"))).ask("abcde" * 3)
    return dependency


@contextmanager
def serving(method):
    request = Request(method, "/page")
    yield
    request.end()


def test_an_operation_that_still_answers_is_sent(dep):
    dep.trip("a")
    assert [dep.ask(each) for each in "abbca"] == [REFUSED, *[ANSWERED] * 3, REFUSED]
    assert dep.breaker.state == "open"


@pytest.mark.parametrize("record", ["none", "two answers", "long ago", "failed since"])
def test_one_without_a_good_record_is_refused(dep, clock, record):
    dep.ask({"none": "b", "two answers": "xx"}.get(record, "xxx"))
    if record == "long ago":
        clock.advance(601)
    if record == "failed since":
        dep.errors["x"] = DownError()
        dep.ask("xb")
        del dep.errors["x"]
    dep.trip("a")
    assert dep.ask("x") == REFUSED


@pytest.mark.parametrize(
    "given",
    [{"failure_threshold": 5}, {"failure_rate": 0.2}, {"open_timeout": 9}, {"half_open_calls": 1}],
    ids=str,
)
def test_a_circuit_that_is_set_by_hand_refuses_every_call(dep, given):
    dep.breaker.configure(**given)
    with serving("POST"):
        dep.ask("bbb")
        Context().run(dep.trip, "a")
        assert dep.ask("b") == REFUSED


def test_so_does_one_that_is_forced_open(dep):
    with serving("POST"):
        dep.ask("bbb")
        dep.breaker.force_open()
        assert dep.ask("b") == REFUSED


def test_spared_calls_go_one_at_a_time_until_one_answers(dep):
    for _ in range(3):
        Call(dep.breaker).succeed()
    dep.trip("a")
    first = Call(dep.breaker)
    assert dep.ask("b") == REFUSED
    first.succeed()
    for call in [Call(dep.breaker) for _ in range(10)]:
        call.succeed()


def test_one_that_has_to_let_another_go_first_is_no_probe(dep, clock):
    for _ in range(3):
        Call(dep.breaker).succeed()
    dep.trip("a")
    clock.advance(2)
    first = Call(dep.breaker)
    assert (dep.ask("bb"), dep.breaker.state) == (REFUSED, "half_open")
    clock.advance(1)  # the first is slow now, and must not keep the circuit from closing
    assert (dep.ask("bb"), dep.breaker.state) == (ANSWERED, "closed")
    first.succeed()


def test_a_spared_call_keeps_the_calls_inside_it_while_probes_fail(dep, clock):
    @dep.breaker
    def outer(meanwhile=int):
        meanwhile()
        return dep.ask("x")

    def fail_a_probe():
        clock.advance(2)
        assert Context().run(dep.ask, "a") == FAILED

    for _ in range(3):
        outer()
    dep.trip("a")
    assert outer(fail_a_probe) == ANSWERED


def test_after_three_have_failed_none_is_spared(dep):
    dep.errors = dict.fromkeys("bcd", DownError())
    dep.trip("a")
    assert [dep.ask(each) for each in "bbcde"] == [FAILED, REFUSED, FAILED, FAILED, REFUSED]


def test_an_answer_between_them_starts_the_count_again(dep):
    dep.errors = dict.fromkeys("bcd", DownError())
    dep.trip("a")
    assert dep.ask("bcede") == ANSWERED


@pytest.mark.parametrize("make", [httpx.get, pytest.importorskip("requests").get])
def test_nor_is_any_once_one_cannot_connect(dep, make):
    with pytest.raises(Exception, match="refused") as caught:
        make("http://127.0.0.1:1")
    dep.errors["b"] = caught.value
    dep.trip("a")
    assert [dep.ask(each) for each in "bc"] == [FAILED, REFUSED]


def test_the_next_outage_begins_afresh(dep, clock):
    dep.errors["b"] = ConnectionRefusedError()
    dep.trip("a")
    dep.ask("b")
    clock.advance(60)
    dep.errors.clear()
    dep.ask("aa")
    dep.trip("a")
    assert dep.ask("c") == ANSWERED


def test_spared_calls_are_no_probes_but_close_it_when_nothing_else_comes(dep, clock):
    dep.trip("a")
    clock.advance(5)
    assert (dep.ask("bbb"), dep.breaker.state) == (ANSWERED, "half_open")
    clock.advance(7)
    assert (dep.ask("b"), dep.breaker.state) == (ANSWERED, "closed")


def test_they_do_not_while_its_probes_fail(dep, clock):
    dep.trip("a")
    for _ in range(300):
        clock.advance(1)
        assert dep.ask("ab") == ANSWERED
    assert dep.breaker.state != "closed"


@pytest.mark.parametrize(
    ("failures", "ending"),
    [
        ({"a": HTTPError(429)}, ANSWERED),
        ({"a": HTTPError(500)}, REFUSED),
        ({"b": HTTPError(429), "a": HTTPError(429)}, REFUSED),
    ],
)
def test_one_with_no_record_goes_if_all_that_happened_is_one_others_429(dep, failures, ending):
    dep.errors = dict(failures)
    dep.ask(list(failures))
    dep.trip("a", failures["a"])
    assert dep.ask("x") == ending


def test_the_other_workers_know_what_tripped_it(tmp_path):
    registries = [Registry(f"sqlite://{tmp_path}/store.db") for _ in range(2)]
    one, other = (Dependency(each.register("dep")) for each in registries)
    other.ask("aaa")
    registries[1].close()
    one.trip("a", HTTPError(429, {"Retry-After": "30"}))
    wait_for(lambda: other.breaker.state == "open")
    assert [other.ask(each) for each in "ax"] == [REFUSED, ANSWERED]
    for each in registries:
        each.close()


def test_the_log_names_the_operation_and_the_public_does_not_see_it(registry, dep, caplog):
    caplog.set_level(logging.INFO)
    dep.trip("secret")
    assert caplog.messages[0].endswith(f"; operation '{__name__}.secret'")
    assert "secret" not in json.dumps(status(registry))
    assert {
        "name": f"{__name__}.secret",
        "success": 0,
        "failure": 5,
        "failing": True,
        "usual": None,
        "longest": None,
    } in status(registry, trusted=True)["operations"]


def test_a_flood_of_new_names_pushes_out_no_everyday_operation(dep):
    dep.ask(f"slug {number}" for number in range(5000))
    dep.trip("a")
    assert dep.ask("b") == ANSWERED


# Whole requests


@pytest.mark.parametrize(
    ("method", "ending"), [("POST", ANSWERED), ("DELETE", ANSWERED), ("GET", REFUSED)]
)
def test_a_request_that_changes_things_is_finished(dep, method, ending):
    with serving(method):
        dep.ask("x")
        Context().run(dep.trip, "a")
        assert dep.ask("yz") == ending


def test_so_is_one_whose_calls_are_inside_another(dep):
    with serving("POST"), dep.breaker:
        dep.ask("x")
        Context().run(dep.trip, "a")
        assert dep.ask("y") == ANSWERED


def test_not_before_the_breaker_has_answered_one_of_its_calls(dep):
    with serving("POST"):
        Context().run(dep.trip, "a")
        assert dep.ask("y") == REFUSED


def test_nor_after_one_of_them_has_failed(dep):
    with serving("POST"):
        dep.ask("x")
        Context().run(dep.trip, "a")
        assert [dep.ask(each) for each in "ay"] == [FAILED, REFUSED]


def relapse(dep, clock, meanwhile="a"):
    for _ in range(2):
        dep.trip("a")
        dep.ask(meanwhile)
        dep.errors.clear()
        clock.advance(2)
        dep.ask("aa")
    assert dep.breaker.status()["ramp"]["share"] < 0.2


def test_a_gradual_return_lets_whole_requests_through(dep, clock):
    relapse(dep, clock)
    endings = Counter()
    for _ in range(200):
        with serving("GET"):
            endings[dep.ask("a") == ANSWERED and dep.ask("aaaa")] += 1
    assert set(endings) == {False, ANSWERED}
    assert 15 < endings[ANSWERED] < 40


def test_it_does_not_thin_what_answered_throughout(dep, clock):
    relapse(dep, clock, meanwhile="b")
    assert {dep.ask("b") for _ in range(100)} == {ANSWERED}


# Models


@pytest.fixture
def models(monkeypatch):
    """An API whose model `busy` answers 429."""

    def answer(handler):
        is_busy = json.loads(handler.body())["model"] == "busy"
        handler.send_response(429 if is_busy else 200)
        for header in (
            ("Content-Type", "application/json"),
            ("Content-Length", "2"),
            ("Retry-After", "30"),
        ):
            handler.send_header(*header)
        handler.end_headers()
        handler.wfile.write(b"{}")

    monkeypatch.setattr(Handler, "do_POST", answer)
    with serve() as server:
        yield {"base_url": server.url, "api_key": "fake", "max_retries": 0}


def test_an_app_falls_back_to_another_model_when_one_is_throttled(registry, models):
    async def main():
        async with guard(openai.AsyncOpenAI(**models), registry.register("dep")) as client:

            async def ask():
                try:
                    return await client.chat.completions.create(model="busy", messages=[])
                except openai.APIError:
                    await client.chat.completions.create(model="other", messages=[])
                    return "fell back"

            for _ in range(5):
                with suppress(openai.RateLimitError):
                    await client.chat.completions.create(model="busy", messages=[])
            return [x for _ in range(5) for x in await asyncio.gather(*(ask() for _ in range(20)))]

    assert asyncio.run(main()) == ["fell back"] * 100
    assert (registry["dep"].state, status(registry)["calls"]["rejected"]) == ("open", 100)


def test_long_completions_after_quick_embeddings_are_not_refused(registry, clock):
    http = pytest.importorskip("httpx2" if int(openai.__version__[0]) > 2 else "httpx")

    async def answer(request):
        ends = clock() + (40 if "chat" in request.url.path else 0)
        while clock() < ends:
            await asyncio.sleep(0)
        return http.Response(200, json={"data": [{"embedding": [0.5]}]})

    async def in_a_request(work):
        with serving("GET"):
            return await work

    async def main():
        transport = http.AsyncClient(transport=http.MockTransport(answer))
        options = {"api_key": "fake", "base_url": "http://127.0.0.1:1", "http_client": transport}
        async with guard(openai.AsyncOpenAI(**options), registry.register("dep")) as client:
            for _ in range(200):
                await in_a_request(client.embeddings.create(model="small", input="tea"))
            tasks = []
            for second in range(0, 120, 2):
                if second < 60:
                    work = client.chat.completions.create(model="large", messages=[])
                    tasks.append(asyncio.create_task(in_a_request(work)))
                await asyncio.sleep(0.005)
                clock.advance(2)
            while not all(task.done() for task in tasks):
                clock.advance(2)
                await asyncio.sleep(0.005)
            await asyncio.gather(*tasks)

    asyncio.run(main())
    assert status(registry)["calls"]["success"] == 230
