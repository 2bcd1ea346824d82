"""A boto3 or botocore client."""

import inspect
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from botocore import exceptions, parsers  # type: ignore[import-untyped]
from botocore.awsrequest import AWSRequest  # type: ignore[import-untyped]
from botocore.eventstream import EventStream, ParserError  # type: ignore[import-untyped]
from urllib3.exceptions import HTTPError, ProtocolError, ReadTimeoutError

from .._core.breaker import CircuitBreaker, gate_of
from ._deadline import shorten
from ._errors import Errors
from ._http.urllib3 import fit_found_pool
from ._http.urllib3_body import follow_body
from ._intercept import Method, Mixin, intercept, mix_in, require
from ._operation import Operation

_RELEASES = "botocore 1.29 and later"

# The seconds for which a service may hold an operation on purpose, or keep its stream silent.
_LONG_POLLS = {
    "ReceiveMessage": 20.0,  # the most that a queue's own setting can be
    **dict.fromkeys(("GetActivityTask", "PollForActivityTask", "PollForDecisionTask"), 70.0),
    **dict.fromkeys(("StartLiveTail", "SubscribeToShard"), math.inf),
}
_READS = ("Describe", "List", "GetItem", "BatchGetItem", "Query", "Scan")
_CLEAN_UPS = ("AbortMultipartUpload",)


def adapt(client: Any, breaker: CircuitBreaker, _library: object) -> Any:
    # botocore's events do not surround a call: they miss an interruption, and cannot repeat it.
    require(client, "_make_api_call _endpoint.http_session._get_connection_manager", _RELEASES)
    if inspect.iscoroutinefunction(client._make_api_call):
        raise TypeError(
            "guard takes boto3's clients, not aiobotocore's; use the breaker around them"
        )
    gate, request = gate_of(breaker), AWSRequest(url=client.meta.endpoint_url)

    def call(unguarded: Method, operation_name: str, api_params: dict[str, Any]) -> Any:
        model = api_params.get("modelId")  # Bedrock's, which may be the end of an ARN
        name = f"{operation_name} {str(model).rpartition('/')[2]}" if model else operation_name
        operation = _Call(gate, name, partial(unguarded, operation_name, api_params))
        operation.request = request
        operation.prepare(client.meta.service_model.operation_model(operation_name), api_params)
        return operation.call()

    intercept(client, "_make_api_call", call)
    intercept(client._endpoint.http_session, "_get_connection_manager", _fit_manager)
    intercept(client.meta.events, "emit", _shorten_backoff)
    return client


def _fit_manager(find: Method, *args: Any, **kwargs: Any) -> Any:
    intercept(manager := find(*args, **kwargs), "connection_from_url", fit_found_pool)
    return manager


def _shorten_backoff(emit: Method, event_name: str, **kwargs: Any) -> Any:
    """The client's own retries are part of the call, and so are its sleeps between them."""
    answers = emit(event_name, **kwargs)
    if not event_name.startswith("needs-retry."):
        return answers
    return [
        (who, wait if wait is None or wait is False else shorten(wait)) for who, wait in answers
    ]


def _kwargs(error: Any) -> dict[str, Any]:
    """What botocore's constructor would have set."""
    return {"endpoint_url": error.request and error.request.url}


class _Refusal(exceptions.EndpointConnectionError):  # type: ignore[misc]
    kwargs = property(_kwargs)


class _Timeout(exceptions.ReadTimeoutError):  # type: ignore[misc]
    kwargs = property(_kwargs)


class _Call(Operation):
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
        self.refusable = name not in _CLEAN_UPS
        if name in _LONG_POLLS:
            asked = params.get("WaitTimeSeconds")
            self.patience = max(0, asked) if isinstance(asked, int) else _LONG_POLLS[name]

    def conclude(self, result: Any) -> Any:
        stream = next((part for part in result.values() if hasattr(part, "_raw_stream")), None)
        if stream is None:
            return super().conclude(result)
        self.judge_opening(result)
        if isinstance(stream, EventStream):
            self.streams(mix_in(_Events, stream, _operation=self))
        else:
            mix_in(_Body, stream, _operation=self)
            follow_body(stream._raw_stream, self, _as_botocore_raises)
        return result

    def discard(self, result: Any) -> None:
        for part in result.values():
            if hasattr(part, "_raw_stream"):
                part.close()


class _Stream(Mixin):
    _operation: Operation

    def close(self) -> None:
        self._operation.closed()
        self._unguarded("close")()


class _Body(_Stream):
    def __exit__(self, *exception: object) -> None:
        self._operation.closed()
        self._unguarded("__exit__", *exception)()


class _Events(_Stream):
    """It is followed by its events and not its bytes, because one of them may be an error."""

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from self._unguarded("__iter__")()
        except GeneratorExit:
            self._operation.finish()
            raise
        except exceptions.EventStreamError as error:
            self._operation.broke(error)
            self.close()
            raise
        except BaseException as error:
            self._operation.fail(error)
        self._operation.finish()


def _as_botocore_raises(error: BaseException) -> BaseException:
    raised: BaseException = error
    if isinstance(error, ReadTimeoutError):
        raised = exceptions.ReadTimeoutError(endpoint_url=error.url, error=error)
    elif isinstance(error, ProtocolError):
        raised = exceptions.ResponseStreamingError(error=error)
    return raised
