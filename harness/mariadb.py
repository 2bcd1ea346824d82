"""A real MariaDB on a free loopback port, in a directory that goes when it ends."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from .servers import HOST, Server, free_port, wait_for

_SETTINGS = (
    "--no-defaults",  # which must come first
    "--innodb-log-file-size=4M",
    "--innodb-buffer-pool-size=16M",
    "--innodb-flush-log-at-trx-commit=0",
    "--character-set-server=utf8mb4",
    "--skip-name-resolve",
)


class Programs(NamedTuple):
    install: str
    server: str


def find_programs() -> Programs | None:
    """Debian keeps the server in /usr/sbin, which only root has on the PATH."""
    install = shutil.which("mariadb-install-db")
    server = shutil.which("mariadbd") or shutil.which("/usr/sbin/mariadbd")
    return Programs(install, server) if install and server else None


@contextmanager
def serve_mariadb(programs: Programs) -> Iterator[Server]:
    """It has an empty database `test`, and a user `root` with no password."""
    port = free_port()
    with tempfile.TemporaryDirectory(prefix="recloser-mariadb-") as directory:
        options = [*_SETTINGS, f"--datadir={directory}/data", f"--tmpdir={directory}"]
        if os.geteuid() == 0:  # which MariaDB runs as only if it is told to
            options.append("--user=root")
        install = [programs.install, *options, "--auth-root-authentication-method=normal"]
        subprocess.run(install, cwd=directory, check=True, capture_output=True)
        address = [f"--bind-address={HOST}", f"--port={port}", f"--socket={directory}/socket"]
        server = Server([programs.server, *options, *address], port, {}, Path(directory))
        server.url = f"mysql://root@{HOST}:{port}/test"
        with server.running():
            wait_for(lambda: "ready for connections" in server.log, 30)
            yield server
