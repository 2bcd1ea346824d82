"""Guarding generators. The call begins at the first item and ends with the last.

Time limits apply to each wait for an item, so a slow consumer does not count against them.
"""

import sys
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import Any

from .._breaker import Call, Gate, innermost
from .._breaker.nesting import Scope
from .._errors.outcomes import SUCCESS
from .._runtime import names
from .functions import Function
from .timeouts import Deadline

# Gives the items to yield in place of an error, or None if the error should be raised.
Rescue = Callable[[Exception, tuple[Any, ...], dict[str, Any]], Any]


class _Steps:
    """Puts a generator's own steps inside its call, and leaves its consumer's code outside.

    It does nothing for a generator that the garbage collector is closing. The collector may have
    interrupted a change to the context, and a second change then crashes Python 3.11.
    """

    __slots__ = ("__weakref__", "_inside", "_outside", "_unless_collected")

    def __init__(self, call: Call) -> None:
        self._inside: Scope | None = call
        # The collector clears weak references before it closes anything.
        self._unless_collected = weakref.ref(self)

    def __enter__(self) -> None:
        self._outside = innermost.set(self._inside) if self._unless_collected() else None

    def __exit__(self, *_: object) -> None:
        if self._outside is None:
            return
        # The generator may have a guarded block open across the yield.
        self._inside = innermost.get()
        try:  # noqa: SIM105 (`suppress` is too slow to run for every item)
            innermost.reset(self._outside)
        except ValueError:
            pass  # The generator is being garbage collected in another context.


def guard_generator_function(gate: Gate, fn: Function, rescue: Rescue | None) -> Function:
    name = names.of_function(fn)

    def guarded(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        call, began = None, False
        try:
            call = gate.admit(name, interruptible=False)
            steps, inner = _Steps(call), fn(*args, **kwargs)
            step, given = inner.send, None
            while True:
                try:
                    with steps:
                        item = step(given)
                except StopIteration as stop:
                    call.settle(SUCCESS)
                    return stop.value
                began = True
                call.answered()
                try:
                    step, given = inner.send, (yield item)
                except GeneratorExit:
                    with steps:
                        inner.close()
                    raise
                except BaseException as thrown:
                    step, given = inner.throw, thrown
                call.asked_again()
        except BaseException as error:
            if (items := _settle(call, error, None if began else rescue, args, kwargs)) is None:
                raise
        finally:
            if call is not None:
                call.done = True
        return (yield from items)

    return guarded


def guard_async_generator_function(gate: Gate, fn: Function, rescue: Rescue | None) -> Function:
    name = names.of_function(fn)

    async def guarded(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        call, began = None, False
        try:
            call = await gate.admit_async(name)
            steps, inner = _Steps(call), fn(*args, **kwargs)
            step = _first_step(inner)
            try:
                while True:
                    # A deadline cannot span a yield: it would cancel the consumer.
                    with steps, Deadline(gate, call, call.settings.call_timeout):
                        item = await step
                    began = True
                    call.answered()
                    try:
                        step = inner.asend((yield item))
                    except GeneratorExit:
                        raise
                    except BaseException as thrown:
                        step = inner.athrow(thrown)
                    call.asked_again()
            except StopAsyncIteration:
                call.settle(SUCCESS)
                return
            finally:
                # The generator is still running if its task is garbage collected unfinished.
                if not inner.ag_running:
                    with steps:
                        await inner.aclose()
        except BaseException as error:
            if (items := _settle(call, error, None if began else rescue, args, kwargs)) is None:
                raise
        if hasattr(items, "__await__"):
            items = await items
        if hasattr(items, "__aiter__"):
            async for item in items:
                yield item
        else:
            for item in () if items is None else items:
                yield item

    return guarded


def _settle(
    call: Call | None,
    error: BaseException,
    rescue: Rescue | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """End a call that raised or was rejected, and give the fallback's items if there are any."""
    if call is not None:
        call.raised(error)
    return rescue(error, args, kwargs) if rescue and isinstance(error, Exception) else None


def _first_step(inner: AsyncGenerator[Any, Any]) -> Awaitable[Any]:
    """Start a generator without the loop's hooks, or the loop and the guard would both close it."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
    try:
        return inner.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)
