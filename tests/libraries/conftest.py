import threading
from contextlib import ExitStack, suppress
from socketserver import StreamRequestHandler, ThreadingTCPServer

import pytest

from harness.servers import HOST
from tests.errors.conftest import api  # noqa: F401


@pytest.fixture
def serve():
    """Start a loopback server that gives each connection to `talk`, and get its port."""

    def start(talk):
        class Handler(StreamRequestHandler):
            def handle(self):
                with suppress(ConnectionError, EOFError):  # the client may leave at any point
                    talk(self)

        server = stack.enter_context(ThreadingTCPServer((HOST, 0), Handler))
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        stack.callback(server.shutdown)
        return server.server_address[1]

    with ExitStack() as stack:
        yield start
