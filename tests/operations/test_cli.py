import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from werkzeug.exceptions import BadGateway, NotFound
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.utils import redirect
from werkzeug.wrappers import Response

from examples.serve import welcome
from harness.servers import HOST, free_port
from recloser import cli
from recloser.cli._remote import _split
from recloser.clients import observe
from tests.operations.scenes import TOKEN, call_unguarded, fail, succeed
from tests.versions import is_before

COMMAND = Path(sys.executable).with_name("recloser")
STDERR_APART = {"mix_stderr": False} if is_before("click", "8.2") else {}


def run(*words, token=TOKEN):
    runner = CliRunner(env={"RECLOSER_TOKEN": token}, **STDERR_APART)
    return runner.invoke(cli.main, words, catch_exceptions=False)


def test_status_is_a_table_with_trouble_first(registry, site):
    succeed(registry.register("archive"), 1200)
    fail(registry.register("search", failure_threshold=2, open_timeout=30), 5)
    fail(registry.register("trial", failure_threshold=1, shadow=True), 2)
    fail(registry.family("hooks", failure_threshold=1)["customer.example"])
    registry.register("mail").force_closed("deploy", 600)
    lines = [" ".join(line.split()) for line in run("status", site.url).output.splitlines()]
    assert lines[0] == "degraded, 3 of 5 in trouble scope process, 1 worker, memory store"
    assert [line.rsplit(" ", 3)[0] for line in lines[3:6]] == [
        "search open 0 2 3 100.0%",
        "hooks 1 tripped 0 1 0 100.0%",
        "trial open 0 2 0 100.0%",
    ]
    assert lines[7].startswith("archive closed 1,200 0 0 0.0%")
    lines = [re.sub(r"; since \d\d \w+ [\d:]{8} \S+$", "; since then", line) for line in lines]
    assert "hooks: 1 key tripped; since then" in lines
    assert (
        "search: 2 failures in a row; last error OSError; next probe in 30 s; since then" in lines
    )
    assert "mail: forced closed for another 10 min (deploy)" in lines
    assert any(line.endswith("shadow mode, would have rejected 1; since then") for line in lines)


def test_one_breaker_is_asked_for_alone(registry, site):
    registry.register("search")
    assert run("status", site.url, "search").exit_code == 0
    assert [path for _, path, _ in site.requests] == ["/_breakers/search"]


def test_status_says_when_there_are_no_breakers(site):
    assert "No breaker is registered." in run("status", site.url).output


def test_the_exit_code_of_status_follows_the_status(registry, site):
    search, payments = registry.register("search"), registry.register("payments", critical=True)
    assert run("status", site.url).exit_code == 0
    search.force_open()
    assert run("status", site.url).exit_code == 1
    assert run("status", site.url, "payments").exit_code == 0
    assert run("status", f"{site.url}/_breakers/payments").exit_code == 0
    payments.force_open()
    result = run("status", site.url, "--json")
    assert (result.exit_code, json.loads(result.stdout)["status"]) == (3, "down")


@pytest.mark.parametrize(
    "url",
    [
        "{}",
        "{}/",
        " {}/_breakers ",
        "http://{}/_breakers/",
        "HTTP://{}/_breakers?format=html#top",
    ],
)
def test_a_url_works_as_people_type_it(site, url):
    assert run("status", url.format(site.address)).exit_code == 0


@pytest.mark.parametrize(
    ("typed", "origin"),
    [
        ("shop.example.com", "https://shop.example.com"),
        ("shop.example.com:443/", "https://shop.example.com:443"),
        ("shop.example.com:8000", "http://shop.example.com:8000"),
        ("http://shop.example.com", "http://shop.example.com"),
        ("localhost", "http://localhost"),
        ("shop.localhost", "http://shop.localhost"),
        ("127.0.0.1", "http://127.0.0.1"),
        ("[::1]:8000", "http://[::1]:8000"),
        (":8000", "http://localhost:8000"),
    ],
)
def test_only_a_public_name_is_taken_for_https(typed, origin):
    assert _split(typed) == (origin, "")


@pytest.mark.parametrize("url", ["", "ftp://localhost", "localhost:port", "me:hunter2@localhost"])
def test_a_bad_url_is_a_usage_error_that_shows_no_password(url):
    result = run("status", url)
    assert result.exit_code == 2
    assert "hunter2" not in result.stdout + result.stderr


@pytest.mark.parametrize(
    ("status_path", "typed"),
    [("/_breakers", "/shop"), ("/_breakers", "/shop/_breakers"), ("/ops", "/shop/ops/")],
)
def test_the_route_is_found_under_a_prefix_or_at_its_own_path(
    registry, publish, status_path, typed
):
    search = registry.register("search")
    site = publish(registry, status_path=status_path)
    site.app = DispatcherMiddleware(NotFound(), {"/shop": site.app})
    assert run("open", site.address + typed, "search").exit_code == 0
    assert search.state == "open"


def test_orders_are_carried_out(registry, site, clock):
    name = "a b/c?d#é"
    breaker = registry.register(name)
    result = run("open", site.url, name, "--reason", "deploy", "--duration", "5m")
    assert result.exit_code == 0
    assert result.output.startswith(f"{name} is forced open for another 5 min (deploy).")
    clock.advance(299)
    assert breaker.state == "open"
    clock.advance(1)
    assert breaker.state == "closed"
    assert json.loads(run("close", site.url, name, "--json").stdout)["override"] == "closed"
    assert run("reset", site.url, name).output.startswith(f"{name} is closed.")


@pytest.mark.parametrize(
    "options", [("-d", "soon"), ("-d", "0"), ("-d", "-5m"), ("-d", "999d"), ("-r", "x" * 501)]
)
def test_a_bad_option_is_a_usage_error_and_changes_nothing(registry, site, options):
    search = registry.register("search")
    assert run("open", site.url, "search", *options).exit_code == 2
    assert search.state == "closed"


def test_an_unknown_name_gets_the_nearest_one(registry, site):
    registry.register("search")
    result = run("open", site.url, "serch")
    assert result.exit_code == 6
    assert "did you mean 'search'?" in result.stderr


@pytest.mark.parametrize(
    ("servers", "given", "complaint"),
    [
        (TOKEN, "", "Set RECLOSER_TOKEN"),
        (TOKEN, "wrong", "refused the token"),
        (None, TOKEN, "The controls are off"),
    ],
)
def test_an_order_without_the_right_token_is_refused(registry, publish, servers, given, complaint):
    registry.register("search")
    result = run("open", publish(registry, token=servers).url, "search", token=given)
    assert result.exit_code == 5
    assert complaint in result.stderr


def test_a_private_status_takes_the_token(registry, publish):
    site = publish(registry, token="pässwörd✓", private=True)
    assert run("status", site.url, token=None).exit_code == 5
    assert run("status", site.url, "--watch", token="wrong").exit_code == 5
    assert run("status", site.url, token=" pässwörd✓\n").exit_code == 0


def test_a_token_that_cannot_be_sent_is_not_shown(site):
    result = run("status", site.url, token="two\nlines")
    assert result.exit_code == 2
    assert "lines" not in result.stdout + result.stderr


def test_an_order_that_the_store_did_not_take_fails(storeless, publish):
    site = publish(storeless)
    result = run("open", site.url, "search")
    assert result.exit_code == 7
    assert "did not reach the other workers" in result.stderr
    assert "The store cannot be used" in run("status", site.url).output


@pytest.mark.parametrize("code", [301, 302, 307, 308])
def test_a_redirect_is_reported_and_never_gets_the_token(host, site, code):
    moved = host(redirect(f"{site.url}/_breakers", code))
    result = run("open", moved.url, "search")
    assert result.exit_code == 4
    assert f"redirects to {site.url}/_breakers" in result.stderr
    assert site.requests == []


@pytest.mark.parametrize(
    "app", [NotFound(), BadGateway(), Response("<html>"), Response("[]"), Response('{"a": 1}')]
)
def test_another_app_is_recognised_and_is_sent_no_order(host, app):
    other = host(app)
    result = run("open", other.url, "search")
    assert result.exit_code == 4
    assert "not as Recloser's status route does" in result.stderr
    assert {method for method, *_ in other.requests} == {"GET"}


def test_a_server_that_is_absent_or_silent_is_unreachable():
    assert run("status", f"{HOST}:{free_port()}").exit_code == 4
    with socket.create_server((HOST, 0)) as silent:
        result = run("status", f"{HOST}:{silent.getsockname()[1]}", "--timeout", "50ms")
    assert result.exit_code == 4
    assert "timed out" in result.stderr


def test_a_servers_text_is_neither_markup_nor_escapes(registry, site):
    text = "[/b][red]:smile:\x1b[2J\x9b\u202e\n"
    registry.register(text)
    for words in (("open", site.url, text, "-r", text), ("status", site.url)):
        output = run(*words).output
        assert output.count(r"[/b][red]:smile:\x1b[2J\x9b\u202e\n") >= 2
        assert output.replace("\n", "").isprintable()


@pytest.mark.usefixtures("interruptible")
def test_watching_outlasts_a_lost_server_and_ends_on_ctrl_c(registry, site):
    search = registry.register("search")
    words = [COMMAND, "status", site.url, "--watch", "--json", "--interval", "20ms"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as watch:
        try:
            seen = (json.loads(line)["status"] for line in watch.stdout)
            assert "ok" in seen
            app, site.app = site.app, BadGateway()
            assert "unreachable" in seen
            search.force_open()
            site.app = app
            assert "degraded" in seen
            watch.send_signal(signal.SIGINT)
            assert watch.communicate(timeout=30)[1] == b""
        finally:
            watch.kill()
    assert watch.returncode == 0


def test_watching_on_a_terminal_redraws_the_table(registry, site):
    search = registry.register("search")
    ours, theirs = os.openpty()
    words = [COMMAND, "status", site.url, "-w", "--interval", "20ms"]
    with (
        open(ours, "rb") as terminal,
        subprocess.Popen(words, stdout=theirs, env={**os.environ, "TERM": "xterm"}) as watch,
    ):
        os.close(theirs)
        try:
            assert any(b"closed" in line for line in terminal)
            search.force_open()
            assert any(b"\x1b[2K" in line for line in terminal)
            assert any(b"degraded" in line for line in terminal)
        finally:
            watch.kill()


def test_opening_a_shadow_breaker_says_that_nothing_is_rejected(registry, site):
    registry.register("trial", shadow=True)
    assert "Nothing is rejected" in run("open", site.url, "trial").output


def test_the_command_that_serve_suggests_works(site):
    [line] = [line for line in welcome(site.url, "", TOKEN, 1).splitlines() if " status " in line]
    assert subprocess.run(line.strip().rsplit(" ", 2), capture_output=True).returncode == 0


def test_the_unguarded_addresses_take_the_token(registry, publish):
    site, untokened = publish(registry), publish(registry, token=None)
    with observe(registry):
        call_unguarded("https://api.stripe.com/secret", 200, 500)
    lines = [" ".join(line.split()) for line in run("status", site.url).output.splitlines()]
    assert any(line.startswith("https://api.stripe.com 2 1 ") for line in lines)
    assert lines[-1] == 'guard("https://api.stripe.com", registry.register("stripe"))'
    anonymous = run("status", untokened.url, token=None).output
    assert ("2 calls had no breaker" in anonymous, "stripe" in anonymous) == (True, False)
