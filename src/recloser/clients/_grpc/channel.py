"""The code that the blocking channel and the async channel share."""

from typing import Any

import grpc  # type: ignore[import-untyped]

from ..._breaker import Gate
from ..._errors.errors import CallTimeoutError
from .rpc import RpcMethod


class Status:
    """Gives our errors the methods that a handler of `RpcError` expects."""

    def code(self) -> Any:
        timed_out = isinstance(self, CallTimeoutError)
        return grpc.StatusCode.DEADLINE_EXCEEDED if timed_out else grpc.StatusCode.UNAVAILABLE

    def details(self) -> str:
        return str(self)

    debug_error_string = details

    def initial_metadata(self) -> Any:
        return ()

    trailing_metadata = initial_metadata


class GuardedChannel:
    """Wraps a channel, so that the stubs that are built on it get guarded methods.

    Attributes:
        method_classes: The class of a guarded method for each shape of RPC.
    """

    method_classes: dict[str, type]

    def __init__(self, gate: Gate, original: Any) -> None:
        self._guarding, self._original = gate, original

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def _method(self, shape: str, method: str | bytes, *args: Any, **kwargs: Any) -> Any:
        name = method.decode(errors="replace") if isinstance(method, bytes) else method
        original = getattr(self._original, shape)(method, *args, **kwargs)
        return self.method_classes[shape](RpcMethod(self._guarding, shape, name, original))

    def unary_unary(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return self._method("unary_unary", method, *args, **kwargs)

    def unary_stream(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return self._method("unary_stream", method, *args, **kwargs)

    def stream_unary(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return self._method("stream_unary", method, *args, **kwargs)

    def stream_stream(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return self._method("stream_stream", method, *args, **kwargs)
