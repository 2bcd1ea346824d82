"""One request, with its redirects, auth flow and retries: the same for every client."""

import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from .._core.attempts import Attempts
from .._core.breaker import CircuitBreaker
from .._core.deadlines import Deadline
from .._core.errors import REJECTIONS, BulkheadFullError, CallTimeoutError
from .._core.permit import Permit
from .._core.verdicts import IGNORED, SUCCESS, Outcome, judge_error, judge_result, judge_status
from .._registry.family import LONGEST_KEY, Family
from ._errors import Ours, blend
from ._limit import Limit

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
        mistakes: Those among them that are the caller's doing after all.
    """

    refusal: type[Exception]
    timeout: type[Exception]
    status: type[Exception]
    faults: tuple[type[Exception], ...]
    mistakes: tuple[type[Exception], ...]


def origin(url: object) -> str:
    """A family's key for a URL. One with no host or port gets a key too: its client refuses it."""
    try:
        parts = urlsplit(str(url))
        host, port = parts.hostname or "", parts.port or _PORTS.get(parts.scheme)
    except ValueError:
        return "invalid"
    host = f"[{host}]" if ":" in host else host
    return f"{parts.scheme}://{host}{f':{port}' if port else ''}"[:LONGEST_KEY]


class Exchange(ABC):
    """Sends a request through a breaker and judges how it ends. An adapter fills in its client.

    Attributes:
        permit: The permit of the latest attempt.
        limit: That attempt's deadline.
        request: The client's own request, for our errors to carry as the client's do.
        replayable: Whether the body can be sent again.
    """

    errors: Errors
    permit: Permit
    limit: Limit
    request: Any = None
    replayable: bool

    def __init__(self, breaker: Breaker, method: str, url: object, send: Callable[[], Any]) -> None:
        self.gate = (breaker[origin(url)] if isinstance(breaker, Family) else breaker)._gate
        self.method, self.send = method.upper(), send

    # What an adapter says about its client

    @abstractmethod
    def follow(self, response: Any) -> Any:
        """Give the caller's response, and see that `finish` or `broke` hears how its body ends."""

    def status_of(self, response: Any) -> int:
        return int(response.status_code)

    def response_in(self, error: BaseException) -> Any:
        """The response, if a hook raised `error` because of its status."""
        return getattr(error, "response", None) if isinstance(error, self.errors.status) else None

    def sockets_keep_time(self) -> bool:
        """Whether every wait of a blocking client is on a socket that obeys the limit."""
        return False

    async def discard_async(self, response: Any) -> None:
        response.close()

    # Judging

    def judge_response(self, response: Any) -> Outcome:
        if self.permit.settings.fail_if is not None:
            return judge_result(self.permit.settings, response)
        return judge_status(self.status_of(response))

    def judge_error(self, error: BaseException) -> Outcome:
        settings, errors = self.permit.settings, self.errors
        # An error from the caller's own hook or body counts only if `fail_on` asks for it.
        counts = isinstance(error, (*errors.faults, ConnectionError, TimeoutError))
        if isinstance(error, errors.mistakes) or not (counts or "fail_on" in settings.given):
            return IGNORED
        outcome, response = judge_error(settings, error), self.response_in(error)
        return outcome if outcome is IGNORED or response is None else self.judge_response(response)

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
        content = isinstance(cause, Exception | GeneratorExit | None)
        self.permit.settle(SUCCESS if content and not isinstance(cause, TimeoutError) else IGNORED)

    def tie_to(self, body: object) -> None:
        """Give the permit back if the caller drops `body` without closing it."""
        weakref.finalize(body, self.permit.settle, IGNORED).atexit = False

    def _answered(self, response: Any) -> Any:
        if (outcome := self.judge_response(response)) is not SUCCESS:
            self.permit.settle(outcome, response)
        elif self.status_of(response) == 101:  # what follows is another protocol, not a body
            self.finish()
        return self.follow(response)

    # Calling

    def call(self) -> Any:
        try:
            attempts = Attempts(self.gate.admit())
        except REJECTIONS as error:
            raise self._dress(error) from None
        stale = None
        while True:
            try:
                response = self._attempt(attempts.permit, stale)
            except Exception:
                if not (self._repeatable and attempts.again()):
                    raise
                stale = None
                continue
            try:
                if not (self._repeatable and attempts.again()):
                    return response
            except BaseException:
                response.close()
                raise
            stale = response

    async def call_async(self) -> Any:
        try:
            attempts = Attempts(await self.gate.admit_async())
        except REJECTIONS as error:
            raise self._dress(error) from None
        stale = None
        while True:
            try:
                response = await self._attempt_async(attempts.permit, stale)
            except Exception:
                if not (self._repeatable and await attempts.again_async()):
                    raise
                stale = None
                continue
            try:
                if not (self._repeatable and await attempts.again_async()):
                    return response
            except BaseException:
                await self.discard_async(response)
                raise
            stale = response

    def _attempt(self, permit: Permit, stale: Any) -> Any:
        self.permit, self.limit = permit, (limit := Limit(permit, self._dress))
        try:
            if stale is not None:
                stale.close()
            with limit.in_force():
                if limit.left() is None or self.sockets_keep_time():
                    response = self.send()
                else:
                    response = limit.on_helper(self.send, lambda late: late.close())
            if limit.left() == 0:
                response.close()
                raise permit.timed_out(limit.error)
            return self._answered(response)
        except BaseException as error:
            if permit.done and isinstance(error, BulkheadFullError):  # out of helper threads
                raise self._dress(error) from None
            told = permit.done and isinstance(error, CallTimeoutError)
            if limit.left() == 0 and isinstance(error, Exception) and not told:
                raise permit.timed_out(limit.error) from error
            self.broke(error)
            raise

    async def _attempt_async(self, permit: Permit, stale: Any) -> Any:
        self.permit, self.limit = permit, (limit := Limit(permit, self._dress))
        response = None
        try:
            if stale is not None:
                await self.discard_async(stale)
            with Deadline(permit, limit.left(), error=limit.error), limit.in_force():
                response = await self.send()
            return self._answered(response)
        except BaseException as error:
            self.broke(error)
            if response is not None:
                await self.discard_async(response)
            raise

    @property
    def _repeatable(self) -> bool:
        return self.method in IDEMPOTENT and self.replayable

    def _dress(self, error: Ours) -> Ours:
        theirs = self.errors.refusal if isinstance(error, REJECTIONS) else self.errors.timeout
        return blend(error, theirs, self.request)
