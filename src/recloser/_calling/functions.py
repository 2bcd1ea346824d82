"""Calling a function or a coroutine function through a gate."""

import inspect
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any

from .._breaker import Call, Gate, open_scopes
from .._runtime import event_loops, names
from .helper_thread import run_blocking
from .retry import repeat, repeat_async
from .timeouts import Deadline

Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]

# The plain methods of these packages only make awaitables, and some need the loop's own thread.
# Any other may block, whatever its name suggests.
_ASYNC_PACKAGES = ("asyncio.", "uvloop.", "aiohttp.", "grpc.aio.", "redis.asyncio.")

# The types of result that are known not to be awaitable: a look-up here is the cheapest test.
_plain_types: set[type] = set()


def is_awaitable(result: object) -> bool:
    kind = type(result)
    if kind in _plain_types:
        return False
    if issubclass(kind, Awaitable):
        return True
    if len(_plain_types) > 1000:  # Some programs create classes endlessly.
        _plain_types.clear()
    _plain_types.add(kind)
    return False


def guard_function(gate: Gate, fn: Function) -> Function:
    operation = names.of_function(fn)

    def guarded(*args: Any, **kwargs: Any) -> Any:
        return call_function(gate, operation, fn, args, kwargs)

    return guarded


def call_function(gate: Gate, operation: str, fn: Function, args: Args, kwargs: Kwargs) -> Any:
    call = gate.admit(operation)
    try:
        if call.settings.retry is None:
            return _attempt(gate, fn, args, kwargs, call)
        return repeat(gate, call, partial(_attempt, gate, fn, args, kwargs))
    except BaseException:
        call.done = True
        raise


def guard_coroutine_function(gate: Gate, fn: Function) -> Function:
    operation = names.of_function(fn)

    async def guarded(*args: Any, **kwargs: Any) -> Any:
        call = await gate.admit_async(operation)
        return await _attempts_async(gate, fn, args, kwargs, call)

    return guarded


async def call_coroutine_function(gate: Gate, fn: Function, args: Args, kwargs: Kwargs) -> Any:
    call = await gate.admit_async(names.of_function(fn))
    return await _attempts_async(gate, fn, args, kwargs, call)


def _attempts_async(
    gate: Gate, fn: Function, args: Args, kwargs: Kwargs, call: Call
) -> Awaitable[Any]:
    if call.settings.retry is None:
        return _attempt_async(gate, fn, args, kwargs, call)
    return repeat_async(gate, call, partial(_attempt_async, gate, fn, args, kwargs))


def _attempt(gate: Gate, fn: Function, args: Args, kwargs: Kwargs, call: Call) -> Any:
    try:
        if call.settings.call_timeout is None or _makes_awaitables(fn):
            call.enter()
            result = fn(*args, **kwargs) if kwargs else fn(*args)
        else:
            result = run_blocking(gate, call, partial(fn, *args, **kwargs), _close_coroutine)
    except BaseException as error:
        call.raised(error)
        raise
    if type(result) not in _plain_types and is_awaitable(result):
        return _hand_over(gate, call, result, partial(fn, *args, **kwargs))
    call.returned(result)
    return result


async def _attempt_async(gate: Gate, fn: Function, args: Args, kwargs: Kwargs, call: Call) -> Any:
    try:
        call.enter()
        if (seconds := call.settings.call_timeout) is None:
            result = await fn(*args, **kwargs)
        else:
            with Deadline(gate, call, seconds):
                result = await fn(*args, **kwargs)
    except BaseException as error:
        call.raised(error)
        raise
    call.returned(result)
    return result


def _makes_awaitables(fn: Function) -> bool:
    """Whether this is part of an asyncio client, such as a stub of `grpc.aio`, on its loop."""
    module = type(getattr(fn, "__self__", fn)).__module__
    return f"{module}.".startswith(_ASYNC_PACKAGES) and event_loops.on_event_loop()


def _hand_over(
    gate: Gate, call: Call, awaitable: Any, make_another: Callable[[], Any]
) -> Coroutine[Any, Any, Any]:
    """Let the awaitable that a plain function returned decide the call's outcome."""
    unused = [awaitable]

    async def finish() -> Any:
        call.outer = next(iter(open_scopes()), None)
        return await _attempts_async(gate, attempt, (), {}, call)

    def attempt() -> Any:
        return unused.pop() if unused else make_another()

    call.leave()
    call.free_thread()
    # The task may be cancelled before it starts, and then `finish` never runs.
    call.tie_to(coroutine := finish())
    weakref.finalize(coroutine, lambda: _close_coroutine(*unused)).atexit = False
    return coroutine


def _close_coroutine(result: object = None) -> None:
    if inspect.iscoroutine(result):
        result.close()
