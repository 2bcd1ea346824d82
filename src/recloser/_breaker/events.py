"""What a breaker tells its listeners and the log."""

import inspect
import logging
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeVar, get_args, overload

from .._errors.errors import BreakerError, with_error
from .._errors.spans import annotate_span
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
    """The listeners of one breaker. They are called once its lock has been let go.

    Attributes:
        wider: Those of its family or its registry.
        announced: The state that they last heard of.
        limited: Whether the log last said that a limit had begun.
    """

    __slots__ = ("_lock", "_own", "announced", "limited", "wider")

    def __init__(self, lock: Lock, wider: "Audience | None" = None) -> None:
        self._lock, self.wider = lock, wider
        self._own: dict[Kind, tuple[Listener, ...]] = {}
        self.announced, self.limited = CLOSED, False

    def amend(self, kind: Kind, listener: Listener, *, wanted: bool) -> None:
        """Add a listener once, or take it away."""
        with self._lock.mutex:
            others = tuple(other for other in self._own.get(kind, ()) if other != listener)
            self._own[kind] = (*others, listener) if wanted else others

    def listeners(self, kind: Kind) -> tuple[Listener, ...]:
        own = self._own.get(kind, ())
        return own + self.wider.listeners(kind) if self.wider else own

    def tell(
        self,
        kind: Kind,
        name: str,
        key: str | None,
        error: BaseException | None,
        duration: float | None = None,
    ) -> None:
        if kind == "reject" and isinstance(error, BreakerError):
            self._lock.afterwards(partial(annotate_span, error))
        if listeners := self.listeners(kind):
            event = Event(kind, name, key, None, error, duration)
            self._lock.afterwards(partial(publish, event, listeners))

    def announce(self, name: str, key: str | None, circuit: Circuit) -> None:
        """Tell of the circuit's state, if that is news."""
        if (state := circuit.shown) is self.announced:
            return
        self.announced = state
        cause = str(circuit.changes[-1].cause if circuit.changes else Cause(Reason.OTHER_WORKERS))
        if circuit.override and circuit.override.reason:
            cause += f", because {circuit.override.reason!r}"
        kind, level, verb = _CHANGES[state]
        why = with_error(cause, circuit.why[1]) if state is OPEN else cause
        if circuit.is_running(OPEN) and circuit.operation:  # which errors and events leave out
            why += f"; operation {circuit.operation!r}"
        line = partial(log.log, level, "Breaker %s %s: %s", label(name, key), verb, why)
        self._lock.afterwards(line)
        self._lock.afterwards(partial(publish, Event(kind, name, key, cause), self.listeners(kind)))

    def announce_limit(self, name: str, key: str | None, limit: str | None) -> None:
        """Log that a self-tuned limit has begun or ended, if that is news."""
        if self.limited is (limit is not None):
            return
        self.limited, who = limit is not None, label(name, key)
        if limit is None:
            self._lock.afterwards(partial(log.info, "Breaker %s no longer limits calls", who))
        else:
            self._lock.afterwards(partial(log.warning, "Breaker %s limits calls to %s", who, limit))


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
