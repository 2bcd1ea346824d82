"""How many requests are waiting for a thread, as each real server has it."""

import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest

from harness.servers import HOST, serve
from recloser._threads.anyio_pool import AnyioPool
from recloser._threads.listen_queue import UNCOUNTED, unaccepted

VISITORS = 60


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "workers", "threads", "app", "unix_option"),
    [
        ("gunicorn", 2, 2, "flask", None),
        ("gunicorn", 2, 2, "flask", "--bind=unix:"),
        ("gunicorn-threads", 1, 8, "flask", None),
        ("uwsgi", 1, 4, "flask", None),
        ("uwsgi", 1, 4, "flask", "--http-socket="),
        ("uvicorn", 1, 40, "starlette", None),
    ],
)
def test_a_pool_knows_how_many_requests_queue_for_it(
    tmp_path_factory, kind, workers, threads, app, unix_option
):
    directory = tmp_path_factory.mktemp("queue")  # a unix socket's path has to be short
    hang, path = directory / "hang", unix_option and str(directory / "socket")
    given = {"arguments": [unix_option + path] if path else [], "env": {"HANG": str(hang)}}
    with (
        serve(kind, f"tests.limit.apps:{app}", workers=workers, **given) as site,
        httpx.Client(
            base_url=site.url,
            transport=httpx.HTTPTransport(uds=path, retries=3),
            timeout=30,
            headers={"Connection": "close"},
        ) as client,
        ThreadPoolExecutor(VISITORS) as visitors,
    ):
        client.get("/")
        assert client.get("/queue").text == "0"
        hang.touch()
        pages = visitors.map(client.get, ["/queue"] * VISITORS)
        time.sleep(2)
        hang.unlink()
        assert max(int(page.text) for page in pages) == VISITORS - threads
        assert client.get("/queue").text == "0"


@pytest.mark.slow
def test_a_socket_that_uwsgi_gave_to_another_worker_is_no_queue(tmp_path):
    arguments = ["--socket", str(tmp_path / "spare"), "--map-socket", "0:1", "--map-socket", "1:2"]
    env = {"HANG": str(tmp_path / "hang")}
    with serve("uwsgi", "tests.limit.apps:flask", workers=2, arguments=arguments, env=env) as site:
        assert httpx.get(f"{site.url}/queue", timeout=30).text == "0"


@pytest.fixture
def listeners(tmp_path_factory):
    """One of each family, with three and four connections that nobody accepts."""
    path = str(tmp_path_factory.mktemp("queue") / "socket")
    with ExitStack() as stack:
        tcp = stack.enter_context(socket.create_server((HOST, 0)))
        unix = stack.enter_context(socket.create_server(path, family=socket.AF_UNIX))
        for listener in [tcp] * 3 + [unix] * 4:
            stack.enter_context(socket.socket(listener.family)).connect(listener.getsockname())
        yield [tcp.fileno(), unix.fileno()]


def test_the_queues_of_all_a_servers_listeners_add_up(listeners):
    assert unaccepted(listeners) == 7


def test_a_queue_is_uncounted_where_the_system_does_not_say(listeners, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert [unaccepted([each]) for each in listeners] == [UNCOUNTED, UNCOUNTED]


def test_so_is_a_unix_one_where_netlink_is_not_allowed(listeners, monkeypatch):
    monkeypatch.setattr(socket, "AF_NETLINK", socket.AF_UNSPEC)
    assert [unaccepted([each]) for each in listeners] == [3, UNCOUNTED]


def test_anyios_last_count_stands_if_its_loop_changes_the_limiter_meanwhile():
    def changed():
        raise RuntimeError("Set changed size during iteration")

    limiter = SimpleNamespace(statistics=lambda: SimpleNamespace(tasks_waiting=5))
    pool = AnyioPool(limiter)
    assert pool.queued() == 5
    limiter.statistics = changed
    assert pool.queued() == 5
