"""One request, with its redirects, auth flow and retries: the same for every client."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from .._core.breaker import CircuitBreaker, gate_of
from .._core.calling.retry import repeat, repeat_async
from .._core.calling.timeouts import Deadline
from .._core.errors import REJECTIONS, BulkheadFullError, CallTimeoutError
from .._core.known_errors import NOT_ASKED, meaning_of
from .._core.outcomes import IGNORED, SUCCESS, Outcome, judge_error, judge_result, judge_status
from .._core.permit import Permit
from .._registry.family import LONGEST_KEY, Family
from ._deadline import RequestDeadline
from ._errors import blend

Breaker = CircuitBreaker | Family

IDEMPOTENT = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE"})
_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443}


@dataclass(frozen=True)
class Errors:
    """A client library's kinds of error.

    Attributes:
        refusal: What a rejection also is.
        timeout: What a `CallTimeoutError` also is.
        status: What `raise_for_status` raises.
        faults: Those that say something about the dependency.
    """

    refusal: type[Exception]
    timeout: type[Exception]
    status: type[Exception]
    faults: tuple[type[Exception], ...]


def origin(url: object) -> str:
    """A family's key for a URL. A bad URL gets one too, and its client then refuses it."""
    try:
        parts = urlsplit(str(url))
        host, port = parts.hostname or "", parts.port or _PORTS.get(parts.scheme)
    except ValueError:
        return "invalid"
    host = f"[{host}]" if ":" in host else host
    return f"{parts.scheme}://{host}{f':{port}' if port else ''}"[:LONGEST_KEY]


class GuardedRequest(ABC):
    """Sends a request through a breaker and judges how it ends. An adapter fills in its client.

    Attributes:
        permit: The permit of the latest attempt.
        deadline: That attempt's deadline.
        request: The client's own request, for our errors to carry as the client's do.
        replayable: Whether the body can be sent again.
    """

    errors: Errors
    permit: Permit
    deadline: RequestDeadline
    request: Any = None
    replayable: bool
    _response: Any = None  # of the latest attempt, until the caller has it

    def __init__(
        self, breaker: Breaker, method: str, url: object, send: Callable[..., Any]
    ) -> None:
        self.gate = gate_of(breaker[origin(url)] if isinstance(breaker, Family) else breaker)
        self.method, self.send = method.upper(), send

    # What an adapter says about its client

    @abstractmethod
    def follow(self, response: Any) -> Any:
        """Give the caller's response, and see that `finish` or `broke` hears how its body ends."""

    def status_of(self, response: Any) -> int:
        return int(response.status_code)

    def response_in(self, error: BaseException) -> Any:
        """The response, if a hook raised `error` because of its status."""
        if isinstance(error, self.errors.faults) and not isinstance(error, self.errors.status):
            return None
        response = getattr(error, "response", getattr(error.__cause__, "response", None))
        return response if hasattr(response, "status_code") else None

    def sockets_keep_time(self) -> bool:
        """Whether every wait of a blocking client is on a socket that obeys the deadline."""
        return False

    async def send_async(self) -> Any:
        return await self.send()

    async def discard_async(self, response: Any) -> None:
        response.close()

    # Judging

    def judge_response(self, response: Any) -> Outcome:
        if self.permit.settings.fail_if is not None:
            return judge_result(self.permit.settings, response)
        return judge_status(self.status_of(response))

    def judge_error(self, error: BaseException) -> Outcome:
        settings, errors = self.permit.settings, self.errors
        if meaning_of(error) is NOT_ASKED or (outcome := judge_error(settings, error)) is IGNORED:
            return IGNORED
        if (response := self.response_in(error)) is not None:
            return self.judge_response(response)
        # An error from the caller's own hook or body counts only if `fail_on` asks for it.
        is_fault = isinstance(error, (*errors.faults, ConnectionError, TimeoutError))
        return outcome if is_fault or "fail_on" in settings.given else IGNORED

    def broke(self, error: BaseException) -> None:
        if isinstance(error, GeneratorExit):
            self.finish()
        elif not self.permit.done:
            self.permit.settle(self.judge_error(error), error)

    def finish(self) -> None:
        """The body has ended, or the caller has had as much of it as it wants."""
        self.permit.settle(SUCCESS)

    def closed(self) -> None:
        """The caller has closed the response, perhaps because it was made to give up."""
        cause = sys.exception()
        cancelled = not isinstance(cause, Exception | GeneratorExit | None)
        self.permit.settle(IGNORED if cancelled or isinstance(cause, TimeoutError) else SUCCESS)

    def _answered(self) -> Any:
        response = self._response
        if (outcome := self.judge_response(response)) is not SUCCESS:
            self.permit.settle(outcome, response)
        elif self.status_of(response) == 101:  # what follows is another protocol, not a body
            self.finish()
        self._response = self.follow(response)
        return self._response

    # Calling

    def call(self) -> Any:
        with self._in_their_terms():
            permit = self.gate.admit()
        try:
            if self._is_repeatable(permit):
                return repeat(self.gate, permit, lambda permit, _: self._attempt(permit), None)
            return self._attempt(permit)
        except BaseException:
            permit.done = True
            if self._response is not None:
                self._take_response().close()
            raise
        finally:
            self._response = None

    async def call_async(self) -> Any:
        with self._in_their_terms():
            permit = await self.gate.admit_async()
        try:
            if self._is_repeatable(permit):
                return await repeat_async(
                    self.gate, permit, lambda each, _: self._attempt_async(each), None
                )
            return await self._attempt_async(permit)
        except BaseException:
            if self._response is not None:
                await self.discard_async(self._take_response())
            raise
        finally:
            self._response = None

    def _take_response(self) -> Any:
        response, self._response = self._response, None
        return response

    def _attempt(self, permit: Permit) -> Any:
        deadline = self._begin(permit)
        try:
            if self._response is not None:
                self._take_response().close()
            with deadline.in_force():
                if deadline.left() is None or self.sockets_keep_time():
                    self._response = self.send()
                else:
                    self._response = deadline.on_helper(self.send, lambda late: late.close())
            if deadline.left() == 0:
                raise permit.timed_out(deadline.error)
            return self._answered()
        except BaseException as error:
            if permit.done and isinstance(error, BulkheadFullError):  # out of helper threads
                raise blend(error, self.errors.refusal, self.request) from None
            told = permit.done and isinstance(error, CallTimeoutError)
            if deadline.left() == 0 and isinstance(error, Exception) and not told:
                raise permit.timed_out(deadline.error) from error
            self.broke(error)
            raise

    async def _attempt_async(self, permit: Permit) -> Any:
        deadline, seconds = self._begin(permit), permit.settings.call_timeout
        try:
            if self._response is not None:
                await self.discard_async(self._take_response())
            with Deadline(self.gate, permit, seconds, deadline.error), deadline.in_force():
                self._response = await self.send_async()
            return self._answered()
        except BaseException as error:
            self.broke(error)
            raise

    def _is_repeatable(self, permit: Permit) -> bool:
        return bool(permit.settings.retry) and self.method in IDEMPOTENT and self.replayable

    def _begin(self, permit: Permit) -> RequestDeadline:
        dress = partial(blend, theirs=self.errors.timeout, request=self.request)
        self.permit, self.deadline = permit, RequestDeadline(self.gate, permit, dress)
        return self.deadline

    @contextmanager
    def _in_their_terms(self) -> Iterator[None]:
        try:
            yield
        except REJECTIONS as error:
            raise blend(error, self.errors.refusal, self.request) from None
