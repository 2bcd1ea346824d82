import asyncio

import aiohttp
import pytest

from recloser import CircuitBreaker, CircuitOpenError
from tests.clients.counts import counted, only
from tests.clients.drivers import ASYNC

RETURNED_OR_RAISED = [
    pytest.param(False, id="returned"),
    pytest.param(True, id="raise_for_status", marks=pytest.mark.needs("raise_for_status")),
]


@pytest.mark.parametrize(
    ("outcome", "statuses"),
    [("success", [200, 201, 400, 401, 404, 422]), ("failure", [408, 429, 500, 502, 503])],
)
def test_a_status_is_judged_and_the_response_reaches_the_caller(
    http, guarded, server, outcome, statuses
):
    breaker = guarded(failure_threshold=99)
    for status in statuses:
        assert http.get(f"{server.url}/{status}") == (status, b"hello")
    assert counted(breaker) == {outcome: len(statuses)}


def test_an_open_breaker_sends_nothing_and_closes_after_its_probes(http, guarded, server, clock):
    breaker = guarded(failure_threshold=2, open_timeout=30)
    assert [http.get(f"{server.url}/500").status for _ in range(2)] == [500, 500]
    with pytest.raises(CircuitOpenError):
        http.get(f"{server.url}/200")
    assert len(server.seen) == 2
    clock.advance(30)
    assert [http.get(f"{server.url}/200").status for _ in range(2)] == [200, 200]
    assert breaker.state == "closed"


def test_a_refused_connection_is_a_failure_with_the_clients_own_error(http, guarded, refusing):
    breaker = guarded(failure_threshold=1, call_timeout=30)
    with pytest.raises(http.transport_error) as caught:
        http.get(refusing)
    assert not type(caught.value).__module__.startswith("recloser")
    assert (counted(breaker), breaker.state) == ({"failure": 1}, "open")


@pytest.mark.parametrize("path", ["cut", "cut-chunks", "stall", "hang", "drop", "garbage"])
def test_an_answer_that_breaks_off_is_a_failure(http, guarded, server, path):
    breaker = guarded()
    timeout = 0.1 if path in ("stall", "hang") else None
    with pytest.raises(http.transport_error):
        http.get(f"{server.url}/{path}", timeout=timeout)
    assert counted(breaker) == {"failure": 1}


def test_a_head_request_needs_no_body(http, guarded, server):
    breaker = guarded()
    assert http.request("HEAD", f"{server.url}/200") == (200, b"")
    assert counted(breaker) == {"success": 1}


@pytest.mark.parametrize("strict", RETURNED_OR_RAISED)
def test_fail_if_gets_the_response_and_replaces_the_status_rule(http, guarded, server, strict):
    breaker = guarded({"strict": strict}, fail_if=lambda response: http.status(response) == 404)
    for status, expected in (404, {"failure": 1}), (500, {"failure": 1, "success": 1}):
        try:
            http.get(f"{server.url}/{status}")
        except http.status_error:
            assert strict
        assert counted(breaker) == expected


@only("httpx", "httpx2", "httpx-async", "httpx2-async", "requests")
def test_fail_if_can_read_the_body(http, guarded, server):
    breaker = guarded(fail_if=lambda response: response.text == "hello")
    assert http.get(f"{server.url}/200") == (200, b"hello")
    assert counted(breaker) == {"failure": 1}


def test_a_fail_if_that_raises_costs_the_caller_nothing(http, guarded, server):
    breaker = guarded(fail_if=lambda response: 1 / 0)
    assert http.get(f"{server.url}/200") == (200, b"hello")
    assert counted(breaker) == {"ignored": 1}


@pytest.mark.parametrize(("status", "outcome"), [(404, "success"), (503, "failure")])
@pytest.mark.needs("raise_for_status")
def test_a_client_that_raises_for_status_is_judged_alike(http, guarded, server, status, outcome):
    breaker = guarded({"strict": True})
    with pytest.raises(http.status_error):
        http.get(f"{server.url}/{status}")
    assert counted(breaker) == {outcome: 1}


@only("httpx", "requests")
@pytest.mark.parametrize(("status", "outcome"), [(404, "success"), (503, "failure")])
def test_a_hooks_own_error_for_a_status_is_judged_by_that_status(
    http, guarded, server, status, outcome
):
    def translate(response, **_):
        response.close()
        try:
            response.raise_for_status()
        except http.status_error as error:
            raise LookupError from error

    breaker = guarded()
    (getattr(http.client, "hooks", None) or http.client.event_hooks)["response"].append(translate)
    with pytest.raises(LookupError):
        http.get(f"{server.url}/{status}")
    assert counted(breaker) == {outcome: 1}


@pytest.mark.parametrize("settings", [{"ignore": Exception}, {"fail_on": KeyError}], ids=str)
@pytest.mark.needs("returned-status")
def test_fail_on_and_ignore_apply_to_errors_and_not_to_statuses(
    http, guarded, server, refusing, settings
):
    breaker = guarded(**settings)
    with pytest.raises(http.transport_error):
        http.get(refusing)
    http.get(f"{server.url}/500")
    assert counted(breaker) == {"ignored": 1, "failure": 1}


@pytest.mark.parametrize("url", ["ftp://{}/200", "/200", "", "http://{}x/200"])
@pytest.mark.needs("http-only")
def test_a_bad_url_raises_what_it_would_unguarded_and_is_no_failure(http, guarded, server, url):
    url = url.format(server.url.removeprefix("http://"))
    http.make()
    with pytest.raises(Exception) as unguarded:  # noqa: PT011
        http.get(url)
    http.close(http.client)
    breaker = guarded(failure_threshold=1, call_timeout=30)
    with pytest.raises(unguarded.type):
        http.get(url)
    assert counted(breaker) in ({}, {"ignored": 1})
    assert server.seen == []


def test_a_bad_header_is_no_failure(http, guarded, server):
    breaker = guarded()
    with pytest.raises(Exception, match=r"(?i)header"):
        http.get(f"{server.url}/200", headers={"X-Name": "two\r\nlines"})
    assert counted(breaker) in ({}, {"ignored": 1})


def test_an_error_in_the_callers_own_body_is_ignored(http, guarded, server):
    breaker = guarded()
    with pytest.raises(Exception) as caught:  # noqa: PT011
        http.request("POST", f"{server.url}/200", body=http.upload(b"a", KeyError("mine")))
    assert KeyError in (caught.type, type(caught.value.__cause__))
    assert counted(breaker) == {"ignored": 1}


@only(*ASYNC)
@pytest.mark.parametrize("path", ["hang", "stall"])
def test_a_cancelled_request_is_ignored_and_frees_its_slot(http, guarded, server, path):
    breaker = guarded(max_concurrency=1, call_timeout=30)
    with pytest.raises(TimeoutError):
        http.run(asyncio.wait_for(http.fetch("GET", f"{server.url}/{path}"), 0.1))
    assert http.get(f"{server.url}/200").status == 200
    assert counted(breaker) == {"ignored": 1, "success": 1}


@pytest.mark.parametrize(("status", "outcome"), [(200, "success"), (500, "failure")])
def test_a_request_and_its_redirects_are_one_call(http, guarded, server, status, outcome):
    breaker = guarded(max_concurrency=1, call_timeout=30)
    assert http.get(f"{server.url}/302?Location=/307?Location=/{status}").status == status
    assert (len(server.seen), counted(breaker)) == (3, {outcome: 1})


@pytest.mark.needs("digest")
def test_a_request_and_its_auth_flow_are_one_call(http, guarded, server):
    breaker = guarded(max_concurrency=1, call_timeout=30)
    assert http.get(f"{server.url}/private", digest=True).status == 200
    assert (len(server.seen), counted(breaker)) == (2, {"success": 1})


@pytest.mark.parametrize(
    ("settings", "asked", "wait"), [({}, 17, 17), ({}, 86400, 60), ({"open_timeout": 5}, 17, 5)]
)
@pytest.mark.parametrize("strict", RETURNED_OR_RAISED)
def test_retry_after_sets_a_bounded_wait_unless_one_is_given(
    http, guarded, server, settings, asked, wait, strict
):
    guarded({"strict": strict}, failure_threshold=1, **settings)
    try:
        http.get(f"{server.url}/429?Retry-After={asked}")
    except http.status_error:
        assert strict
    with pytest.raises(CircuitOpenError) as caught:
        http.get(f"{server.url}/200")
    assert caught.value.retry_after == wait


def test_a_shadow_breaker_rejects_nothing(http, guarded, server):
    breaker = guarded(failure_threshold=1, shadow=True)
    assert [http.get(f"{server.url}/500").status for _ in range(2)] == [500, 500]
    assert breaker.state == "open"


def test_garbage_is_a_failure_for_a_decorated_function_that_uses_aiohttp(server):
    breaker = CircuitBreaker("a")

    @breaker
    async def fetch():
        async with aiohttp.ClientSession() as session:
            await session.get(f"{server.url}/garbage")

    with pytest.raises(aiohttp.ClientResponseError, match="400"):
        asyncio.run(fetch())
    assert counted(breaker) == {"failure": 1}
