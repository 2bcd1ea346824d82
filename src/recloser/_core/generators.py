"""Guarding generators. The call begins at the first item and ends with the last."""

from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any

from .calls import Function
from .deadlines import Deadline
from .gate import Gate
from .nesting import innermost
from .verdicts import SUCCESS

# Gives the items to yield in place of an error, or None if the error should be raised.
Rescue = Callable[[Exception, tuple[Any, ...], dict[str, Any]], Any]


def guard_generator_function(gate: Gate, fn: Function, rescue: Rescue | None) -> Function:
    def guarded(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        permit, began = None, False
        try:
            permit = gate.admit(interruptible=False)
            inner = fn(*args, **kwargs)
            step, given = inner.send, None
            while True:
                # Only the generator's own steps are inside the permit, not its consumer's.
                token = innermost.set(permit)
                try:
                    item = step(given)
                except StopIteration as stop:
                    permit.settle(SUCCESS)
                    return stop.value
                finally:
                    innermost.reset(token)
                began = True
                try:
                    step, given = inner.send, (yield item)
                except GeneratorExit:
                    inner.close()
                    raise
                except BaseException as thrown:
                    step, given = inner.throw, thrown
        except BaseException as error:
            if permit is not None:
                permit.raised(error)
            if began or rescue is None or not isinstance(error, Exception):
                raise
            if (items := rescue(error, args, kwargs)) is None:
                raise
        yield from items

    return guarded


def guard_async_generator_function(gate: Gate, fn: Function, rescue: Rescue | None) -> Function:
    async def guarded(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        permit, began = None, False
        try:
            permit = await gate.admit_async()
            inner = fn(*args, **kwargs)
            step, given = inner.asend, None
            while True:
                token = innermost.set(permit)
                try:
                    # A deadline cannot span a yield: it would cancel the consumer.
                    with Deadline(permit, permit.time_left()):
                        item = await step(given)
                except StopAsyncIteration:
                    permit.settle(SUCCESS)
                    return
                finally:
                    innermost.reset(token)
                began = True
                try:
                    step, given = inner.asend, (yield item)
                except GeneratorExit:
                    await inner.aclose()
                    raise
                except BaseException as thrown:
                    step, given = inner.athrow, thrown
        except BaseException as error:
            if permit is not None:
                permit.raised(error)
            if began or rescue is None or not isinstance(error, Exception):
                raise
            if (items := rescue(error, args, kwargs)) is None:
                raise
        async for item in _each(items):
            yield item

    return guarded


async def _each(items: Any) -> AsyncGenerator[Any, None]:
    """The items of an iterable, an async iterable, or an awaitable of either."""
    if hasattr(items, "__await__"):
        items = await items
    if hasattr(items, "__aiter__"):
        async for item in items:
            yield item
    else:
        for item in items or ():
            yield item
