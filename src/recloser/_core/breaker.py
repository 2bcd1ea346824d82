"""The breaker as users hold it."""

import functools
import operator
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, Self, TypeVar, Unpack, overload

from . import checks
from .calling import blocks
from .calling.decorators import guard, kind_of
from .checks import Duration
from .events import Kind, Listener, Observable
from .gate import Gate
from .permit import Clock
from .replication import Wait
from .rules.circuit import State
from .settings import Options, Settings
from .snapshot import Snapshot, read
from .stats import Stats
from .status import describe

F = TypeVar("F", bound=Callable[..., Any])
P = ParamSpec("P")
T = TypeVar("T")


def settings_of(name: str, base: Settings, *layers: Mapping[str, Any]) -> Settings:
    try:
        return base.changed(*layers)
    except (TypeError, ValueError) as error:
        raise type(error)(f"breaker {name!r}: {error}") from None


class Others(Protocol):
    """The other workers, as a breaker in a registry knows them."""

    def sync(self, only: Gate | None = None) -> Wait | None: ...

    def shared_stats(self, gate: Gate) -> Stats | None: ...

    def with_others(self, snapshot: Snapshot) -> Snapshot: ...

    def note_order(self) -> None: ...


class Controls(Observable):
    """What a breaker and a family have in common: a name, a state, overrides and settings."""

    __slots__ = ("_gate", "_others")

    _gate: Gate
    _others: Others | None

    @property
    def name(self) -> str:
        return self._gate.name

    @property
    def state(self) -> State:
        """The state now, overrides included. Once the wait is over it is `half_open`."""
        self._gate.join()
        return self._gate.update(lambda _now: self._gate.ruling().shown)

    def status(self) -> dict[str, Any]:
        """Its entry in `/_breakers`, with the fields that take the token there.

        It waits for one exchange with the store, 0.3 s at most, but never on an event loop.
        A key of a family has its own state and calls in flight, and the family's totals.
        """
        if self._others and (wait := self._others.sync(self._gate.head or self._gate)):
            wait.block()
        return describe(self._snapshot(with_keys=True), trusted=True)

    def force_open(self, reason: str | None = None, duration: Duration | None = None) -> None:
        """Reject every call, for `duration` seconds or until `reset`."""
        self._force(State.OPEN, reason, duration)

    def force_closed(self, reason: str | None = None, duration: Duration | None = None) -> None:
        """Let calls through however they end, for `duration` seconds or until `reset`."""
        self._force(State.CLOSED, reason, duration)

    def reset(self) -> None:
        """Lift any override, close, and forget past failures. The running totals stay."""
        self._force(None, None, None)

    def configure(self, **settings: Unpack[Options]) -> None:
        """Change these settings, in this process, and keep the state. None restores a default."""
        gate = self._gate
        gate.lock.run(lambda: self._use(settings_of(self.name, gate.settings, settings)))

    def _force(self, state: State | None, reason: str | None, duration: Duration | None) -> None:
        seconds = None if duration is None else checks.duration("duration", duration)
        self._gate.force(state, checks.reason(reason), seconds)
        if self._others:
            self._others.note_order()

    def _gates(self) -> list[Gate]:
        """Its own gate, and those that take their settings from it."""
        return [self._gate, *self._gate.members()]

    def _use(self, settings: Settings) -> None:
        for gate in self._gates():
            gate.use(settings)

    def _renew(self) -> None:
        for gate in self._gates():
            gate.renew()

    def _snapshot(self, *, with_keys: bool) -> Snapshot:
        """Across the workers, as this process last heard."""
        gate, others = self._gate, self._others
        shared = others.shared_stats(gate.head or gate) if others else None
        snapshot = self._read(shared, with_keys=with_keys)
        return others.with_others(snapshot) if others and gate.head is None else snapshot

    def _read(self, shared: Stats | None, *, with_keys: bool = False) -> Snapshot:
        return read(self._gate, shared)

    def _listen(self, kind: Kind, listener: Listener, *, wanted: bool) -> None:
        self._gate.audience.amend(kind, listener, wanted=wanted)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} {self.state}>"


def gate_of(breaker: Controls) -> Gate:
    """What an adapter or a client admits its calls through."""
    return breaker._gate


class CircuitBreaker(Controls):
    """Stops calling a dependency while it fails, and tries it again by itself.

    Use it as a decorator, with `call`, or as a `with` or `async with` block, from any thread or
    event loop. `Registry.register` makes one that the middleware and the other workers know.

    Args:
        name: What errors, events and the log call it.
        clock: Gives seconds that never go back. `call_timeout` always takes real time.
        settings: What is set is obeyed exactly; what is left out tunes itself or is off.
    """

    __slots__ = ("__weakref__", "_apply")

    _apply: Callable[..., Any] | None  # a guarded `operator.call`, once `call` has needed one

    def __init__(
        self, name: str, *, clock: Clock = time.monotonic, **settings: Unpack[Options]
    ) -> None:
        name = checks.name(name)
        self._gate = Gate(name, settings_of(name, Settings(), settings), checks.clock(clock))
        self._apply = self._others = None

    @classmethod
    def _around(cls, gate: Gate, others: Others) -> Self:
        breaker = cls.__new__(cls)
        breaker._gate, breaker._others, breaker._apply = gate, others, None
        return breaker

    @property
    def key(self) -> str | None:
        """Its key, if it is one of a family."""
        return self._gate.key

    @overload
    def __call__(self, fn: F, /, *, fallback: Callable[..., Any] | None = None) -> F: ...
    @overload
    def __call__(self, /, *, fallback: Callable[..., Any] | None = None) -> Callable[[F], F]: ...
    def __call__(self, fn: Any = None, /, *, fallback: Callable[..., Any] | None = None) -> Any:
        """Guard a function, coroutine function, generator or async generator.

        Args:
            fallback: Gets the call's arguments and gives its result, when the call is rejected,
                times out or raises a failure.
        """
        if fallback is not None and not callable(fallback):
            raise TypeError(f"fallback takes a function of the call's arguments, not {fallback!r}")
        if fn is None:
            return functools.partial(self, fallback=fallback)
        if isinstance(fn, classmethod | staticmethod):
            return type(fn)(self(fn.__func__, fallback=fallback))
        if isinstance(fn, type) and fn.__module__ != "builtins":  # `str` serves as a function
            raise TypeError(
                f"a breaker cannot decorate the class {fn.__name__}: decorate its methods, "
                f"or guard making one with breaker.call({fn.__name__}, ...)"
            )
        guarded = functools.wraps(fn)(guard(self._gate, fn, fallback))
        if self.key is not None:
            vars(guarded)["_breaker"] = self  # so that it stays its key's breaker after eviction
        return guarded

    def call(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `fn` through the breaker. If that gives an awaitable, its outcome is what counts."""
        result: T
        if kind_of(fn):
            result = guard(self._gate, fn)(*args, **kwargs)
        else:
            if (apply := self._apply) is None:
                apply = self._apply = guard(self._gate, operator.call)
            result = apply(fn, *args, **kwargs) if args or kwargs else apply(fn)
        return result

    if TYPE_CHECKING:

        def __enter__(self) -> Self: ...
        def __exit__(self, *details: object) -> None: ...
        async def __aenter__(self) -> Self: ...
        async def __aexit__(self, *details: object) -> None: ...
    else:
        __enter__, __exit__ = blocks.enter, blocks.Exit(blocks.Block.leave)
        __aenter__, __aexit__ = blocks.enter_async, blocks.Exit(blocks.Block.leave_async)
