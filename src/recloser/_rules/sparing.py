"""Which operations are still sent while others are refused."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from .operations import CONNECTING, Operation, Operations

MOST_FAILURES = 3  # Sparing stops after this many spared calls fail with no answer between.


class Trial(Protocol):
    """A spared call that is sent alone, to find out whether others may follow."""

    @property
    def is_waiting(self) -> bool: ...


C = TypeVar("C", bound=Trial)


@dataclass(slots=True)
class Sparing(Generic[C]):
    """How the spared calls of one outage, or of one silence, have gone.

    Attributes:
        is_answering: Whether the last of them to end was answered. If not, one goes at a time.
        on_trial: The call that has been sent alone.
    """

    began: float
    failures: int = 0
    is_answering: bool = False
    on_trial: C | None = None

    def answered(self) -> None:
        self.failures, self.is_answering = 0, True

    def failed(self, *, could_connect: bool) -> None:
        self.failures = self.failures + 1 if could_connect else MOST_FAILURES
        self.is_answering = False

    def ahead_of(self, call: C) -> C | None:
        """The call on trial, if this one has to let it end first."""
        trial = self.on_trial
        return trial if trial is not None and trial is not call and trial.is_waiting else None

    def end_trial(self, call: C) -> None:
        if self.on_trial is call:
            self.on_trial = None

    def spares(
        self,
        now: float,
        operation: Operation,
        operations: Operations,
        blamed: Collection[str | None],
        is_isolated: bool,
    ) -> bool:
        """Whether this operation's calls may go.

        Args:
            blamed: The names of the operations that the trouble began with.
            is_isolated: Whether the trouble looks like one operation's own, as a 429 does. Then
                the others need no record.
        """
        if self.failures >= MOST_FAILURES or operation.name in blamed:
            return False
        is_unaffected = is_isolated and operation.failed_at < self.began
        if not (operation.is_working(now) or is_unaffected):
            return False
        if operation.name != CONNECTING:
            return True
        # A connection is of use only if a statement may follow.
        statements = (each for each in operations.all() if each is not operation)
        return any(self.spares(now, each, operations, blamed, is_isolated) for each in statements)
