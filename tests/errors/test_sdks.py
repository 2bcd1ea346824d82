"""SDKs and HTTP clients, each against a loopback server that answers as it is told to."""

import asyncio
import smtplib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import anthropic
import boto3
import elasticsearch
import fastapi
import grpc
import httpx
import openai
import pytest
import requests
import stripe
import urllib3
from azure.core import PipelineClient
from azure.core.exceptions import ResourceNotFoundError
from azure.core.rest import HttpRequest
from botocore.config import Config
from botocore.exceptions import ClientError
from botocore.retries import standard
from elasticsearch.helpers import BulkIndexError, bulk
from google.api_core import exceptions as google

from harness.servers import HOST, free_port
from recloser import CircuitBreaker
from recloser.clients import guard
from tests.core.scenes import calls
from tests.errors.verdicts import outcome, raised_by, wait_after


@pytest.fixture(scope="module")
def aws(api):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        session = boto3.Session("fake", "fake", region_name="us-east-1")
        config = Config(retries={"total_max_attempts": 1}, proxies={})
        yield {
            name: session.client(name, endpoint_url=api.url, config=config)
            for name in ("dynamodb", "kinesis", "s3")
        }


RETRIED = {
    *standard.ThrottledRetryableChecker._THROTTLED_ERROR_CODES,
    *standard.TransientRetryableChecker._TRANSIENT_ERROR_CODES,
}
ABOUT_ONE = {
    "LimitExceededException",
    "TransactionInProgressException",
    "TooManyFailedAttemptsException",
    "ConditionalCheckFailedException",
    "TransactionConflictException",
}


@pytest.mark.parametrize("code", sorted(RETRIED | ABOUT_ONE))
def test_aws_throttling_is_a_failure_unless_it_is_about_one_user_or_item(api, aws, code):
    api.answer(400, {"__type": code})
    error = raised_by(aws["dynamodb"].list_tables)
    expected = "success" if code in ABOUT_ONE else "failure"
    assert outcome(error) == outcome(error, fail_on=ClientError) == expected


def test_kinesis_throttles_with_limit_exceeded(api, aws):
    api.answer(400, {"__type": "LimitExceededException"})
    assert outcome(raised_by(aws["kinesis"].list_shards, StreamName="a")) == "failure"


@pytest.mark.parametrize(
    ("reason", "expected"), [("ConditionalCheckFailed", "success"), ("ThrottlingError", "failure")]
)
def test_a_cancelled_transaction_goes_by_its_reasons(api, aws, reason, expected):
    reasons = [{"Code": "None"}, {"Code": reason}]
    api.answer(400, {"__type": "TransactionCanceledException", "CancellationReasons": reasons})
    items = [{"Put": {"TableName": "users", "Item": {}}}]
    assert outcome(raised_by(aws["dynamodb"].transact_write_items, TransactItems=items)) == expected


@pytest.mark.parametrize(
    ("status", "body", "expected"),
    [
        (200, {"Table": {"TableStatus": "CREATING"}}, "success"),
        (400, {"__type": "ResourceNotFoundException"}, "success"),
        (400, {"__type": "ThrottlingException"}, "failure"),
        (500, {"__type": "InternalServerError"}, "failure"),
    ],
)
def test_a_waiter_that_gives_up_goes_by_its_last_response(api, aws, status, body, expected):
    api.answer(status, body)
    wait = aws["dynamodb"].get_waiter("table_exists").wait
    assert outcome(raised_by(wait, TableName="users", WaiterConfig={"MaxAttempts": 1})) == expected


@pytest.mark.parametrize(
    ("status", "code", "expected"),
    [(400, "KeyTooLongError", "success"), (503, "SlowDown", "failure")],
)
def test_a_managed_upload_goes_by_its_code(api, aws, tmp_path, status, code, expected):
    api.answer(status, f"<Error><Code>{code}</Code></Error>")
    (file := tmp_path / "empty").touch()
    assert outcome(raised_by(aws["s3"].upload_file, str(file), "files", "a")) == expected


def test_s3(api, aws):
    s3 = aws["s3"]

    def error_for(*reply):
        api.answer(*reply)
        return raised_by(s3.get_object, Bucket="files", Key="a")

    assert outcome(error_for(304)) == "success"
    missing = error_for(404, "<Error><Code>NoSuchKey</Code></Error>")
    assert outcome(missing) == "success"
    assert outcome(missing, fail_on=s3.exceptions.NoSuchKey) == "failure"
    assert wait_after(error_for(503, "", {"Retry-After": "17"})) == 17
    assert outcome(raised_by(s3.get_object, Bucket="files")) == "ignored"


@pytest.mark.parametrize(
    ("status", "code", "expected"),
    [
        (402, "card_declined", "success"),
        (404, "resource_missing", "success"),
        (429, "lock_timeout", "success"),
        (429, "rate_limit", "failure"),
        (400, "rate_limit", "failure"),
        (500, None, "failure"),
    ],
)
def test_stripe(api, status, code, expected):
    api.answer(status, {"error": {"code": code, "message": "no"}})
    addresses = {"api": api.url}
    client = stripe.StripeClient("sk_test_fake", base_addresses=addresses, max_network_retries=0)
    error = raised_by(client.v1.charges.create)
    assert outcome(error) == outcome(error, fail_on=stripe.StripeError) == expected
    assert outcome(error, fail_on=stripe.CardError) == ("failure" if status == 402 else "ignored")


class ConflictError(Exception):
    def __init__(self):
        self.status_code = 409


class VendorError(Exception):
    def __init__(self, status):
        self.status = status


class GoneError(VendorError):
    pass


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (stripe.AuthenticationError("no", http_status=401), "failure"),
        (stripe.PermissionError("no", http_status=403), "failure"),
        (ConflictError(), "failure"),
        (GoneError(410), "failure"),
        (VendorError(410), "success"),
        (stripe.StripeError("no", http_status=401), "success"),
        (requests.HTTPError(response=SimpleNamespace(status_code=404)), "success"),
        (fastapi.HTTPException(404), "success"),
    ],
    ids=lambda each: each if isinstance(each, str) else type(each).__name__,
)
def test_fail_on_can_name_an_answers_own_type_but_not_one_for_any_status(error, expected):
    assert outcome(error) == "success"
    assert outcome(error, fail_on=type(error)) == expected
    assert outcome(error, fail_on=(Exception, type(error))) == expected


@pytest.mark.parametrize("sdk", [openai.OpenAI, anthropic.Anthropic])
class TestModelSdks:
    @pytest.mark.parametrize(
        ("status", "expected"), [(400, "success"), (429, "failure"), (529, "failure")]
    )
    def test_statuses(self, api, sdk, status, expected):
        api.answer(status, {})
        with sdk(api_key="fake", base_url=api.url, max_retries=0) as client:
            assert outcome(raised_by(client.models.list)) == expected

    def test_a_dead_server_is_a_failure(self, sdk):
        with sdk(api_key="fake", base_url=f"http://{HOST}:{free_port()}", max_retries=0) as client:
            assert outcome(raised_by(client.models.list)) == "failure"

    def test_a_rejection_inside_is_ignored(self, api, sdk):
        breaker = CircuitBreaker("inner")
        breaker.force_open()
        http = guard((openai if sdk is openai.OpenAI else anthropic).DefaultHttpxClient(), breaker)
        with sdk(api_key="fake", base_url=api.url, max_retries=0, http_client=http) as client:
            error = raised_by(client.models.list)
        assert (type(error).__name__, outcome(error)) == ("APIConnectionError", "ignored")


def test_overloaded_inside_a_200_stream_is_a_failure(api):
    event = 'event: error\ndata: {"type": "error", "error": {"type": "overloaded_error"}}\n\n'
    api.answer(200, event, {"Content-Type": "text/event-stream"})
    with anthropic.Anthropic(api_key="fake", base_url=api.url, max_retries=0) as client:
        stream = client.messages.create(model="any", max_tokens=1, messages=[], stream=True)
        error = raised_by(list, stream)
    assert (error.status_code, outcome(error)) == (200, "failure")


def test_elasticsearch(api):
    with elasticsearch.Elasticsearch(api.url, max_retries=0) as client:
        api.answer(404, {})
        missing = raised_by(client.get, index="a", id="1")
        assert outcome(missing) == "success"
        assert outcome(missing, fail_on=elasticsearch.NotFoundError) == "failure"
        api.answer(429, {}, {"Retry-After": "17"})
        assert wait_after(raised_by(client.get, index="a", id="1")) == 17


@pytest.mark.parametrize(("status", "expected"), [(400, "success"), (429, "failure")])
def test_a_bulk_index_goes_by_its_worst_item(api, status, expected):
    items = [{"index": {"status": each}} for each in (409, status)]
    api.answer(200, {"errors": True, "items": items}, {"X-Elastic-Product": "Elasticsearch"})
    with elasticsearch.Elasticsearch(api.url, max_retries=0) as client:
        error = raised_by(bulk, client, [{"_index": "a", "n": 1}] * 2)
    assert (type(error), outcome(error)) == (BulkIndexError, expected)


@pytest.mark.parametrize(("status", "expected"), [(404, "success"), (503, "failure")])
def test_azure(api, status, expected):
    api.answer(status, {})
    with PipelineClient(api.url, policies=[]) as client:
        response = client.send_request(HttpRequest("GET", api.url))
    assert outcome(raised_by(response.raise_for_status)) == expected
    assert outcome(ResourceNotFoundError(response=response)) == expected


def test_a_raised_redirect_is_an_answer(api):
    api.answer(302, "", {"Location": "/there"})
    assert outcome(raised_by(httpx.get(api.url).raise_for_status)) == "success"


def test_a_wait_for_an_http_clients_own_pool_is_ignored(api):
    api.answer(200, "hello")
    limits, timeout = httpx.Limits(max_connections=1), httpx.Timeout(5, pool=0.01)
    with httpx.Client(limits=limits, timeout=timeout) as client, client.stream("GET", api.url):
        assert outcome(raised_by(client.get, api.url)) == "ignored"
    pool = urllib3.connection_from_url(api.url, maxsize=1, block=True)
    with pool, closing(pool.request("GET", "/", preload_content=False)):
        assert outcome(raised_by(pool.request, "GET", "/", pool_timeout=0.01)) == "ignored"


@pytest.fixture(scope="module")
def grpc_target():
    def abort(name, context):
        context.abort(grpc.StatusCode[name.decode()], "no")

    methods = {"Abort": grpc.unary_unary_rpc_method_handler(abort)}
    with ThreadPoolExecutor(1) as pool:
        server = grpc.server(pool, [grpc.method_handlers_generic_handler("Test", methods)])
        port = server.add_insecure_port(f"{HOST}:0")
        server.start()
        yield f"{HOST}:{port}"
        server.stop(None).wait()


GRPC_TROUBLE = "UNKNOWN DEADLINE_EXCEEDED RESOURCE_EXHAUSTED UNIMPLEMENTED INTERNAL UNAVAILABLE"
GRPC = {code.name: "success" for code in grpc.StatusCode if code.name != "OK"}
GRPC |= dict.fromkeys([*GRPC_TROUBLE.split(), "DATA_LOSS"], "failure") | {"CANCELLED": "ignored"}


@pytest.mark.parametrize("how", ["stub", "lambda"])
def test_an_async_grpc_stub_works_under_call_timeout(grpc_target, registry, how):
    breaker = registry.register("dep", call_timeout=30)

    async def main():
        async with grpc.aio.insecure_channel(grpc_target) as channel:
            stub = channel.unary_unary("/Test/Abort")
            await breaker.call(stub if how == "stub" else lambda code: stub(code), b"NOT_FOUND")

    with pytest.raises(grpc.aio.AioRpcError, match="NOT_FOUND"):
        asyncio.run(main(), debug=how == "stub")
    assert calls(registry) == {"success": 1}


@pytest.mark.parametrize(
    ("limits", "metadata", "expected"),
    [
        ([("grpc.max_send_message_length", 1)], (), "success"),
        ((), [("user", "x" * 20_000)], "success"),
        ((), [("user", "a\nb")], "ignored"),
    ],
    ids=["large message", "large metadata", "bad metadata"],
)
def test_a_request_that_grpc_cannot_carry(grpc_target, limits, metadata, expected):
    with grpc.insecure_channel(grpc_target, limits) as channel:
        error = raised_by(channel.unary_unary("/Test/Abort"), b"INTERNAL", metadata=metadata)
    assert outcome(error) == expected


@pytest.mark.parametrize(("code", "expected"), GRPC.items())
def test_grpc_and_googles_errors_for_it(grpc_target, code, expected):
    async def call_async():
        async with grpc.aio.insecure_channel(grpc_target) as channel:
            await channel.unary_unary("/Test/Abort")(code.encode())

    with grpc.insecure_channel(grpc_target) as channel:
        error = raised_by(channel.unary_unary("/Test/Abort"), code.encode())
    assert outcome(error) == outcome(error, fail_on=grpc.RpcError) == expected
    assert outcome(raised_by(asyncio.run, call_async())) == expected
    assert outcome(google.from_grpc_error(error)) == expected


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (smtplib.SMTPRecipientsRefused({"ann@example.com": (550, b"unknown")}), "success"),
        (smtplib.SMTPRecipientsRefused({"ann@example.com": (421, b"closing")}), "failure"),
        (smtplib.SMTPDataError(552, b"too big"), "success"),
        (smtplib.SMTPDataError(451, b"local error"), "failure"),
        (smtplib.SMTPServerDisconnected(), "failure"),
    ],
)
def test_smtp(error, expected):
    assert outcome(error) == expected
