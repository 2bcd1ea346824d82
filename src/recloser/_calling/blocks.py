"""Guarding `with` blocks, where the exit has to find the call that its entry took."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import FrameType, MethodType, TracebackType
from typing import Any

from .._breaker import Call
from .._errors.outcomes import SUCCESS
from .._runtime import names
from .timeouts import Deadline

_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


class Block:
    """One guarded block.

    A `with` statement looks up `__exit__` before it enters, and holds it until the end. Each
    look-up returns a method of a new `Block`, so the exit finds its call in any thread or task. If
    an interruption drops that method uncalled, the call is released.

    Attributes:
        frame: The frame that looked up `__exit__`, until the block is entered. For a block that is
            entered by hand, the frame that entered it.
    """

    __slots__ = ("__weakref__", "breaker", "call", "deadline", "frame")

    breaker: object
    frame: FrameType | None
    call: Call | None
    deadline: Deadline | None

    def leave(self, kind: Any, error: Any, traceback: TracebackType | None) -> None:
        if (call := self.call) is None:
            block = _entered_by_hand(self.breaker, self.frame)
            return block.leave(kind, error, traceback) if block else None
        try:
            if self.deadline is not None:
                self.deadline.__exit__(kind, error, traceback)
        finally:
            if error is None:
                call.gate.settle(call, SUCCESS, None)
            else:
                call.raised(error)

    async def leave_async(self, kind: Any, error: Any, traceback: TracebackType | None) -> None:
        self.leave(kind, error, traceback)


class Exit(property):
    """Stands for `__exit__` or `__aexit__` in a class, and makes a block at each look-up."""

    def __init__(self, leave: Callable[..., Any]) -> None:
        def look_up(breaker: object) -> Callable[..., Any]:
            global _looked_up
            _looked_up = block = Block()
            block.breaker, block.frame = breaker, sys._getframe(1)
            block.call = block.deadline = None
            return MethodType(leave, block)

        super().__init__(look_up)
        self._leave = leave

    def __call__(self, breaker: object, *details: object) -> Any:
        """Handle a call through the class, as `ExitStack` makes."""
        return self._leave(_new(breaker, sys._getframe(1)), *details)


def _new(breaker: object, frame: FrameType) -> Block:
    block = Block()
    block.breaker, block.frame = breaker, frame
    block.call = block.deadline = None
    return block


# This block is about to be entered. If another thread replaces it first, the entry is treated as
# one by hand.
_looked_up: Block | None = None
# An `ExitStack` or a delegating class enters by hand, and leaves from some other frame.
_by_hand: dict[Block, None] = {}
_by_hand_in_context: ContextVar[tuple[Block, ...]] = ContextVar("recloser_blocks", default=())


def enter(breaker: Any) -> Any:
    global _looked_up
    block, _looked_up, frame = _looked_up, None, sys._getframe(1)
    call = breaker._gate.admit(names.of_block(frame), interruptible=False)
    try:
        _begin(block, breaker, call, frame)
    except BaseException:
        call.done = True
        raise
    return breaker


async def enter_async(breaker: Any) -> Any:
    global _looked_up
    block, _looked_up, frame = _looked_up, None, sys._getframe(1)
    # While a generator is suspended, a deadline inside it would cancel its consumer.
    interruptible = not _has_consumer(frame)
    name = names.of_block(frame)
    call = await breaker._gate.admit_async(name, interruptible=interruptible)
    block = _begin(block, breaker, call, frame)
    if interruptible and (seconds := call.settings.call_timeout):
        block.deadline = Deadline(breaker._gate, call, seconds).__enter__()
    return breaker


def _begin(block: Block | None, breaker: object, call: Call, frame: FrameType) -> Block:
    if block is not None and block.frame is frame and block.breaker is breaker:
        block.frame = None
        call.tie_to(block)
    else:
        _by_hand[block := _new(breaker, frame)] = None
        _by_hand_in_context.set((*filter(_by_hand.__contains__, _by_hand_in_context.get()), block))
    block.call = call
    # In a generator, entering it would make the consumer's calls look nested in this one. Only a
    # probe needs that.
    if not (frame.f_code.co_flags & _GENERATOR and _has_consumer(frame)) or call.is_probe:
        call.enter()
    return block


def _has_consumer(frame: FrameType) -> bool:
    """Whether the frame is a generator that yields to a consumer, and not a context manager."""
    if not frame.f_code.co_flags & _GENERATOR:
        return False
    return frame.f_back is None or frame.f_back.f_globals.get("__name__") != "contextlib"


def _entered_by_hand(breaker: object, frame: FrameType | None) -> Block | None:
    global _looked_up
    _looked_up = None
    block = next((each for each in _candidates(frame) if each.breaker is breaker), None)
    if block is not None:
        block.frame = _by_hand.pop(block, None)
    return block


def _candidates(frame: FrameType | None) -> Iterator[Block]:
    """The blocks that an exit from this frame may end, likeliest first."""
    in_context = [each for each in reversed(_by_hand_in_context.get()) if each in _by_hand]
    yield from (each for each in in_context if each.frame is frame)
    yield from in_context
    # It entered in one thread or task, and is leaving in another.
    owner = frame and frame.f_locals.get("self")
    for block in reversed(_by_hand.copy()):
        entered = block.frame
        if entered is frame or (entered and owner and entered.f_locals.get("self") is owner):
            yield block
