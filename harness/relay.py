"""A TCP relay that can freeze, as a server does that is swamped or cut off."""

import socket
import socketserver
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from .servers import HOST


class Relay(socketserver.ThreadingTCPServer):
    """Forwards to a loopback port.

    Attributes:
        connections: How many it has accepted.
        delay: The seconds that it adds in each direction.
        freeze_at: It freezes when a client sends these bytes, before it passes them on.
    """

    daemon_threads = True
    request_queue_size = 256
    delay = 0.0

    def __init__(self, target: int) -> None:
        super().__init__((HOST, 0), socketserver.BaseRequestHandler)
        self.port, self.connections = self.server_address[1], 0
        self.freeze_at: bytes | None = None
        self._target, self._flowing = target, threading.Event()
        self._connecting = threading.Event()
        self.thaw()

    def freeze(self) -> None:
        self._flowing.clear()

    def hold_new_connections(self) -> None:
        """Until it thaws they get no further, while those that it has go on."""
        self._connecting.clear()

    def thaw(self) -> None:
        self.freeze_at = None
        self._flowing.set()
        self._connecting.set()

    def finish_request(self, client: socket.socket, _address: object) -> None:
        self.connections += 1
        self._connecting.wait()
        with suppress(OSError), socket.create_connection((HOST, self._target)) as server:
            back = threading.Thread(target=self._pump, args=(server, client), daemon=True)
            back.start()
            self._pump(client, server)
            back.join()

    def _pump(self, source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(65536):
                if (mark := self.freeze_at) and mark in data:
                    self.freeze()
                self._flowing.wait()
                time.sleep(self.delay)
                sink.sendall(data)
        self._flowing.wait()
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


@contextmanager
def relay_to(port: int) -> Iterator[Relay]:
    with Relay(port) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield relay
        finally:
            relay.thaw()
            relay.shutdown()
