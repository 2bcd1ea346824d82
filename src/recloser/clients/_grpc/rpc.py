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

# gRPC has its own clock. These extra seconds keep its deadline from passing before ours.
_MARGIN = 0.02
_SUBSCRIBES = re.compile(r"/\w*(Watch|Subscribe|Listen|Tail)(?![a-z])\w*$")


@dataclass(frozen=True)
class RpcMethod:
    """A method of a guarded channel.

    Attributes:
        shape: Which sides send a stream, in gRPC's words, such as `unary_stream`.
        original: gRPC's own callable for the method.
    """

    gate: Gate
    shape: str
    name: str
    original: Any


class Rpc(ClientCall):
    """One RPC. `send` takes the timeout to give to gRPC, which passes it on to the server.

    Attributes:
        streamed: Whether the server answers with a stream.
        own_timeout: The timeout that the caller gave, if any.
    """

    cancellable = False
    _answered = False
    _error: BaseException | None = None

    def __init__(self, method: RpcMethod, send: Callable[..., Any], timeout: float | None) -> None:
        super().__init__(method.gate, method.name, send)
        self.streamed = method.shape.endswith("stream")
        self.own_timeout = None if timeout == math.inf else timeout  # gRPC rejects infinity.
        self._settle_lock = threading.RLock()  # The reader and gRPC's thread may both settle it.
        self._watches = self.streamed and _SUBSCRIBES.search(method.name)
        subscribes = self._watches or (self.streamed and timeout is not None)
        # Where the caller sends a stream, the server's silence may be a wait for the caller.
        self.blocks_for = math.inf if subscribes or method.shape.startswith("stream") else 0.0

    def run(self) -> Any:
        left, asked = None if self.streamed else self.deadline.left(), self.own_timeout
        if left is None:
            return self.send(timeout=asked)
        return self.send(timeout=left + _MARGIN if asked is None else min(asked, left + _MARGIN))

    async def run_async(self) -> Any:
        return self.run()

    def note_message(self) -> None:
        """Record that a message of the stream has arrived."""
        if not self._answered:
            self._answered = True
            self.attempt.answered()

    def settle_response(self, response: object) -> None:
        with self._settle_lock:
            if not self.attempt.done:
                self.settle(judge_result(self.attempt.settings, response), response)

    def settle_end(self, error: BaseException | None) -> None:
        with self._settle_lock:
            code = error.code() if isinstance(error, grpc.RpcError) else None
            if self._watches and code is grpc.StatusCode.DEADLINE_EXCEEDED:
                # A watch normally ends at its caller's timeout, so this is not a failure.
                self.settle(SUCCESS if self._answered else IGNORED)
            self.finish() if error is None else self.settle_error(error)

    def settle_cancelled(self, cause: BaseException | None = None) -> None:
        """Settle an RPC that its caller cancelled. It is ignored if no message had arrived."""
        with self._settle_lock:
            self.settle_closed() if self._answered else self.settle(IGNORED, cause)

    def timed_out(self, late_by: float) -> BaseException:
        with self._settle_lock:
            return self.attempt.timed_out(self.deadline.error, late_by)

    def settle_and_map_error(self, error: BaseException) -> BaseException:
        """Count the error of a call with one response, and return the error for its caller."""
        with self._settle_lock:
            if self._error is None:  # A future may be asked again, long after its deadline.
                self._error = error
                if isinstance(error, grpc.RpcError) and self.deadline.left() == 0:
                    self._error = self.deadline.timed_out()
                    self._error.__cause__ = error
                self.settle_error(error)
            return self._error
