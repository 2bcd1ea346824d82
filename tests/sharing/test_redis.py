"""A Redis store in trouble, and the ways to reach one."""

import itertools
import json
import signal
import subprocess
import time
from contextlib import suppress

import anyio
import pytest
import redis

from harness.servers import HOST, ROOT, free_port, serve_redis, wait_for
from recloser import BreakerError
from tests.sharing.fleet import exchange
from tests.versions import is_before

pytestmark = pytest.mark.slow

PROTOCOLS = [] if is_before("redis", "5.0") else [{"protocol": 2}, {"protocol": 3}]


def slowest_call(worker, seconds):
    """Take a breaker round and round its states, and give the longest that any call took."""
    slowest, states, end = 0.0, set(), time.monotonic() + seconds
    for call in itertools.cycle([worker.fail] * 2 + [worker.succeed] * 30):
        began = time.monotonic()
        with suppress(BreakerError):
            call()
        slowest = max(slowest, time.monotonic() - began)
        states.add(worker.breaker.state)
        time.sleep(0.005)
        if began > end:
            assert states == {"closed", "open", "half_open"}
            return slowest


@pytest.mark.parametrize("trouble", ["stopped", "frozen", "down at boot", "frozen at boot"])
def test_without_redis_calls_go_on_and_sharing_resumes(redis_server, hire, caplog, trouble):
    settings = {"failure_threshold": 2, "open_timeout": 0.05}
    a, b = (hire(redis_server.url, join="boot" not in trouble, **settings) for _ in range(2))
    if "frozen" in trouble:
        redis_server.process.send_signal(signal.SIGSTOP)
    else:
        redis_server.stop()
    assert slowest_call(a, 1.5) < 0.1
    status = a.status()
    assert (status["scope"], status["store"]) == ("process", {"kind": "redis", "healthy": False})
    assert a.order("open")["shared"] is False
    assert "The redis store cannot be used" in caplog.text
    made = a.shown()["calls"]

    if "frozen" in trouble:
        redis_server.process.send_signal(signal.SIGCONT)
    else:
        redis_server.start()
    b.becomes("open")
    wait_for(lambda: b.shown()["calls"] == made)
    wait_for(lambda: b.status()["workers"] == 2)


@pytest.mark.anyio
async def test_a_frozen_redis_never_stalls_the_event_loop(redis_server, hire):
    worker = hire(redis_server.url, join=False)
    redis_server.process.send_signal(signal.SIGSTOP)
    ticks = 0

    async def tick():
        nonlocal ticks
        while True:
            await anyio.sleep(0.005)
            ticks += 1

    async def ticks_so_far():
        return ticks

    async with anyio.create_task_group() as group:
        group.start_soon(tick)
        assert await worker.breaker.call(ticks_so_far) > 2  # they came while the call waited
        group.cancel_scope.cancel()
    redis_server.process.send_signal(signal.SIGCONT)


def test_a_frozen_redis_costs_one_wait_however_many_breakers_join(redis_server, hire):
    registry = hire(redis_server.url, join=False).registry
    breakers = [registry.register(f"breaker {number}") for number in range(5)]
    redis_server.process.send_signal(signal.SIGSTOP)
    began = time.monotonic()
    for breaker in breakers:
        breaker.call(int)
    assert time.monotonic() - began < 0.16
    redis_server.process.send_signal(signal.SIGCONT)


def test_the_password_is_in_no_log_or_status(program, hire, caplog):
    program("redis-server")
    caplog.set_level("DEBUG")
    with serve_redis("--requirepass", "right@hunter2") as server:
        right = hire(f"redis://:right%40hunter2@{HOST}:{server.port}")
        wrong = hire(f"redis://:wrong-hunter2@{HOST}:{server.port}")
        right.store_becomes(healthy=True)
        wrong.store_becomes(healthy=False)
    right.store_becomes(healthy=False)
    assert "AuthenticationError" in caplog.text
    assert "hunter2" not in caplog.text + json.dumps([right.status(), wrong.status()])


def assert_shared(hire, store):
    a, b = (hire(store, failure_threshold=2, open_timeout=30) for _ in range(2))
    a.store_becomes(healthy=True)
    a.fail()
    b.fail()
    a.becomes("open")
    exchange(a, b)
    assert (b.status()["scope"], b.shown()["calls"]["failure"]) == ("fleet", 2)
    a.registry.close()
    b.registry.close()


@pytest.mark.parametrize("options", [{}, {"decode_responses": True}, *PROTOCOLS], ids=str)
def test_a_ready_client(redis_server, hire, options):
    with redis.Redis(HOST, redis_server.port, **options) as client:
        assert_shared(hire, client)


def test_a_unix_socket(program, hire, tmp_path_factory):
    program("redis-server")
    path = tmp_path_factory.mktemp("unix") / "socket"
    with serve_redis("--unixsocket", str(path)):
        wait_for(path.exists)
        assert_shared(hire, f"unix://{path}")


def test_tls(program, hire, tmp_path):
    program("redis-server")
    key, cert, port = tmp_path / "key", tmp_path / "cert", free_port()
    request = f"req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:{HOST}"
    command = [program("openssl"), *request.split(), "-keyout", key, "-out", cert]
    subprocess.run(command, check=True, capture_output=True)
    tls = f"--tls-port {port} --tls-key-file {key} --tls-cert-file {cert} --tls-auth-clients no"
    with serve_redis(*tls.split()):
        assert_shared(hire, f"rediss://{HOST}:{port}?ssl_ca_certs={cert}")


def test_a_cluster(program, hire):
    program("redis-server")
    options = f"--cluster-enabled yes --cluster-port {free_port()} --cluster-announce-ip {HOST}"
    with serve_redis(*options.split()) as server, redis.Redis(HOST, server.port) as node:
        node.execute_command("CLUSTER ADDSLOTS", *range(16384))
        wait_for(lambda: node.cluster("info")["cluster_state"] == "ok")
        with redis.RedisCluster(HOST, server.port) as client:
            assert_shared(hire, client)


def test_a_sentinel(redis_server, hire, tmp_path):
    (config := tmp_path / "sentinel.conf").write_text(
        f"sentinel monitor main {HOST} {redis_server.port} 1\n"
    )
    with serve_redis("--sentinel", config=config) as server:
        sentinel = redis.Sentinel([(HOST, server.port)])
        with sentinel.sentinels[0], sentinel.master_for("main") as client:
            assert_shared(hire, client)


def test_healthy_traffic_adds_nothing_to_the_load(redis_server, hire):
    worker = hire(redis_server.url)

    def commands_in(seconds, call, pause):
        with redis.Redis(HOST, redis_server.port) as client:
            before, end = client.info()["total_commands_processed"], time.monotonic() + seconds
            while time.monotonic() < end:
                call()
                time.sleep(pause)
            return client.info()["total_commands_processed"] - before

    quiet = commands_in(1.5, worker.succeed, 0.1)
    assert commands_in(1.5, lambda: worker.succeed(100), 0.001) < quiet * 1.5
    storm = commands_in(1.5, lambda: (worker.fail(), worker.succeed(2)), 0.001)
    assert storm < quiet * 4


def test_a_step_of_rediss_clock_ends_no_override(redis_server, hire):
    a, b = (hire(redis_server.url) for _ in range(2))
    a.breaker.force_open(duration=600)
    b.becomes("open")
    with redis.Redis(HOST, redis_server.port) as client, client.pipeline() as step:
        # To the workers this is what a step is: the time jumps, and their presence has expired.
        step.hset("recloser:{default}:clock", "skew", 3600).delete("recloser:{default}:workers")
        step.execute()
    time.sleep(1.5)
    exchange(a, b)
    for worker in (a, b, hire(redis_server.url)):
        assert 590 < worker.shown()["override_ends_in"] < 600


@pytest.mark.parametrize("has_time", [False, True])
def test_an_acl_that_is_too_narrow_is_named(redis_server, hire, caplog, has_time):
    rules = "~recloser:* +@read +@write +@scripting +@connection" + " +time" * has_time
    with redis.Redis(HOST, redis_server.port) as client:
        client.execute_command("ACL SETUSER app on >word", *rules.split())
    url = f"redis://app:word@{HOST}:{redis_server.port}"
    if has_time:
        assert_shared(hire, url)
        assert rules in (ROOT / "docs" / "deployment.md").read_text()
    else:
        hire(url).store_becomes(healthy=False)
        assert f"needs the ACL `{rules} +time`" in caplog.text


def test_a_plain_url_to_a_clusters_node_is_named(program, hire, caplog):
    program("redis-server")
    options = "--cluster-enabled yes --cluster-port {} --cluster-announce-ip " + HOST
    bus = free_port()
    with (
        serve_redis(*options.format(free_port()).split()) as empty,
        serve_redis(*options.format(bus).split()) as full,
        redis.Redis(HOST, empty.port) as node,
        redis.Redis(HOST, full.port) as other,
    ):
        other.execute_command("CLUSTER ADDSLOTS", *range(16384))
        node.execute_command("CLUSTER MEET", HOST, full.port, bus)
        wait_for(lambda: node.cluster("info")["cluster_state"] == "ok", 20)
        hire(empty.url).store_becomes(healthy=False)
    assert "pass a redis.RedisCluster" in caplog.text


def test_a_namespace_that_is_no_unicode_fails_no_call(redis_server, hire):
    hire(redis_server.url, namespace="caf\udce9", join=False).succeed()


def expire_all_within(store, seconds):
    """What so long with no worker does to the keys."""
    for key in store.client.scan_iter():
        if 0 <= store.client.ttl(key) <= seconds:
            store.client.delete(key)


@pytest.mark.parametrize("store", ["redis"], indirect=True)
@pytest.mark.parametrize("duration", [None, 7 * 86400])
def test_a_keys_override_is_found_after_days_with_no_worker(workers, store, duration):
    [a] = workers(1)
    hooks = a.registry.family("hooks")
    hooks["acme"].force_open(duration=duration)
    exchange(a)
    a.registry.close()
    expire_all_within(store, 3 * 86400)
    [b] = workers(1)
    hooks = b.registry.family("hooks")
    wait_for(lambda: hooks["acme"].state == "open", 5)
    hooks.reset()
    b.registry.close()
    expire_all_within(store, 400 * 86400)
    assert store.client.keys() == []


@pytest.mark.parametrize("store", ["redis"], indirect=True)
def test_a_keys_override_is_found_behind_any_amount_of_news(workers, store, hire):
    [a] = workers(1)
    a.registry.family("hooks")["acme"].force_open()
    exchange(a)
    later = time.time() * 1e6
    store.client.zadd(f"{store.PREFIX}news", {f"fleet:other:{n}": later for n in range(20000)})
    a.order("open")
    hooks = hire(store.url, host="elsewhere").registry.family("hooks")
    wait_for(lambda: hooks["acme"].state == "open", 5)


@pytest.mark.parametrize("store", ["redis"], indirect=True)
def test_the_list_of_overrides_is_bounded_by_the_families_slots(workers, store):
    [a] = workers(1)
    hooks = a.registry.family("hooks", max_keys=2)
    for number in range(20):
        hooks[number].force_open(duration=60)
        a.registry.register(f"tenant-{number}").force_open(duration=60)
    exchange(a)
    assert 0 < store.client.zcard(f"{store.PREFIX}lasting") <= 8
