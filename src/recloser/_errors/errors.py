"""The errors that a breaker raises in place of a result, and finding them inside other errors."""

from collections.abc import Iterator
from typing import Any

from .error_readers import cause_of
from .known_errors import is_response

Path = tuple[BaseException, ...]

LONGEST_CHAIN = 32


class BreakerError(Exception):
    """A breaker refused a call or gave up on it.

    Attributes:
        name: The name of the breaker, or of its family.
        key: The key within the family, if there is one. The message never holds it.
    """

    name: str
    key: str | None

    def __init__(self, name: str, *, key: str | None = None) -> None:
        self.name, self.key, self.args = name, key, (name,)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, self.__dict__

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


class CircuitOpenError(BreakerError):
    """The call was not attempted, because the circuit is open.

    Attributes:
        retry_after: Seconds until a call may be let through.
        cause: Why the circuit opened.
        last_error: The name of the class of the error that last opened it. Never its text.
    """

    retry_after: float
    cause: str | None = None
    last_error: str | None = None

    def __init__(self, name: str, retry_after: float = 0.0, *, key: str | None = None) -> None:
        self.name, self.key, self.retry_after = name, key, retry_after
        self.args = name, retry_after  # Celery's JSON serializer keeps only `args`.

    def __str__(self) -> str:
        why = f" ({with_error(self.cause, self.last_error)})" if self.cause else ""
        return f"circuit {self.name!r} is open{why}; try again in {self.retry_after:.1f} s"


def with_error(cause: str, error_class: str | None) -> str:
    return f"{cause}; last error {error_class}" if error_class else cause


class CallTimeoutError(BreakerError, TimeoutError):
    """The call did not end within `call_timeout`.

    Attributes:
        timeout: The limit, in seconds.
    """

    timeout: float | None

    def __init__(self, name: str, timeout: float | None = None, *, key: str | None = None) -> None:
        super().__init__(name, key=key)
        self.timeout = timeout
        self.args = name, timeout

    def __str__(self) -> str:
        limit = "" if self.timeout is None else f" after {self.timeout:g} s"
        return f"call through {self.name!r} timed out{limit}"


class AbandonedError(CallTimeoutError):
    """A client's call was not attempted, because the timed call that it is a part of has run out.

    Only that abandoned code gets it. It says nothing about the client's dependency.
    """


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


def causes(error: BaseException, outer: Path = ()) -> Iterator[BaseException]:
    """Yield an error and its causes, stopping at a cancellation or at an error already seen.

    Args:
        outer: The errors already seen on the way here. A leaf's cause can be its own group.
    """
    passed = set(map(id, outer))
    link: BaseException | None = error
    while link is not None and id(link) not in passed and len(passed) < LONGEST_CHAIN:
        yield link
        passed.add(id(link))
        link = cause if isinstance(cause := cause_of(link), Exception) else None


def breaker_error(
    error: BaseException | None, owner: tuple[str, str | None] | None = None, outer: Path = ()
) -> BreakerError | None:
    """The breaker's error that this one is, or was raised `from`. A group must hold nothing else.

    Args:
        owner: If given, only errors from the breaker with this name and key count.
    """
    # A cancellation must go on its way, whatever caused it.
    if not isinstance(error, Exception):
        return None
    for link in causes(error, outer):
        outer = (*outer, link)
        if isinstance(link, BreakerError):
            return link if owner in (None, (link.name, link.key)) else None
        if isinstance(link, BaseExceptionGroup):
            found = [breaker_error(leaf, owner, outer) for leaf in leaves(link)]
            return None if None in found else found[0]
        if is_response(link):
            break
    return None
