"""All that a gate knows about sharing: whom to tell, and how to wait for an answer."""

import time
from typing import Protocol

from .._rules.circuit import Override, Sample
from .._runtime import event_loops
from .._runtime.wakeup import Wakeup


class Wait:
    """So many answers from another thread, which nobody waits for past `patience` seconds from now.

    Args:
        blocks_event_loop: Whether even a blocking call on an event loop has to wait for them.
    """

    def __init__(
        self, patience: float, answers: int = 1, *, blocks_event_loop: bool = False
    ) -> None:
        self._until, self._is_vital = time.monotonic() + patience, blocks_event_loop
        self._to_come, self._wakeup = answers, Wakeup()

    @property
    def answered(self) -> bool:
        return self._to_come <= 0

    @property
    def overdue(self) -> bool:
        return not self.answered and time.monotonic() >= self._until

    def answer(self, answers: int = 1) -> None:
        self._to_come -= answers
        if self.answered:
            self._wakeup.set()

    def block(self) -> None:
        waits = not self.answered and (self._is_vital or not event_loops.on_event_loop())
        if waits and self._wakeup.take(self._until - time.monotonic()):
            self._wakeup.set()  # for the next that waits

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
    def is_cut_off(self) -> bool:
        """Whether the store is not answering, so that the gate has to decide alone."""

    def join(self) -> Wait | None: ...

    def sampled(self, sample: Sample) -> None: ...

    def claim(self, at: float, lease: str, term: float) -> Wait | None:
        """Ask for a probe's slot. It is refused if, after the answer, the circuit lacks it."""

    def lapsed(self, at: float) -> None: ...

    def forced(self, at: float, override: Override | None) -> None: ...

    def followed_reset(self) -> None:
        """A key has carried out its family's reset, which is no order of its own."""
