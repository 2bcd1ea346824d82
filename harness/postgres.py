"""A real PostgreSQL on a free loopback port, in a directory that goes when it ends."""

import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .servers import HOST, Server, free_port, wait_for

_SETTINGS = ("fsync=off", "unix_socket_directories=", f"listen_addresses={HOST}")


def find_programs() -> Path | None:
    """The directory of the server's programs. Debian keeps them off the PATH."""
    installed = [shutil.which("initdb"), *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))]
    return next((Path(each).resolve().parent for each in installed if each), None)


def as_ordinary_user(directory: str) -> list[str]:
    """The start of a command that refuses to run as root, and that works in this directory."""
    if os.geteuid() != 0:
        return []
    shutil.chown(directory, "nobody")
    return ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]


@contextmanager
def serve_postgres(programs: Path) -> Iterator[Server]:
    port = free_port()
    with tempfile.TemporaryDirectory(prefix="recloser-postgres-") as directory:
        user = as_ordinary_user(directory)
        initdb = [f"{programs}/initdb", "--no-sync", "-A", "trust", "-U", "postgres", "-E", "UTF8"]
        subprocess.run([*user, *initdb, "data"], cwd=directory, check=True, capture_output=True)
        options = [f"--{setting}" for setting in (*_SETTINGS, f"port={port}")]
        command = [*user, f"{programs}/postgres", "-D", "data", *options]
        server = Server(command, port, {}, Path(directory))
        server.url = f"postgresql://postgres@{HOST}:{port}/postgres"
        with server.running():
            wait_for(lambda: "ready to accept connections" in server.log, 30)
            try:
                yield server
            finally:
                server.process.send_signal(signal.SIGINT)  # SIGTERM waits for every client
