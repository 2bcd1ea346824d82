"""Settings as people type them, in the environment or an app's configuration."""

import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pkgutil import resolve_name
from typing import Any

from .._breaker.configuration import NEVER_ORDERED, ORDERABLE
from .._runtime.log import log
from .._settings import checks
from .._settings.checks import Check
from .._settings.settings import CHECKS, Retry, check_retry, no_such_setting

PREFIX = "RECLOSER_BREAKERS__"
_VARIABLES = [
    f"RECLOSER_{x}" for x in ("STORE", "NAMESPACE", "HOST", "TOKEN", "PRIVATE", "STATUS_PATH")
]

_NUMBER = r"\+?(\d+\.?\d*(?:e[-+]?\d+)?|\.\d+)"
_UNITS = {
    name: seconds
    for seconds, names in (
        (0.001, "ms msec msecs millisecond milliseconds"),
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86400, "d day days"),
    )
    for name in names.split()
}
_YES, _NO = ("true", "yes", "on", "1"), ("false", "no", "off", "0")
_LEFT_OUT = ("off", "false", "no", "none", "null", "auto", "default")
_NO_LIMIT = ("off", "false", "no", "inf", "infinity", "unlimited")


def spelling(name: str) -> str:
    """A name as the environment can spell it."""
    return re.sub(r"[\W_]", "_", name.strip().lower())


def bare(text: str) -> str:
    """Strip the spaces and quotes that env files and Docker leave on a value."""
    return re.sub(r"""^(["'])(.*)\1$""", r"\2", text.strip()).strip()


def seconds(setting: str, text: str) -> float:
    text = bare(text).lower()
    total = float(text) if re.fullmatch(_NUMBER, text) else _with_units(setting, text)
    if not 0 < total <= checks.LONGEST_DURATION:
        raise ValueError(f"{setting} takes a duration above 0 and up to a year, not {text!r}")
    return total


def _with_units(setting: str, text: str) -> float:
    part = rf"{_NUMBER}\s*([a-z]+)\s*"
    parts = re.findall(part, text) if len(text) < 50 and re.fullmatch(f"(?:{part})+", text) else []
    if not parts or not all(unit in _UNITS for _, unit in parts):
        raise ValueError(f"{setting} takes a duration such as 30, 30s, 500ms or 2m, not {text!r}")
    return sum(float(number) * _UNITS[unit] for number, unit in parts)


def flag(setting: str, value: object) -> bool:
    text = bare(str(value)).lower()
    if text not in ("", *_YES, *_NO, *_LEFT_OUT):
        raise ValueError(f"{setting} takes true or false, on or off, not {value!r}")
    return text in _YES


def _count(setting: str, text: str) -> int:
    if not re.fullmatch(r"\+?\d+(_\d+)*(\.0)?", text):
        raise ValueError(f"{setting} takes a whole number, 1 or more, not {text!r}")
    return checks.count(setting, int(text.partition(".")[0]))


def _share(setting: str, text: str) -> float:
    if not (match := re.fullmatch(rf"{_NUMBER}\s*(%?)", text)):
        raise ValueError(f"{setting} takes a share such as 50% or 0.5, not {text!r}")
    return float(match[1]) / (100 if match[2] else 1)


def _retry(setting: str, text: str) -> Retry | None:
    if text in _NO:
        return None
    if text.lower() in ("true", "yes", "on"):
        return Retry()
    try:
        return Retry(_count(setting, text))
    except ValueError:
        takes = "on, off, or the number of attempts in all"
        raise ValueError(f"{setting} takes {takes}, not {text!r}") from None


def _imported(setting: str, text: str) -> Any:
    try:
        found = [
            resolve_name(name if re.search("[.:]", name) else f"builtins:{name}")
            for name in text.replace(",", " ").split()
        ]
    except (ImportError, AttributeError, ValueError):
        raise ValueError(
            f"{setting} takes names to import, such as OSError or httpx.HTTPError, not {text!r}"
        ) from None
    return found[0] if len(found) == 1 else found


_PARSERS: dict[Check, Callable[[str, str], Any]] = {
    checks.count: _count,
    checks.count_or_infinity: _count,
    checks.duration: seconds,
    checks.share: _share,
    checks.flag: flag,
    checks.errors: _imported,
    checks.predicate: _imported,
    check_retry: _retry,
}
_CHECKS = {**CHECKS, "max_keys": checks.count}


def parse(source: str, setting: str, value: object) -> tuple[str, Any]:
    """A setting's name and checked value. None is "left out". Errors begin with `source`."""
    name = spelling(setting)
    if name not in _CHECKS:
        raise ValueError(f"{source}: {no_such_setting(name, _CHECKS)}")
    check = _CHECKS[name]
    # Flask's `from_prefixed_env` has already made numbers and booleans of some values.
    as_text = check in (checks.flag, checks.duration, check_retry)
    if value is False or (as_text and isinstance(value, int | float)):
        value = str(value)
    try:
        if isinstance(value, str):
            text = bare(value)
            if check is checks.count_or_infinity and text.lower() in _NO_LIMIT:
                return name, math.inf
            value = None if text.lower() in _LEFT_OUT else _PARSERS[check](name, text)
        return name, None if value is None else check(name, value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{source}: {error}") from None


def from_order(settings: object) -> dict[str, Any]:
    """The checked settings of an operator's order. Nothing is imported for it."""
    if not isinstance(settings, Mapping):
        example = '{"call_timeout": "2s"}'
        raise ValueError(f"settings takes an object such as {example}, or {{}} to lift them")
    for setting, value in settings.items():
        if (name := spelling(setting)) in (*NEVER_ORDERED, "max_keys"):
            raise ValueError(f"an order cannot set {name}; set it in the code or the environment")
        if name not in ORDERABLE:
            raise ValueError(no_such_setting(name, ORDERABLE))
        if isinstance(value, str) and not bare(value):
            raise ValueError(f"{name} has no value; to turn it off or have it tune itself, say off")
    try:
        return dict(parse("", setting, value) for setting, value in settings.items())
    except ValueError as error:
        raise ValueError(str(error).removeprefix(": ")) from None


def _overrides() -> Iterator[tuple[str, str, str]]:
    """Yield the variable, breaker and setting of each RECLOSER_BREAKERS__<NAME>__<SETTING>."""
    for source in list(os.environ):
        if source.upper().startswith("RECLOSER_BREAKER") and variable(source):
            name, _, setting = source[len(PREFIX) :].rpartition("__")
            if not (name and source.upper().startswith(PREFIX)):
                form = f"{PREFIX}<NAME>__<SETTING>"
                raise ValueError(f"{source}: write it as {form}, with double underscores")
            yield source, spelling(name), setting


def check_environment() -> set[str]:
    """Check every override, and give the spellings of the breakers that they name."""
    named = set()
    for source, env_name, setting in _overrides():
        named.add(env_name)
        # A module to import may need the registry, so it waits until its breaker is registered.
        if _PARSERS.get(_CHECKS.get(spelling(setting), flag)) is not _imported:
            parse(source, setting, os.environ[source])
    return named


def report_unknown_variables() -> None:
    for name in sorted(os.environ.keys() - _VARIABLES):
        if re.match("RECLOSER_(?!BREAKER)", name, re.IGNORECASE) and variable(name):
            hint = checks.nearest(name, [*_VARIABLES, f"{PREFIX}<NAME>__<SETTING>"], "RECLOSER_")
            log.warning("%s in the environment has no effect; %s", name, hint)


def from_environment(name: str) -> dict[str, Any]:
    """The settings that the environment has for one breaker."""
    return dict(
        parse(source, setting, os.environ[source])
        for source, env_name, setting in _overrides()
        if env_name == spelling(name)
    )


def from_mapping(source: str, breakers: object) -> dict[str, dict[str, Any]]:
    """The settings in a mapping from breakers' names to mappings of settings."""
    if not isinstance(breakers, Mapping) or not all(
        isinstance(settings, Mapping) for settings in breakers.values()
    ):
        raise ValueError(f"{source} takes a mapping such as {{'search': {{'call_timeout': 2}}}}")
    return {
        checks.name(name): dict(
            parse(f"{source}[{name!r}]", str(setting), value)
            for setting, value in settings.items()
            if not isinstance(value, str) or bare(value)
        )
        for name, settings in breakers.items()
    }


def variable(name: str) -> str | None:
    """An environment variable. One that is empty counts as not set."""
    return bare(os.environ.get(name, "")) or None


def status_path(source: str, value: object) -> str | None:
    """The path, or None for off."""
    if str(value).lower() in ("", "none", *_NO):
        return None
    if not (isinstance(value, str) and value.startswith("/") and value.strip("/")):
        raise ValueError(f"{source} takes a path such as /_breakers, or off, not {value!r}")
    return value


def prefixed(values: Mapping[str, Any], prefix: str, keys: Sequence[str]) -> dict[str, Any]:
    """The options in an app's configuration, by their names in lower case."""
    found: dict[str, Any] = {}
    for key, value in values.items():
        if not (isinstance(key, str) and key.upper().startswith(prefix)):
            continue
        if (option := key[len(prefix) :].lower()) not in keys:
            hint = checks.nearest(key, [prefix + each.upper() for each in keys])
            raise ValueError(f"there is no option {key}; {hint}")
        # `from_prefixed_env` makes a number of whatever looks like one.
        if type(value) is int and option in ("token", "namespace", "host"):
            value = str(value)
        if isinstance(value, str):
            value = bare(value)
        if option == "status_path":
            found[option] = status_path(key, value)
        elif value not in (None, ""):
            found[option] = flag(key, value) if option == "private" else value
    return found
