"""The way to a server, which a test can stop, freeze and bring back without touching the server."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from .relay import Relay
from .servers import HOST


class _Relay(Relay):
    allow_reuse_address = True

    def __init__(self, target: int, port: int) -> None:
        self._wanted, self.clients = port, []
        super().__init__(target)

    def server_bind(self) -> None:
        self.server_address = (HOST, self._wanted)
        super().server_bind()

    def process_request(self, client: socket.socket, address: object) -> None:
        self.clients.append(client)
        super().process_request(client, address)


class Link:
    """Attributes:
    relay: Freezes and thaws it, and counts its connections since it was last started.
    """

    def __init__(self, target: int) -> None:
        self._target, self.port, self._up = target, 0, False
        self.start()

    def start(self) -> None:
        if not self._up:
            self.relay = relay = _Relay(self._target, self.port)
            self.port, self._up = relay.port, True
            threading.Thread(target=relay.serve_forever, args=(0.005,), daemon=True).start()
        self.relay.thaw()

    def stop(self) -> None:
        """Drop its connections, and refuse new ones."""
        if self._up:
            self._up = False
            self.relay.shutdown()
            self.relay.server_close()
            for client in self.relay.clients:
                with suppress(OSError):
                    client.shutdown(socket.SHUT_RDWR)
            self.relay.thaw()


@contextmanager
def link_to(port: int) -> Iterator[Link]:
    link = Link(port)
    try:
        yield link
    finally:
        link.stop()
