"""Guarding functions and coroutine functions."""

import inspect
import re
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any

from .. import event_loops
from ..gate import Gate
from ..nesting import enclosures
from ..outcomes import IGNORED
from ..permit import Permit
from .helper_thread import run_blocking
from .retry import Attempts
from .timeouts import Deadline

Function = Callable[..., Any]

_ASYNC_MODULE = re.compile(r"\b(aio|asyncio\b)")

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
    clock = gate.clock

    def guarded(*args: Any, **kwargs: Any) -> Any:
        lane = gate.express
        if lane is None:
            return _call(gate.admit(), partial(fn, *args, **kwargs))
        started = clock()
        try:
            result = fn(*args, **kwargs) if kwargs else fn(*args)  # `**` copies even {}
        except BaseException as error:
            lane.permit(started).raised(error)
            raise
        if type(result) not in _plain_types and is_awaitable(result):
            return _hand_over(Attempts(lane.permit(started)), partial(fn, *args, **kwargs), result)
        lane.succeeded(started, clock())
        return result

    return guarded


def guard_coroutine_function(gate: Gate, fn: Function) -> Function:
    clock = gate.clock

    async def guarded(*args: Any, **kwargs: Any) -> Any:
        lane = gate.express
        if lane is None:
            permit = await gate.admit_async()
            if permit.settings.retry is None:
                return await _attempt_async(permit, fn, args, kwargs)
            return await _call_async(Attempts(permit), partial(fn, *args, **kwargs))
        started = clock()
        try:
            result = await (fn(*args, **kwargs) if kwargs else fn(*args))
        except BaseException as error:
            lane.permit(started).raised(error)
            raise
        lane.succeeded(started, clock())
        return result

    return guarded


def _makes_awaitables(fn: Function) -> bool:
    """Whether this is part of an asyncio client, such as a stub of `grpc.aio`, on its loop."""
    module = type(getattr(fn, "__self__", fn)).__module__
    return bool(_ASYNC_MODULE.search(module)) and event_loops.on_event_loop()


def _call(permit: Permit, work: "partial[Any]") -> Any:
    attempts = Attempts(permit)
    while True:
        try:
            with attempts.attempt():
                if _makes_awaitables(work.func):
                    result = work()
                else:
                    result = run_blocking(attempts.permit, work, discard=_close_coroutine)
        except BaseException as error:
            attempts.permit.raised(error)
            if not attempts.again():
                raise
        else:
            if is_awaitable(result):
                return _hand_over(attempts, work, result)
            attempts.permit.returned(result)
            if not attempts.again():
                return result


async def _call_async(attempts: Attempts, work: Function, first: Function | None = None) -> Any:
    while True:
        this, first = first or work, None
        try:
            with attempts.attempt():
                result = await _attempt_async(attempts.permit, this, (), {})
        except Exception:
            if not await attempts.again_async():
                raise
        else:
            if not await attempts.again_async():
                return result


async def _attempt_async(
    permit: Permit, fn: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    try:
        with Deadline(permit, permit.settings.call_timeout):
            permit.enter()
            try:
                result = await fn(*args, **kwargs)
            finally:
                permit.leave()
    except BaseException as error:
        permit.raised(error)
        raise
    permit.returned(result)
    return result


def _hand_over(attempts: Attempts, work: Function, awaitable: Any) -> Coroutine[Any, Any, Any]:
    """Let the awaitable that a plain function returned decide the call's outcome."""
    attempts.permit.lane = None  # from here on it marks its context

    async def finish() -> Any:
        attempts.permit.outer = next(iter(enclosures()), None)
        return await _call_async(attempts, work, lambda: awaitable)

    coroutine = finish()
    weakref.finalize(coroutine, _drop, attempts.permit, awaitable).atexit = False
    return coroutine


def _drop(permit: Permit, awaitable: object) -> None:
    """Give the permit back if its coroutine never ran, as when its task is cancelled at birth."""
    if not permit.done:
        permit.settle(IGNORED)
        _close_coroutine(awaitable)


def _close_coroutine(result: object) -> None:
    if inspect.iscoroutine(result):
        result.close()
