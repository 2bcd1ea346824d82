"""Guarding `with` blocks, where the exit has to find the permit that its entry took."""

import inspect
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType, TracebackType

from ..gate import Gate
from ..outcomes import SUCCESS
from ..permit import Permit
from .timeouts import Deadline

_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


@dataclass(slots=True, eq=False)
class _Block:
    permit: Permit
    deadline: Deadline
    frame: FrameType | None  # None once it has been left


# A `with` statement leaves from the frame that entered, in whatever thread, task or order that
# frame is resumed. An `ExitStack` or a delegating class does not, so its blocks go by context.
_in_frames: dict[FrameType, list[_Block]] = {}
_in_context: ContextVar[tuple[_Block, ...]] = ContextVar("recloser_blocks", default=())


def enter(gate: Gate, frame: FrameType) -> None:
    _begin(gate.admit(interruptible=False), None, frame)


async def enter_async(gate: Gate, frame: FrameType) -> None:
    # While a generator is suspended, a deadline inside it would cancel its consumer.
    interruptible = not _has_consumer(frame)
    permit = await gate.admit_async(interruptible=interruptible)
    _begin(permit, permit.settings.call_timeout if interruptible else None, frame)


def _has_consumer(frame: FrameType) -> bool:
    """Whether the frame yields to code that is no part of its block, as a context manager's is."""
    if not frame.f_code.co_flags & _GENERATOR:
        return False
    return frame.f_back is None or frame.f_back.f_globals.get("__name__") != "contextlib"


def _begin(permit: Permit, seconds: float | None, frame: FrameType) -> None:
    block = _Block(permit, Deadline(permit, seconds).__enter__(), frame)
    _in_frames.setdefault(frame, []).append(block)
    if not frame.f_code.co_flags & _GENERATOR:
        _in_context.set((*(each for each in _in_context.get() if each.frame), block))
    # A generator's mark would take in its consumer's calls too, which only a probe cannot avoid.
    if permit.lease is not None or not _has_consumer(frame):
        permit.enter()


def leave(
    gate: Gate, frame: FrameType, error: BaseException | None, traceback: TracebackType | None
) -> None:
    if (block := _take(gate, frame)) is None:
        return  # nothing entered it
    permit = block.permit
    permit.leave()
    try:
        block.deadline.__exit__(None if error is None else type(error), error, traceback)
    finally:
        if error is None:
            permit.settle(SUCCESS)
        else:
            permit.raised(error)


def _take(gate: Gate, frame: FrameType) -> _Block | None:
    for block in _candidates(frame):
        if block.permit.gate is gate and (entered := block.frame) is not None:
            block.frame = None
            _in_frames[entered].remove(block)
            if not _in_frames[entered]:
                del _in_frames[entered]
            if block in (blocks := _in_context.get()):
                _in_context.set(tuple(each for each in blocks if each.frame))
            return block
    return None


def _candidates(frame: FrameType) -> Iterator[_Block]:
    """The blocks that an exit from this frame may end, likeliest first."""
    yield from reversed(_in_frames.get(frame, ()))
    yield from reversed(_in_context.get())
    # An object entered in one thread or task and is leaving in another.
    if (owner := frame.f_locals.get("self")) is not None:
        for entered, blocks in _in_frames.copy().items():
            if "enter" in entered.f_code.co_name and entered.f_locals.get("self") is owner:
                yield from reversed(blocks)
