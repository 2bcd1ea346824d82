"""A circuit breaker for Python web apps."""

from ._core.breaker import CircuitBreaker
from ._core.errors import BreakerError, BulkheadFullError, CallTimeoutError, CircuitOpenError
from ._core.events import Event
from ._core.rules.circuit import State
from ._core.settings import Retry
from ._http.exception_handlers import refusal
from ._registry.family import Family
from ._registry.registry import Registry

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
]
