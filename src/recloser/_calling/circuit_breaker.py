"""The breaker as users hold it."""

import functools
import time
from collections.abc import Callable
from inspect import CO_COROUTINE
from typing import TYPE_CHECKING, Any, ParamSpec, Self, TypeVar, Unpack, overload

from .._breaker import Clock, Gate
from .._breaker.controls import Controls, Others, settings_of
from .._runtime import names
from .._settings import checks
from .._settings.settings import Options, Settings
from . import blocks
from .decorators import guard, kind_of
from .functions import call_coroutine_function, call_function

F = TypeVar("F", bound=Callable[..., Any])
P = ParamSpec("P")
T = TypeVar("T")


class CircuitBreaker(Controls):
    """Stops calling a dependency while it fails, and tries it again by itself.

    Use it as a decorator, with `call`, or as a `with` or `async with` block, from any thread or
    event loop. `Registry.register` makes one that the middleware and the other workers know.

    Args:
        name: What errors, events and the log call it.
        clock: Gives seconds that never go back. `call_timeout` always takes real time.
        settings: What is set is obeyed exactly; what is left out tunes itself or is off.
    """

    __slots__ = ("__weakref__",)

    def __init__(
        self, name: str, *, clock: Clock = time.monotonic, **settings: Unpack[Options]
    ) -> None:
        name = checks.name(name)
        self._gate = Gate(name, settings_of(name, Settings(), settings), checks.clock(clock))
        self._others = None

    @classmethod
    def _around(cls, gate: Gate, others: Others) -> Self:
        breaker = cls.__new__(cls)
        breaker._gate, breaker._others = gate, others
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
        # Built-in types such as `str` are used as functions.
        if isinstance(fn, type) and fn.__module__ != "builtins":
            raise TypeError(
                f"a breaker cannot decorate the class {fn.__name__}: decorate its methods, "
                f"or guard making one with breaker.call({fn.__name__}, ...)"
            )
        guarded = functools.wraps(fn)(guard(self._gate, fn, fallback))
        if self.key is not None:
            # This reference keeps the key's breaker alive if the family evicts it.
            vars(guarded)["_breaker"] = self
        return guarded

    def call(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `fn` through the breaker. If that gives an awaitable, its outcome is what counts."""
        result: T
        if not (kind := kind_of(fn)):
            result = call_function(self._gate, names.of_function(fn), fn, args, kwargs)
        elif kind == CO_COROUTINE:
            result = call_coroutine_function(self._gate, fn, args, kwargs)  # type: ignore[assignment]
        else:
            result = guard(self._gate, fn)(*args, **kwargs)
        return result

    if TYPE_CHECKING:

        def __enter__(self) -> Self: ...
        def __exit__(self, *details: object) -> None: ...
        async def __aenter__(self) -> Self: ...
        async def __aexit__(self, *details: object) -> None: ...
    else:
        __enter__, __exit__ = blocks.enter, blocks.Exit(blocks.Block.leave)
        __aenter__, __aexit__ = blocks.enter_async, blocks.Exit(blocks.Block.leave_async)
