"""Start a real server on a free loopback port, and end it afterwards."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

ROOT = Path(__file__).parent.parent
HOST = "127.0.0.1"

_GUNICORN = "gunicorn --no-control-socket --bind {host}:{port} --workers {workers}"
_GRANIAN = "granian --host {host} --port {port} --workers {workers} --interface"
COMMANDS = {
    "gunicorn": _GUNICORN,
    "gunicorn-threads": _GUNICORN + " --threads 8",
    "gunicorn-preload": _GUNICORN + " --preload",
    "gunicorn-gevent": _GUNICORN + " --worker-class gevent",
    "uwsgi": "uwsgi --http-socket {host}:{port} --processes {workers} --threads 4 --master "
    "--die-on-term --need-app --disable-logging",
    "uvicorn": "uvicorn --host {host} --port {port} --workers {workers} --no-access-log",
    "hypercorn": "hypercorn --bind {host}:{port} --workers {workers}",
    "granian-asgi": _GRANIAN + " asgi",
    "granian-wsgi": _GRANIAN + " wsgi",
}


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def wait_for(condition: Callable[[], T], seconds: float = 10.0, *, every: float = 0.01) -> T:
    """The first true value of `condition()`, or a TimeoutError."""
    give_up = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > give_up:
            raise TimeoutError(f"still {value!r} after {seconds} s")
        time.sleep(every)
    return value


class Server:
    """A program that listens on a port. It runs in its own process group, which ends with it."""

    def __init__(self, command: Sequence[str], port: int, env: Mapping[str, str], cwd: Path):
        self.command, self.port, self.url = command, port, f"http://{HOST}:{port}"
        self._env, self._cwd = env, cwd
        self._scratch = tempfile.TemporaryDirectory(prefix="recloser-server-")
        self._log = Path(self._scratch.name, "log")

    @property
    def log(self) -> str:
        """All that it has printed."""
        return self._log.read_text(errors="replace")

    def start(self) -> None:
        """Start it, or start it again, and wait until it listens."""
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("RECLOSER_")}
        own = {"TMPDIR": self._scratch.name, "PYTHONUNBUFFERED": "1"}
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                self.command,
                env={**inherited, **own, **self._env},
                cwd=self._cwd,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        wait_for(self._listens, 30)

    def stop(self, patience: float = 3.0) -> None:
        if self.process.returncode is None:
            self.process.send_signal(signal.SIGCONT)
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(patience)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def _listens(self) -> bool:
        if self.process.poll() is not None:
            raise RuntimeError(f"{' '.join(self.command)} did not start:\n{self.log}")
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self.port)) == 0

    @contextmanager
    def running(self) -> Iterator["Server"]:
        with self._scratch:
            try:
                self.start()
                yield self
            finally:
                if hasattr(self, "process"):
                    self.stop()


@contextmanager
def serve(
    kind: str,
    app: str,
    *,
    workers: int = 1,
    arguments: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    cwd: Path = ROOT,
    port: int | None = None,
) -> Iterator[Server]:
    """Run an app, such as `"examples.shop:app"`, under one of `COMMANDS`."""
    port = port or free_port()
    words = COMMANDS[kind].format(host=HOST, port=port, workers=workers).split()
    command = [sys.executable, "-m", *words, *arguments, app]
    if words[0] == "uwsgi":  # a program of its own, with Python inside
        command = [str(Path(sys.executable).with_name("uwsgi")), *words[1:], *arguments, "-w", app]
    with Server(command, port, env or {}, cwd).running() as server:
        yield server


@contextmanager
def serve_redis(*arguments: str, config: Path | None = None) -> Iterator[Server]:
    """Run a redis-server that keeps nothing on disk."""
    port = free_port()
    options = ["--bind", HOST, "--port", str(port), "--save", "", *arguments]
    command = ["redis-server", *([str(config)] if config else []), *options]
    with tempfile.TemporaryDirectory(prefix="recloser-redis-") as directory:
        server = Server(command, port, {}, Path(directory))
        server.url = f"redis://{HOST}:{port}"
        with server.running():
            yield server
