"""How the workers of one server find each other."""

import os
import signal
import socket
import stat
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

from .._runtime import stacks

_MULTIPROCESSING_SERVERS = {"uvicorn", "hypercorn", "granian"}

_master: int | None = None


def gunicorn_worker() -> Any:
    if (gunicorn := sys.modules.get("gunicorn.workers.base")) is None:
        return None
    # A worker's methods handle its signals, and those can be seen from any thread or greenlet.
    found = [getattr(signal.getsignal(number), "__self__", None) for number in signal.Signals]
    # The ASGI worker gives its signals to its loop, but is on the main thread's stack.
    for frame in reversed(stacks.of_thread(threading.main_thread().ident)):
        if frame.f_code.co_name == "init_process":
            found.append(frame.f_locals.get("self"))
    workers = (each for each in found if isinstance(each, gunicorn.Worker))
    return next((worker for worker in workers if worker.pid == os.getpid()), None)


def _uwsgi_module() -> Any:
    module = sys.modules.get("uwsgi")
    return module if hasattr(module, "worker_id") else None


def uwsgi_in_worker() -> Any:
    """uWSGI's own module, in one of its workers."""
    return uwsgi if (uwsgi := _uwsgi_module()) is not None and uwsgi.worker_id() else None


def is_about_to_fork() -> bool:
    """Whether this is uWSGI loading the app. It forks with no regard for threads or their locks."""
    return (uwsgi := _uwsgi_module()) is not None and not (uwsgi.worker_id() or uwsgi.mule_id())


def master_pid() -> int | None:
    """The master of the server that this process is a worker of, or was forked from a worker of."""
    global _master
    _master = _own_master() or _master
    return _master


def _own_master() -> int | None:
    """Ask each known server. The parent's pid alone would also group any script's children."""
    if (worker := gunicorn_worker()) is not None:
        return int(worker.ppid)
    if (uwsgi := uwsgi_in_worker()) is not None:
        return int(uwsgi.masterpid() or uwsgi.workers()[0]["pid"])
    if (multiprocessing := sys.modules.get("multiprocessing")) is not None:
        parent = multiprocessing.parent_process()
        target = getattr(multiprocessing.current_process(), "_target", None)
        package = str(getattr(target, "__module__", "")).partition(".")[0]
        if parent and parent.pid == os.getppid() and package in _MULTIPROCESSING_SERVERS:
            return int(parent.pid)
    return None


def when_uwsgi_forks(start: Callable[[], None]) -> None:
    """Have uWSGI call `start` after it forks. If this hook is replaced, the first call does so."""
    if is_about_to_fork():
        uwsgi = _uwsgi_module()
        earlier = getattr(uwsgi, "post_fork_hook", bool)

        def hook() -> None:
            earlier()
            start()

        uwsgi.post_fork_hook = hook


def when_gunicorn_worker_runs(start: Callable[[], None]) -> None:
    """Just after a fork: if gunicorn is making a worker, call `start` once that is set up.

    With `--preload` none of our code runs in a worker before its first request, and a thread
    started at the fork would come before gevent's patching and gunicorn's change of user.
    """
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") != "gunicorn.arbiter":
        frame = frame.f_back
    worker: Any = frame and frame.f_locals.get("worker")
    if worker is not None and hasattr(worker, "run") and not getattr(worker, "booted", True):
        run = worker.run

        def start_and_run() -> Any:
            start()
            return run()

        worker.run = start_and_run


def file_of(master: int, kind: str = "sqlite") -> Path:
    """The path of the server's file in this user's private directory.

    Dead servers' files are deleted.
    """
    directory = _private_directory()
    machine = socket.gethostname().encode().hex()[:128]
    # Containers may share a temporary directory and even a name, but not their pids.
    container = machine
    with suppress(OSError):
        container += f"_{os.stat('/proc/self/ns/pid').st_ino}"
    for path in directory.glob(f"{container}-*"):
        with suppress(OSError, ValueError):
            _, pid, start_time = path.name.partition(".")[0].split("-")
            if _start_time(int(pid)) != start_time:
                path.unlink()
    name = f"{master}-{_start_time(master)}.{kind}"
    # A server that was reloaded from an older release still has its file under the old name.
    of_version_1 = directory / f"{machine}-{name}"
    return of_version_1 if of_version_1.exists() else directory / f"{container}-{name}"


def _private_directory() -> Path:
    if sys.platform == "win32":  # On Windows each user has a private temporary directory.
        (directory := Path(tempfile.gettempdir(), "recloser")).mkdir(exist_ok=True)
        return directory
    directory = Path(tempfile.gettempdir(), f"recloser-{os.geteuid()}")
    directory.mkdir(mode=0o700, exist_ok=True)
    found = directory.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise PermissionError(f"{directory} is not a directory that only this user can use")
    return directory


def _start_time(pid: int) -> str | None:
    """A start time that tells a process from a later one with its pid, or None if it has ended."""
    with suppress(OSError):  # This fails off Linux, or if /proc hides other users' processes.
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return None if state == b"Z" else fields[18].decode()
    try:
        if sys.platform != "win32":  # On Windows, signal 0 would interrupt the process.
            os.kill(pid, 0)
    except ProcessLookupError:
        return None
    except PermissionError:
        pass
    return "0"
