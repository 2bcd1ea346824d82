"""Handles a stream that an interceptor, such as OpenTelemetry's, has turned into a generator."""

from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import grpc  # type: ignore[import-untyped]
import grpc._channel  # type: ignore[import-untyped]

from ..._runtime.context_variables import SetWithin
from ..._runtime.hooks import Method, hook, require

_RELEASES = "grpcio 1.53 and later"

_being_read: ContextVar["GeneratedCall | None"] = ContextVar("recloser_being_read", default=None)


def hook_calls() -> None:
    require(grpc._channel, "_Rendezvous", _RELEASES)
    hook(grpc._channel._Rendezvous, "__next__", _note_call, lambda _: _being_read.get(), _RELEASES)


def _note_call(next_message: Method, call: Any, generated: "GeneratedCall") -> Any:
    generated.reads_from(call)
    return next_message()


class GeneratedCall:
    """Gives such a generator a way to be cancelled, which is how a deadline ends a wait on it.

    gRPC's own call is hidden inside the generator, and is found when the generator reads from it.
    """

    _call: Any = None
    _is_cancelled = False

    def __init__(self, messages: Iterator[Any]) -> None:
        self._messages = iter(messages)

    def __next__(self) -> Any:
        with SetWithin(_being_read, self):
            return next(self._messages)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._messages, name)

    def reads_from(self, call: Any) -> None:
        self._call = call
        if self._is_cancelled:
            call.cancel()

    def cancel(self) -> bool:
        self._is_cancelled = True
        return self._call is None or bool(self._call.cancel())

    def done(self) -> bool:
        """Only the reader sees a generator end, so it counts as running until it is cancelled."""
        return self._is_cancelled
