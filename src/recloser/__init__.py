"""A circuit breaker for Python web apps."""

from ._breaker.events import Event
from ._calling.circuit_breaker import CircuitBreaker
from ._calling.time_left import time_left
from ._errors.errors import BreakerError, BulkheadFullError, CallTimeoutError, CircuitOpenError
from ._http.exception_handlers import refusal
from ._registry.family import Family
from ._registry.registry import Registry
from ._rules.circuit import State
from ._settings.settings import Retry

__all__ = [
    "BreakerError",
    "BulkheadFullError",
    "CallTimeoutError",
    "CircuitBreaker",
    "CircuitOpenError",
    "Event",
    "Family",
    "Registry",
    "Retry",
    "State",
    "refusal",
    "time_left",
]
