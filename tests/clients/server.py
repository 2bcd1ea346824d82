"""A dependency that misbehaves as its path says, and is a proxy too."""

import select
import socket
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from harness.servers import HOST

PATIENCE = 30
DRIP = 0.02


class Dependency(ThreadingHTTPServer):
    """Attributes:
    seen: The method, target and body of each request.
    script: Paths that `/script` acts as, one for each request.
    go_on: Lets a stalled answer or upload go on.
    hung_up: Set when a client leaves an answer that was still going.
    """

    request_queue_size = 64

    def __init__(self, tls=None):
        super().__init__((HOST, 0), Handler, bind_and_activate=False)
        self.socket.bind((HOST, 0))  # not `server_bind`, which looks up the host's name
        self.server_activate()
        self.port = self.socket.getsockname()[1]
        self.url = f"{'https' if tls else 'http'}://{HOST}:{self.port}"
        self.tls, self.seen, self.script, self.peers = tls, [], [], set()
        self.go_on, self.hung_up, self.over = (threading.Event() for _ in range(3))

    def finish_request(self, request, address):
        with suppress(OSError):
            request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            request.settimeout(PATIENCE)
            with self.tls.wrap_socket(request, server_side=True) if self.tls else request as sock:
                Handler(sock, address, self)


@contextmanager
def serve(tls=None):
    with Dependency(tls) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.005,))
        thread.start()
        try:
            yield server
        finally:
            server.over.set()
            server.go_on.set()
            server.shutdown()
            thread.join()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        if self.path == "/deaf":
            return self.deaf()
        self.server.seen.append((self.command, self.path, self.body()))
        self.server.peers.add(self.client_address)
        url = urlsplit(self.server.script.pop(0) if self.path == "/script" else self.path)
        name, headers = url.path.strip("/"), dict(parse_qsl(url.query))
        if name.isdecimal():
            return self.reply(int(name), headers)
        self.close_connection = True
        try:
            getattr(self, name.replace("-", "_"))(headers)
        except OSError:
            self.server.hung_up.set()

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = answer  # noqa: N815

    def body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        body = b""
        while size := int(self.rfile.readline().strip() or b"0", 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def head(self, status, headers):
        self.send_response(int(headers.pop("status", status)))
        if self.close_connection:
            self.send_header("Connection", "close")
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def reply(self, status, headers):
        self.head(status, {**headers, "Content-Length": 5})
        if self.command != "HEAD":
            self.wfile.write(b"hello")

    def wait(self):
        """Until the test lets the answer go on. Raises if the client hangs up first."""
        while not self.server.go_on.is_set():
            if self.server.over.is_set() or select.select([self.connection], [], [], DRIP)[0]:
                raise ConnectionError

    def trickle(self, piece):
        while not self.server.over.wait(DRIP):
            self.wfile.write(piece)

    def deaf(self):
        self.close_connection = True
        self.server.go_on.wait(PATIENCE)
        with suppress(ConnectionError):
            while self.rfile.read1():
                pass
        self.server.hung_up.set()

    def hang(self, headers):
        self.wait()
        self.reply(200, headers)

    def slow(self, headers):
        self.server.over.wait(0.3)
        self.reply(200, headers)

    def stall(self, headers):
        self.head(200, {**headers, "Content-Length": 5})
        self.wfile.write(b"he")
        self.wait()
        self.wfile.write(b"llo")

    def cut(self, headers):
        self.head(200, {"Content-Length": 5})
        self.wfile.write(b"he")

    def cut_chunks(self, headers):
        self.head(200, {"Transfer-Encoding": "chunked"})
        self.wfile.write(b"2\r\nhe\r\n")

    def drip(self, headers):
        self.head(200, {"Content-Length": 10**6})
        self.trickle(b"x")

    def drip_chunks(self, headers):
        self.head(200, {"Transfer-Encoding": "chunked"})
        self.trickle(b"1\r\nx\r\n")

    def drip_headers(self, headers):
        self.wfile.write(b"HTTP/1.1 200 OK\r\nX-Slow: ")
        self.trickle(b"x")

    def garbage(self, headers):
        self.wfile.write(b"this is not HTTP\r\n\r\n")

    def drop(self, headers):
        """Hang up with no answer."""

    def private(self, headers):
        challenge = {"WWW-Authenticate": 'Digest realm="r", nonce="n", qop="auth"'}
        if self.headers["Authorization"]:
            self.reply(200, {})
        else:  # It has no body, because aiohttp drops a challenge without closing its connection.
            self.head(401, {**challenge, "Content-Length": 0})

    def do_CONNECT(self):
        self.server.seen.append((self.command, self.path, b""))
        self.close_connection = True
        with socket.create_connection((HOST, int(self.path.rpartition(":")[2]))) as far:
            self.send_response(200)
            self.end_headers()
            other = {far: self.connection, self.connection: far}
            while not self.server.over.is_set():
                for ready in select.select(list(other), [], [], DRIP)[0]:
                    if not (data := ready.recv(65536)):
                        return
                    other[ready].sendall(data)

    def log_message(self, *_):
        """Keep quiet."""
