"""Telling OpenTelemetry's current span why a call got no answer, if the app uses it."""

import sys

from .errors import BreakerError, CallTimeoutError


def annotate_span(error: BreakerError) -> None:
    """Add the error to the current span, leaving its status alone. Hold no lock when calling."""
    if (trace := sys.modules.get("opentelemetry.trace")) is None:
        return
    try:
        if (span := trace.get_current_span()).is_recording():
            outcome = "timeout" if isinstance(error, CallTimeoutError) else "rejected"
            attributes = {
                "recloser.breaker": error.name,
                "recloser.outcome": outcome,
                "recloser.reason": str(error),
            }
            span.set_attributes(attributes)
            span.add_event(f"recloser.{outcome}", attributes)
    except Exception:
        # Another thread may still be importing it, and a tracer's fault must not become the call's.
        pass
