"""The call that every HTTP client makes: one request, with its redirects and authentication."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from ..._breaker import gate_of
from ..._calling.circuit_breaker import CircuitBreaker
from ..._errors.outcomes import IGNORED, SUCCESS, Outcome, judge_result, judge_status
from ..._runtime import names
from .._call import ClientCall

IDEMPOTENT = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE"})


def path_of(url: object) -> str:
    try:
        return urlsplit(str(url)).path
    except ValueError:
        return ""


class GuardedRequest(ClientCall, ABC):
    """A call that is judged by its response's status, and then by how its body ends.

    Attributes:
        status_error: The exception class that the client's `raise_for_status` raises.
    """

    status_error: type[Exception]

    def __init__(
        self, breaker: CircuitBreaker, method: str | bytes, path: str, send: Callable[..., Any]
    ) -> None:
        method = (method.decode() if isinstance(method, bytes) else method).upper()
        super().__init__(gate_of(breaker), names.of_request(method, path), send)
        self.repeatable = method in IDEMPOTENT
        self.changes_things = not self.repeatable

    # Methods that an adapter supplies for its client

    @abstractmethod
    def follow(self, response: Any) -> Any:
        """Return the caller's response, and arrange to settle the call when its body ends."""

    def status_of(self, response: Any) -> int:
        return int(response.status_code)

    def response_in(self, error: BaseException) -> Any:
        """Return the response, if a hook raised `error` because of its status."""
        if isinstance(error, self.errors.faults) and not isinstance(error, self.status_error):
            return None
        response = getattr(error, "response", getattr(error.__cause__, "response", None))
        return response if hasattr(response, "status_code") else None

    def sockets_obey_deadline(self) -> bool:
        """Whether every wait of a blocking client is on a socket that obeys the deadline."""
        return False

    # Running and judging the request

    def run(self) -> Any:
        if self.deadline.seconds is None:
            return self.send()
        if self.sockets_obey_deadline():
            response = self.send()
        else:
            response = self.deadline.run_on_helper(self.send, self.discard)
        if self.deadline.left() == 0:
            self.discard(response)
            raise TimeoutError("call_timeout has run out")
        return response

    def discard(self, result: Any) -> None:
        result.close()

    def conclude(self, result: Any) -> Any:
        try:
            status = self.status_of(result)
        except (AttributeError, TypeError):  # It is a test's stand-in for a response.
            self.settle(IGNORED)
            return result
        if (outcome := self.judge_response(result, status)) is not SUCCESS:
            self.settle(outcome, result)
        elif status == 101:  # What follows is another protocol, and not a body.
            self.finish()
        response = self.follow(result)
        self.deadline.seconds = None  # Any body may be a subscription, with long silences.
        return response

    def judge_response(self, response: Any, status: int) -> Outcome:
        if self.attempt.settings.fail_if is not None:
            return judge_result(self.attempt.settings, response)
        return judge_status(status, response)

    def judge_error(self, error: BaseException) -> Outcome:
        if (response := self.response_in(error)) is None:
            return super().judge_error(error)
        if self._outcome_if_asked(error) is IGNORED:
            return IGNORED
        return self.judge_response(response, self.status_of(response))
