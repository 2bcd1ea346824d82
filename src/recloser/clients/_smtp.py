"""smtplib, by address.

Connecting, greeting, logging in and the first message are one call, because a server that takes no
mail may still do all the rest. Each later message on the connection is a call of its own.
"""

import smtplib
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from .._breaker import Gate, gate_of
from .._errors.outcomes import FAILURE
from .._rules.operations import CONNECTING
from .._runtime.alarm import Alarm
from .._runtime.hooks import Method, Table, hook, require
from ._address import origin_of
from ._addresses import addresses
from ._call import ClientCall
from ._errors import Errors, blend
from ._sql.statements import BegunCall, count_timeout

_RELEASES = "Python 3.11 to 3.14"
_READY = 220  # The code of a server's greeting.


class _Session:
    """What we know of one connection.

    Attributes:
        begun: The call that has yet to send its message.
        step: The step that is running, if one is.
    """

    begun: BegunCall | None = None
    step: "_Step | None" = None

    def __init__(self, gate: Gate) -> None:
        self.gate = gate


_sessions: Table[_Session] = Table()


def hook_library(_library: object) -> None:
    kind = smtplib.SMTP
    require(kind, "_get_socket", _RELEASES)
    hook(
        kind,
        "connect",
        _connect,
        lambda _smtp: addresses if addresses.is_in_use else None,
        _RELEASES,
    )
    for name, wrapper in _WRAPPERS.items():
        hook(kind, name, wrapper, _idle_session, _RELEASES)


def _idle_session(smtp: Any) -> _Session | None:
    """None inside a step, and once the connection has closed, when smtplib raises by itself."""
    session = _sessions.get(smtp)
    return session if session and session.step is None and smtp.sock is not None else None


def _connect(
    unguarded: Method,
    smtp: Any,
    _found: object,
    /,
    host: str = "localhost",
    port: Any = 0,
    *args: Any,
    **kwargs: Any,
) -> Any:
    send = partial(unguarded, host, port, *args, **kwargs)
    if not port and host.count(":") == 1:
        host, port = host.split(":")
    _sessions.discard(smtp)
    port = str(port or smtp.default_port)
    breaker = addresses.breaker_at(origin_of("smtp", host, int(port))) if port.isdecimal() else None
    if breaker is None:
        return send()
    hook(type(smtp), "_get_socket", _open, _sessions.get, _RELEASES)
    _sessions[smtp] = session = _Session(gate_of(breaker))
    try:
        return _Greeting(smtp, session, CONNECTING, send).call()
    except Exception:
        smtp.close()  # smtplib leaves its socket open, and its caller has no object to close.
        raise


def _open(own: Method, _smtp: Any, session: _Session, /, *args: Any, **kwargs: Any) -> Any:
    if (step := session.step) is None:
        return own(*args, **kwargs)
    sock = step.deadline.connect(partial(own, *args, **kwargs))
    step.watch(sock)
    return sock


def _prepare(own: Method, smtp: Any, session: _Session, /, *args: Any, **kwargs: Any) -> Any:
    step = _Preparation(smtp, session, "logging in", partial(own, *args, **kwargs))
    step.refusable = False  # Its message may yet be refused.
    return step.call()


def _send_message(own: Method, smtp: Any, session: _Session, /, *args: Any, **kwargs: Any) -> Any:
    return _Step(smtp, session, "sending a message", partial(own, *args, **kwargs)).call()


def _wait_for_reply(own: Method, smtp: Any, session: _Session) -> Any:
    """For any other command, such as QUIT. It is no call unless it times out."""
    if (seconds := session.gate.settings.call_timeout) is None:
        return own()
    cutoff = _Cutoff(seconds, smtp.sock)
    try:
        return own()
    finally:
        if not cutoff.cancel():
            smtp.close()
            error = count_timeout(session.gate, "waiting for a reply", cutoff.late_by)
            raise blend(error, _Step.errors.timeout)


_WRAPPERS: dict[str, Method] = {
    "helo": _prepare,
    "ehlo": _prepare,
    "starttls": _prepare,
    "login": _prepare,
    "auth": _prepare,
    "sendmail": _send_message,
    "data": _send_message,
    "getreply": _wait_for_reply,
}


class _Cutoff(Alarm):
    """Ends every wait on a socket. It works on a copy, because STARTTLS replaces the socket."""

    def __init__(self, seconds: float, sock: Any) -> None:
        self._copy = socket.socket(fileno=socket.dup(sock.fileno()))
        super().__init__(seconds, self._shut_down)

    def _shut_down(self) -> None:
        with suppress(OSError):
            self._copy.shutdown(socket.SHUT_RDWR)

    def cancel(self) -> bool:
        with self._copy:
            return super().cancel()


class _Refusal(smtplib.SMTPConnectError):
    """It has the attributes that smtplib's constructor would have set."""

    smtp_code = 421
    smtp_error = b"refused by a circuit breaker"


class _Step(ClientCall):
    """Some commands and their replies. They stay on the caller's thread."""

    errors = Errors(_Refusal, smtplib.SMTPServerDisconnected, faults=(OSError,))
    _cutoff: _Cutoff | None = None

    def __init__(self, smtp: Any, session: _Session, name: str, send: Callable[[], Any]) -> None:
        super().__init__(session.gate, name, send)
        self._smtp, self._session = smtp, session
        begun, session.begun = session.begun, None
        self.connected = begun.claim() if begun else None
        self._begun = begun if self.connected else None

    def run(self) -> Any:
        if self._begun is not None:
            self._begun.charge(self.deadline)
        self._session.step = self
        try:
            if self._smtp.sock is not None and self.name != CONNECTING:
                self.watch(self._smtp.sock)
            return self.send()
        finally:
            self._session.step = None
            if self._cutoff is not None and not self._cutoff.cancel():
                self.deadline.timer_rang(self._cutoff.late_by)
                self._smtp.close()

    def watch(self, sock: Any) -> None:
        if (left := self.deadline.left()) is not None:
            self._cutoff = _Cutoff(left, sock)

    def conclude(self, result: Any) -> Any:
        self.finish()
        return result


class _Preparation(_Step):
    """A step that leaves its call open for the next."""

    def is_unsafe_to_repeat(self) -> bool:
        return False

    def conclude(self, result: Any) -> Any:
        if self._smtp.sock is None:
            raise TimeoutError("the connection was cut just as the server answered")
        self._session.begun = BegunCall(self.gate, self.attempt, self.deadline)
        return result


class _Greeting(_Preparation):
    def conclude(self, result: Any) -> Any:
        if result[0] == _READY:
            return super().conclude(result)
        self.settle(FAILURE, smtplib.SMTPConnectError(*result))
        return result
