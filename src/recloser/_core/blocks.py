"""Guarding `with` blocks, where the exit has to find the permit that its entry took."""

import inspect
from contextvars import ContextVar
from types import FrameType, TracebackType

from .deadlines import Deadline
from .gate import Gate
from .permit import Permit
from .verdicts import SUCCESS

_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR

Block = tuple[Permit, Deadline]

# A generator may be resumed in any thread, task or order, so its blocks go by its frame.
_in_context: ContextVar[tuple[Block, ...]] = ContextVar("recloser_blocks", default=())
_in_generators: dict[int, tuple[Block, ...]] = {}


def enter(gate: Gate, frame: FrameType) -> None:
    _begin(gate.admit(interruptible=False), None, frame)


async def enter_async(gate: Gate, frame: FrameType) -> None:
    # While a generator is suspended, a deadline inside it would cancel its consumer.
    interruptible = not frame.f_code.co_flags & _GENERATOR
    permit = await gate.admit_async(interruptible=interruptible)
    _begin(permit, permit.settings.call_timeout if interruptible else None, frame)


def _begin(permit: Permit, seconds: float | None, frame: FrameType) -> None:
    block = permit, Deadline(permit, seconds).__enter__()
    permit.enter()
    if frame.f_code.co_flags & _GENERATOR:
        _in_generators[id(frame)] = (*_in_generators.get(id(frame), ()), block)
    else:
        _in_context.set((*(each for each in _in_context.get() if not each[0].done), block))


def leave(
    gate: Gate, frame: FrameType, error: BaseException | None, traceback: TracebackType | None
) -> None:
    if (block := _take(gate, frame)) is None:
        return  # a coroutine is being collected unfinished, in some other context
    permit, deadline = block
    permit.leave()
    try:
        deadline.__exit__(None if error is None else type(error), error, traceback)
    finally:
        if error is None:
            permit.settle(SUCCESS)
        else:
            permit.raised(error)


def _take(gate: Gate, frame: FrameType) -> Block | None:
    by_frame = _in_generators.pop(id(frame), ()) if frame.f_code.co_flags & _GENERATOR else ()
    blocks = by_frame or _in_context.get()
    block = next((each for each in reversed(blocks) if each[0].gate is gate), None)
    rest = tuple(each for each in blocks if each is not block)
    if not by_frame:
        _in_context.set(rest)
    elif rest:
        _in_generators[id(frame)] = rest
    return block
