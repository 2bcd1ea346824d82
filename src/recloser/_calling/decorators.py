"""Choosing the guard that suits a callable, and putting a value fallback around it."""

import inspect
import weakref
from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from .._breaker import Gate
from .._errors.errors import breaker_error
from .._errors.outcomes import FAILURE, SUCCESS, judge_error
from .._runtime import event_loops
from .functions import Function, guard_coroutine_function, guard_function, is_awaitable
from .generators import guard_async_generator_function, guard_generator_function

_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_KINDS = _ASYNC | inspect.CO_GENERATOR


def guard(gate: Gate, fn: Function, fallback: Function | None = None) -> Function:
    """A callable of the same kind as `fn` whose calls go through the gate."""
    kind = kind_of(fn)
    if fallback is not None and kind_of(fallback) & _ASYNC and not kind & _ASYNC:
        raise TypeError(f"{fn!r} is not async, so its fallback cannot be; make both the same")
    if kind & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR):
        rescue = fallback and partial(_rescue_items, gate, fallback)
        is_async = kind & inspect.CO_ASYNC_GENERATOR
        return (guard_async_generator_function if is_async else guard_generator_function)(
            gate, fn, rescue
        )
    if kind & inspect.CO_COROUTINE:
        guarded = guard_coroutine_function(gate, fn)
        return guarded if fallback is None else _falling_back_async(gate, guarded, fallback)
    guarded = guard_function(gate, fn)
    return guarded if fallback is None else _falling_back(gate, fn, guarded, fallback)


def kind_of(fn: Any) -> int:
    """The code flags that say how a callable is run."""
    plain = fn.__func__ if type(fn) is MethodType else fn
    # With no attributes, nothing can have marked the function as async.
    if type(plain) is FunctionType and not plain.__dict__:
        return plain.__code__.co_flags & _KINDS
    while isinstance(fn, partial):
        fn = fn.func
    if not callable(fn):
        raise TypeError(f"a breaker guards a callable, not {fn!r}")
    if inspect.iscoroutinefunction(fn):
        return inspect.CO_COROUTINE
    code = getattr(fn if inspect.isroutine(fn) else type(fn).__call__, "__code__", None)
    return code.co_flags & _KINDS if inspect.iscode(code) else 0


def _falls_back(gate: Gate, error: Exception) -> bool:
    outcome = judge_error(gate.settings, error)
    own = breaker_error(error, (gate.name, gate.key)) is not None
    if outcome is FAILURE or (own and outcome is not SUCCESS):
        gate.error_log.report(f"Breaker {gate.name!r} fell back", error)
        gate.audience.tell("fallback", error)
        return True
    return False


def _falling_back(gate: Gate, fn: Function, guarded: Function, fallback: Function) -> Function:
    # A rejected call gives no result to show whether its caller is going to await one.
    wraps_async = inspect.iscoroutinefunction(inspect.unwrap(fn))
    gave_awaitable = False

    def or_fallback(*args: Any, **kwargs: Any) -> Any:
        nonlocal gave_awaitable
        try:
            result = guarded(*args, **kwargs)
        except Exception as error:
            if not _falls_back(gate, error):
                raise
            value = fallback(*args, **kwargs)
            awaited = gave_awaitable or (wraps_async and event_loops.on_event_loop())
            return _resolved(value) if awaited else value
        if not (gave_awaitable := is_awaitable(result)):
            return result
        coroutine = _falling_back_async(gate, lambda *_, **__: result, fallback)(*args, **kwargs)
        # A task that is cancelled before it starts never awaits the result.
        weakref.finalize(coroutine, result.close).atexit = False
        return coroutine

    return or_fallback


async def _resolved(value: Any) -> Any:
    return await value if is_awaitable(value) else value


def _falling_back_async(gate: Gate, guarded: Function, fallback: Function) -> Function:
    async def or_fallback(*args: Any, **kwargs: Any) -> Any:
        try:
            return await guarded(*args, **kwargs)
        except Exception as error:
            if not _falls_back(gate, error):
                raise
            return await _resolved(fallback(*args, **kwargs))

    return or_fallback


def _rescue_items(
    gate: Gate,
    fallback: Callable[..., Any],
    error: Exception,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    if not _falls_back(gate, error):
        return None
    items = fallback(*args, **kwargs)
    return () if items is None else items
