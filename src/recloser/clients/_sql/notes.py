"""What we know of a pool's connections. Their `info` is the program's, so none of it goes there."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from ..._runtime.hooks import Table
from .sqlite import LockWait
from .statements import BegunCall


class State(Enum):
    """That of a connection's transaction."""

    OPEN = auto()
    SPOILT = auto()  # a statement of it timed out
    LOST = auto()  # its connection was cut while it was being cleaned up


@dataclass(slots=True)
class Notes:
    """The notes on one connection.

    Attributes:
        drivers_connection: The one that they are about. A pool may put another in its place.
        checkout: The checkout that gave the connection, if nothing has been done with it since.
    """

    drivers_connection: Any
    state: State | None = None
    checkout: BegunCall | None = None
    lock_wait: LockWait = field(default_factory=LockWait)

    def take_checkout(self) -> BegunCall | None:
        checkout, self.checkout = self.checkout, None
        return checkout


_notes: Table[Notes] = Table()


def notes_on(pooled: Any) -> Notes:
    """They go by its place in the pool, which outlasts a checkout that is left to be collected."""
    place = pooled._connection_record or pooled  # one that was detached has none
    notes = _notes.get(place)
    if notes is None or notes.drivers_connection is not pooled.dbapi_connection:
        notes = _notes[place] = Notes(pooled.dbapi_connection)
    return notes
