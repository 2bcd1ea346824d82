"""The recipes of docs/recipes.md, as they are written there, against real servers."""

import socket
import time

import httpx
import pymongo
import pytest
import requests
from werkzeug.wrappers import Request, Response

from harness.servers import HOST, ROOT
from recloser import CircuitOpenError
from tests.clients.counts import counted
from tests.clients.server import serve
from tests.operations.conftest import Site
from tests.test_docs import blocks

pytestmark = pytest.mark.slow


@pytest.fixture
def recipes():
    exec("\n".join(blocks(ROOT / "docs/recipes.md")), names := {})
    yield type("Recipes", (), names)
    for client in ("api", "sender"):
        names[client].close()
    names["cache"].connection_pool.disconnect()


@pytest.fixture
def offers_api(recipes, redis_server):
    site = Site(Request.application(lambda request: Response(f'"{request.path}"', site.status)))
    site.status, recipes.api.base_url = 200, site.url
    recipes.cache.connection_pool.connection_kwargs.update(host=HOST, port=redis_server.port)
    recipes.registry["cache"].configure(call_timeout=10)  # however slow this machine is
    yield site
    site.stop()


def test_each_user_gets_their_own_last_good_answer(recipes, offers_api):
    good = [recipes.offers_for(user) for user in ("ada", "bob")]
    offers_api.status = 503
    assert [recipes.offers_for(user) for user in ("ada", "bob")] == good != good[::-1]
    with pytest.raises(httpx.HTTPStatusError):
        recipes.offers_for("eve")
    recipes.offers.force_open()
    assert recipes.offers_for("ada") == good[0]
    with pytest.raises(CircuitOpenError):
        recipes.offers_for("eve")


def test_a_404_is_neither_kept_nor_replaced(recipes, offers_api):
    recipes.offers_for("ada")
    offers_api.status = 404
    for user in ("ada", "bob"):
        with pytest.raises(httpx.HTTPStatusError):
            recipes.offers_for(user)
    assert recipes.cache.keys() == [b"last-good:offers:ada"]


def test_a_cache_that_is_down_costs_only_the_copy(recipes, offers_api):
    recipes.registry["cache"].force_open()
    assert recipes.offers_for("ada") == "/users/ada/offers"
    assert counted(recipes.offers) == {"success": 1}
    offers_api.status = 503
    with pytest.raises(httpx.HTTPStatusError):
        recipes.offers_for("ada")


def test_one_dead_webhook_stops_no_other_on_its_host(recipes, caplog):
    recipes.webhooks.configure(open_timeout=60)
    with serve() as slack:
        for _ in range(5):
            recipes.sender.post(f"{slack.url}/500?secret")
        with pytest.raises(requests.ConnectionError):
            recipes.sender.post(f"{slack.url}/500?secret")
        assert recipes.sender.post(f"{slack.url}/200").ok
    assert "opened" in caplog.text
    assert "secret" not in caplog.text


def test_pymongo_gives_up_on_a_frozen_server_at_the_deadline(recipes):
    recipes.mongo.configure(call_timeout=0.3)
    with socket.create_server((HOST, 0)) as frozen:
        # By itself it would wait for longer than a test may take.
        client = pymongo.MongoClient(*frozen.getsockname(), serverSelectionTimeoutMS=600_000)
        began = time.monotonic()
        with pytest.raises(pymongo.errors.PyMongoError) as caught:
            recipes.find_order(client.shop, 7)
        assert time.monotonic() - began >= 0.25
    client.close()
    assert (caught.value.timeout, counted(recipes.mongo)) == (True, {"failure": 1})
