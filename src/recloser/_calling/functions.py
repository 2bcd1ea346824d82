"""Calling a function or a coroutine function through a gate."""

import inspect
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from operator import call as apply
from typing import Any

from .._breaker import names
from .._breaker.call import Call
from .._breaker.gate import Gate
from .._breaker.nesting import innermost, open_scopes
from .._runtime import event_loops
from .helper_thread import run_blocking
from .retry import repeat, repeat_async
from .timeouts import Deadline

Function = Callable[..., Any]
# A plain tuple, since every call makes one: the gate, the function, and its arguments.
Work = tuple[Gate, Function, tuple[Any, ...], dict[str, Any]]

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
    if len(_plain_types) > 1000:  # some programs make classes without end
        _plain_types.clear()
    _plain_types.add(kind)
    return False


def guard_function(gate: Gate, fn: Function) -> Function:
    """With `operator.call` for `fn`, it guards whichever function is its first argument."""
    own_name = names.of_function(fn)

    def guarded(*args: Any, **kwargs: Any) -> Any:
        name = names.of_function(args[0]) if fn is apply and args else own_name
        call, work = gate.admit(name, by_route=True), (gate, fn, args, kwargs)
        try:
            if call.settings.retry is None:
                return _attempt(call, work)
            return repeat(gate, call, _attempt, work)
        except BaseException:
            call.done = True
            raise

    return guarded


def guard_coroutine_function(gate: Gate, fn: Function) -> Function:
    name = names.of_function(fn)

    async def guarded(*args: Any, **kwargs: Any) -> Any:
        call = await gate.admit_async(name, by_route=True)
        return await _call_async(call, (gate, fn, args, kwargs))

    return guarded


def _call_async(call: Call, work: Work) -> Awaitable[Any]:
    if call.settings.retry is None:
        return _attempt_async(call, work)
    return repeat_async(work[0], call, _attempt_async, work)


def _attempt(call: Call, work: Work) -> Any:
    gate, fn, args, kwargs = work
    settings = call.settings
    try:
        if settings.call_timeout is None or _makes_awaitables(args[0] if fn is apply else fn):
            innermost.set(call)
            result = fn(*args, **kwargs) if kwargs else fn(*args)
        else:
            result = run_blocking(gate, call, partial(fn, *args, **kwargs), _close_coroutine)
    except BaseException as error:
        call.raised(error)
        raise
    if type(result) not in _plain_types and is_awaitable(result):
        return _hand_over(call, result, work)
    call.returned(result)
    return result


async def _attempt_async(call: Call, work: Work) -> Any:
    gate, fn, args, kwargs = work
    try:
        innermost.set(call)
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


def _hand_over(call: Call, awaitable: Any, work: Work) -> Coroutine[Any, Any, Any]:
    """Let the awaitable that a plain function returned decide the call's outcome."""
    (gate, fn, args, kwargs), unused = work, [awaitable]

    async def finish() -> Any:
        call.outer = next(iter(open_scopes()), None)
        return await _call_async(call, (gate, attempt, (), {}))

    def attempt() -> Any:
        return unused.pop() if unused else fn(*args, **kwargs)

    call.leave()
    call.free_thread()
    # Its task may be cancelled at birth, and then it never runs.
    call.tie_to(coroutine := finish())
    weakref.finalize(coroutine, lambda: _close_coroutine(*unused)).atexit = False
    return coroutine


def _close_coroutine(result: object = None) -> None:
    if inspect.iscoroutine(result):
        result.close()
