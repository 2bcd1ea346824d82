"""Guards a boto3 or botocore client."""

import inspect
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from botocore import exceptions, parsers  # type: ignore[import-untyped]
from botocore.awsrequest import AWSConnection, AWSHTTPConnection, AWSRequest  # type: ignore[import-untyped]
from botocore.client import BaseClient  # type: ignore[import-untyped]
from botocore.eventstream import EventStream, ParserError  # type: ignore[import-untyped]
from botocore.response import StreamingBody  # type: ignore[import-untyped]
from urllib3 import HTTPResponse
from urllib3.exceptions import HTTPError, ProtocolError, ReadTimeoutError

from .._breaker import gate_of
from .._calling.circuit_breaker import CircuitBreaker
from .._databases.drivers import shut_down
from .._runtime.alarm import Alarm
from .._runtime.hooks import Method, Table, hook, require
from ._addresses import addresses
from ._call import ClientCall
from ._deadline import shorten
from ._errors import Errors
from ._guarded import Guard, breaker_for, guard_copies, guard_of
from ._http.urllib3_body import follow_body
from ._http.urllib3_pools import as_one_call, hook_found_pool, hook_urllib3
from ._parts import hook_part, hooked_parts

_RELEASES = "botocore 1.29 and later"

# A service may hold these operations, or keep their streams silent, for this many seconds.
_LONG_POLLS = {
    "ReceiveMessage": 20.0,  # A queue's own setting cannot be longer than this.
    **dict.fromkeys(("GetActivityTask", "PollForActivityTask", "PollForDecisionTask"), 70.0),
    **dict.fromkeys(("StartLiveTail", "SubscribeToShard"), math.inf),
}
_READS = ("Describe", "List", "GetItem", "BatchGetItem", "Query", "Scan")
_CLEAN_UPS = ("AbortMultipartUpload",)

# The key is a stream's urllib3 response, which is the same through an instrumentor's proxy.
_streams: Table[ClientCall] = Table()


def adapt(client: Any, _breaker: CircuitBreaker, _library: object) -> Any:
    if inspect.iscoroutinefunction(getattr(client, "_make_api_call", None)):
        raise TypeError(
            "guard takes boto3's clients, not aiobotocore's; use the breaker around them"
        )
    hook_library(None)
    _hook_client_parts(client)
    guard_copies(BaseClient)
    return client


def _hook_client_parts(client: Any) -> None:
    require(client, "_endpoint.http_session._get_connection_manager", _RELEASES)
    hook_part(client._endpoint.http_session, _RELEASES, _get_connection_manager=_hook_found_manager)
    hook_part(client.meta.events, _RELEASES, emit=_shorten_backoff)


def hook_library(_library: object) -> None:
    """Hook above urllib3 even when guarding by address, or botocore would retry each rejection."""
    require(AWSHTTPConnection("never-opened"), "_expect_header_set", _RELEASES)
    require(StreamingBody(None, 0), "_raw_stream", _RELEASES)
    require(EventStream(None, None, None, None), "_raw_stream", _RELEASES)
    hook_urllib3()
    hook(AWSConnection, "_send_output", _send_and_expect, hooked_parts.get, _RELEASES)
    hook(EventStream, "__iter__", _events, _call_of, _RELEASES)
    hook(EventStream, "close", _close, _call_of, _RELEASES)
    hook(StreamingBody, "close", _close, _call_of, _RELEASES)
    hook(StreamingBody, "__exit__", _close, _call_of, _RELEASES)
    # botocore's events miss an interruption and cannot retry a call, so we need a hook. It is on
    # the base class, because botocore makes a new class for each client.
    hook(BaseClient, "_make_api_call", _make_api_call, guard_of, _RELEASES)


def _make_api_call(
    unguarded: Method,
    client: Any,
    guard: Guard,
    /,
    operation_name: str,
    api_params: dict[str, Any],
) -> Any:
    send, url = partial(unguarded, operation_name, api_params), client.meta.endpoint_url
    # If the breaker depends on the path, leave the call to urllib3's hook, which sees the path.
    if guard is addresses and addresses.depends_on_path(url):
        return send()
    if (breaker := breaker_for(guard, url)) is None:
        return send()
    if not hooked_parts.get(client.meta.events):
        _hook_client_parts(client)
    model = api_params.get("modelId")  # Bedrock's model name may be the last part of an ARN.
    name = f"{operation_name} {str(model).rpartition('/')[2]}" if model else operation_name
    call = _Call(gate_of(breaker), name, partial(as_one_call, send))
    call.request = AWSRequest(url=url)
    call.prepare(client.meta.service_model.operation_model(operation_name), api_params)
    return call.call()


def _hook_found_manager(find: Method, _session: Any, _: bool, /, *args: Any, **kwargs: Any) -> Any:
    manager = find(*args, **kwargs)
    hook_part(manager, _RELEASES, connection_from_url=hook_found_pool)
    return manager


def _send_and_expect(
    original: Method, connection: Any, _: bool, /, *args: Any, **kwargs: Any
) -> Any:
    """Cut the socket at the deadline, as botocore's wait for "100 Continue" ignores timeouts."""
    if (left := shorten(None)) is None or not connection._expect_header_set:
        return original(*args, **kwargs)
    alarm = Alarm(left, lambda: shut_down(connection.sock))
    try:
        return original(*args, **kwargs)
    finally:
        alarm.cancel()


def _shorten_backoff(
    emit: Method, _emitter: Any, _: bool, /, event_name: str, **kwargs: Any
) -> Any:
    """The client's own retries are part of the call, and so are its sleeps between them."""
    answers = emit(event_name, **kwargs)
    if not event_name.startswith("needs-retry."):
        return answers
    return [
        (who, wait if wait is None or wait is False else shorten(wait)) for who, wait in answers
    ]


def _kwargs(error: Any) -> dict[str, Any]:
    """Return the `kwargs` that botocore's constructor would have set."""
    return {"endpoint_url": error.request and error.request.url}


class _Refusal(exceptions.EndpointConnectionError):  # type: ignore[misc]
    kwargs = property(_kwargs)


class _Timeout(exceptions.ReadTimeoutError):  # type: ignore[misc]
    kwargs = property(_kwargs)


class _Call(ClientCall):
    errors = Errors(
        refusal=_Refusal,
        timeout=_Timeout,
        faults=(
            exceptions.ClientError,
            exceptions.ConnectionError,
            exceptions.HTTPClientError,
            exceptions.IncompleteReadError,
            parsers.ResponseParserError,
            ParserError,
            HTTPError,
        ),
    )

    def prepare(self, model: Any, params: dict[str, Any]) -> None:
        name = model.name
        self.repeatable = model.http.get("method") in ("GET", "HEAD") or name.startswith(_READS)
        self.changes_things = not self.repeatable
        self.refusable = name not in _CLEAN_UPS
        if name in _LONG_POLLS:
            asked = params.get("WaitTimeSeconds")
            self.blocks_for = max(0, asked) if isinstance(asked, int) else _LONG_POLLS[name]

    def conclude(self, result: Any) -> Any:
        stream = next((part for part in result.values() if hasattr(part, "_raw_stream")), None)
        if stream is None:
            return super().conclude(result)
        self.judge_stream_start(result)
        if isinstance(stream, EventStream):
            self.begin_stream(stream._raw_stream)
        else:
            follow_body(stream._raw_stream, self, _as_botocore_raises)
        if isinstance(stream._raw_stream, HTTPResponse):
            _streams[stream._raw_stream] = self
        else:  # A stubbed stream will never report its end.
            self.finish()
        return result

    def discard(self, result: Any) -> None:
        for part in result.values():
            if hasattr(part, "_raw_stream"):
                part.close()


def _call_of(stream: Any) -> ClientCall | None:
    return _streams.get(getattr(stream, "_raw_stream", None))


def _close(original: Method, _stream: Any, call: ClientCall, /, *exception: object) -> Any:
    call.settle_closed()
    return original(*exception)


def _events(original: Method, stream: Any, call: ClientCall) -> Iterator[Any]:
    """Follow an event stream by its events and not its bytes, because an event may be an error."""
    try:
        yield from original()
    except GeneratorExit:
        call.finish()
        raise
    except exceptions.EventStreamError as error:
        call.settle_error(error)
        stream.close()
        raise
    except BaseException as error:
        call.settle_and_raise(error)
    call.finish()


def _as_botocore_raises(error: BaseException) -> BaseException:
    raised: BaseException = error
    if isinstance(error, ReadTimeoutError):
        raised = exceptions.ReadTimeoutError(endpoint_url=error.url, error=error)
    elif isinstance(error, ProtocolError):
        raised = exceptions.ResponseStreamingError(error=error)
    return raised
