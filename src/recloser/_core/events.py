"""What a breaker tells its listeners and the log."""

import inspect
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal, TypeVar, get_args, overload

log = logging.getLogger("recloser")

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
Listeners = dict[Kind, tuple[Listener, ...]]

# Set by a thread that must not run users' code, to have that done elsewhere.
delegate: ContextVar[Callable[[Callable[[], None]], None] | None] = ContextVar(
    "recloser_delegate", default=None
)

_CHANGES = {
    "open": (logging.WARNING, "opened"),
    "half_open": (logging.INFO, "is half-open"),
    "close": (logging.INFO, "closed"),
}


def label(name: str, key: str | None) -> str:
    """A breaker as the log names it, with control characters escaped."""
    return repr(name) if key is None else f"{name!r}[{key!r}]"


def describe(error: BaseException) -> tuple[str, str]:
    """An error's type and the start of its text."""
    text = ""
    with suppress(Exception):  # `__str__` is anyone's code
        text = str(error)[:200]
    return type(error).__name__, text


def publish(event: Event, listeners: Sequence[Listener]) -> None:
    if event.kind in _CHANGES:
        level, verb = _CHANGES[event.kind]
        log.log(level, "Breaker %s %s: %s", label(event.name, event.key), verb, event.cause)
    if listeners and (hand_over := delegate.get()) is not None:
        return hand_over(lambda: _tell(event, listeners))
    _tell(event, listeners)


def _tell(event: Event, listeners: Sequence[Listener]) -> None:
    for listener in listeners:
        try:
            listener(event)
        except Exception:
            log.exception("A listener for %r on breaker %r raised", event.kind, event.name)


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


def amend(listeners: Listeners, kind: Kind, listener: Listener, *, wanted: bool) -> None:
    """Add a listener once, or take it away. A kind that nobody hears has no entry."""
    others = tuple(other for other in listeners.get(kind, ()) if other != listener)
    if wanted or others:
        listeners[kind] = (*others, listener) if wanted else others
    else:
        listeners.pop(kind, None)
