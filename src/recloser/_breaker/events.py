"""What a breaker tells its listeners and the log."""

import inspect
import logging
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeVar, get_args, overload

from .._errors.errors import with_error
from .._rules.causes import Cause, Reason
from .._rules.circuit import CLOSED, HALF_OPEN, OPEN, Circuit, State
from .._runtime.lock import Lock
from .._runtime.log import label, log, tracebacks

Kind = Literal["open", "half_open", "close", "success", "failure", "timeout", "reject", "fallback"]
KINDS: tuple[Kind, ...] = get_args(Kind)


@dataclass(frozen=True, slots=True)
class Event:
    """Something that happened to a breaker.

    Attributes:
        kind: What happened.
        name: The name of the breaker, or of its family.
        key: The key within the family, if there is one.
        cause: Why the state changed, for `open`, `half_open` and `close`.
        error: The exception behind a failure, timeout, rejection or fallback, if there was one.
        duration: The seconds that the call took, for `success`, `failure` and `timeout`.
    """

    kind: Kind
    name: str
    key: str | None = None
    cause: str | None = None
    error: BaseException | None = None
    duration: float | None = None


Listener = Callable[[Event], object]
L = TypeVar("L", bound=Listener)

# Set by a thread that must not run users' code, to have that done elsewhere.
delegate: ContextVar[Callable[[Callable[[], None]], None] | None] = ContextVar(
    "recloser_delegate", default=None
)

_CHANGES: dict[State, tuple[Kind, int, str]] = {
    OPEN: ("open", logging.WARNING, "opened"),
    HALF_OPEN: ("half_open", logging.INFO, "is half-open"),
    CLOSED: ("close", logging.INFO, "closed"),
}


class Audience:
    """The listeners of a breaker, a family or a registry, and what they and the log have been told.

    They are called once the lock has been let go.

    Args:
        wider: The listeners of its family or its registry, who hear everything too.

    Attributes:
        kinds_heard: Nobody in its registry has ever listened for a kind of event that is not here.
    """

    __slots__ = (
        "_announced",
        "_is_limited",
        "_key",
        "_lock",
        "_own",
        "_wider",
        "kinds_heard",
        "name",
    )

    def __init__(
        self, lock: Lock, name: str = "", key: str | None = None, wider: "Audience | None" = None
    ) -> None:
        self._lock, self.name, self._key, self._wider = lock, name, key, wider
        self._own: dict[Kind, tuple[Listener, ...]] = {}
        self.kinds_heard: set[Kind] = wider.kinds_heard if wider else set()
        self.renew()

    def renew(self) -> None:
        self._announced, self._is_limited = CLOSED, False

    def amend(self, kind: Kind, listener: Listener, *, wanted: bool) -> None:
        """Add a listener once, or take it away."""

        def replace() -> None:
            others = tuple(other for other in self._own.get(kind, ()) if other != listener)
            self._own[kind] = (*others, listener) if wanted else others

        self.kinds_heard.add(kind)
        self._lock.run(replace)

    def _listeners(self, kind: Kind) -> tuple[Listener, ...]:
        own = self._own.get(kind, ())
        return own + self._wider._listeners(kind) if self._wider else own

    def tell(self, kind: Kind, error: BaseException | None, duration: float | None = None) -> None:
        """Tell of something that happened to one call."""
        if kind in self.kinds_heard and (listeners := self._listeners(kind)):
            event = Event(kind, self.name, self._key, None, error, duration)
            self._lock.afterwards(partial(publish, event, listeners))

    def announce(self, circuit: Circuit) -> None:
        """Tell of the circuit's state, if that is news."""
        if (state := circuit.shown) is self._announced:
            return
        self._announced = state
        cause = str(circuit.changes[-1].cause if circuit.changes else Cause(Reason.OTHER_WORKERS))
        if circuit.override and circuit.override.reason:
            cause += f", because {circuit.override.reason!r}"
        kind, level, verb = _CHANGES[state]
        why = with_error(cause, circuit.why[1]) if state is OPEN else cause
        if circuit.is_unforced(OPEN) and circuit.operation:
            # Only the log names it, since errors and events may be shown to anyone.
            why += f"; operation {circuit.operation!r}"
        who, event = label(self.name, self._key), Event(kind, self.name, self._key, cause)
        self._lock.afterwards(partial(log.log, level, "Breaker %s %s: %s", who, verb, why))
        self._lock.afterwards(partial(publish, event, self._listeners(kind)))

    def announce_limit(self, limit: object | None) -> None:
        """Log that a self-tuned limit has begun, or with None has ended, if that is news."""
        if self._is_limited is (limit is not None):
            return
        self._is_limited, who = limit is not None, label(self.name, self._key)
        if limit is None:
            line = partial(log.info, "Breaker %s no longer limits calls", who)
        else:
            line = partial(log.warning, "Breaker %s limits calls to %s", who, str(limit))
        self._lock.afterwards(line)

    def warn(self, message: str, *arguments: object) -> None:
        """Log a line whose first blank is the breaker's name."""
        who = label(self.name, self._key)
        self._lock.afterwards(partial(log.warning, message, who, *arguments))


def publish(event: Event, listeners: Sequence[Listener]) -> None:
    if listeners and (hand_over := delegate.get()) is not None:
        return hand_over(lambda: _tell(event, listeners))
    _tell(event, listeners)


def _tell(event: Event, listeners: Sequence[Listener]) -> None:
    for listener in listeners:
        try:
            listener(event)
        except Exception:
            tracebacks.exception("A listener for %r on breaker %r raised", event.kind, event.name)


class Observable:
    """The `on` and `off` of breakers, families and registries."""

    __slots__ = ()

    @overload
    def on(self, kind: Kind) -> Callable[[L], L]: ...
    @overload
    def on(self, kind: Kind, listener: L) -> L: ...
    def on(self, kind: Kind, listener: L | None = None) -> L | Callable[[L], L]:
        """Call `listener(event)` for each event of this kind. Also works as a decorator.

        A listener runs on the thread that caused the event, so keep it quick.
        """
        if kind not in KINDS:
            raise ValueError(f"there is no event {kind!r}; the events are {', '.join(KINDS)}")
        if listener is None:
            return lambda listener: self.on(kind, listener)
        if not callable(listener) or inspect.iscoroutinefunction(listener):
            raise TypeError(f"a listener is a plain function of one Event, not {listener!r}")
        self._listen(kind, listener, wanted=True)
        return listener

    def off(self, kind: Kind, listener: Listener) -> None:
        """Stop calling a listener that `on` added."""
        self._listen(kind, listener, wanted=False)

    def _listen(self, kind: Kind, listener: Listener, *, wanted: bool) -> None:
        raise NotImplementedError
