"""The examples and their commands on real servers, and the instruments that measure them."""

import math
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import httpx
import pytest

from benchmarks.soak_apps import BREAKERS
from benchmarks.soak_checks import Record, Vitals, judge
from examples.joke_api import JOKES
from examples.outage import recovery
from examples.stage import HOME, PRODUCT, stage
from harness.servers import HOST, ROOT, free_port, serve, wait_for
from harness.traffic import Stream, Visit, percentile, traffic

pytestmark = pytest.mark.slow

GUNICORNS = ["gunicorn", "gunicorn-threads"]


@pytest.fixture
def client():
    with httpx.Client(timeout=30) as client:
        yield client


def status(client, url, name):
    return client.get(f"{url}/_breakers").json()["breakers"][name]


def thrice(client, url):
    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(client.get, [url] * 3))


# The apps


@pytest.mark.parametrize(
    ("kind", "module", "timed_out", "rejected"),
    [
        ("uvicorn", "starlette_app", (200, "Ask in store"), (200, "Ask in store")),
        ("uvicorn", "asgi_app", (504, "warehouse"), (503, "warehouse")),
        *((kind, "wsgi_app", (504, "warehouse"), (503, "warehouse")) for kind in GUNICORNS),
    ],
)
def test_three_slow_calls_open_a_small_app(client, kind, module, timed_out, rejected):
    with serve(kind, f"examples.{module}:app") as server:
        assert client.get(server.url).text == "In stock"
        responses = [*thrice(client, f"{server.url}/slow"), client.get(server.url)]
        for response, (code, text) in zip(responses, [timed_out] * 3 + [rejected], strict=True):
            assert response.status_code == code
            assert text in response.text
        assert status(client, server.url, "warehouse")["state"] == "open"


@pytest.mark.parametrize("kind", GUNICORNS)
def test_the_joke_route_stays_friendly_when_its_api_fails(client, kind):
    with (
        serve("gunicorn", "examples.joke_api:app") as api,
        serve(kind, "examples.flask_app:app", env={"JOKE_API_URL": api.url}) as server,
    ):
        assert client.get(api.url).status_code == 404  # its worker is up
        told = [client.get(f"{server.url}/joke").json()["joke"] for _ in range(len(JOKES) + 4)]
        assert told[: len(JOKES)] == JOKES
        assert all("on a break" in text for text in told[len(JOKES) :])
        assert status(client, server.url, "jokes")["state"] == "open"


def test_the_shop_drops_its_recommendations_on_sync_workers_too(client):
    with stage(workers=3, arguments=()) as running:
        product = running.shop.url + PRODUCT
        assert "also like" in client.get(product).text
        running.break_service()
        for response in thrice(client, product):
            assert response.status_code == 200
            assert "also like" not in response.text
        wait_for(lambda: any(" OPEN" in change for change in running.news()), 30)
        running.mend_service()
        wait_for(lambda: "also like" in client.get(product).text, 30, every=0.1)


# The commands


@contextmanager
def command(directory, module, *arguments):
    """Gives the process, and a function for what it has printed."""
    output = directory / "output"
    with output.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, "-u", "-m", module, *arguments], cwd=ROOT, stdout=file, stderr=file
        )
    try:
        yield process, output.read_text
    finally:
        process.terminate()
        process.wait(60)


def listening(text, servers=2):
    """Of the servers whose URLs are in the text, the ports that still take connections."""
    ports = {int(port) for port in re.findall(r"http://127\.0\.0\.1:(\d+)", text)}
    assert len(ports) == servers

    def listens(port):
        with socket.socket() as probe:
            return probe.connect_ex((HOST, port)) == 0

    return set(filter(listens, ports))


def test_the_demo_shows_the_breaker_saving_the_shop(tmp_path):
    with command(tmp_path, "examples.demo") as (process, printed):
        assert process.wait(110) == 0, printed()
    states = re.findall(r"The breaker is (\w+)", printed())
    assert (states[0], *states[-2:]) == ("OPEN", "HALF_OPEN", "CLOSED"), printed()

    def figures(label):
        return map(
            int, re.search(rf"\| {label} +\| (\d+)[^|]*\| (\d+)[^|]*\| (\d+)", printed()).groups()
        )

    for label in ("Home pages served", "Product pages served"):
        before, *after = figures(label)
        assert before < min(after), printed()
    assert min(figures("Calls to the broken service")) >= 3
    wait_for(lambda: not listening(printed(), 3))


@pytest.mark.usefixtures("interruptible")
def test_ctrl_c_ends_the_demo_and_its_servers(tmp_path):
    with command(tmp_path, "examples.demo") as (process, printed):
        wait_for(lambda: "The service is healthy" in printed(), 60)
        assert len(listening(printed(), 3)) == 3
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 128 + signal.SIGINT
    assert "Traceback" not in printed()
    wait_for(lambda: not listening(printed(), 3))


def test_serve_can_be_broken_mended_controlled_and_terminated(client, tmp_path):
    with command(tmp_path, "examples.serve", "--workers", "2") as (process, printed):
        wait_for(lambda: "It stops on Ctrl-C" in printed(), 60)
        dashboard, token = (re.search(rf"{x} +(\S+)", printed())[1] for x in ("Dashboard", "Token"))
        assert "<script" in client.get(dashboard, headers={"Accept": "text/html"}).text
        for url, state in zip(
            re.findall(r"POST (\S+)", printed()), ["OPEN", "CLOSED"], strict=True
        ):
            client.post(url)
            wait_for(lambda state=state: f"The breaker is {state}" in printed(), 30)
        order = client.post(
            f"{dashboard}/recommendations",
            json={"action": "open"},
            headers={"Authorization": f"Bearer {token}"},
        )
        assert order.status_code == 200
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM
    wait_for(lambda: not listening(printed()))


def test_serve_stops_at_its_time_limit(tmp_path):
    arguments = "--workers", "1", "--minutes", "0.01"
    with command(tmp_path, "examples.serve", *arguments) as (process, printed):
        assert process.wait(60) == 0, printed()
    wait_for(lambda: not listening(printed()))


def test_serve_refuses_a_port_that_is_taken(tmp_path):
    with socket.create_server((HOST, 0)) as taken:
        port = str(taken.getsockname()[1])
        with command(tmp_path, "examples.serve", "--port", port) as (process, printed):
            assert process.wait(60) == 2
    assert f"cannot listen on port {port}" in printed()


# The instruments


def visit(due=0.0, ending="answered", code=200, *, path=PRODUCT, body=b"also like", patience=3):
    return Visit(Stream(0, path, 1, patience), due, 0.1, ending, code, body)


def test_traffic_keeps_its_schedule_when_nothing_answers():
    with (
        socket.create_server((HOST, 0)) as deaf,
        traffic(Stream(deaf.getsockname()[1], HOME, rate=20, patience=0.2)) as visits,
    ):
        wait_for(lambda: len(visits) >= 10)
    dues = sorted(each.due for each in visits)
    assert [due - dues[0] for due in dues] == pytest.approx([n / 20 for n in range(len(dues))])
    assert {each.ending for each in visits} == {"gave up"}


def test_traffic_records_a_refused_connection():
    with traffic(Stream(free_port(), HOME, rate=20, patience=30)) as visits:
        wait_for(lambda: visits)
    assert {each.ending for each in visits} == {"cut off"}


def test_unanswered_visits_count_in_a_percentile():
    visits = [visit()] * 98 + [visit(ending="cut off", code=None)] * 2
    assert (percentile(visits, 0.98), percentile(visits, 0.99)) == (0.1, math.inf)


def test_a_lucky_probe_is_not_a_recovery():
    visits = [visit(11), visit(12, body=b""), visit(13), visit(14), visit(15)]
    assert recovery(visits[:-1], mended=10) is None
    assert recovery(visits, mended=10) == 3


def test_there_is_no_recovery_while_an_earlier_visit_still_waits():
    assert recovery([visit(11), visit(13), visit(14)], mended=10) is None


SOUND = Record(
    storm=[
        *(visit(code=503, path=f"/{name}") for name in BREAKERS),
        visit(code=504),
        visit(ending="gave up", code=None, patience=0.03),
        visit(5, "cut off", None),
    ],
    calm=[visit(path=f"/{name}", body=pid) for name in BREAKERS for pid in (b"1", b"2")],
    kills=[5.05],
    status={
        "scope": "fleet",
        "store": {"healthy": True},
        "breakers": {name: {"state": "closed"} for name in BREAKERS},
    },
    before=Vitals(50, 4, 10),
    after=Vitals(51, 4, 10),
)


@pytest.mark.parametrize(
    ("fault", "failures"),
    [
        ({}, []),
        ({"storm": [*SOUND.storm, visit(code=500)]}, ["Every"]),
        ({"storm": [*SOUND.storm, visit(ending="gave up", code=None)]}, ["Every"]),
        ({"storm": [*SOUND.storm, visit(9, "cut off", None)]}, ["Every"]),
        ({"storm": SOUND.storm[1:]}, ["The"]),
        ({"calm": [*SOUND.calm, visit(code=503)]}, ["No"]),
        ({"calm": SOUND.calm[1:]}, ["No"]),
        ({"status": SOUND.status | {"breakers": {"route": {"state": "open"}}}}, ["No"]),
        ({"status": SOUND.status | {"store": {"healthy": False}}}, ["Sharing"]),
        ({"after": Vitals(70, 4, 10)}, ["Memory"]),
        ({"after": Vitals(50, 6, 10)}, ["Threads:"]),
        ({"after": Vitals(50, 4, 13)}, ["Descriptors:"]),
        ({"after": None}, ["Memory", "Threads:", "Descriptors:"]),
    ],
)
def test_each_check_of_the_soak_fails_on_its_own_fault(fault, failures):
    checks = judge(replace(SOUND, **fault), workers=2)
    assert [check.claim.split()[0] for check in checks if not check.passed] == failures
