"""A loopback HTTP server that answers as it is told to."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from harness.servers import HOST


class Handler(BaseHTTPRequestHandler):
    def handle(self):
        with suppress(ConnectionError):  # a client may leave in the middle of its request
            super().handle()

    def read_body(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        has_chunks_left = "Transfer-Encoding" in self.headers
        while has_chunks_left:
            size = int(self.rfile.readline() or b"0", 16)
            self.rfile.read(size + len(b"\r\n"))
            has_chunks_left = size > 0

    def respond(self):
        self.read_body()
        status, body, headers = self.server.reply
        self.send_response(status)
        usual = {"Content-Type": "application/json", "Content-Length": len(body)}
        for name, value in (usual | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    do_GET = do_POST = do_PUT = respond  # noqa: N815

    def log_message(self, *_):
        pass


class Api(ThreadingHTTPServer):
    def answer(self, status, body="", headers=None):
        self.reply = status, body if isinstance(body, str) else json.dumps(body), headers or {}


@contextmanager
def serve_api():
    with Api((HOST, 0), Handler) as server:
        server.url = f"http://{HOST}:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
