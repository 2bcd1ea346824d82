"""An OpenAI or Anthropic client, blocking or async. The two SDKs have the same shape."""

import inspect
import ssl
from collections.abc import Mapping
from functools import cache, partial
from typing import Any

from .._core.breaker import CircuitBreaker, gate_of
from ._deadline import current, shorten
from ._errors import Errors
from ._http.event_stream import watch_for_errors
from ._http.httpcore import fit, keeps_time, time_pool_wait
from ._http.httpx_body import follow_body, httpx_of
from ._http.request import name_of
from ._intercept import Method, intercept, require
from ._operation import Operation

_RELEASES = "openai 1.55.3 to 3, and anthropic 0.45 to 2"


def adapt(client: Any, breaker: CircuitBreaker, sdk: Any) -> Any:
    # The SDKs retry and wrap what their HTTP client raises, so the guard has to be above it.
    require(client, "request _client _calculate_retry_timeout", _RELEASES)
    http, gate = client._client, gate_of(breaker)
    blocking = not inspect.iscoroutinefunction(client.close)

    def request(unguarded: Method, cast_to: Any, options: Any, **more: Any) -> Any:
        call = _Call(
            gate,
            _name_of(options, more.get("stream")),
            partial(unguarded, cast_to, options, **more),
        )
        call.prepare(sdk, client, options, blocking)
        return call.call() if blocking else call.call_async()

    def copy(unguarded: Method, *args: Any, **kwargs: Any) -> Any:
        made = unguarded(*args, **kwargs)
        made._recloser = breaker
        return adapt(made, breaker, sdk)

    if vars(http).get("_recloser_fitted") is None:  # copies share it
        fit(http, blocking)
        intercept(http, "build_request", partial(_build_request, http, blocking))
        vars(http)["_recloser_fitted"] = True
    intercept(client, "request", request)
    intercept(client, "copy", copy)
    intercept(client, "with_options", copy)
    if blocking:  # the client's own retries are part of the call, and so are its sleeps
        intercept(client, "_calculate_retry_timeout", _shorten_sleep)
        if hasattr(client, "_retry_plan"):  # which may go by the server's word alone
            intercept(client, "_retry_plan", _shorten_planned_sleep)
    return client


def _name_of(options: Any, is_streamed: object) -> str:
    """A stream is timed to its first answer, so it is another operation than a whole completion."""
    name, body = name_of(options.method, options.url), options.json_data
    if isinstance(body, Mapping) and isinstance(model := body.get("model"), str):
        name += f" {model}"
    return f"{name} streamed" if is_streamed else name


def _build_request(http: Any, blocking: bool, build: Method, *args: Any, **kwargs: Any) -> Any:
    request = build(*args, **kwargs)
    if (deadline := current.get()) is not None and deadline.seconds is not None:
        time_pool_wait(http, request, blocking)
    return request


def _shorten_sleep(calculate: Method, *args: Any, **kwargs: Any) -> float | None:
    return shorten(calculate(*args, **kwargs))


def _shorten_planned_sleep(plan: Method, **kwargs: Any) -> tuple[Any, ...]:
    seconds, *rest = plan(**kwargs)
    return shorten(seconds), *rest


@cache
def _errors(sdk: Any, httpx: Any) -> Errors:
    faults = (sdk.APIError, httpx.HTTPError, ssl.SSLError)
    return Errors(sdk.APIConnectionError, sdk.APITimeoutError, faults)


class _Call(Operation):
    def prepare(self, sdk: Any, client: Any, options: Any, blocking: bool) -> None:
        self.sdk, self.client, self.blocking = sdk, client, blocking
        self.errors = _errors(sdk, httpx := httpx_of(client._client))
        self.request = httpx.Request(options.method, client.base_url.join(options.url.lstrip("/")))
        self.repeatable = options.method.upper() == "GET"

    def run(self) -> Any:
        if self.deadline.seconds is None or keeps_time(self.client._client, self.client.base_url):
            return self.send()
        return self.deadline.on_helper(self.send, self.discard)

    def conclude(self, result: Any) -> Any:
        response = self._response_of(result)
        if response is None or response.is_closed:
            return super().conclude(result)
        self.judge_opening(result)
        watch_for_errors(response, self._stream_failed)
        follow_body(response, self, self.blocking)
        return result

    def _response_of(self, result: Any) -> Any:
        """The HTTP response behind a stream or a raw response, which may still be arriving."""
        if isinstance(result, self.sdk.Stream | self.sdk.AsyncStream):
            return result.response
        return getattr(result, "__dict__", {}).get("http_response")

    def _stream_failed(self, response: Any, body: dict[str, Any]) -> None:
        """Judge the error that the SDK makes of such an event, where it makes one."""
        message = str(body.get("message"))
        if self.sdk.__name__ == "anthropic":
            self.broke(self.sdk.APIStatusError(message, response=response, body={"error": body}))
        else:
            self.broke(self.sdk.APIError(message, response.request, body=body))

    def discard(self, result: Any) -> None:
        if (response := self._response_of(result)) is not None:
            response.close()

    async def discard_async(self, result: Any) -> None:
        if (response := self._response_of(result)) is not None:
            await response.aclose()
