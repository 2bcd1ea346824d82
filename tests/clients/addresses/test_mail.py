"""smtplib, against a real mail server behind a link that can stop and freeze."""

import pickle
import smtplib
import ssl
import threading
from contextlib import ExitStack

import pytest

from harness.link import link_to
from harness.mail import serve_mail
from harness.servers import HOST, wait_for
from recloser import CallTimeoutError, CircuitBreaker, CircuitOpenError, Retry
from recloser.clients import guard
from tests.clients.counts import counted
from tests.clients.drivers import trusting

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:Session.login_data:DeprecationWarning"),  # aiosmtpd's own
]


STATEMENT_WAIT = "recloser.clients._cuttable_call.STATEMENT_WAIT"


class Mail:
    def __init__(self, stack, certificate, security):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate)
        self.security, self.trust = security, trusting(certificate)
        self.box = stack.enter_context(serve_mail(**{security: context} if security else {}))
        self.link = stack.enter_context(link_to(self.box.port))
        self.breaker = CircuitBreaker("mail")
        guard(f"smtp://user:secret@{HOST}:{self.link.port}", self.breaker)

    def connect(self):
        if self.security == "tls":
            return smtplib.SMTP_SSL(HOST, self.link.port, "app", context=self.trust)
        return smtplib.SMTP(HOST, self.link.port, "app")

    def send(self, messages=1):
        with self.connect() as smtp:
            if self.security == "starttls":
                smtp.starttls(context=self.trust)
                smtp.login("user", "secret")
            for _ in range(messages):
                smtp.sendmail("app@example.com", ["ada@example.com"], "hello")


@pytest.fixture(params=[None, "starttls", "tls"])
def mail(request, certificate, monkeypatch):
    monkeypatch.setattr(STATEMENT_WAIT, 30)  # however slow this machine is
    with ExitStack() as stack:
        yield Mail(stack, certificate, request.param)


@pytest.mark.parametrize("settings", [{}, {"call_timeout": 30}], ids=str)
def test_connecting_and_the_first_message_are_one_call(mail, settings):
    mail.breaker.configure(**settings)
    mail.send(messages=3)
    assert (len(mail.box.messages), counted(mail.breaker)) == (3, {"success": 3})


def test_a_server_that_is_down_opens_it_and_the_errors_are_smtplibs(mail):
    mail.breaker.configure(open_timeout=60)
    mail.link.stop()
    for _ in range(5):
        with pytest.raises(ConnectionRefusedError):
            mail.send()
    with pytest.raises(smtplib.SMTPConnectError) as caught:
        mail.send()
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), CircuitOpenError)
    assert caught.value.smtp_code == 421


def test_a_server_that_greets_but_takes_no_mail_opens_it_and_later_closes_it(mail):
    mail.breaker.configure(open_timeout=0.3, retry=Retry())
    mail.box.reply = "451 Try again later"
    for _ in range(5):
        with pytest.raises(smtplib.SMTPDataError):
            mail.send()
    assert counted(mail.breaker) == {"failure": 5}
    mail.box.reply = "250 OK"
    wait_for(lambda: mail.breaker.state == "half_open")
    mail.send()
    mail.send()
    assert (mail.breaker.state, len(mail.box.messages)) == ("closed", 2)


def test_a_message_that_is_refused_is_an_answer(mail):
    mail.box.reply = "554 Spam"
    with pytest.raises(smtplib.SMTPDataError):
        mail.send()
    assert counted(mail.breaker) == {"success": 1}


@pytest.mark.parametrize("mail", [None], indirect=True)
@pytest.mark.parametrize("at", [None, b"ehlo", b"rcpt", b"hello\r\n."])
def test_the_deadline_holds_wherever_the_server_freezes(mail, at):
    mail.breaker.configure(call_timeout=0.3)
    mail.link.relay.freeze() if at is None else setattr(mail.link.relay, "freeze_at", at)
    with pytest.raises(CallTimeoutError) as caught:
        mail.send()
    assert isinstance(caught.value, smtplib.SMTPServerDisconnected)
    assert counted(mail.breaker) == {"failure": 1}


@pytest.mark.parametrize("mail", ["starttls", "tls"], indirect=True)
def test_the_deadline_holds_in_a_tls_handshake(mail):
    mail.breaker.configure(call_timeout=0.3)
    mail.link.relay.freeze_at = b"\x16\x03"
    with pytest.raises(CallTimeoutError):
        mail.send()
    assert counted(mail.breaker) == {"failure": 1}


@pytest.mark.parametrize("mail", [None], indirect=True)
def test_a_message_that_was_taken_is_not_reported_lost_if_quit_hangs(mail):
    mail.breaker.configure(call_timeout=0.5)
    mail.link.relay.freeze_at = b"QUIT"
    mail.send()
    assert (len(mail.box.messages), counted(mail.breaker)) == (1, {"success": 1, "failure": 1})


@pytest.mark.parametrize("mail", [None], indirect=True)
def test_a_connection_that_is_kept_idle_holds_no_place(mail, monkeypatch):
    monkeypatch.setattr(STATEMENT_WAIT, 0.01)
    mail.breaker.configure(max_concurrency=1)
    with mail.connect() as idle:
        wait_for(lambda: not mail.breaker.status()["in_flight"])
        (other := threading.Thread(target=mail.send)).start()
        other.join()
        idle.sendmail("app@example.com", ["ada@example.com"], "hello")
    assert len(mail.box.messages) == 2


@pytest.mark.parametrize("mail", [None], indirect=True)
def test_a_connection_that_sends_no_message_gives_its_place_back_as_it_closes(mail):
    mail.breaker.configure(max_concurrency=1)
    mail.send(messages=0)
    mail.send()
    assert counted(mail.breaker) == {"ignored": 1, "success": 1}


@pytest.mark.parametrize("port", [25, 465, 587])
def test_an_address_with_no_port_is_for_the_usual_three(registry, port):
    (breaker := registry.register("mail")).force_open()
    guard("SMTP://Mail.invalid/", breaker)
    for arguments in (("mail.invalid", port), (f"mail.invalid:{port}",)):
        with pytest.raises(CircuitOpenError):
            smtplib.SMTP(*arguments)
