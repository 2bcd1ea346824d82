"""asyncio or trio, whichever is running.

Neither is imported here. asyncio loads `ssl`, which must not happen before gevent patches it.
"""

import sys
from collections.abc import Callable
from typing import Any


def asyncio_task() -> Any:
    """The current asyncio task, or None."""
    asyncio = sys.modules.get("asyncio")
    try:
        return asyncio.current_task() if asyncio else None
    except RuntimeError:
        return None


def on_event_loop() -> bool:
    for module, ask in (("asyncio", "get_running_loop"), ("trio.lowlevel", "current_task")):
        try:
            getattr(sys.modules[module], ask)()
        except (KeyError, AttributeError, RuntimeError):
            continue
        return True
    return False


def library() -> Any:
    """The module of the library that runs the current task."""
    return sys.modules["trio" if asyncio_task() is None else "asyncio"]


async def sleep(seconds: float) -> None:
    await library().sleep(seconds)


async def in_thread(work: Callable[[], object]) -> None:
    running = library()
    await (running.to_thread.run_sync if running.__name__ == "trio" else running.to_thread)(work)
