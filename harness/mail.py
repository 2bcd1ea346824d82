"""A mail server on loopback, which keeps what it is sent."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from .servers import HOST, free_port


class Mailbox:
    """Attributes:
    reply: What the server says to a message.
    """

    def __init__(self) -> None:
        self.port, self.reply = free_port(), "250 OK"
        self.messages: list[bytes] = []

    async def handle_DATA(self, _server: Any, _session: Any, envelope: Any) -> str:  # noqa: N802
        if self.reply.startswith("2"):
            self.messages.append(envelope.content)
        return self.reply


@contextmanager
def serve_mail(
    starttls: ssl.SSLContext | None = None, tls: ssl.SSLContext | None = None
) -> Iterator[Mailbox]:
    """It takes any login, once STARTTLS is on."""
    mailbox = Mailbox()
    controller = Controller(
        mailbox,
        hostname=HOST,
        port=mailbox.port,
        server_hostname="mail",
        tls_context=starttls,
        ssl_context=tls,
        authenticator=lambda *_: AuthResult(success=True),
        ready_timeout=30,
    )
    controller.start()
    try:
        yield mailbox
    finally:
        controller.stop()
