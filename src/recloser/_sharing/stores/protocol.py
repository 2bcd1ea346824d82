"""What a store must do. It knows nothing about breakers."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

HEARTBEAT = 1.0  # seconds between a worker's signs of life
PRESENCE = 3.0  # seconds after the last one that it still counts
IDLE_LIFE = 24 * 3600.0
HOST_LIFE = 900.0  # seconds for which the records of a host that has gone are kept
OF_HOST = "host:"  # a key that begins so is one host's own, and so are its announcements


class Poll(NamedTuple):
    now: float  # the store's clock, near Unix time, which every time in a record is on
    cursor: int
    news: list[str]  # the keys that were announced after the cursor given
    workers: int
    remembered: bool  # False if the store has lost this worker, and so perhaps everything


class Swap(NamedTuple):
    key: str
    old: bytes | None
    new: bytes
    life: float | None  # seconds until it expires
    announce: bool


class Store(Protocol):
    """Small records in one namespace, by keys with no spaces. Any method may raise."""

    def poll(self, worker: str, cursor: int, note: bytes | None = None) -> Poll:
        """Count the worker as present, keep its note if it has a new one, and say what is new."""

    def notes(self) -> list[bytes]:
        """Those of the workers that are present."""

    def read(self, keys: Sequence[str]) -> list[bytes | None]: ...

    def swap(self, swaps: Sequence[Swap]) -> list[bool]:
        """Replace each record, atomically, if it is still `old`. A False may be mistaken."""

    def leave(self, worker: str) -> None: ...

    def close(self) -> None:
        """Let go of the connection. The next call makes a new one."""
