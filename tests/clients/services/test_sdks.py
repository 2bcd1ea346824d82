"""What is particular to boto3, and to the LLMs' SDKs."""

import pickle
import threading

import httpx2
import pytest
from botocore.exceptions import ClientError
from botocore.stub import Stubber

from recloser import CallTimeoutError, CircuitOpenError
from recloser.clients import guard
from tests.clients.counts import counted
from tests.clients.services.checks import LIMIT, at_the_deadline, only, warmed_up
from tests.clients.services.drivers import LLMS

aws = only("boto3")


@aws
def test_throttling_that_comes_as_a_400_is_a_failure(service, guarded):
    breaker = guarded({"service": "dynamodb"})
    with pytest.raises(ClientError):
        service.client.get_item(TableName="throttled", Key={})
    assert counted(breaker) == {"failure": 1}


@aws
@pytest.mark.slow
def test_a_long_poll_gets_that_time_as_well(service, guarded):
    breaker = guarded({"service": "sqs"}, call_timeout=LIMIT)
    service.client.receive_message(QueueUrl="queue", WaitTimeSeconds=1)
    service.freeze()
    with at_the_deadline(service):
        service.client.receive_message(QueueUrl="queue", WaitTimeSeconds=0)
    assert counted(breaker) == {"success": 1, "failure": 1}


@aws
@pytest.mark.slow
def test_the_deadline_covers_an_uploads_wait_for_100_continue(service, guarded):
    warmed_up(service, guarded())
    service.freeze()
    with at_the_deadline(service):
        service.write("wrong")


@aws
def test_signing_a_url_and_aborting_an_upload_are_not_refused(service, guarded):
    breaker = guarded()
    breaker.force_open()
    where = {"Bucket": "bucket", "Key": "200"}
    service.client.generate_presigned_url("get_object", where)
    service.client.abort_multipart_upload(UploadId="1", **where)
    with pytest.raises(CircuitOpenError):
        list(service.client.get_paginator("list_objects_v2").paginate(Bucket="bucket"))
    assert counted(breaker) == {"success": 1, "rejected": 1}


@aws
def test_a_rejection_names_the_endpoint_as_botocores_own_error_does(service, guarded):
    guarded().force_open()
    with pytest.raises(CircuitOpenError) as caught:
        service.ask()
    assert caught.value.kwargs == {"endpoint_url": service.client.meta.endpoint_url}
    assert pickle.loads(pickle.dumps(caught.value)).kwargs == {"endpoint_url": None}


@aws
def test_a_stubber_still_answers(service, guarded):
    breaker = guarded(call_timeout=30)
    with Stubber(service.client) as stubber:
        stubber.add_client_error("head_object", http_status_code=500)
        with pytest.raises(ClientError):
            service.ask()
    assert (service.server.seen, counted(breaker)) == ([], {"failure": 1})


@aws
def test_a_release_without_the_hook_fails_clearly(service, registry):
    client = service.make()
    del client._endpoint
    with pytest.raises(RuntimeError, match=r"guard needs S3\._endpoint.*works with botocore 1"):
        guard(client, registry.register("it"))


@only(*LLMS)
@pytest.mark.slow
def test_the_deadline_covers_the_sdks_wait_for_retry_after(service, guarded):
    breaker = warmed_up(service, guarded({"own_retries": True}))
    with at_the_deadline(service):
        service.ask("429", client=service.client.with_raw_response)
    assert len(service.server.seen) == 2
    assert counted(breaker) == {"success": 1, "failure": 1}


@only("openai", "anthropic")
def test_retry_after_sets_how_long_it_stays_open(service, guarded):
    guarded(failure_threshold=1)
    with pytest.raises(service.sdk.RateLimitError):
        service.ask("429")
    with pytest.raises(CircuitOpenError) as caught:
        service.ask("429")
    assert caught.value.retry_after >= 20
    assert (caught.value.message, caught.value.body) == (str(caught.value), None)
    assert (caught.value.request.method, caught.value.request.url.path) == service.server.seen[0]


@only("openai")
def test_a_transport_with_no_sockets_is_left_behind(service, guarded):
    released = threading.Event()
    transport = httpx2.MockTransport(lambda _: released.wait(5) and httpx2.Response(200, json={}))
    guarded({"transport": transport}, call_timeout=0.05)
    with pytest.raises(CallTimeoutError):
        service.ask()
    released.set()
