"""What is particular to Redis: pipelines, commands that block, subscriptions and locks."""

import math
import time
import weakref

import pytest
import redis

from recloser import CallTimeoutError, CircuitOpenError
from recloser.clients import guard
from recloser.clients._redis.commands import blocking_time_of
from tests.clients.counts import counted
from tests.clients.services.checks import LIMIT, at_the_deadline, only, warmed_up
from tests.clients.services.drivers import INDIRECT_REDIS, REDIS

pytestmark = pytest.mark.slow

both = only(*REDIS, *INDIRECT_REDIS)


@both
def test_a_pipeline_is_one_call_with_its_scripts(service, guarded):
    breaker, run = guarded(), service.run
    pipeline = service.client.pipeline()
    assert run(pipeline.execute()) == []
    run(service.client.register_script("return 7")(client=pipeline.set("a", 1).get("a")))
    assert run(pipeline.execute()) == [True, b"1", 7]
    assert counted(breaker) == {"success": 1}


@both
def test_a_rejected_pipeline_does_not_keep_its_commands(service, guarded):
    breaker = guarded()
    pipeline = service.client.pipeline().incr("n")
    breaker.force_open()
    with pytest.raises(CircuitOpenError):
        service.run(pipeline.execute())
    breaker.reset()
    assert service.run(pipeline.incr("n").execute()) == [1]


@both
def test_trouble_among_a_pipelines_replies_is_a_failure(service, guarded):
    breaker = guarded()
    service.direct.config_set("maxmemory", 1)
    pipeline = service.client.pipeline(transaction=False)
    service.run(pipeline.get("list").execute(raise_on_error=False))
    assert counted(breaker) == {"success": 1}
    service.run(pipeline.get("a").set("a", 1).execute(raise_on_error=False))
    assert counted(breaker) == {"success": 1, "failure": 1}


@both
def test_a_watched_transaction_that_has_begun_is_not_refused(service, guarded):
    breaker, run = guarded(), service.run
    pipeline = service.client.pipeline()
    run(pipeline.watch("n"))
    breaker.force_open()
    assert run(pipeline.get("n")) is None
    pipeline.multi()
    assert run(pipeline.incr("n").execute()) == [1]
    with pytest.raises(CircuitOpenError):
        run(pipeline.watch("n"))
    assert counted(breaker) == {"success": 3, "rejected": 1}


@both
@pytest.mark.parametrize("step", ["reset", "get"])
def test_a_watch_on_a_frozen_server_ends_and_returns_its_connection(service, guarded, step):
    breaker, pipeline = warmed_up(service, guarded({"pool": 1})), service.client.pipeline()
    service.run(pipeline.watch("n"))
    service.freeze()
    if step == "reset":
        service.run(pipeline.reset())
    else:
        with at_the_deadline(service):
            service.run(pipeline.get("n"))
    assert not pipeline.watching
    service.bring_back()
    breaker.configure(call_timeout=5)
    service.ask()
    assert counted(breaker) == {"success": 3, "failure": 1}


@both
def test_a_late_reply_is_not_given_to_the_next_command(service, guarded):
    breaker = warmed_up(service, guarded({"pool": 1}))
    service.freeze()
    with pytest.raises(CallTimeoutError):
        service.run(service.client.echo("first"))
    service.bring_back()
    breaker.configure(call_timeout=5)
    assert service.run(service.client.echo("second")) == b"second"


@both
def test_a_command_that_blocks_gets_that_time_as_well(service, guarded):
    breaker = warmed_up(service, guarded(), call_timeout=0.3)
    assert service.run(service.client.blpop("empty", 0.4)) is None
    assert service.run(service.client.pipeline(False).blpop("empty", 0.4).execute()) == [None]
    service.freeze()
    with at_the_deadline(service, 0.4):
        service.run(service.client.blpop("empty", 0.1))
    assert counted(breaker) == {"success": 3, "failure": 1}


@only("redis")
def test_a_command_that_blocks_is_not_a_slow_call(service, guarded, clock):
    breaker = guarded(slow_call=1)
    for name in ("BLPOP", "LPOP"):
        service.client.set_response_callback(name, lambda *_, **__: clock.advance(5))
    service.client.blpop("list", 10)
    assert counted(breaker) == {"success": 1}
    service.client.lpop("list")
    assert counted(breaker) == {"success": 1, "failure": 1}


@pytest.mark.parametrize(
    ("command", "seconds"),
    [
        ("blpop a b 2.5", 2.5),
        ("BLMOVE a b LEFT LEFT 0", math.inf),
        ("BZMPOP 3 1 a MIN", 3),
        ("WAIT 1 500", 0.5),
        ("XREAD COUNT 1 BLOCK 2000 STREAMS a $", 2),
        ("XREAD STREAMS block 5", 0),
        ("XREADGROUP GROUP block 7 BLOCK 0 STREAMS a >", math.inf),
        ("XREAD BLOCK 9007199254740992 STREAMS a $", math.inf),
        ("BLPOP a soon", 0),
        ("BLPOP a -1", 0),
        ("LPOP a 5", 0),
    ],
)
def test_how_long_a_command_blocks(command, seconds):
    assert blocking_time_of(command.encode().split()) == seconds


@both
def test_a_subscription_is_neither_late_nor_refused_and_its_loss_counts(service, guarded):
    breaker, run = warmed_up(service, guarded()), service.run
    subscription = service.client.pubsub()
    run(subscription.subscribe("news", "other"))
    for _ in range(2):
        assert run(subscription.get_message(timeout=5))["type"] == "subscribe"
    breaker.force_open()
    assert run(subscription.get_message(timeout=2 * LIMIT)) is None
    service.direct.publish("news", "hello")
    assert run(subscription.get_message(timeout=5))["data"] == b"hello"
    with pytest.raises(CircuitOpenError):
        run(subscription.subscribe("more"))
    run(subscription.unsubscribe("other"))
    run(subscription.get_message(timeout=5))
    service.stop()
    with pytest.raises(redis.ConnectionError):
        run(subscription.get_message(timeout=5))
    assert counted(breaker) == {"success": 3, "rejected": 1, "failure": 1}


@both
def test_a_lock_is_released_though_the_circuit_has_opened(service, guarded):
    breaker = guarded()
    lock = service.client.lock("mine", thread_local=False)
    assert service.run(lock.acquire())
    breaker.force_open()
    service.run(lock.release())
    assert not service.direct.exists("mine")
    with pytest.raises(CircuitOpenError):
        service.run(lock.acquire())


@only("redis")
def test_its_other_kinds_of_client_are_guarded(service, guarded):
    breaker = guarded()
    with service.client.client() as single:
        breaker.force_open()
        json = service.client.json()
        for work in (single.ping, lambda: json.get("a"), json.pipeline().get("a").execute):
            with pytest.raises(CircuitOpenError):
                work()


@both
def test_a_pipeline_made_from_a_pipeline_is_guarded(service, guarded):
    guarded().force_open()
    with pytest.raises(CircuitOpenError):
        service.run(service.client.pipeline().pipeline().get("a").execute())


@only("redis")
def test_a_dropped_pipeline_is_freed_at_once(service, guarded):
    guarded()
    pipeline = service.client.pipeline()
    pipeline.get("a").execute()
    alive = weakref.ref(pipeline)
    del pipeline
    assert alive() is None


@only("redis")
@pytest.mark.parametrize("options", [{}, {"single_connection_client": True}], ids=str)
def test_the_deadline_holds_on_a_client_that_was_used_before(service, registry, options):
    with service.make(**options) as client:
        client.ping()
        guard(client, registry.register("it", call_timeout=LIMIT))
        service.freeze()
        with at_the_deadline(service):
            client.ping()


@only("redis")
def test_a_client_that_shares_the_pool_has_no_deadline(service, guarded):
    breaker = warmed_up(service, guarded())
    plain, started = redis.Redis(connection_pool=service.client.connection_pool), time.monotonic()
    assert plain.blpop("empty", 2 * LIMIT) is None
    assert time.monotonic() - started > LIMIT
    assert counted(breaker) == {"success": 1}


def test_a_pipeline_cannot_be_guarded_by_itself(registry):
    with pytest.raises(TypeError, match="guard the Redis client"):
        guard(redis.Redis("127.0.0.1", 0).pipeline(), registry.register("it"))
