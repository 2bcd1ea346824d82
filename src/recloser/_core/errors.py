"""The errors that a breaker raises in place of a result."""

from typing import Any


class BreakerError(Exception):
    """A breaker refused a call or gave up on it.

    Attributes:
        name: The name of the breaker, or of its family.
        key: The key within the family, if there is one. The message never holds it.
    """

    name: str
    key: str | None

    def __init__(self, name: str, *, key: str | None = None) -> None:
        self.name = name
        self.key = key

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name,), self.__dict__

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


class CircuitOpenError(BreakerError):
    """The call was not attempted, because the circuit is open.

    Attributes:
        retry_after: Seconds until a call may be let through.
    """

    retry_after: float

    def __init__(self, name: str, retry_after: float = 0.0, *, key: str | None = None) -> None:
        self.name = name
        self.key = key
        self.retry_after = retry_after

    def __str__(self) -> str:
        return f"circuit {self.name!r} is open; try again in {self.retry_after:.1f} s"


class CallTimeoutError(BreakerError, TimeoutError):
    """The call did not end within `call_timeout`.

    Attributes:
        timeout: The limit, in seconds.
    """

    timeout: float | None

    def __init__(self, name: str, timeout: float | None = None, *, key: str | None = None) -> None:
        super().__init__(name, key=key)
        self.timeout = timeout

    def __str__(self) -> str:
        limit = "" if self.timeout is None else f" after {self.timeout:g} s"
        return f"call through {self.name!r} timed out{limit}"


class BulkheadFullError(BreakerError):
    """The call was not attempted, because too many others are still running."""

    def __str__(self) -> str:
        return f"too many calls through {self.name!r} are still running"


REJECTIONS = (CircuitOpenError, BulkheadFullError)


def leaves(error: BaseException) -> list[BaseException]:
    """The errors inside an exception group at any depth, or the error itself."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in leaves(inner)]
    return [error]
