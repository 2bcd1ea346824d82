import re
from pathlib import Path

import httpx
import pytest

from harness.servers import serve, wait_for
from harness.traffic import Stream, traffic

pytestmark = pytest.mark.slow

APP = "tests.transactions.shop:app"


@pytest.fixture
def env(database):
    return {"DATABASE_URL": database.url, "PGOPTIONS": database.options}


@pytest.mark.parametrize("kind", ["gunicorn", "gunicorn-threads", "gunicorn-gevent"])
def test_a_shop_takes_duplicates_and_outlives_a_frozen_database(database, env, kind):
    with serve(kind, APP, workers=2, env=env) as server, httpx.Client(base_url=server.url) as shop:

        def breaker():
            return shop.get("/_breakers/db").json()

        statuses = [shop.post("/sign-up", data={"name": "ada"}).status_code for _ in range(21)]
        assert statuses == [201] + [409] * 20
        assert (breaker()["state"], breaker()["calls"]["failure"]) == ("closed", 0)

        database.relay.freeze()
        with traffic(Stream(server.port, "/", 10)) as visits:
            wait_for(lambda: len(visits) >= 30)
        assert {(visit.status, visit.body) for visit in visits} == {(200, b"many members")}
        assert breaker()["state"] != "closed"
        assert shop.post("/sign-up", data={"name": "bo"}).status_code == 503

        database.relay.thaw()
        wait_for(lambda: shop.get("/").text == "1 members" and breaker()["state"] == "closed")
        wait_for(lambda: not database.busy)
        assert database.rows == ["ada"]
        # The only tracebacks are those of the timeouts that the fallback replaced.
        headings = re.findall(r"(.*)\nTraceback", server.log)
        assert headings
        assert all("'db' fell back: CallTimeoutError" in each for each in headings)


@pytest.mark.parametrize("kind", ["uwsgi", "gunicorn-threads"])
def test_a_timed_route_sends_a_file(env, kind):
    with serve(kind, APP, env=env) as server:
        sent = httpx.get(f"{server.url}/file")
    assert sent.text == Path(__file__).with_name("shop.py").read_text()
