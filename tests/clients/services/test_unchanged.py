"""A guard changes nothing else about its client, and nothing at all about any other."""

import copy
import gc
import subprocess
import sys
import weakref
from unittest import mock

import botocore.awsrequest
import grpc._channel
import pytest
import redis

from harness.servers import HOST
from recloser import CircuitOpenError
from recloser.clients import guard
from tests.clients.counts import counted
from tests.clients.services.checks import at_the_deadline, only
from tests.clients.services.drivers import LLMS, REDIS

pytestmark = pytest.mark.slow


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@only(*REDIS, "boto3", *LLMS)
def test_nothing_is_put_on_the_client(service, registry):
    client = service.make()
    before = type(client), dict(vars(client))
    guard(client, registry.register("it", call_timeout=30))
    assert (type(client), vars(client)) == before
    service.run(service.close(client))


@only(*REDIS)
def test_a_copy_uses_its_own_pool_and_keeps_the_breaker_and_the_deadline(service, guarded):
    breaker = guarded()
    service.direct.set("key", "in the first database")
    other, twin = service.make(db=1), copy.copy(service.client)
    twin.connection_pool = other.connection_pool
    assert (service.ask(), service.ask(client=twin)) == (b"in the first database", None)
    assert counted(breaker) == {"success": 2}
    breaker.configure(call_timeout=0.1)
    service.freeze()
    with at_the_deadline(service, 0.1):
        service.ask(client=twin)
    service.run(service.close(twin))


@only("openai", "anthropic")
def test_a_copy_of_an_sdks_client_uses_its_own_settings(service, guarded):
    breaker = guarded()
    if "models" in vars(service.client):
        pytest.skip("in this release, a copy's resources belong to its original even with no guard")
    twin = copy.copy(service.client)
    twin.base_url = f"{service.url}/twin"
    service.ask(client=twin)
    assert service.server.seen[0][1].startswith("/twin/")
    assert counted(breaker) == {"success": 1}


@only("redis")
@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("derived", [False, True], ids=["itself", "client()"])
def test_a_dropped_client_gives_its_connection_back_at_once(service, guarded, registry, derived):
    guarded({"pool": 1}, call_timeout=5)
    if derived:
        single = service.client.client()
    else:
        pool = service.client.connection_pool
        single = redis.Redis(connection_pool=pool, single_connection_client=True)
        guard(single, registry["it"])
    single.ping()
    alive = weakref.ref(single)
    del single
    assert alive() is None
    assert service.client.ping()


@only("redis")
@pytest.mark.instrumentors
@pytest.mark.parametrize("instrumented", ["before", "after"])
def test_an_instrumentor_for_one_client_works_and_can_be_removed(
    service, guarded, registry, instrumented
):
    from opentelemetry.instrumentation.redis import RedisInstrumentor

    class Fresh(redis.Redis):
        """Its method has no hook in it, whichever tests have run."""

        def execute_command(self, *args, **options):
            return self._execute_command(*args, **options)

    if not hasattr(Fresh, "_execute_command"):
        pytest.skip("this release does the work in the public method")
    breaker, seen = registry.register("fresh"), []
    guarded()  # so its base class has the hooks
    with Fresh(HOST, service.link.port) as it:
        steps = [
            lambda: RedisInstrumentor.instrument_client(it, request_hook=lambda *_: seen.append(1)),
            lambda: guard(it, breaker),
        ]
        for step in steps if instrumented == "before" else reversed(steps):
            step()
        it.get("key")
        RedisInstrumentor.uninstrument_client(it)
        it.get("key")
        assert (seen, counted(breaker)) == ([1], {"success": 2})
        breaker.force_open()
        with pytest.raises(CircuitOpenError):
            it.pipeline().get("key").execute()


@pytest.mark.parametrize(
    ("service", "owner", "name"),
    [
        ("redis", redis.Connection, "_connect"),
        ("boto3", botocore.awsrequest.AWSConnection, "_send_output"),
        ("grpc", grpc._channel, "_Rendezvous"),
    ],
    indirect=["service"],
    ids=["redis", "boto3", "grpc"],
)
def test_a_missing_private_name_is_a_clear_error(service, registry, monkeypatch, owner, name):
    client = service.make()
    for each in getattr(owner, "__mro__", [owner]):
        if name in vars(each):
            monkeypatch.delattr(each, name)
    with pytest.raises(RuntimeError, match=rf"guard needs [\w.]+\.{name}, .* it works with"):
        guard(client, registry.register("it"))
    client.close()


def test_nothing_is_patched_until_a_client_of_that_library_is_guarded():
    code = """
import httpx, redis, requests
kinds = httpx.Client, requests.Session, redis.Redis
before = [dict(vars(kind)) for kind in kinds]
changed = lambda: [kind.__name__ for kind, was in zip(kinds, before) if vars(kind) != was]
from recloser import Registry
from recloser.clients import guard
assert changed() == []
guard(requests.Session(), Registry().register("api"))
assert changed() == ["Session"]
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


@pytest.mark.parametrize(("method", "kind"), [("pipeline", "Pipeline"), ("pubsub", "PubSub")])
def test_a_redis_client_can_make_mocks(registry, method, kind):
    client = guard(redis.Redis(HOST), registry.register("cache"))
    with client, mock.patch.object(redis.client, kind) as made:
        assert getattr(client, method)() is made.return_value
