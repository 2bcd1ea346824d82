"""Logging the errors that a fallback or a 504 stands in for, without flooding the log."""

import atexit
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from logging import ERROR
from traceback import walk_tb
from types import FrameType
from typing import NamedTuple

from .._runtime import real_time, stacks
from .._runtime.alarm import Alarm
from .._runtime.log import tracebacks
from .errors import LONGEST_CHAIN, CallTimeoutError, breaker_error

INTERVAL = 60.0  # Repeats are counted for this many seconds before the count is logged.
MOST_SIGNATURES = 100  # One breaker logs at most this many different errors in an interval.


class Signature(NamedTuple):
    """Errors with the same signature count as repeats. It keeps no error, text or frame alive."""

    headline: str
    error_class: str
    lines: tuple[str, ...]  # These are lines of the app's own code, innermost last.

    def __str__(self) -> str:
        place = f" at {self.lines[-1]}" if self.lines else ""
        return f"{self.headline}: {self.error_class}{place}"


class ErrorLog:
    """One breaker's errors. In each interval an error is logged once, and its repeats are counted.

    The counts are logged when the interval ends, or the process does.
    """

    def __init__(self, clock: Callable[[], float] = real_time.now) -> None:
        self._clock, self._began = clock, 0.0
        self._repeats: dict[Signature | str, int] = {}

    def report(self, headline: str, error: BaseException) -> None:
        """Log or count an error, unless it is a plain rejection.

        Args:
            headline: What became of the error, in words that name the breaker.
        """
        has_timeout = any(isinstance(each, CallTimeoutError) for each in _chain(error))
        if has_timeout or breaker_error(error) is None:
            self.write(headline, error)

    def write(self, headline: str, error: BaseException) -> None:
        """Log or count an error, even if it is a rejection."""
        signature = Signature(headline, type(error).__name__, _apps_lines(error))
        if self._repeats and self._clock() - self._began >= INTERVAL:
            self.sum_up()
        if self._is_first(signature):
            _publish(signature, error)

    def _is_first(self, signature: Signature) -> bool:
        with _lock:
            if not self._repeats:
                self._began = self._clock()
            if signature not in self._repeats and len(self._repeats) < MOST_SIGNATURES:
                self._repeats[signature] = 0
                return True
            overflow = f"{signature.headline}: errors of other sorts"
            counted = signature if signature in self._repeats else overflow
            self._repeats[counted] = self._repeats.get(counted, 0) + 1
            is_first_repeat = self not in _counting
            _counting.add(self)
        # Do this outside the lock, because starting a thread yields under gevent.
        if is_first_repeat:
            Alarm(self._began + INTERVAL - self._clock(), partial(self._end, self._began))
        return False

    def _end(self, began: float) -> None:
        if began == self._began:  # Otherwise that interval has already been logged.
            self.sum_up()

    def sum_up(self) -> None:
        """Log the counts, and begin a new interval."""
        with _lock:
            repeats, self._repeats = self._repeats, {}
            _counting.discard(self)
        for signature, count in repeats.items():
            if count:
                _publish_count(signature, count)


def sum_up_all() -> None:
    for log in _counting.copy():
        log.sum_up()


def _publish(signature: Signature, error: BaseException) -> None:
    details = type(error), error, stacks.with_callers(error.__traceback__)
    # Whatever a filter or a handler does, the caller must get its fallback.
    with suppress(Exception):
        tracebacks.error("%s", str(signature), exc_info=details)
        # Since its version 3, Sentry makes no event of a log record unless it is asked to. Where
        # it has made one, it drops this as a duplicate.
        if (sentry := sys.modules.get("sentry_sdk")) and tracebacks.isEnabledFor(ERROR):
            sentry.capture_exception(details)


def _publish_count(signature: Signature | str, count: int) -> None:
    with suppress(Exception):
        tracebacks.error("%s (%d more in the last minute)", str(signature), count)


def _chain(error: BaseException) -> Iterator[BaseException]:
    """An error, and those that it holds or was raised `from`."""
    found = [error]
    for each in found:
        yield each
        inner = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        if len(found) < LONGEST_CHAIN:
            found += [link for link in (each.__cause__, *inner) if link is not None]


def _apps_lines(error: BaseException) -> tuple[str, ...]:
    """The app's lines in the traceback. If it is in site-packages, libraries' lines count too."""
    lines = dict.fromkeys(
        f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"
        for each in _chain(error)
        for frame, line in walk_tb(each.__traceback__)
        if not _is_ours_or_pythons(frame)
    )
    own = [line for line in lines if "site-packages" not in line and "dist-packages" not in line]
    return tuple(own or lines)


def _is_ours_or_pythons(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package == "recloser" or package in sys.stdlib_module_names


def _after_fork() -> None:
    """The parent logs its own counts."""
    global _lock
    _lock = threading.RLock()
    while _counting:
        _counting.pop()._repeats.clear()


_lock = threading.RLock()
_counting: set[ErrorLog] = set()  # These logs have repeats that have yet to be logged.

atexit.register(sum_up_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
