"""All that a gate knows about sharing: whom to tell, and how to wait for an answer."""

import threading
import time
from typing import Protocol

from . import event_loops
from .rules.circuit import Override, Sample


class Wait:
    """An answer from another thread, which nobody waits for past `patience` seconds from now."""

    def __init__(self, patience: float) -> None:
        self._until = time.monotonic() + patience
        self._answered = threading.Event()

    @property
    def answered(self) -> bool:
        return self._answered.is_set()

    @property
    def overdue(self) -> bool:
        return not self.answered and time.monotonic() >= self._until

    def answer(self) -> None:
        self._answered.set()

    def block(self) -> None:
        """Wait, unless that would stall an event loop."""
        if not event_loops.on_event_loop():
            self._answered.wait(self._until - time.monotonic())

    async def sleep(self) -> None:
        # Polling suits any loop, and the wait is rare and a few milliseconds long.
        while not (self.answered or self.overdue):
            await event_loops.sleep(0.001)


class Replication(Protocol):
    """A gate's side of sharing. Only `join` is called without the gate's lock."""

    @property
    def joined(self) -> bool:
        """Whether the gate has stopped waiting for its first word from the store."""

    @property
    def is_busy(self) -> bool:
        """Until it is, it must be told of each success as it happens, and not in batches."""

    def join(self) -> Wait | None: ...

    def sampled(self, sample: Sample) -> None: ...

    def claim(self, at: float, lease: str, term: float) -> Wait | None:
        """Ask for a probe's slot. It is refused if, after the answer, the circuit lacks it."""

    def forced(self, at: float, override: Override | None) -> None: ...
