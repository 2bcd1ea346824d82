"""A breaker's settings, checked when they are given."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from types import UnionType
from typing import TYPE_CHECKING, Annotated, Any, Self, TypedDict

from . import checks
from .checks import Check, Duration

Predicate = Callable[[Any], object]
ErrorFilter = tuple[type[BaseException], ...] | Predicate
Errors = type[BaseException] | Collection[type[BaseException]] | UnionType | Predicate


@dataclass(frozen=True, slots=True, init=False)
class Retry:
    """Repeat a failed call, with exponential backoff and jitter.

    Args:
        attempts: The most attempts in all, the first included.
        backoff: The first wait, in seconds. It doubles each time, and jitter takes up to half off.
        max_wait: The longest wait, in seconds. A longer `Retry-After` ends the attempts.
    """

    attempts: int
    backoff: float
    max_wait: float

    def __init__(
        self, attempts: int = 3, *, backoff: Duration = 0.1, max_wait: Duration = 5.0
    ) -> None:
        object.__setattr__(self, "attempts", checks.count("attempts", attempts))
        object.__setattr__(self, "backoff", checks.duration("backoff", backoff))
        object.__setattr__(self, "max_wait", checks.duration("max_wait", max_wait))
        if self.backoff > self.max_wait:
            raise ValueError(f"backoff ({backoff}) must not be longer than max_wait ({max_wait})")


def check_retry(setting: str, value: object) -> Retry:
    if not isinstance(value, Retry):
        raise TypeError(f"{setting} takes a Retry, such as Retry(attempts=3), not {value!r}")
    return value


class Options(TypedDict, total=False):
    """The settings as users write them, each with its check and any default.

    None is the same as leaving one out. One with no default is then self-tuned, or off.
    """

    failure_threshold: Annotated[int | None, checks.count]
    failure_rate: Annotated[float | None, checks.share]
    window: Annotated[Duration | None, checks.duration, 30.0]
    minimum_calls: Annotated[int | None, checks.count, 20]
    open_timeout: Annotated[Duration | None, checks.duration]
    success_threshold: Annotated[int | None, checks.count, 2]
    half_open_calls: Annotated[int | None, checks.count, 1]
    call_timeout: Annotated[Duration | None, checks.duration]
    slow_call: Annotated[Duration | None, checks.duration]
    max_concurrency: Annotated[int | float | None, checks.count_or_infinity]
    fail_on: Annotated[Errors | None, checks.errors, (Exception,)]
    ignore: Annotated[Errors | None, checks.errors, ()]
    fail_if: Annotated[Predicate | None, checks.predicate]
    retry: Annotated[Retry | None, check_retry]
    shadow: Annotated[bool | None, checks.flag, False]
    critical: Annotated[bool | None, checks.flag, False]


_METADATA: dict[str, Any] = {
    name: (*kind.__metadata__, None) for name, kind in Options.__annotations__.items()
}
CHECKS: dict[str, Check] = {name: metadata[0] for name, metadata in _METADATA.items()}
RATE_DETAILS = ("window", "minimum_calls")
_CIRCUIT_SETTINGS = ("failure_threshold", "failure_rate", "open_timeout", "half_open_calls")


def no_such_setting(wrong: str, valid: Collection[str]) -> str:
    hint = checks.nearest(wrong, valid)
    # A plain "timeout" is about as close to either setting, so offer both.
    if re.match(r"(?!call|open).*time?_?out", wrong, re.IGNORECASE):
        hint = "did you mean 'call_timeout' (for a call) or 'open_timeout' (before a probe)?"
    return f"there is no setting {wrong!r}; {hint}"


def _checked(setting: str, value: object) -> Any:
    if setting not in CHECKS:
        raise TypeError(no_such_setting(setting, CHECKS))
    return None if value is None else CHECKS[setting](setting, value)


class Settings:
    """Each of the `Options`, checked, with durations in seconds. It is never changed.

    Attributes:
        places: The number of calls at a time, if `max_concurrency` sets one.
        is_self_tuned: Whether nothing is set that says when the circuit opens or is probed.
    """

    __slots__ = (*CHECKS, "given", "is_self_tuned", "places")

    def __init__(self, **given: Any) -> None:
        self.given = given
        for name, (_check, default, *_) in _METADATA.items():
            setattr(self, name, given.get(name, default))
        self.places = None if self.max_concurrency == math.inf else self.max_concurrency
        self.is_self_tuned = given.keys().isdisjoint(_CIRCUIT_SETTINGS)

    if TYPE_CHECKING:

        def __getattr__(self, setting: str) -> Any: ...

    def changed(self, *layers: Mapping[str, Any]) -> Self:
        """These settings with each layer of options on top. Only the sum has to be consistent."""
        given = dict(self.given)
        for options in layers:
            if "failure_rate" in given and options.get("failure_rate", True) is None:
                # Turning `failure_rate` off also clears the settings that depend on it.
                given |= dict.fromkeys(RATE_DETAILS)
            given |= {setting: _checked(setting, value) for setting, value in options.items()}
            given = {setting: value for setting, value in given.items() if value is not None}
        settings = type(self)(**given)
        if contradiction := settings._contradiction():
            raise ValueError(contradiction)
        return settings

    def _contradiction(self) -> str | None:
        for setting in RATE_DETAILS:
            if setting in self.given and self.failure_rate is None:
                return f"{setting} has no effect without failure_rate; set both or neither"
        if self.slow_call and self.call_timeout and self.slow_call >= self.call_timeout:
            return (
                f"slow_call ({self.slow_call:g} s) must be shorter than call_timeout "
                f"({self.call_timeout:g} s), or no call lives to be slow"
            )
        if self.max_concurrency and self.half_open_calls > self.max_concurrency:
            return (
                f"half_open_calls ({self.half_open_calls}) must not be more than "
                f"max_concurrency ({self.max_concurrency})"
            )
        if "fail_on" in self.given and not callable(self.fail_on) and not callable(self.ignore):
            for counted in self.fail_on:
                if issubclass(counted, self.ignore):
                    return f"fail_on has {counted.__name__}, but ignore covers it; drop one"
        return None
