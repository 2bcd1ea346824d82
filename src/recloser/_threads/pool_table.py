"""What the threads of a pool are waiting for.

It is plain numbers in a buffer, which one-thread workers share as memory. Nothing locks it: a seat
has one writer, and the rest are estimates, which a lost update does not harm.
"""

import math
import mmap
import struct
import zlib
from functools import lru_cache
from operator import attrgetter

from .._rules.crowding import Seat
from .._rules.operations import Timing

MOST_SEATS = 1024
# These are found by a number's remainder. If two numbers meet, the later one has the row.
REFUSAL_ROWS, TIMING_ROWS = 256, 4096

_SEAT = struct.Struct("3I?3d?7x")
_REFUSAL = struct.Struct("2d")  # a dependency's number, and a time
_TIMING = struct.Struct(f"{1 + len(Timing.__match_args__)}d")  # an operation's number comes first
_figures_of = attrgetter(*Timing.__match_args__)

# The buffer begins with a byte for each index, which is 1 while it is taken. Two floats follow.
_SERVED, _WAITS_PAID_AT = MOST_SEATS // 8, MOST_SEATS // 8 + 1
_SEATS = MOST_SEATS + 16
_REFUSALS = _SEATS + MOST_SEATS * _SEAT.size
_TIMINGS = _REFUSALS + REFUSAL_ROWS * _REFUSAL.size
SIZE = _TIMINGS + TIMING_ROWS * _TIMING.size


@lru_cache(maxsize=1024)
def number_of(name: str, within: int = 0) -> int:
    """A number for a name, which is the same in every worker, and never 0."""
    return zlib.crc32(name.encode(errors="replace"), within) or 1


class PoolTable:
    __slots__ = ("_bytes", "_floats")

    def __init__(self, buffer: bytearray | mmap.mmap | None = None) -> None:
        self._bytes = bytearray(SIZE) if buffer is None else buffer
        self._floats = memoryview(self._bytes).cast("d")

    def _write(self, start: int, packed: bytes) -> None:
        # `pack_into` would clear the bytes first, and another worker could read them then.
        self._bytes[start : start + len(packed)] = packed

    def sit(self, index: int, seat: Seat) -> None:
        self._write(_SEATS + index * _SEAT.size, _SEAT.pack(*seat))
        self._bytes[index] = 1

    def vacate(self, index: int) -> None:
        self._bytes[index] = 0

    def taken(self, indexes: int = MOST_SEATS) -> int:
        """How many of the first so many indexes."""
        return self._bytes[:indexes].count(1)

    def seats(self) -> dict[int, Seat]:
        found, index = {}, -1
        while (index := self._bytes.find(b"\1", index + 1, MOST_SEATS)) >= 0:
            found[index] = Seat(*_SEAT.unpack_from(self._bytes, _SEATS + index * _SEAT.size))
        return found

    @property
    def served(self) -> float:
        """How many requests have left the server's queue."""
        return self._floats[_SERVED]

    def count_request(self) -> None:
        self._floats[_SERVED] += 1

    @property
    def waits_paid_at(self) -> float:
        return self._floats[_WAITS_PAID_AT]

    @waits_paid_at.setter
    def waits_paid_at(self, at: float) -> None:
        self._floats[_WAITS_PAID_AT] = at

    def refused_at(self, dependency: int) -> float:
        start = _REFUSALS + dependency % REFUSAL_ROWS * _REFUSAL.size
        owner, at = _REFUSAL.unpack_from(self._bytes, start)
        return float(at) if owner == dependency else -math.inf

    def note_refusal(self, dependency: int, now: float) -> None:
        start = _REFUSALS + dependency % REFUSAL_ROWS * _REFUSAL.size
        self._write(start, _REFUSAL.pack(dependency, now))

    def read_timing(self, operation: int, into: Timing) -> None:
        """Bring a timing up to date with the other workers', if the table has it."""
        start = _TIMINGS + operation % TIMING_ROWS * _TIMING.size
        owner, *figures = _TIMING.unpack_from(self._bytes, start)
        if owner == operation:
            Timing.__init__(into, *figures)

    def write_timing(self, operation: int, timing: Timing) -> None:
        start = _TIMINGS + operation % TIMING_ROWS * _TIMING.size
        self._write(start, _TIMING.pack(operation, *_figures_of(timing)))
