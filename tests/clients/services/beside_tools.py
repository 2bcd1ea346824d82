"""Runs every client's guard beside OpenTelemetry or Sentry, and prints what went wrong, as JSON.

What comes first in a process matters, and Sentry's patches cannot be undone. So each tool and
order has a process of its own, forked once everything has been imported.
"""

import json
import logging
import multiprocessing
import sys
import traceback
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product
from types import SimpleNamespace

import pytest
import sentry_sdk
from opentelemetry import trace
from opentelemetry.instrumentation.aiohttp_client import AioHttpClientInstrumentor
from opentelemetry.instrumentation.botocore import BotocoreInstrumentor
from opentelemetry.instrumentation.grpc import GrpcAioInstrumentorClient, GrpcInstrumentorClient
from opentelemetry.instrumentation.httpx import HTTPX2ClientInstrumentor, HTTPXClientInstrumentor
from opentelemetry.instrumentation.redis import RedisInstrumentor
from opentelemetry.instrumentation.requests import RequestsInstrumentor
from opentelemetry.instrumentation.urllib3 import URLLib3Instrumentor
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from sentry_sdk.integrations.aiohttp import AioHttpIntegration
from sentry_sdk.integrations.anthropic import AnthropicIntegration
from sentry_sdk.integrations.boto3 import Boto3Integration
from sentry_sdk.integrations.grpc import GRPCIntegration
from sentry_sdk.integrations.httpx import HttpxIntegration
from sentry_sdk.integrations.httpx2 import Httpx2Integration
from sentry_sdk.integrations.openai import OpenAIIntegration
from sentry_sdk.integrations.redis import RedisIntegration
from sentry_sdk.integrations.stdlib import StdlibIntegration

from harness.servers import HOST
from recloser import CallTimeoutError, CircuitOpenError, Registry
from recloser.clients import guard
from tests.clients import drivers as http_drivers
from tests.clients.counts import counted
from tests.clients.server import serve
from tests.clients.services import drivers
from tests.clients.services.fakes import PARTS

STREAMING = ("boto3", "boto3-conversation", *drivers.GRPC, *drivers.LLMS)
CLIENTS = (*(each for each in http_drivers.DRIVERS if each != "urllib"), *drivers.REDIS, *STREAMING)
LIMIT = 0.05


class OpenTelemetry(SpanProcessor):
    """The LLMs' SDKs are traced by the instrumentor of their HTTP client."""

    instrumentors = (
        AioHttpClientInstrumentor,
        BotocoreInstrumentor,
        GrpcAioInstrumentorClient,
        GrpcInstrumentorClient,
        HTTPXClientInstrumentor,
        HTTPX2ClientInstrumentor,
        RedisInstrumentor,
        RequestsInstrumentor,
        URLLib3Instrumentor,
    )

    def install(self):
        self.spans, provider = [], TracerProvider()
        provider.add_span_processor(self)
        trace.set_tracer_provider(provider)
        for instrumentor in self.instrumentors:
            instrumentor().instrument()

    def on_start(self, span, parent_context=None):
        if "anthropic" not in span.instrumentation_scope.name:  # which traces itself as well
            self.spans.append(span.name)

    def remove(self):
        for instrumentor in self.instrumentors:
            instrumentor().uninstrument()

    @contextmanager
    def recording(self):
        self.spans.clear()
        yield self.spans


class Sentry(sentry_sdk.Transport):
    integrations = (
        AioHttpIntegration,
        AnthropicIntegration,
        Boto3Integration,
        GRPCIntegration,
        HttpxIntegration,
        Httpx2Integration,
        OpenAIIntegration,
        RedisIntegration,
        StdlibIntegration,
    )

    def install(self):
        self.items = []
        sentry_sdk.init(
            dsn=f"http://key@{HOST}:1/1",
            transport=self,
            traces_sample_rate=1,
            default_integrations=False,
            integrations=[integration() for integration in self.integrations],
        )

    def capture_envelope(self, envelope):
        self.items += envelope.items

    def remove(self):
        sentry_sdk.get_client().close()
        sentry_sdk.get_global_scope().set_client(None)

    @contextmanager
    def recording(self):
        sentry_sdk.flush()
        self.items.clear()
        with sentry_sdk.start_span(name="test", parent_span=None):
            yield (spans := [])
        sentry_sdk.flush()
        batches = [json.loads(item.get_bytes()) for item in self.items if item.type == "span"]
        spans += [span["name"] for batch in batches for span in batch["items"]]
        spans[:] = [name for name in spans if name != "test"]


TOOLS = {"opentelemetry": OpenTelemetry, "sentry": Sentry}
ORDERS = ("tool first", "guard first")


class Guarded:
    """A new guarded client of one kind, with its server.

    Attributes:
        ask: Makes one operation, and reads all that comes of it.
        stall: Makes one that never ends.
    """

    def __init__(self, stack, name, redis_port):
        self.breaker = Registry().register("it")
        if name in http_drivers.DRIVERS:
            self._open_http(stack, http_drivers.DRIVERS[name]())
            return
        fixtures = {"redis_server": SimpleNamespace(port=redis_port)}
        self.driver = service = drivers.DRIVERS[name](stack, fixtures.get)
        service.guard(self.breaker)
        if name in STREAMING:
            self.ask, self.stall = partial(self._stream, "ok"), partial(self._stream, "stall")
        else:
            self.ask, self.stall = service.ask, self._ask_frozen

    def _open_http(self, stack, http):
        self.driver, server = http, stack.enter_context(serve())
        stack.enter_context(http.runner)
        stack.callback(http.close, guard(http.make(), self.breaker))
        self.ask = partial(http.get, f"{server.url}/200")
        self.stall = partial(http.get, f"{server.url}/drip")

    def _stream(self, act):
        assert len(self.driver.read(self.driver.open(act))) == PARTS

    def _ask_frozen(self):
        self.driver.freeze()
        try:
            self.driver.ask()
        finally:
            self.driver.bring_back()

    def check(self):
        """A call counts once, the deadline holds, and an open circuit refuses."""
        self.breaker.reset()
        self.breaker.configure(call_timeout=30)
        before = counted(self.breaker).get("success", 0)
        self.ask()
        assert counted(self.breaker)["success"] == before + 1
        self.breaker.configure(call_timeout=LIMIT)
        with pytest.raises(CallTimeoutError):
            self.stall()
        self.breaker.force_open()
        with pytest.raises(CircuitOpenError):
            self.ask()


def run(redis_port, tool_name, order):
    """Gives a traceback for each client that went wrong."""
    tool, problems = TOOLS[tool_name](), {}

    def for_each_client(step):
        for name in CLIENTS:
            try:
                step(name)
            except (Exception, pytest.fail.Exception):
                problems.setdefault(name, traceback.format_exc())

    def guard_one(name):
        with ExitStack() as stack:
            Guarded(stack, name, redis_port).ask()

    def beside_the_tool(name):
        with tool.recording() as spans:
            kept[name] = Guarded(until_the_end, name, redis_port)
            kept[name].check()
        assert spans, "the tool saw nothing"

    def without_the_tool(name):
        kept[name].check()
        with tool.recording() as spans:
            guard_one(name)  # a new one, since gRPC's and aiohttp's stay traced once they are made
        assert not spans, f"the tool is still there, and saw {spans}"

    with ExitStack() as until_the_end:
        kept = {}
        if order == "guard first":
            for_each_client(guard_one)
        tool.install()
        for_each_client(beside_the_tool)
        tool.remove()
        for_each_client(without_the_tool)
    return problems


if __name__ == "__main__":
    logging.getLogger("recloser").setLevel(logging.CRITICAL)
    cases = list(product(TOOLS, ORDERS))
    with multiprocessing.get_context("fork").Pool(len(cases), maxtasksperchild=1) as pool:
        results = pool.starmap(partial(run, int(sys.argv[1])), cases, chunksize=1)
    json.dump(
        {", ".join(case): each for case, each in zip(cases, results, strict=True)}, sys.stdout
    )
