"""Guards an OpenAI or Anthropic client, blocking or async. The two SDKs have the same shape."""

import ssl
from collections.abc import Mapping
from functools import cache, partial
from typing import Any

from .._breaker import gate_of
from .._calling.circuit_breaker import CircuitBreaker
from .._runtime import names
from .._runtime.context_variables import SetWithin
from .._runtime.hooks import Method, hook, require
from ._call import ClientCall
from ._deadline import current, shorten, shorten_sleep
from ._errors import Errors
from ._guarded import guard_copies, guard_result, guarded, hook_client
from ._http.event_stream import watch_for_errors
from ._http.httpcore import hook_pools, obeys_deadline, time_pool_wait
from ._http.httpx import used_by_sdk
from ._http.httpx_body import follow_body, httpx_of
from ._http.request import path_of
from ._libraries import library_of
from ._parts import hook_part, hooked_parts

_RELEASES = "openai 1.55.3 to 3, and anthropic 0.45 to 2"


def adapt(client: Any, _breaker: CircuitBreaker, _sdk: object) -> Any:
    # The SDKs retry and wrap what their HTTP client raises, so the guard has to be above it.
    require(client, "_client", _RELEASES)
    kind, blocking = client.__class__, _is_blocking(client)
    _hook_http_client(client._client, blocking)
    hook_client(client, "request", _request, _RELEASES)
    hook_client(client, "copy", guard_result, _RELEASES)
    hook_client(client, "with_options", guard_result, _RELEASES)
    guard_copies(kind)
    if blocking:  # The client's own retries are part of the call, and so are its sleeps.
        hook(kind, "_calculate_retry_timeout", shorten_sleep, guarded.get, _RELEASES)
        if hasattr(kind, "_retry_plan"):  # It may take its delay straight from the server.
            hook(kind, "_retry_plan", _shorten_planned_sleep, guarded.get, _RELEASES)
    return client


def _is_blocking(client: Any) -> bool:
    return isinstance(client._client, httpx_of(client._client).Client)


def _hook_http_client(http: Any, blocking: bool) -> None:
    hook_pools(http, blocking)
    hook_part(http, _RELEASES, build_request=_build_request)


def _request(
    unguarded: Method,
    client: Any,
    breaker: CircuitBreaker,
    /,
    cast_to: Any,
    options: Any,
    **more: Any,
) -> Any:
    blocking = _is_blocking(client)
    if not hooked_parts.get(client._client):  # A copy may have another HTTP client.
        _hook_http_client(client._client, blocking)
    name = _name_of(options, more.get("stream"))
    call = _Call(gate_of(breaker), name, partial(unguarded, cast_to, options, **more))
    call.prepare(library_of(client, "openai", "anthropic"), client, options, blocking)
    return call.call() if blocking else call.call_async()


def _name_of(options: Any, is_streamed: object) -> str:
    """Name the operation. A stream gets its own name, as it is timed only to its first answer."""
    name, body = names.of_request(options.method.upper(), path_of(options.url)), options.json_data
    if isinstance(body, Mapping) and isinstance(model := body.get("model"), str):
        # Keep only the end of a Bedrock ARN, because the start has the account number.
        name += f" {model.rpartition('/')[2] if model.startswith('arn:') else model}"
    return f"{name} streamed" if is_streamed else name


def _build_request(build: Method, http: Any, _: bool, /, *args: Any, **kwargs: Any) -> Any:
    request = build(*args, **kwargs)
    if (deadline := current.get()) is not None and deadline.seconds is not None:
        time_pool_wait(http, request, isinstance(http, httpx_of(http).Client))
    return request


def _shorten_planned_sleep(
    plan: Method, _client: Any, _: object, /, **kwargs: Any
) -> tuple[Any, ...]:
    seconds, *rest = plan(**kwargs)
    return shorten(seconds), *rest


@cache
def _errors(sdk: Any, httpx: Any) -> Errors:
    faults = (sdk.APIError, httpx.HTTPError, ssl.SSLError)
    return Errors(sdk.APIConnectionError, sdk.APITimeoutError, faults)


class _Call(ClientCall):
    def prepare(self, sdk: Any, client: Any, options: Any, blocking: bool) -> None:
        self.sdk, self.client, self.blocking = sdk, client, blocking
        self.errors = _errors(sdk, httpx := httpx_of(client._client))
        self.request = httpx.Request(options.method, client.base_url.join(options.url.lstrip("/")))
        self.repeatable = options.method.upper() == "GET"
        self.changes_things = not self.repeatable

    def run(self) -> Any:
        http = self.client._client
        with SetWithin(used_by_sdk, http):
            if self.deadline.seconds is None or obeys_deadline(http, self.client.base_url):
                return self.send()
            return self.deadline.run_on_helper(self.send, self.discard)

    async def run_async(self) -> Any:
        with SetWithin(used_by_sdk, self.client._client):
            return await self.send()

    def conclude(self, result: Any) -> Any:
        response = self._response_of(result)
        if response is None or response.is_closed:
            return super().conclude(result)
        self.judge_stream_start(result)
        watch_for_errors(response, self._stream_failed)
        follow_body(response, self, self.blocking)
        return result

    def _response_of(self, result: Any) -> Any:
        """Return the HTTP response behind a stream or a raw response. It may still be arriving."""
        if isinstance(result, self.sdk.Stream | self.sdk.AsyncStream):
            return result.response
        return getattr(result, "__dict__", {}).get("http_response")

    def _stream_failed(self, response: Any, body: dict[str, Any]) -> None:
        """Settle the call with the exception that the SDK would raise for this error event."""
        message = str(body.get("message"))
        if self.sdk.__name__ == "anthropic":
            self.settle_error(
                self.sdk.APIStatusError(message, response=response, body={"error": body})
            )
        else:
            self.settle_error(self.sdk.APIError(message, response.request, body=body))

    def discard(self, result: Any) -> None:
        if (response := self._response_of(result)) is not None:
            response.close()

    async def discard_async(self, result: Any) -> None:
        if (response := self._response_of(result)) is not None:
            await response.aclose()
