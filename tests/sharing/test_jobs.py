"""The recipes of docs/jobs.md, on real workers. The test stands for a web worker."""

import re
import runpy
import shlex
import sys
import threading
import time
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from harness.servers import HOST, ROOT, Server, serve_redis, wait_for
from recloser import BulkheadFullError, CircuitOpenError, Registry
from tests.core.scenes import run_program

celery = pytest.importorskip("celery")
redis = pytest.importorskip("redis")
rq = pytest.importorskip("rq")

pytestmark = pytest.mark.slow

PAGE = (ROOT / "docs" / "jobs.md").read_text()
THRESHOLD, WAIT = 2, 2


def blocks(heading, language):
    section = PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return "\n".join(re.findall(rf"^```{language}\n(.*?)^```", section, re.DOTALL | re.MULTILINE))


class Partner(BaseHTTPRequestHandler):
    """It answers with the status that the path names."""

    def do_POST(self):
        self.server.calls.append(time.monotonic())
        self.send_response(int(self.path[1:]))
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def partner():
    with ThreadingHTTPServer((HOST, 0), Partner) as server:
        server.calls, server.url = [], f"http://{HOST}:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def cache(program):
    program("redis-server")
    with serve_redis() as server:
        yield server


@pytest.fixture
def web(cache):
    with closing(Registry(f"{cache.url}/0", namespace="shop")) as registry:
        registry.register("partner", failure_threshold=THRESHOLD, open_timeout=WAIT)
        yield registry


@contextmanager
def worker(heading, cache, directory, *arguments):
    """Run a recipe's file with its command."""
    source = blocks(heading, "python")
    (directory / source.split()[1]).write_text(source)
    shell = blocks(heading, "sh").replace("redis://cache.internal:6379", cache.url)
    (_export, *variables), command = map(shlex.split, shell.splitlines())
    env = dict(each.split("=", 1) for each in variables)
    env["RECLOSER_BREAKERS__PARTNER__FAILURE_THRESHOLD"] = str(THRESHOLD)
    env["RECLOSER_BREAKERS__PARTNER__OPEN_TIMEOUT"] = str(WAIT)
    env["CELERY_RESULT_BACKEND"] = f"{cache.url}/1"
    command[0] = str(Path(sys.executable).with_name(command[0]))
    # A job worker listens on no port, so it is given its broker's.
    with Server([*command, *arguments], cache.port, env, directory).running() as server:
        try:
            yield server
        finally:
            print(server.log)


def totals(web):
    (snapshot,) = web._snapshot().snapshots
    return snapshot.stats.total.calls


def trip_with_jobs(web, partner, send):
    """Gives the time before which no call may go."""
    for _ in range(THRESHOLD):
        send(f"{partner.url}/503")
    wait_for(lambda: web["partner"].state == "open", 20)
    return partner.calls[-1] + WAIT


def test_celery(cache, web, partner, tmp_path):
    quick = "--concurrency=1", "--without-mingle", "--without-gossip", "--loglevel=INFO"
    with (
        worker("Celery", cache, tmp_path, *quick) as running,
        celery.Celery(broker=f"{cache.url}/1", backend=f"{cache.url}/1") as client,
    ):

        def send(url, **options):
            return client.send_task("tasks.notify", [url], **options)

        def stored(task):
            return client.backend.get_task_meta(task.id)

        probe_at = trip_with_jobs(web, partner, send)
        put_off, last_try = send(f"{partner.url}/200"), send(f"{partner.url}/200", retries=100)
        wait_for(lambda: stored(last_try)["status"] == "FAILURE")
        error = stored(last_try)["result"]
        assert (type(error), error.name) == (CircuitOpenError, "partner")
        assert 0 < error.retry_after <= WAIT

        wait_for(lambda: stored(put_off)["status"] == "SUCCESS")
        assert len(partner.calls) == THRESHOLD + 1
        assert partner.calls[-1] >= probe_at
        running.stop()
    assert totals(web) == {"success": 1, "failure": THRESHOLD, "rejected": 2}


def test_rq(cache, web, partner, tmp_path):
    with worker("RQ", cache, tmp_path), redis.Redis.from_url(f"{cache.url}/1") as connection:
        queue = rq.Queue(connection=connection)

        def send(url):
            return queue.enqueue("jobs.notify", url)

        probe_at = trip_with_jobs(web, partner, send)
        put_off = send(f"{partner.url}/200")
        wait_for(lambda: put_off.get_status() == "finished")
    assert len(partner.calls) == THRESHOLD + 1
    assert partner.calls[-1] >= probe_at
    assert totals(web) == {"success": 1, "failure": THRESHOLD, "rejected": 1}


@pytest.mark.parametrize(
    ("error", "wait"), [(BulkheadFullError("partner"), 1), (CircuitOpenError("partner", 7200), 300)]
)
def test_waits_that_are_missing_or_long(error, wait, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise error

    def recipe(heading):
        (path := tmp_path / f"{heading}_recipe.py").write_text(blocks(heading, "python"))
        return runpy.run_path(str(path))["notify"]

    monkeypatch.setattr("httpx.post", refuse)
    assert recipe("RQ")("").intervals == [wait + 1]

    task = recipe("Celery")
    monkeypatch.setattr(task, "retry", lambda exc, countdown: LookupError(countdown))
    with pytest.raises(LookupError) as raised:
        task("")
    assert wait <= raised.value.args[0] < wait + 1


def test_a_forked_child_does_not_count_its_parents_calls_again(tmp_path):
    output = run_program(f"""
        import os, warnings
        from recloser import Registry

        warnings.simplefilter("ignore")  # Newer Pythons warn of a fork beside our thread.
        registry = Registry("sqlite:///{tmp_path}/store.db")
        family = registry.family("hosts")
        for _ in range(50):
            family["key"].call(int)
        for _ in range(3):
            if not (child := os.fork()):
                family["key"].call(int)
                registry.close()
                os._exit(0)
            os.waitpid(child, 0)
        registry.close()
        print(family.status()["calls"]["success"])
    """)
    assert output == "53"


def test_a_forked_child_does_not_put_its_parents_failures_into_an_incident(tmp_path):
    output = run_program(f"""
        import logging, os, warnings
        from recloser import Registry
        from tests.core.scenes import fail

        warnings.simplefilter("ignore")
        logging.disable()
        registry = Registry("sqlite:///{tmp_path}/store.db")
        breaker = registry.register("dep", failure_threshold=10)
        fail(breaker, 2)  # These are too few for an incident.
        if not (child := os.fork()):
            breaker.force_open()
            registry.close()
            os._exit(0)
        os.waitpid(child, 0)
        breaker.status()
        registry.close()
        print([each["failed"] for each in breaker.status(detail=True)["incidents"]])
    """)
    assert output == "[2]"
