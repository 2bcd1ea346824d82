"""Redis, on a real server, and MongoDB, on its driver's reading of a reply."""

import asyncio

import bson
import pymongo
import pytest
import redis
import redis.asyncio
from pymongo import errors
from pymongo.helpers_shared import _check_command_response
from redis.backoff import NoBackoff
from redis.retry import Retry

from harness.servers import HOST, free_port
from tests.errors.verdicts import outcome, raised_by
from tests.versions import is_before

COMMAND = ["PING"] if is_before("redis", "5.3") else []  # for `get_connection`


@pytest.fixture
def cache(redis_server):
    with redis.Redis.from_url(redis_server.url) as client:
        client.set("word", "tea")
        yield client


def test_redis_answers_a_bad_command(cache):
    wrong_type = raised_by(cache.lpush, "word", 1)
    assert outcome(wrong_type) == outcome(wrong_type, fail_on=redis.RedisError) == "success"
    assert outcome(raised_by(cache.incr, "word")) == "success"
    assert outcome(raised_by(cache.evalsha, "0" * 40, 0)) == "success"
    assert outcome(raised_by(cache.pipeline().lpush("word", 1).execute)) == "success"
    assert outcome(raised_by(cache.lock("lock").release)) == "success"
    assert outcome(raised_by(cache.set, "word", None)) == "ignored"


@pytest.mark.parametrize(
    "command", ["config set maxmemory 1", "config set min-replicas-to-write 1", "replicaof {} {}"]
)
def test_redis_that_cannot_write_is_in_trouble(cache, command):
    cache.execute_command(*command.format(HOST, free_port()).split())
    assert outcome(raised_by(cache.set, "a", 1)) == "failure"
    for transaction in (True, False):
        pipeline = cache.pipeline(transaction).set("a", 1)
        assert outcome(raised_by(pipeline.execute)) == "failure"


def test_a_watch_is_an_answer_unless_the_connection_was_lost(cache):
    def watch_while(meanwhile):
        with cache.pipeline() as pipeline:
            pipeline.watch("word")
            meanwhile()
            pipeline.multi()
            error = raised_by(pipeline.set("word", "milk").execute)
        assert isinstance(error, redis.WatchError)
        return outcome(error)

    assert watch_while(lambda: cache.set("word", "coffee")) == "success"
    assert watch_while(lambda: cache.client_kill_filter(_type="normal")) == "failure"


@pytest.mark.parametrize(
    ("kind", "options"),
    [(redis.ConnectionPool, {}), (redis.BlockingConnectionPool, {"timeout": 0.01})],
)
def test_a_full_redis_pool_is_ignored(redis_server, kind, options):
    pool = kind.from_url(redis_server.url, max_connections=1, **options)
    try:
        pool.get_connection(*COMMAND)
        assert outcome(raised_by(pool.get_connection, *COMMAND)) == "ignored"
    finally:
        pool.disconnect()


def test_a_full_async_redis_pool_is_ignored(redis_server):
    async def take_two():
        kind = redis.asyncio.BlockingConnectionPool
        pool = kind.from_url(redis_server.url, max_connections=1, timeout=0.2)
        await pool.get_connection(*COMMAND)
        try:
            await pool.get_connection(*COMMAND)
        finally:
            await pool.disconnect()

    assert outcome(raised_by(asyncio.run, take_two())) == "ignored"


def test_a_dead_redis_is_a_failure():
    client = redis.Redis(HOST, free_port(), retry=Retry(NoBackoff(), 0))
    assert outcome(raised_by(client.ping)) == "failure"


@pytest.mark.parametrize(
    ("code", "expected"),
    [(code, "success") for code in (11000, 2, 112, 121)]
    + [(code, "failure") for code in (50, 91, 10107, 14031, 16500)],
)
def test_mongodbs_replies(code, expected):
    reply = {"ok": 0, "errmsg": "no", "code": code}
    assert outcome(raised_by(_check_command_response, reply, 21)) == expected


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (errors.DuplicateKeyError("no"), "success"),
        (errors.BulkWriteError({"writeErrors": [{"code": 11000}]}), "success"),
        (errors.BulkWriteError({"writeConcernErrors": [{"code": 64}]}), "failure"),
        (errors.WaitQueueTimeoutError("no"), "ignored"),
        (raised_by(bson.ObjectId, "x"), "ignored"),
    ],
)
def test_pymongos_errors(error, expected):
    assert outcome(error) == expected


def test_a_dead_mongodb_is_a_failure():
    with pymongo.MongoClient(HOST, free_port(), serverSelectionTimeoutMS=10) as client:
        assert outcome(raised_by(client.shop.users.find_one)) == "failure"
