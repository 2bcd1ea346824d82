"""Telling OpenTelemetry's current span why a call got no answer, if the app uses it."""

import sys
from contextlib import suppress

from .errors import BreakerError, CallTimeoutError

_TRACE = "opentelemetry.trace"


def is_tracing() -> bool:
    return _TRACE in sys.modules


def annotate_span(error: BreakerError) -> None:
    """No lock of ours may be held. The span's status is left to whoever made the span."""
    if (trace := sys.modules.get(_TRACE)) is None:
        return
    # Another thread may still be importing it, and a tracer's fault must not become the call's.
    with suppress(Exception):
        if (span := trace.get_current_span()).is_recording():
            outcome = "timeout" if isinstance(error, CallTimeoutError) else "rejected"
            attributes = {
                "recloser.breaker": error.name,
                "recloser.outcome": outcome,
                "recloser.reason": str(error),
            }
            span.set_attributes(attributes)
            span.add_event(f"recloser.{outcome}", attributes)
