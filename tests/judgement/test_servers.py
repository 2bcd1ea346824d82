"""Ordinary apps with no settings, on real servers: only what is failing may be refused."""

import signal
import sys
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import pytest

from harness.link import link_to
from harness.mail import serve_mail
from harness.servers import HOST, serve, wait_for
from harness.traffic import Stream, between, traffic
from tests.clients.server import Handler
from tests.clients.server import serve as serve_api
from tests.conftest import required

pytestmark = pytest.mark.slow

SITE, SHOP = "tests.judgement.flask_site:app", "tests.judgement.django_shop"


@contextmanager
def running(kind, app, workers=1, arguments=(), **env):
    with serve(kind, app, workers=workers, arguments=arguments, env=env) as server:
        wait_for(lambda: status(server)["workers"] >= workers, 60, every=0.1)
        yield server
        assert "Traceback" not in server.log
        server.process.kill()  # rather than wait for its hung requests


def status(server, name=""):
    return httpx.get(f"{server.url}/_breakers/{name}".rstrip("/"), timeout=30).json()


def statuses(visits, path):
    """A visitor who gave up has None."""
    return Counter(visit.status for visit in visits if visit.stream.path == path)


def all_served(visits, path):
    return set(statuses(visits, path)) == {200}


@pytest.fixture
def hang(tmp_path):
    return tmp_path / "hang"


# Whole requests


def test_the_holder_of_a_lock_that_six_wait_for_records_its_charge(database, begin):
    with running("gunicorn-threads", SITE, **database.env) as site:
        for _ in range(20):
            assert begin(f"{site.url}/buy?seconds=0").result() == 200
        buyers = [begin(f"{site.url}/buy?seconds=2") for _ in range(7)]
        assert [buyer.result() for buyer in buyers] == [200] * 7
    assert database.ask("SELECT count(*) FROM audit") == 27


@pytest.mark.parametrize("method", ["POST", "GET"])
def test_an_order_is_paid_while_six_reports_start(database, begin, method):
    with running("gunicorn-threads", f"{SHOP}:wsgi", **database.env) as shop:
        for _ in range(20):  # so that the reports are of an operation that has become slow
            assert begin(f"{shop.url}/report?seconds=0").result() == 200
        order = begin(f"{shop.url}/pay?seconds=3", method)
        wait_for(lambda: database.ask("SELECT count(*) FROM purchase"))
        for _ in range(6):
            begin(f"{shop.url}/report?seconds=10")
        assert order.result() == 200
    assert database.ask("SELECT paid FROM purchase") is True


# One operation's trouble


@pytest.mark.parametrize(("workers", "reports"), [(4, 3), (2, 1)])
def test_every_login_is_served_during_reports_each_time(begin, workers, reports):
    with running("gunicorn", SITE, workers) as site:
        logins = Stream(site.port, "/login", 10)
        with traffic(logins) as visits:
            time.sleep(1)
            # The second time they have a record, and need not end to show what that does.
            first = [begin(f"{site.url}/report?seconds=6") for _ in range(reports)]
            assert [each.result() for each in first] == [200] * reports
            for _ in range(reports):
                begin(f"{site.url}/report?seconds=12")
            time.sleep(3)
    assert all_served(visits, "/login")


@pytest.mark.parametrize(
    "arguments", [["--threads", "32"], ["--worker-class", "gevent"]], ids=" ".join
)
def test_four_long_reports_on_a_quiet_app_do_not_stop_the_next_logins(begin, arguments):
    with running("gunicorn", SITE, arguments=arguments) as site:
        assert {begin(f"{site.url}/login").result() for _ in range(30)} == {200}
        for _ in range(4):
            begin(f"{site.url}/report?seconds=30")
        time.sleep(5)
        assert [begin(f"{site.url}/login").result() for _ in range(5)] == [200] * 5


def test_a_quick_endpoint_is_served_while_another_of_its_host_is_slow(monkeypatch):
    seconds = {"search": 0.02, "price": 0.02}

    def answer(handler):
        handler.server.over.wait(seconds[handler.path.strip("/")])
        handler.reply(200, {})

    monkeypatch.setattr(Handler, "do_GET", answer)
    with serve_api() as api, running("gunicorn-threads", SITE, API=api.url) as site:
        pages = Stream(site.port, "/api/search", 10), Stream(site.port, "/api/price", 20)
        with traffic(*pages) as visits:
            time.sleep(1.5)
            seconds["search"] = 4
            time.sleep(6)
        assert "operation 'GET /search'" in site.log
    assert all_served(visits, "/api/price")
    assert statuses(visits, "/api/search")[503] > 20


def test_one_registrys_slow_database_is_not_held_against_anothers(hang):
    with running("gunicorn-threads", SITE, HANG=str(hang)) as site:
        slow, quick = (f"/tenant?name={name}" for name in ("slow", "quick"))
        with traffic(Stream(site.port, slow, 10), Stream(site.port, quick, 20)) as visits:
            time.sleep(1)
            hang.touch()
            time.sleep(4)
            hang.unlink()
    assert all_served(visits, quick)
    assert statuses(visits, slow)[503] > 10


def test_a_visitor_who_keeps_reloading_a_long_page_opens_nothing():
    with running("uvicorn", f"{SHOP}:asgi") as shop:
        for _ in range(5):
            with pytest.raises(httpx.ReadTimeout):
                httpx.get(f"{shop.url}/search", timeout=1.2)
        wait_for(lambda: status(shop, "search")["calls"]["ignored"] == 5)
        assert status(shop, "search")["state"] == "closed"


# The pool


@pytest.mark.parametrize("arguments", [[], ["--preload"]], ids=["plain", "preload"])
def test_workers_that_were_added_by_signals_count(begin, arguments):
    with running("gunicorn", SITE, 2, arguments) as site:
        for workers in range(3, 9):
            site.process.send_signal(signal.SIGTTIN)
            wait_for(lambda workers=workers: site.log.count("Booting worker") == workers)
        wait_for(lambda: status(site)["workers"] == 8, 60, every=0.1)
        # A worker shows in the status while it is still importing, and can serve nobody yet.
        wait_for(lambda: site.log.count("The site is loaded") == (1 if arguments else 8), 60)
        for _ in range(2):
            begin(f"{site.url}/report?seconds=12")
        time.sleep(0.5)
        # Of the same operation as those two, so that only room in the pool lets them go at once.
        with traffic(Stream(site.port, "/report?seconds=0", 10, patience=1)) as visits:
            time.sleep(2)
    assert all_served(visits, "/report?seconds=0")


def test_def_endpoints_are_limited_on_anyio_3(hang):
    folder = Path(sys.prefix, "old-anyio")
    required("anyio 3.7, which `make test` installs,", next(folder.glob("anyio-3.7*"), None))
    env = {"HANG": str(hang), "PYTHONPATH": str(folder)}
    with running("uvicorn", "tests.limit.apps:starlette", **env) as site:
        hang.touch()  # with no record there is no silence, so only the limit on threads can act
        with traffic(Stream(site.port, "/", 10), Stream(site.port, "/def", 40)) as visits:
            time.sleep(4)
        assert "filling the threads" in site.log
    assert all_served(visits, "/")


@pytest.mark.parametrize(
    ("workers", "threads"), [(4, 1), (1, 8), (1, 16)], ids=["4 workers", "8 threads", "16 threads"]
)
def test_posts_whose_second_call_hangs_on_ten_routes_leave_the_home_page_up(hang, workers, threads):
    with running("gunicorn", SITE, workers, ["--threads", str(threads)], HANG=str(hang)) as site:
        orders = Stream(site.port, "/order/{}", 20, method="POST", pages=tuple("abcdefghij"))
        with traffic(Stream(site.port, "/", 10), orders) as visits:
            time.sleep(1)
            hang.touch()
            time.sleep(4)
    assert all_served(visits, "/")


def test_a_server_that_starts_while_its_database_is_frozen_serves_its_other_pages(database):
    database.relay.freeze()
    with running("gunicorn", f"{SHOP}:wsgi", 4, **database.env) as shop:
        pages = [Stream(shop.port, path, 10) for path in ("/login", "/", "/_breakers")]
        with traffic(*pages) as visits:
            time.sleep(4)
    assert (all_served(visits, "/"), all_served(visits, "/_breakers")) == (True, True)


def test_a_shop_on_four_workers_through_reports_a_payment_and_a_frozen_database(database, begin):
    with running("gunicorn", f"{SHOP}:wsgi", 4, **database.env) as shop:
        assert begin(f"{shop.url}/pay?seconds=0", "POST").result() == 200
        with traffic(Stream(shop.port, "/", 5), Stream(shop.port, "/login", 10)) as visits:
            time.sleep(1)
            reports = [begin(f"{shop.url}/report?seconds=12") for _ in range(3)]
            time.sleep(2)
            assert begin(f"{shop.url}/pay?seconds=1", "POST").result() == 200
            assert [each.result() for each in reports] == [200] * 3
            frozen = time.monotonic()
            database.relay.freeze()
            time.sleep(4)
            database.relay.thaw()
            thawed = time.monotonic()
            time.sleep(2)
    assert database.ask("SELECT count(*) FROM purchase WHERE paid") == 2
    assert all_served(visits, "/")
    assert all_served(between(visits, 0, frozen - 0.5), "/login")
    assert set(statuses(between(visits, thawed - 1, thawed - 0.2), "/login")) == {503}
    assert all_served(between(visits, thawed + 1), "/login")


def test_a_project_guarded_by_its_settings_keeps_its_other_pages_as_each_dependency_freezes(
    database, redis_server
):
    with ExitStack() as stack:
        servers = redis_server, stack.enter_context(serve_mail()), stack.enter_context(serve_api())
        cache, mail, api = (stack.enter_context(link_to(each.port)) for each in servers)
        relays = {"db": database.relay, "cache": cache.relay, "mail": mail.relay, "api": api.relay}
        env = {
            "REDIS": f"redis://{HOST}:{cache.port}/1",
            "MAIL_PORT": str(mail.port),
            "API": f"http://{HOST}:{api.port}",
        }
        app = "tests.judgement.django_by_address:wsgi"
        site = stack.enter_context(running("gunicorn-threads", app, **database.env, **env))
        pages, spells = ["/", *(f"/{name}" for name in relays)], {}
        with traffic(*(Stream(site.port, page, 5) for page in pages)) as visits:
            for name, relay in relays.items():
                time.sleep(2)
                relay.freeze()
                frozen = time.monotonic()
                wait_for(
                    lambda name=name: status(site, name)["calls"]["rejected"] > 3, 30, every=0.2
                )
                spells[f"/{name}"] = frozen, time.monotonic()
                relay.thaw()
    for frozen_page, (began, ended) in spells.items():
        during = between(visits, began, ended)
        assert statuses(during, frozen_page)[503]
        assert all(all_served(during, page) for page in pages if page != frozen_page), frozen_page
