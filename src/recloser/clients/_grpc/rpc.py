"""One RPC, on a blocking channel or an async one."""

import math
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import grpc  # type: ignore[import-untyped]

from ..._breaker import Gate
from ..._errors.outcomes import IGNORED, SUCCESS, judge_result
from .._call import ClientCall

# gRPC's clock is not ours, and its deadline must not pass first.
_MARGIN = 0.02
_SUBSCRIBES = re.compile(r"/\w*(Watch|Subscribe|Listen|Tail)(?![a-z])\w*$")


@dataclass(frozen=True)
class RpcMethod:
    """A method of a guarded channel.

    Attributes:
        shape: Such as `unary_stream`.
        own: gRPC's callable for it.
    """

    gate: Gate
    shape: str
    name: str
    own: Any


class Rpc(ClientCall):
    """`send` takes the timeout to give to gRPC, which tells the server too.

    Attributes:
        streamed: Whether the server answers with a stream.
        own_timeout: The one that the caller gave.
    """

    cancellable = False
    _answered = False
    _error: BaseException | None = None

    def __init__(self, method: RpcMethod, send: Callable[..., Any], timeout: float | None) -> None:
        super().__init__(method.gate, method.name, send)
        self.streamed = method.shape.endswith("stream")
        self.own_timeout = None if timeout == math.inf else timeout  # which gRPC cannot take
        self._ending = threading.RLock()  # a call's reader and gRPC's own thread both see it end
        self._watches = self.streamed and _SUBSCRIBES.search(method.name)
        subscribes = self._watches or (self.streamed and timeout is not None)
        # Where the caller sends a stream, the server's silence may be a wait for the caller.
        self.blocks_for = math.inf if subscribes or method.shape.startswith("stream") else 0.0

    def run(self) -> Any:
        left, own = None if self.streamed else self.deadline.left(), self.own_timeout
        if left is None:
            return self.send(timeout=own)
        return self.send(timeout=left + _MARGIN if own is None else min(own, left + _MARGIN))

    async def run_async(self) -> Any:
        return self.run()

    def heard(self) -> None:
        """A message of the stream has come."""
        if not self._answered:
            self._answered = True
            self.attempt.answered()

    def returned(self, response: object) -> None:
        with self._ending:
            if not self.attempt.done:
                self.settle(judge_result(self.attempt.settings, response), response)

    def ended(self, error: BaseException | None) -> None:
        with self._ending:
            code = error.code() if isinstance(error, grpc.RpcError) else None
            if self._watches and code is grpc.StatusCode.DEADLINE_EXCEEDED:
                self.settle(SUCCESS if self._answered else IGNORED)  # a long poll has had its time
            self.finish() if error is None else self.broke(error)

    def cancelled(self, cause: BaseException | None = None) -> None:
        """By its caller, who if it has had some of a stream, has had as much as it wants."""
        with self._ending:
            self.closed() if self._answered else self.settle(IGNORED, cause)

    def timed_out(self, late_by: float) -> BaseException:
        with self._ending:
            return self.attempt.timed_out(self.deadline.error, late_by)

    def error_for(self, error: BaseException) -> BaseException:
        """Count the error of a call with one response, and give the one for its caller."""
        with self._ending:
            if self._error is None:  # a future may be asked again, long after its deadline
                self._error = error
                if isinstance(error, grpc.RpcError) and self.deadline.left() == 0:
                    self._error = self.deadline.timed_out()
                    self._error.__cause__ = error
                self.broke(error)
            return self._error
