"""Makes our errors subclasses of a client's own errors, so that existing handlers catch them."""

from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from .._errors.errors import BreakerError

Ours = TypeVar("Ours", bound=BreakerError)

# The clients' constructors set these fields. None is pickled, since a request may hold anything.
_THEIR_FIELDS = ("request", "_request", "response", "body", "type")


@dataclass(frozen=True)
class Errors:
    """The exception classes of one client library.

    Attributes:
        refusal: The class that our rejections also inherit from. Its constructor is not run.
        timeout: The class that our `CallTimeoutError` also inherits from.
        faults: The errors that say something about the dependency's health.
    """

    refusal: type[Exception]
    timeout: type[Exception]
    faults: tuple[type[Exception], ...]


def blend(error: Ours, theirs: type[Exception], request: object = None) -> Ours:
    """Return a copy of `error` that `except theirs` catches as well."""
    blended: Ours = _revive(type(error), theirs, vars(error))
    blended.args = error.args
    blended.request = request  # type: ignore[attr-defined]
    return blended


def _revive(ours: type, theirs: type, fields: dict[str, Any]) -> Any:
    error = _blended_class(ours, theirs)(fields["name"])
    vars(error).update(fields)
    return error


@cache
def _blended_class(ours: type, theirs: type) -> type:
    def reduce(error: BreakerError) -> tuple[Any, ...]:
        fields = {name: value for name, value in vars(error).items() if name not in _THEIR_FIELDS}
        return _revive, (ours, theirs, fields)

    blanks = {name: None for name in _THEIR_FIELDS if not hasattr(theirs, name)}
    members = {**blanks, "__reduce__": reduce, "__module__": __package__, "message": property(str)}
    return type(ours.__name__, (ours, theirs), members)
