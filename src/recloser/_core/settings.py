"""A breaker's settings, checked when they are given."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from types import UnionType
from typing import Any, Self, TypedDict

from . import checks
from .backoff import Retry
from .checks import Check, Duration

Predicate = Callable[[Any], object]
ErrorFilter = tuple[type[BaseException], ...] | Predicate
Errors = type[BaseException] | Collection[type[BaseException]] | UnionType | Predicate


class Options(TypedDict, total=False):
    """The settings as users write them. None is the same as leaving one out."""

    failure_threshold: int | None
    failure_rate: float | None
    window: Duration | None
    minimum_calls: int | None
    open_timeout: Duration | None
    success_threshold: int | None
    half_open_calls: int | None
    call_timeout: Duration | None
    slow_call: Duration | None
    max_concurrency: int | None
    fail_on: Errors | None
    ignore: Errors | None
    fail_if: Predicate | None
    retry: Retry | None
    shadow: bool | None
    critical: bool | None


def check_retry(setting: str, value: object) -> Retry:
    if not isinstance(value, Retry):
        raise TypeError(f"{setting} takes a Retry, such as Retry(attempts=3), not {value!r}")
    return value


CHECKS: dict[str, Check] = {
    "failure_threshold": checks.count,
    "failure_rate": checks.share,
    "window": checks.duration,
    "minimum_calls": checks.count,
    "open_timeout": checks.duration,
    "success_threshold": checks.count,
    "half_open_calls": checks.count,
    "call_timeout": checks.duration,
    "slow_call": checks.duration,
    "max_concurrency": checks.count,
    "fail_on": checks.errors,
    "ignore": checks.errors,
    "fail_if": checks.predicate,
    "retry": check_retry,
    "shadow": checks.flag,
    "critical": checks.flag,
}
_RATE_DETAILS = ("window", "minimum_calls")


def no_such_setting(wrong: str, valid: Collection[str]) -> str:
    hint = checks.nearest(wrong, valid)
    # By its letters a plain "timeout" is as near to one as to the other.
    if re.match(r"(?!call|open).*time?_?out", wrong, re.IGNORECASE):
        hint = "did you mean 'call_timeout' (for a call) or 'open_timeout' (before a probe)?"
    return f"there is no setting {wrong!r}; {hint}"


def _checked(setting: str, value: object) -> Any:
    if setting not in CHECKS:
        raise TypeError(no_such_setting(setting, CHECKS))
    return None if value is None else CHECKS[setting](setting, value)


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """Checked settings, with durations in seconds. None is "self-tuned" or "off"."""

    failure_threshold: int | None = None
    failure_rate: float | None = None
    window: float = 30.0
    minimum_calls: int = 20
    open_timeout: float | None = None
    success_threshold: int = 2
    half_open_calls: int = 1
    call_timeout: float | None = None
    slow_call: float | None = None
    max_concurrency: int | None = None
    fail_on: ErrorFilter = (Exception,)
    ignore: ErrorFilter = ()
    fail_if: Predicate | None = None
    retry: Retry | None = None
    shadow: bool = False
    critical: bool = False
    given: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def changed(self, *layers: Mapping[str, Any]) -> Self:
        """These settings with each layer of options on top. Only the sum has to be consistent."""
        given = dict(self.given)
        for options in layers:
            if "failure_rate" in given and options.get("failure_rate", True) is None:
                given |= dict.fromkeys(_RATE_DETAILS)  # they go with their rule
            given |= {setting: _checked(setting, value) for setting, value in options.items()}
            given = {setting: value for setting, value in given.items() if value is not None}
        settings = type(self)(given=given, **given)
        if contradiction := settings._contradiction():
            raise ValueError(contradiction)
        return settings

    @property
    def plain(self) -> bool:
        """Whether a call that returns needs nothing from the breaker but to be counted."""
        limited = self.call_timeout or self.slow_call or self.max_concurrency or self.retry
        return not limited and self.fail_if is None

    def _contradiction(self) -> str | None:
        for setting in _RATE_DETAILS:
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
