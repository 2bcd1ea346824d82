"""Where a call that is still running has got to, for the traceback of its timeout.

The timeout is raised by whoever was waiting, so by itself it would show only Recloser's lines.
"""

import gc
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context
from functools import partial
from types import FrameType, TracebackType
from typing import Any

_pausing = threading.RLock()  # A fork waits for it, so that no child starts with its collector off.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_pausing.acquire, after_in_parent=_pausing.release, after_in_child=_pausing.release
    )


def as_traceback(
    frames: list[FrameType], inner: TracebackType | None = None
) -> TracebackType | None:
    """Frames, outermost first, at the lines that they are on now, leading to `inner`."""
    for frame in reversed(frames):
        inner = TracebackType(inner, frame, frame.f_lasti, frame.f_lineno or 0)
    return inner


def extend(error: BaseException, frames: list[FrameType]) -> None:
    """Have the traceback of an error that has been raised go on into these frames."""
    if (last := error.__traceback__) is not None:
        while last.tb_next:
            last = last.tb_next
        last.tb_next = as_traceback(frames)


def with_callers(traceback: TracebackType | None) -> TracebackType | None:
    """A traceback ends where its error was caught. This one goes on to that function's callers."""
    return traceback and as_traceback(_leading_to(traceback.tb_frame.f_back), traceback)


def _leading_to(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def follow_this_thread() -> Callable[[], list[FrameType]]:
    """A function by which another thread can get this one's frames, under gevent too."""
    # Asking on a real thread would make a greenlet, whose end can search the whole heap.
    is_greenlet = threading.get_ident.__module__.startswith("gevent")
    greenlet = sys.modules["greenlet"].getcurrent() if is_greenlet else None
    return partial(_of_thread_or_greenlet, threading.get_ident(), greenlet)


def _of_thread_or_greenlet(ident: int, greenlet: Any) -> list[FrameType]:
    return of_thread(ident) or _leading_to(getattr(greenlet, "gr_frame", None))


def of_thread(ident: int | None) -> list[FrameType]:
    """A thread's frames, outermost first."""
    with _no_collection():
        return _leading_to(sys._current_frames().get(ident or 0))


@contextmanager
def _no_collection() -> Iterator[None]:
    """Pause the garbage collector, to read the frames of a thread that is running.

    On Python 3.11 it can run while a frame's object is being made. If a finalizer then lets that
    thread go on, the frame may be gone, and Python gives whatever is in its memory.
    """
    with _pausing:
        was_enabled = gc.isenabled()
        try:
            gc.disable()
            yield
        finally:
            if was_enabled:
                gc.enable()


def of_coroutine(coroutine: object) -> list[FrameType]:
    """A coroutine's frames, then those of any thread or task that it has handed its work to."""
    frames = list(_awaiting(coroutine))
    handed_to = (_on_thread(frame) or _in_task(frame) for frame in reversed(frames))
    return frames + next(filter(None, handed_to), [])


def _awaiting(coroutine: object) -> Iterator[FrameType]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = getattr(coroutine, "cr_await", None)


def _on_thread(waiting: FrameType) -> list[FrameType]:
    """The frames of a `def` endpoint's thread, found by the context that was made for it."""
    if (context := _context_in(waiting)) is not None:
        with _no_collection():
            stacks = [_leading_to(frame) for frame in sys._current_frames().values()]
        for frames in stacks:
            for depth, frame in enumerate(frames):
                if _context_in(frame) is context:
                    return frames[depth + 1 :]
    return []


def _context_in(frame: FrameType) -> Context | None:
    if frame.f_globals.get("__name__") not in ("anyio._backends._asyncio", "trio._threads"):
        return None
    context = frame.f_locals.get("context")
    return context if isinstance(context, Context) else None


def _in_task(waiting: FrameType) -> list[FrameType]:
    """Starlette's `BaseHTTPMiddleware` runs the rest of the app in a task group."""
    if waiting.f_globals.get("__name__") != "starlette.middleware.base":
        return []
    tasks = getattr(waiting.f_locals.get("task_group"), "_tasks", ())
    return max((of_coroutine(task.get_coro()) for task in tasks), key=len, default=[])
