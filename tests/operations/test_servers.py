"""The dashboard, the command and the metrics, on real servers with several workers."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from click.testing import CliRunner
from playwright.sync_api import expect

from harness.servers import serve, wait_for
from recloser import cli
from tests.operations.scenes import TOKEN, samples

pytestmark = pytest.mark.slow

SUCCESSES = ("recloser_calls_total", "search", "success")
ROUTE = "/_breakers?format=prometheus"
ADAPTERS = {
    "asgi": ("uvicorn", 2),
    "starlette": ("uvicorn", 4),
    "wsgi": ("gunicorn-preload", 2),
    "flask": ("gunicorn", 4),
}


@pytest.fixture(scope="module", params=ADAPTERS)
def server(request):
    kind, workers = ADAPTERS[request.param]
    app, env = f"tests.operations.apps:{request.param}_app", {"RECLOSER_TOKEN": TOKEN}
    with (
        serve(kind, app, workers=workers, env=env) as server,
        # Each request has a connection of its own, so that any worker may answer it.
        httpx.Client(
            base_url=server.url, headers={"Connection": "close"}, timeout=60, trust_env=False
        ) as server.client,
    ):
        server.workers = workers
        server.metrics = [ROUTE, "/own/"] if kind == "uvicorn" else [ROUTE]
        wait_for(lambda: scrape(server)["recloser_workers",] == workers, 60, every=0.1)
        yield server


def scrape(server, path=ROUTE):
    return samples(server.client.get(path).raise_for_status().text)


def test_counters_are_exact_and_never_go_back_whichever_worker_answers(server):
    calls, pids, seen = 0, set(), []
    with ThreadPoolExecutor(8) as pool:
        while len(pids) < server.workers or len(seen) < 20:
            answers = pool.map(lambda _: server.client.get("/").raise_for_status().text, range(16))
            seen += [scrape(server, path).get(SUCCESSES) for path in server.metrics]
            pids.update(answers)
            calls += 16
    # A worker that a busy machine has kept from the store says so, and leaves this series out.
    seen = [total for total in seen if total is not None]
    assert seen
    assert seen == sorted(seen)
    for path in server.metrics:
        wait_for(lambda path=path: scrape(server, path).get(SUCCESSES) == calls)
    found = wait_for(lambda: SUCCESSES in (found := scrape(server)) and found)
    assert found[SUCCESSES] == found["recloser_call_duration_seconds_count", "search"] == calls
    assert found["recloser_sharing_info", "host", "sqlite"] == 1


def test_an_order_from_the_command_shows_on_the_dashboard_which_can_lift_it(server, page):
    page.goto(f"{server.url}/_breakers")
    expect(page.locator("#coverage")).to_contain_text(f"{server.workers} workers on this host")
    runner = CliRunner(env={"RECLOSER_TOKEN": TOKEN})
    wait_for(lambda: runner.invoke(cli.main, ["open", server.url, "search"]).exit_code == 0)
    expect(page.locator(".state")).to_have_text("Open")
    page.get_by_role("button", name="Unlock controls").click()
    page.get_by_label("Token").fill(TOKEN)
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Force open").click()
    expect(page.locator("#order-effect")).to_contain_text("A restart of the server ends it")
    page.keyboard.press("Escape")
    page.get_by_role("button", name="Reset").click()
    page.keyboard.press("Enter")
    expect(page.locator(".state")).to_have_text("Closed")
    wait_for(lambda: scrape(server)["recloser_state", "search", "closed"] == 1)
