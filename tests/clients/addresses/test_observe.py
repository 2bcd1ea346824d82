"""`observe`: what an app calls with no breaker."""

import json
import smtplib
from unittest import mock

import httpx
import pytest
import redis
import requests
from flask import Flask

from harness.mail import serve_mail
from harness.servers import HOST, wait_for
from recloser import Registry
from recloser._breaker.reporting.usage import Usage, describe_usage
from recloser.clients import guard, observe
from recloser.flask import Recloser
from tests.clients.counts import counted
from tests.clients.drivers import DRIVERS
from tests.core.scenes import run_program

TOKEN = {"Authorization": "Bearer token"}


def status(registry, headers=TOKEN):
    app = Flask(__name__)
    Recloser(registry, app=app, token="token")
    return app.test_client().get("/_breakers?detail", headers=headers).json


def listed(registry):
    return {each.pop("address"): each for each in status(registry)["unguarded"]["addresses"]}


def answering(code=200):
    return httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(code)))


def test_it_counts_and_times_each_clients_calls_once(registry, http, server):
    observe(registry)
    http.make()
    assert [http.get(f"{server.url}/{code}").status for code in (200, 404, 500)] == [200, 404, 500]
    [(address, row)] = listed(registry).items()
    assert (address, row["calls"], row["failed"]) == (server.url, 3, 1)
    assert 0 < row["mean"] <= row["longest"]


@pytest.mark.slow
def test_it_sees_urllib_redis_and_mail(registry, server, redis_server):
    import urllib.request

    observe(registry)
    urllib.request.urlopen(f"{server.url}/200").close()
    with redis.Redis.from_url(f"{redis_server.url}/3") as client:
        client.ping()
    with serve_mail() as box, smtplib.SMTP(HOST, box.port, "app") as smtp:
        smtp.sendmail("app@example.com", ["ada@example.com"], "hello")
    found = {address: row["calls"] for address, row in listed(registry).items()}
    assert found == {server.url: 1, redis_server.url: 1, f"smtp://{HOST}:{box.port}": 1}


def test_it_never_refuses_or_logs_whatever_happens(registry, caplog, monkeypatch):
    monkeypatch.setenv("RECLOSER_BREAKERS__UNGUARDED__CALL_TIMEOUT", "1ms")
    observe(registry)
    with answering(503) as client:
        assert {client.get("https://api.example").status_code for _ in range(200)} == {503}
    assert caplog.text == ""
    assert status(registry)["status"] == "ok"


def test_what_is_guarded_is_not_listed(registry, server, other):
    observe(registry)
    guard(f"{server.url}/200", by_address := registry.register("address"))
    with guard(requests.Session(), registry.register("own")) as session:
        session.get(f"{other.url}/200")
    requests.get(f"{server.url}/200")
    assert (listed(registry), counted(by_address)) == ({}, {"success": 1})
    requests.get(f"{server.url}/404")
    assert list(listed(registry)) == [server.url]


def test_no_address_shows_without_the_token_and_no_secret_with_it(registry):
    observe(registry)
    with answering() as client:
        client.get("https://user:secret@api.example/secret?secret")
    assert status(registry, {})["unguarded"] == {"calls": 1}
    assert "secret" not in json.dumps(status(registry))


def test_the_line_that_it_gives_guards_the_address(registry):
    observe(registry)
    with answering() as client:
        client.get("https://api.stripe.com/v1/charges")
        line = listed(registry)["https://api.stripe.com"]["guard"]
        assert line == 'guard("https://api.stripe.com", registry.register("stripe"))'
        exec(line, {"guard": guard, "registry": registry})
        client.get("https://api.stripe.com/v1/charges")
    assert counted(registry["stripe"]) == {"success": 1}
    assert listed(registry)["https://api.stripe.com"]["calls"] == 1


@pytest.mark.parametrize(
    ("address", "name"),
    [
        ("https://api.example.co.uk", "example"),
        ("redis://cache:6379", "cache"),
        ("smtp://127.0.0.1:25", "smtp-25"),
        ("http://[::1]", "http"),
        ("unix:///run/redis.sock", "redis"),
    ],
)
def test_the_line_has_a_likely_name(address, name):
    [row] = describe_usage({address: Usage(1)}, trusted=True)["addresses"]
    assert row["guard"].endswith(f'register("{name}"))')


def test_a_flood_of_addresses_is_bounded_and_keeps_the_everyday_ones(registry):
    observe(registry)
    with answering() as client:
        for _ in range(10):
            client.get("https://api.example")
        for number in range(300):
            client.get(f"https://customer-{number}.example")
        for host in "ab" * 5:
            client.get(f"https://late-{host}.example")
    assert [each["calls"] for each in listed(registry).values()] == [10, 5, 5] + [1] * 97


@pytest.mark.parametrize("client", ["requests", "urllib3", "urllib"])
def test_it_leaves_a_guard_in_force_behind_a_redirect(registry, server, other, client):
    observe(registry)
    guard(other.url, breaker := registry.register("other"))
    http = DRIVERS[client]()
    http.make()
    url = f"{server.url}/302?Location={other.url}/200"
    assert http.get(url).status == 200
    http.drain(http.open(url))
    http.close(http.client)
    assert (counted(breaker), list(listed(registry))) == ({"success": 2}, [server.url])


def test_a_tests_stand_ins_pass_through_it(registry, monkeypatch):
    with mock.patch("requests.Session"):
        observe(registry)
    for stand_in in (object(), requests.Response()):
        monkeypatch.setattr(requests.Session, "send", lambda *_, given=stand_in, **__: given)
        assert requests.get("https://api.example") is stand_in
    with answering() as client:
        assert client.request(b"GET", "https://api.example").is_success


@pytest.mark.slow
def test_a_forked_worker_does_not_report_its_parents_calls():
    output = run_program("""
        import os, httpx
        from recloser import Registry
        from recloser.clients import observe

        observe(registry := Registry())
        httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(200))).get("http://a")
        if child := os.fork():
            os.waitpid(child, 0)
        print(len(registry._usage()))
    """)
    assert output.split() == ["0", "1"]


def test_it_can_be_undone_and_an_app_that_never_asks_has_no_list(registry):
    assert "unguarded" not in status(registry)
    with answering() as client:
        with observe(registry):
            client.get("https://api.example")
        client.get("https://api.example")
    assert listed(registry)["https://api.example"]["calls"] == 1


@pytest.mark.slow
def test_the_list_adds_up_all_the_workers(tmp_path):
    workers = [Registry(f"sqlite:///{tmp_path}/store.db", namespace="app") for _ in range(2)]
    try:
        for worker, host in zip(workers, ("rare", "other"), strict=True):
            with observe(worker), answering() as client:
                client.get("https://api.example")
                client.get(f"https://{host}.example")
            status(worker)
        wait_for(lambda: len(listed(workers[0])) == 3, every=0.2)
        assert listed(workers[0])["https://api.example"]["calls"] == 2
    finally:
        for worker in workers:
            worker.close()


# Flask's configuration


def flask_app(**config):
    app = Flask(__name__)
    app.config.update(config)
    return Recloser(app=app).registry


def test_flasks_config_guards_and_observes_also_in_an_app_made_anew():
    for _ in range(2):
        registry = flask_app(
            RECLOSER_BREAKERS={"stripe": {}},
            RECLOSER_ADDRESSES={" https://api.stripe.com/ ": "stripe"},
            RECLOSER_OBSERVE="on",
        )
        with answering() as client:
            client.get("https://api.stripe.com/v1")
            client.get("https://api.example")
        assert counted(registry["stripe"]) == {"success": 1}
        assert list(listed(registry)) == ["https://api.example"]


@pytest.mark.parametrize(
    ("addresses", "says"),
    [
        ({"https://u:secret@b.example": "strpe"}, "has no 'strpe'; did you mean 'stripe'"),
        ({"stripe": "https://u:secret@b.example"}, "each address first"),
        ({"u:secret@b.example": "stripe"}, "for 'stripe': an address begins with its scheme"),
        ({"https://u:secret@b.example": None}, "takes addresses and breakers' names"),
    ],
)
def test_a_mistake_in_it_guards_nothing_and_shows_no_password(registry, addresses, says):
    addresses = {"https://a.example": "stripe", **addresses}
    with pytest.raises((TypeError, ValueError), match=says) as caught:
        flask_app(RECLOSER_BREAKERS={"stripe": {}}, RECLOSER_ADDRESSES=addresses)
    assert "secret" not in str(caught.value)
    guard("https://a.example", registry.register("another"))
