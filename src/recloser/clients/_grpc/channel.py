"""What the blocking channel and the async one have in common."""

from typing import Any

import grpc  # type: ignore[import-untyped]

from ..._breaker import Gate
from ..._errors.errors import CallTimeoutError
from .rpc import RpcMethod


class Status:
    """What a handler of `RpcError` reads from one of our errors."""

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
    """Gives stubs guarded methods.

    Attributes:
        kinds: The class of such a method, for each shape of RPC.
    """

    kinds: dict[str, type]

    def __init__(self, gate: Gate, own: Any) -> None:
        self._guarding, self._own = gate, own

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def _method(self, shape: str, method: str | bytes, *args: Any, **kwargs: Any) -> Any:
        name = method.decode(errors="replace") if isinstance(method, bytes) else method
        own = getattr(self._own, shape)(method, *args, **kwargs)
        return self.kinds[shape](RpcMethod(self._guarding, shape, name, own))

    def unary_unary(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return self._method("unary_unary", method, *args, **kwargs)

    def unary_stream(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return self._method("unary_stream", method, *args, **kwargs)

    def stream_unary(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return self._method("stream_unary", method, *args, **kwargs)

    def stream_stream(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return self._method("stream_stream", method, *args, **kwargs)
