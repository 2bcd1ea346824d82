"""What a store must do. It knows nothing about breakers."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

HEARTBEAT = 1.0  # A worker tells the store that it is alive this often, in seconds.
PRESENCE = 3.0  # A worker counts as present for this many seconds after its last heartbeat.
IDLE_LIFE = 24 * 3600.0
HOST_LIFE = 900.0  # A host's records are kept for this many seconds after their last write.
OF_HOST = "host:"  # A key with this prefix, and its announcements, are private to one host.


class Poll(NamedTuple):
    now: float  # This is the store's clock, near Unix time. Every time in a record is on it.
    cursor: int
    news: list[str]  # These keys were announced after the cursor that was given.
    workers: int
    remembered: bool  # If false, the store has lost this worker, and perhaps its records too.


class Swap(NamedTuple):
    key: str
    old: bytes | None
    new: bytes
    life: float | None  # The record expires after this many seconds.
    announce: bool


class Store(Protocol):
    """Small records in one namespace, by keys with no spaces. Any method may raise."""

    def poll(self, worker: str, cursor: int, note: bytes | None = None) -> Poll:
        """Count the worker as present, keep its note if it has a new one, and say what is new."""

    def notes(self) -> list[bytes]:
        """The latest note of each worker that is present."""

    def read(self, keys: Sequence[str]) -> list[bytes | None]: ...

    def swap(self, swaps: Sequence[Swap]) -> list[bool]:
        """Replace each record, atomically, if it is still `old`.

        A swap can be reported as False although it was written, so it must be safe to repeat.
        """

    def leave(self, worker: str) -> None: ...

    def close(self) -> None:
        """Let go of the connection. The next call makes a new one."""
