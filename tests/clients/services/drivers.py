"""Every client but the HTTP ones, with its server, behind one blocking face.

`ask(act)` makes one operation. The server answers "ok", refuses "wrong" as the caller's mistake,
and is in trouble for "trouble". "unsendable" never gets to it.
"""

import asyncio
import inspect
import sqlite3
import threading
from contextlib import suppress
from functools import cache, partial

import anthropic
import boto3
import botocore.config
import botocore.exceptions
import grpc
import openai
import redis
import redis.asyncio
import sqlalchemy
import valkey
import valkey.asyncio
from redis.backoff import NoBackoff
from sqlalchemy import text
from sqlalchemy.ext.asyncio import create_async_engine

from harness.link import link_to
from harness.servers import HOST
from recloser.clients import guard
from tests.clients.drivers import trusting
from tests.clients.services.fakes import serve_api, serve_grpc


class Service:
    """Attributes:
    connection_error, timeout_error: What a user of this client catches.
    """

    def __init__(self, stack, fixture, is_async=False):
        self.stack, self.is_async = stack, is_async
        self.runner = stack.enter_context(asyncio.Runner())
        self.link = stack.enter_context(link_to(self.serve(fixture)))
        self.url = f"http://{HOST}:{self.link.port}"

    def run(self, result):
        async def wait():
            return await result

        return self.runner.run(wait()) if inspect.isawaitable(result) else result

    def within_loop(self, work):
        async def wait():
            return await result if inspect.isawaitable(result := work()) else result

        return self.runner.run(wait()) if self.is_async else work()

    def guard(self, breaker, **options):
        made = self.within_loop(partial(self.make, **options))
        self.client = client = self.put_guard(made, breaker)
        self.stack.callback(lambda: self.run(self.close(client)))
        self.stack.callback(self.bring_back)
        return breaker

    def put_guard(self, client, breaker):
        return guard(client, breaker)

    def close(self, client):
        return client.close()

    def ask(self, act="ok", client=None):
        return self.within_loop(partial(self.send, client or self.client, act))

    def stop(self):
        self.link.stop()

    def freeze(self):
        self.link.relay.freeze()

    def bring_back(self):
        self.link.start()

    def read(self, stream, most=None):
        """The items of a stream, or its first few."""
        items = []

        async def read():
            async for item in stream:
                items.append(item)
                if len(items) == most:
                    break

        if self.is_async:
            self.run(read())
        else:
            items += (item for _, item in zip(range(most or 100), stream, strict=False))
        return items


class Postgres(Service):
    connection_error = timeout_error = sqlalchemy.exc.OperationalError
    statements = {  # noqa: RUF012
        "ok": "SELECT 1",
        "wrong": "SELECT * FROM nowhere",
        "trouble": "DO $$ BEGIN RAISE disk_full; END $$",
        "unsendable": "SELECT :missing",
        "slow": "SELECT pg_sleep(0.3)",
    }

    def __init__(self, driver, *args, **options):
        self.driver = driver
        super().__init__(*args, **options)

    def serve(self, fixture):
        self.server = fixture("postgres")
        return self.server.port

    def address(self, direct=False):
        if direct:
            return self.server.url.replace("postgresql", "postgresql+psycopg")
        return f"postgresql+{self.driver}://postgres@{HOST}:{self.link.port}/postgres"

    def make(self, pool=None, **options):
        if pool:
            options |= {"pool_size": pool, "max_overflow": 0}
        create = create_async_engine if self.is_async else sqlalchemy.create_engine
        return create(self.address(), **options)

    def close(self, engine):
        return engine.dispose()

    def derive(self):
        return self.client.execution_options(logging_token="derived")

    def on_connection(self, work, engine=None):
        """Give `work` a blocking connection, whichever kind the engine is."""
        engine = engine or self.client

        async def wait():
            async with engine.connect() as connection:
                return await connection.run_sync(work)

        if self.is_async:
            return wait()
        with engine.connect() as connection:
            return work(connection)

    def send(self, engine, act):
        return self.on_connection(lambda it: it.execute(text(self.statements[act])).all(), engine)


class Sqlite(Postgres):
    """It is stopped by taking its file away, and frozen by a lock on it."""

    statements = {  # noqa: RUF012
        **Postgres.statements,
        "ok": "SELECT count(*) FROM sqlite_master",
        "trouble": "VACUUM INTO '/dev/null/nowhere'",
    }

    def __init__(self, driver, stack, fixture, is_async=False):
        self.driver, self.stack, self.is_async = driver, stack, is_async
        self.runner = stack.enter_context(asyncio.Runner())
        stack.callback(self.wait_for_threads)
        self.file = fixture("tmp_path") / "data" / "test.db"
        self.file.parent.mkdir()
        self.away, self.locker = self.file.parent.with_name("away"), None

    def wait_for_threads(self):
        """aiosqlite's need their loop to end, after a connection that failed."""
        for thread in threading.enumerate():
            if "_connection_worker_thread" in thread.name:
                thread.join(1)

    def address(self, direct=False):
        return f"sqlite{'' if direct else '+' + self.driver}:///{self.file}"

    def stop(self):
        self.run(self.client.dispose())
        self.file.parent.rename(self.away)

    def freeze(self):
        self.locker = sqlite3.connect(self.file, isolation_level=None)
        self.locker.execute("BEGIN EXCLUSIVE")

    def bring_back(self):
        if self.locker:
            self.locker.close()
        with suppress(FileNotFoundError):
            self.away.rename(self.file.parent)


class Redis(Service):
    library = redis
    connection_error, timeout_error = redis.ConnectionError, redis.TimeoutError

    def serve(self, fixture):
        self.server = fixture("redis_server")
        self.direct = self.stack.enter_context(redis.Redis(HOST, self.server.port))
        self.direct.lpush("list", 1)
        return self.server.port

    def make(self, pool=None, own_retries=False, **options):
        library = self.library.asyncio if self.is_async else self.library
        options |= {"host": HOST, "port": self.link.port}
        backoff = redis.backoff.ConstantBackoff(2) if own_retries else NoBackoff()
        options["retry"] = library.retry.Retry(backoff, 3 * own_retries)
        if own_retries:  # which old releases must be told
            options["retry_on_error"] = [self.connection_error, OSError]
        if pool:
            blocking = library.BlockingConnectionPool(max_connections=pool, **options)
            return library.Redis(connection_pool=blocking)
        return library.Redis(**options)

    def close(self, client):
        return client.connection_pool.disconnect()

    def derive(self):
        return self.client.pipeline()

    def send(self, client, act):
        if act == "trouble":
            self.direct.config_set("maxmemory", 1)
        sent = {
            "ok": lambda: client.get("key"),
            "wrong": lambda: client.get("list"),
            "trouble": lambda: client.set("key", 1),
            "unsendable": lambda: client.set("key", None),
            "slow": lambda: client.execute_command("DEBUG", "SLEEP", 0.3),
        }[act]()
        return sent.execute() if sent is client else sent

    def bring_back(self):
        self.direct.config_set("maxmemory", 0)
        super().bring_back()


class RedisByAddress(Redis):
    def put_guard(self, client, breaker):
        guard(f"redis://{HOST}:{self.link.port}/0", breaker)
        return client


class RedisByPool(Redis):
    def put_guard(self, client, breaker):
        guard(client.connection_pool, breaker)
        return client


class Valkey(Redis):
    library = valkey
    connection_error, timeout_error = valkey.ConnectionError, valkey.TimeoutError


STATUSES = {"wrong": "404", "trouble": "503"}


@cache
def aws_session():
    return boto3.Session("fake", "fake", region_name="us-east-1")


class Api(Service):
    def serve(self, fixture):
        self.server = self.stack.enter_context(serve_api())
        return self.server.port


class Aws(Api):
    connection_error = botocore.exceptions.ConnectionError
    timeout_error = botocore.exceptions.ReadTimeoutError

    def make(self, service="s3", own_retries=False):
        retries = {"total_max_attempts": 8 if own_retries else 1, "mode": "standard"}
        config = botocore.config.Config(retries=retries)
        return aws_session().client(service, endpoint_url=self.url, config=config)

    def send(self, client, act):
        key = None if act == "unsendable" else STATUSES.get(act, "200")
        return client.head_object(Bucket="bucket", Key=key)

    def write(self, act):
        return self.client.put_object(Bucket="bucket", Key=STATUSES[act], Body=b"x")

    def open(self, act):
        self.opened = self.client.get_object(Bucket="bucket", Key=act)["Body"]
        return self.opened.iter_chunks(1)

    def close_stream(self, _chunks):
        self.opened.close()


class AwsByAddress(Aws):
    def put_guard(self, client, breaker):
        guard(self.url, breaker)
        return client


class AwsEvents(Aws):
    def make(self):
        return super().make("bedrock-runtime")

    def open(self, act):
        return self.client.invoke_model_with_response_stream(modelId=act, body=b"{}")["body"]

    def close_stream(self, stream):
        stream.close()


class AwsConversation(AwsEvents):
    def open(self, act):
        return self.client.converse_stream(modelId=act, messages=[])["stream"]


class Llm(Api):
    def __init__(self, sdk, *args, **options):
        self.sdk = sdk
        self.connection_error, self.timeout_error = sdk.APIConnectionError, sdk.APITimeoutError
        super().__init__(*args, **options)

    def make(self, pool=None, own_retries=False, **options):
        prefix, name = "Async" * self.is_async, "OpenAI" if self.sdk is openai else "Anthropic"
        limits = type(self.sdk.DEFAULT_CONNECTION_LIMITS)(max_connections=pool)
        http = getattr(self.sdk, f"Default{prefix}HttpxClient")
        return getattr(self.sdk, prefix + name)(
            api_key="fake",
            base_url=self.url,
            max_retries=2 * own_retries,
            http_client=http(limits=limits, verify=trusting(), **options),
        )

    def derive(self):
        return self.client.with_options(timeout=60).copy()

    def resource(self, client=None):
        client = client or self.client
        return client.chat.completions if self.sdk is openai else client.messages

    def send(self, client, act):
        if act == "unsendable":
            return client.post("/x", cast_to=object, body={"model": object()})
        return client.models.retrieve(STATUSES.get(act, act))

    def create(self, resource, model, **options):
        return self.run(resource.create(model=model, messages=[], max_tokens=1, **options))

    def write(self, act):
        return self.create(self.resource(), STATUSES[act])

    def open(self, act):
        return self.create(self.resource(), act, stream=True)

    def close_stream(self, stream):
        self.run(stream.close())


class CloudLlm(Llm):
    """Anthropic's client for a cloud, with credentials that it need not look up."""

    def __init__(self, name, credentials, *args, **options):
        self.name, self.credentials = name, credentials
        super().__init__(anthropic, *args, **options)

    def make(self):
        kind = getattr(anthropic, "Async" * self.is_async + self.name)
        http = getattr(anthropic, f"Default{'Async' * self.is_async}HttpxClient")(verify=trusting())
        return kind(base_url=self.url, max_retries=0, http_client=http, **self.credentials)

    def send(self, client, act):
        model = STATUSES.get(act, "200")
        return client.messages.create(model=model, messages=[], max_tokens=1)


class Grpc(Service):
    connection_error = timeout_error = grpc.RpcError

    def serve(self, fixture):
        self.server = self.stack.enter_context(serve_grpc())
        return self.server.port

    def make(self):
        options = [
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 100),
            ("grpc.use_local_subchannel_pool", 1),
        ]
        library = grpc.aio if self.is_async else grpc
        return library.insecure_channel(f"ipv4:{HOST}:{self.link.port}", options)

    def send(self, channel, act):
        if act == "unsendable":
            return channel.unary_unary("/test.Act/One", request_serializer=bytes.lower)(None)
        codes = {"wrong": "NOT_FOUND", "trouble": "UNAVAILABLE"}
        return channel.unary_unary("/test.Act/One")(codes.get(act, act).encode())

    write = Service.ask

    def open(self, act, method="Many", **options):
        stub = self.client.unary_stream(f"/test.Act/{method}")
        return self.within_loop(partial(stub, act.encode(), **options))

    def close_stream(self, stream):
        stream.cancel()


def with_async(name, driver):
    return {name: driver, f"{name}-async": partial(driver, is_async=True)}


POSTGRES = {
    **with_async("psycopg", partial(Postgres, "psycopg")),
    "psycopg2": partial(Postgres, "psycopg2"),
    "asyncpg": partial(Postgres, "asyncpg", is_async=True),
}
SQLITE = {
    "sqlite": partial(Sqlite, "pysqlite"),
    "aiosqlite": partial(Sqlite, "aiosqlite", is_async=True),
}
REDIS, GRPC = with_async("redis", Redis), with_async("grpc", Grpc)
OPENAI = with_async("openai", partial(Llm, openai))
LLMS = OPENAI | with_async("anthropic", partial(Llm, anthropic))
# These clients are not guarded by themselves.
INDIRECT_REDIS = with_async("redis-address", RedisByAddress) | {"redis-pool": RedisByPool}
AWS = {"boto3": Aws, "boto3-address": AwsByAddress}
SERVICES = POSTGRES | SQLITE | REDIS | INDIRECT_REDIS | AWS | GRPC | LLMS
VALKEY = with_async("valkey", Valkey)
ON_AWS = {"aws_access_key": "fake", "aws_secret_key": "fake", "aws_region": "us-east-1"}
ON_GOOGLE = {"access_token": "fake", "project_id": "fake", "region": "us-east5"}
CLOUD_LLMS = {
    **with_async("bedrock", partial(CloudLlm, "AnthropicBedrock", ON_AWS)),
    **with_async("vertex", partial(CloudLlm, "AnthropicVertex", ON_GOOGLE)),
}
AWS_EVENTS = {"boto3-events": AwsEvents, "boto3-conversation": AwsConversation}
DRIVERS = SERVICES | AWS_EVENTS | VALKEY | CLOUD_LLMS
