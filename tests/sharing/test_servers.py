"""Four workers of a real server, as one breaker."""

import json
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import pytest

from harness.servers import serve, wait_for

pytestmark = pytest.mark.slow

WORKERS = 4
SERVERS = ["gunicorn", "gunicorn-threads", "gunicorn-preload", "gunicorn-gevent", "uvicorn"]


class Scene:
    def __init__(self, directory):
        self.directory = directory
        directory.mkdir(exist_ok=True)
        self.set("well")

    def set(self, health, delay=0):
        (self.directory / "next").write_text(f"{delay} {health}")
        (self.directory / "next").replace(self.directory / "health")
        (self.directory / "diary").write_text("")

    def diary(self, *kinds):
        *lines, _unfinished = (self.directory / "diary").read_text().split("\n")
        entries = map(json.loads, lines)
        return [entry for entry in entries if entry["what"] in kinds]

    @contextmanager
    def serving(self, kind, *arguments, workers=WORKERS, present=WORKERS, **env):
        protocol = "wsgi" if kind.startswith("gunicorn") or "wsgi" in kind else "asgi"
        protocol = "asgi" if "asgi" in arguments else protocol
        env["SCENE"] = str(self.directory)
        app = f"tests.sharing.app:{protocol}"
        with (
            serve(kind, app, workers=workers, arguments=arguments, env=env) as self.server,
            # A new connection for each request, so that any worker may answer.
            httpx.Client(
                base_url=self.server.url, headers={"Connection": "close"}, timeout=20
            ) as self.client,
        ):
            wait_for(lambda: self.status()["workers"] == present, 30, every=0.1)
            yield self

    def get(self):
        return self.client.get("/")

    def status(self):
        return self.client.get("/_breakers").json()

    def shown(self):
        return self.status()["breakers"]["dependency"]

    def order(self, action):
        headers = {"Authorization": "Bearer secret"}
        return self.client.post("/_breakers/dependency", json={"action": action}, headers=headers)

    def spread(self, kind):
        """The seconds between the first worker's change of state and the last one's."""
        wait_for(lambda: len({entry["pid"] for entry in self.diary(kind)}) == WORKERS)
        times = [entry["at"] for entry in self.diary(kind)[:WORKERS]]
        return max(times) - min(times)

    def responses(self, requests, every):
        for _ in range(requests):
            yield self.get()
            time.sleep(every)

    def paced(self, requests, every):
        return [response.status_code for response in self.responses(requests, every)]


@pytest.fixture
def scene(tmp_path):
    return Scene(tmp_path / "scene")


@pytest.fixture(params=["no set-up", "redis"])
def env(request):
    if request.param == "redis":
        return {"RECLOSER_STORE": request.getfixturevalue("redis_server").url}
    return {}


@pytest.mark.parametrize("kind", [*SERVERS, "gunicorn-gevent --preload"])
def test_an_outage_from_start_to_end(scene, kind, env, record_property):
    with scene.serving(*kind.split(), **env), ThreadPoolExecutor(8) as pool:
        scope, store = ("fleet", "redis") if env else ("host", "sqlite")
        covers = {"scope": scope, "store": {"kind": store, "healthy": True}}
        assert scene.status().items() >= covers.items()
        statuses = list(pool.map(lambda _: scene.get().status_code, range(40)))

        scene.set("dead")
        responses = list(scene.responses(16, 0.03))
        statuses += [response.status_code for response in responses]
        record_property("reached", reached := len(scene.diary("began")))
        assert 5 <= reached <= 8
        record_property("spread", spread := scene.spread("open"))
        assert spread < 0.25
        waits = [each.headers["Retry-After"] for each in responses if each.status_code == 503]
        assert waits == ["1"] * (16 - reached)

        scene.set("dead", delay=0.2)
        for more in pool.map(lambda _: scene.paced(40, 0.05), range(8)):
            statuses += more
        probes = [entry["what"] for entry in scene.diary("began", "ended")]
        assert probes
        assert probes == ["began", "ended"] * (len(probes) // 2)

        scene.set("well")
        while statuses[-3:] != [200] * 3:
            statuses += scene.paced(1, 0.03)
        assert scene.spread("close") < 0.25

        time.sleep(1)
        count = statuses.count
        totals = {
            "success": count(200),
            "failure": count(502),
            "ignored": 0,
            "rejected": count(503),
        }
        assert list(pool.map(lambda _: scene.shown()["calls"], range(12))) == [totals] * 12

        scene.set("well")
        assert scene.order("open").json()["shared"] is True
        assert scene.spread("open") < 0.25
        assert scene.diary("other opened") == []
        assert "Traceback" not in scene.server.log


@pytest.mark.parametrize(
    "kind",
    ["hypercorn", "granian-asgi", "granian-wsgi", "gunicorn -k asgi", "uwsgi", "uwsgi --lazy-apps"],
)
def test_other_servers_workers_find_each_other(scene, kind):
    with scene.serving(*kind.split()):
        scene.order("open")
        assert scene.spread("open") < 0.25


@pytest.mark.parametrize("kind", ["gunicorn", "gunicorn-preload", "uvicorn"])
def test_a_reload_keeps_the_state_and_the_totals(scene, kind):
    with scene.serving(kind):
        scene.paced(20, 0)
        scene.order("open")
        scene.spread("open")
        old = {entry["pid"] for entry in scene.diary("open")}
        scene.set("well")
        scene.server.process.send_signal(signal.SIGHUP)
        wait_for(lambda: len({entry["pid"] for entry in scene.diary("open")} - old) == WORKERS, 30)
        wait_for(lambda: not any(map(is_running, old)) and scene.status()["workers"] == WORKERS)
        assert scene.shown()["calls"]["success"] == 20
        assert scene.get().status_code == 503


def is_running(pid):
    with suppress(ProcessLookupError):
        return os.kill(pid, 0) is None
    return False


def test_a_killed_probing_workers_lease_expires_and_no_total_goes_back(scene, env):
    with scene.serving("gunicorn", **env), ThreadPoolExecutor(1) as pool:
        scene.set("dead")
        scene.paced(10, 0.03)
        wait_for(lambda: scene.shown()["state"] == "half_open")
        before = scene.shown()["calls"]
        scene.set("well", delay=30)
        probe = pool.submit(scene.get)
        [began] = wait_for(lambda: scene.diary("began"))
        scene.set("well")
        os.kill(began["pid"], signal.SIGKILL)
        assert isinstance(probe.exception(), httpx.TransportError)
        assert scene.get().status_code == 503
        wait_for(lambda: scene.get().status_code == 200, 5)
        assert all(scene.shown()["calls"][outcome] >= calls for outcome, calls in before.items())


def test_a_host_that_alone_fails_costs_another_nothing(tmp_path, redis_server):
    well, sick = Scene(tmp_path / "well"), Scene(tmp_path / "sick")
    shared = {"RECLOSER_STORE": redis_server.url}
    with (
        well.serving("gunicorn", **shared),
        sick.serving(
            "gunicorn", present=2 * WORKERS, HEALTH="dead", RECLOSER_HOST="sick", **shared
        ),
        ThreadPoolExecutor(8) as pool,
    ):
        served = [pool.submit(well.paced, 120, 0.01) for _ in range(4)]
        wait_for(lambda: len(well.diary("ended")) > 100)
        failed = [pool.submit(sick.paced, 80, 0.01) for _ in range(4)]
        served, failed = (
            [s for each in calls for s in each.result()] for calls in (served, failed)
        )
        assert well.shown()["hosts"]["closed"] == 1
    assert set(served) == {200}
    assert failed.count(503) > len(failed) / 2


def test_two_servers_do_not_share_and_a_dead_ones_file_is_removed(tmp_path):
    a, b, c = (Scene(tmp_path / name) for name in "abc")
    small = {"workers": 2, "present": 2, "TMPDIR": str(tmp_path)}
    directory = tmp_path / f"recloser-{os.geteuid()}"
    with a.serving("gunicorn", **small):
        with b.serving("gunicorn", **small):
            b.order("open")
            time.sleep(0.3)
            assert a.paced(4, 0) == [200] * 4
            files = set(directory.glob("*.sqlite"))
        with c.serving("uvicorn", **small):
            assert c.shown()["state"] == "closed"
            now = set(directory.glob("*.sqlite"))
    assert (len(files), len(now), len(files & now)) == (2, 2, 1)
    assert directory.stat().st_mode & 0o777 == 0o700


def test_the_directory_deleted_under_a_server(scene, tmp_path):
    with scene.serving("gunicorn", TMPDIR=str(tmp_path)):
        scene.paced(10, 0)
        time.sleep(1)
        (tmp_path / f"recloser-{os.geteuid()}").rename(tmp_path / "gone")
        wait_for(lambda: scene.order("open").json()["shared"])
        scene.spread("open")
        wait_for(lambda: scene.shown()["calls"]["success"] == 10)


def test_a_directory_that_others_can_use_is_refused_and_the_app_serves(scene, tmp_path):
    (directory := tmp_path / f"recloser-{os.geteuid()}").mkdir()
    directory.chmod(0o777)
    with scene.serving("gunicorn", workers=1, present=1, TMPDIR=str(tmp_path)):
        assert scene.paced(3, 0.2) == [200] * 3
        assert scene.status()["store"] == {"kind": "sqlite", "healthy": False}
        registries, tables_of_threads = 2, 1
        assert scene.server.log.count("only this user can use") == registries + tables_of_threads
    assert list(directory.iterdir()) == []


def test_an_override_made_at_import_holds_under_preload(scene):
    with scene.serving("gunicorn-preload", KILL_SWITCH="on"):
        assert scene.paced(10, 0.1) == [503] * 10


def test_memory_turns_sharing_off(scene):
    with scene.serving("gunicorn", present=1, RECLOSER_STORE="memory://"):
        assert scene.status()["store"]["kind"] == "memory"
        assert scene.order("open").json()["shared"] is False


def test_uwsgis_workers_share_a_named_file_after_a_call_at_import(scene, tmp_path):
    with scene.serving("uwsgi", RECLOSER_STORE=f"sqlite://{tmp_path}/a.db", CALL_AT_IMPORT="on"):
        scene.order("open")
        assert scene.spread("open") < 0.25


def test_a_child_that_is_forked_during_an_override_follows_the_reset(scene):
    with scene.serving("gunicorn", workers=1, present=1):
        scene.order("open")
        assert scene.client.get("/child").text == "open"
        scene.order("reset")
        wait_for(lambda: scene.client.get("/child").text == "closed")


def test_containers_with_one_name_and_one_directory_keep_their_own_files(scene, tmp_path):
    (directory := tmp_path / f"recloser-{os.geteuid()}").mkdir(0o700)
    theirs = directory / f"{socket.gethostname().encode().hex()}_1-4000000-1.sqlite"
    theirs.touch()
    with scene.serving("gunicorn", workers=1, present=1, TMPDIR=str(tmp_path)):
        assert len(set(directory.glob("*.sqlite")) - {theirs}) == 1
    assert theirs.exists()
