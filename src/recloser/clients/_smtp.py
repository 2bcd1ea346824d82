"""Guards smtplib's connections by address.

Connecting, greeting, logging in and the first message are one call, because a server that takes no
mail may still do all the rest. Each later message on the connection is a call of its own.
"""

import smtplib
from dataclasses import dataclass
from functools import partial
from typing import Any

from .._breaker import Gate, gate_of
from .._databases.cancelling import hang_up
from .._databases.drivers import copy_socket
from .._errors.outcomes import FAILURE
from .._rules.operations import CONNECTING
from .._runtime.alarm import Alarm
from .._runtime.hooks import Method, Table, hook, require
from ._address import origin_of
from ._addresses import Addresses, addresses
from ._cuttable_call import ConnectedCall, CuttableCall, Send, running_call_on
from ._errors import Errors, blend

_RELEASES = "Python 3.11 to 3.14"
_READY = 220  # This is the code of a server's greeting.


@dataclass
class _Session:
    """One guarded connection. `unfinished` is the call that is waiting for its first message."""

    gate: Gate
    unfinished: ConnectedCall | None = None


_sessions: Table[_Session] = Table()


def hook_library(_library: object) -> None:
    require(smtplib.SMTP, "_get_socket", _RELEASES)
    hook(smtplib.SMTP, "connect", _connect, _addresses_in_use, _RELEASES)
    for name in ("helo", "ehlo", "starttls", "login", "auth"):
        hook(smtplib.SMTP, name, _prepare, _idle_session, _RELEASES)
    for name in ("sendmail", "data"):
        hook(smtplib.SMTP, name, _send_message, _idle_session, _RELEASES)
    hook(smtplib.SMTP, "getreply", _wait_for_reply, _idle_session, _RELEASES)
    hook(smtplib.SMTP, "close", _close, _sessions.get, _RELEASES)


def _addresses_in_use(_smtp: object) -> Addresses | None:
    return addresses if addresses.is_in_use else None


def _idle_session(smtp: Any) -> _Session | None:
    """Return the session, or None inside a call or after a close, when smtplib raises by itself."""
    return None if smtp.sock is None or running_call_on(smtp) else _sessions.get(smtp)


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
    if not isinstance(host, str):
        return send()
    if not port and host.count(":") == 1:
        host, port = host.split(":")
    port = str(port or smtp.default_port)
    breaker = addresses.breaker_at(origin_of("smtp", host, int(port))) if port.isdecimal() else None
    if breaker is None:
        _sessions.discard(smtp)
        return send()
    hook(type(smtp), "_get_socket", _open_socket, running_call_on, _RELEASES)
    _sessions[smtp] = session = _Session(gate_of(breaker))
    return _Greeting(smtp, session, CONNECTING, send).call()


def _open_socket(
    original: Method, _smtp: Any, call: CuttableCall, /, *args: Any, **kwargs: Any
) -> Any:
    sock = call.deadline.connect(partial(original, *args, **kwargs))
    call.watch(sock)
    return sock


def _prepare(original: Method, smtp: Any, session: _Session, /, *args: Any, **kwargs: Any) -> Any:
    call = _Preparation(smtp, session, "logging in", partial(original, *args, **kwargs))
    call.refusable = False  # Its connection was admitted, and its message will be judged too.
    return call.call()


def _send_message(
    original: Method, smtp: Any, session: _Session, /, *args: Any, **kwargs: Any
) -> Any:
    call = _Commands(smtp, session, "sending a message", partial(original, *args, **kwargs))
    call.changes_things = True
    return call.call()


def _wait_for_reply(original: Method, smtp: Any, session: _Session) -> Any:
    """Limit the wait for any other command's reply, such as QUIT's. Only a timeout is counted."""
    if (seconds := session.gate.settings.call_timeout) is None:
        return original()
    timer = _CutTimer(seconds, smtp.sock)
    try:
        return original()
    finally:
        if not timer.cancel():
            smtp.close()
            call = session.gate.admit("waiting for a reply", by_route=False, refusable=False)
            raise blend(call.timed_out(late_by=timer.late_by), _Commands.errors.timeout)


def _close(original: Method, _smtp: Any, session: _Session) -> None:
    if session.unfinished is not None:
        session.unfinished.drop()
    original()


class _CutTimer(Alarm):
    """Ends every wait on a socket. It works on a copy, because STARTTLS replaces the socket."""

    def __init__(self, seconds: float, sock: Any) -> None:
        self._copy = copy_socket(sock)
        super().__init__(seconds, partial(hang_up, self._copy))

    def cancel(self) -> bool:
        with self._copy:
            return super().cancel()


class _Refusal(smtplib.SMTPConnectError):
    """It has the attributes that smtplib's constructor would have set."""

    smtp_code = 421
    smtp_error = b"refused by a circuit breaker"


class _Commands(CuttableCall):
    """A call that sends one or more SMTP commands and reads their replies."""

    errors = Errors(_Refusal, smtplib.SMTPServerDisconnected, faults=(OSError,))

    def __init__(self, smtp: Any, session: _Session, name: str, send: Send) -> None:
        super().__init__(session.gate, name, smtp, send)
        self._session = session
        self.connection = None if name == CONNECTING else smtp.sock
        self.continue_from(session.unfinished)
        session.unfinished = None

    def cut_after(self, seconds: float, connection: Any) -> _CutTimer:
        return _CutTimer(seconds, connection)

    def run(self) -> Any:
        try:
            return super().run()
        finally:
            if self.was_cut:
                self.owner.close()


class _Preparation(_Commands):
    """Commands that leave their call open for the message to finish."""

    def conclude(self, result: Any) -> Any:
        self._session.unfinished = ConnectedCall(self)
        return result


class _Greeting(_Preparation):
    def conclude(self, result: Any) -> Any:
        if result[0] == _READY:
            return super().conclude(result)
        self.settle(FAILURE, smtplib.SMTPConnectError(*result))
        return result
