"""A real pgbouncer on a free loopback port, in front of a PostgreSQL."""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .postgres import as_ordinary_user
from .servers import HOST, Server, free_port

_SETTINGS = """
[databases]
postgres = host={host} port={target} user=postgres

[pgbouncer]
listen_addr = {host}
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = session
"""
_TLS = """
client_tls_sslmode = require
client_tls_key_file = key.pem
client_tls_cert_file = certificate.pem
"""
_CERTIFY = (
    "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=localhost "
    "-keyout key.pem -out certificate.pem"
)


@contextmanager
def serve_pgbouncer(program: str, target: int, *, tls: bool = False) -> Iterator[Server]:
    """Serve the database `postgres` of the server on the port `target`."""
    port = free_port()
    with tempfile.TemporaryDirectory(prefix="recloser-pgbouncer-") as directory:
        settings = Path(directory, "pgbouncer.ini")
        settings.write_text(_SETTINGS.format(host=HOST, port=port, target=target) + _TLS * tls)
        user = as_ordinary_user(directory)
        if tls:
            certify = [*user, *_CERTIFY.split()]
            subprocess.run(certify, cwd=directory, check=True, capture_output=True)
        command = [*user, program, settings.name]
        server = Server(command, port, {}, Path(directory))
        server.url = f"postgresql://postgres@{HOST}:{port}/postgres"
        with server.running():
            yield server
