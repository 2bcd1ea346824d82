"""What the threads of a pool are waiting for.

It is plain numbers in a buffer, which one-thread workers share as memory. Nothing locks it: a
thread's row has one writer, and the rest are estimates, which a lost update does not harm.
"""

import math
import mmap
import struct
import zlib
from functools import lru_cache
from operator import attrgetter

from .._rules.crowding import PooledCall
from .._rules.operations import Timing

MOST_THREADS = 1024
# These are found by a number's remainder. If two numbers meet, the later one has the row.
REFUSAL_ROWS, TIMING_ROWS = 256, 4096

_CALL = struct.Struct("3I?3d?7x")
_CALL_SIZE = _CALL.size
_CALLS_END = struct.Struct("d?7x")  # a call's last two fields
_REFUSAL = struct.Struct("2d")  # a dependency's number, and a time
_TIMING = struct.Struct(f"{1 + len(Timing.__match_args__)}d")  # an operation's number comes first
_figures_of = attrgetter(*Timing.__match_args__)

# The buffer begins with a byte for each index, which is 1 while it is taken. Two floats follow.
_SERVED, _WAITS_PAID_AT = MOST_THREADS // 8, MOST_THREADS // 8 + 1
_CALLS = MOST_THREADS + 16
_REFUSALS = _CALLS + MOST_THREADS * _CALL.size
_TIMINGS = _REFUSALS + REFUSAL_ROWS * _REFUSAL.size
SIZE = _TIMINGS + TIMING_ROWS * _TIMING.size


@lru_cache(maxsize=1024)
def number_of(name: str, within: int = 0) -> int:
    """A number for a name, which is the same in every worker, and never 0."""
    return zlib.crc32(name.encode(errors="replace"), within) or 1


# Makes a row of the fields of a `PooledCall`, which is quicker than making one of those.
pack_call = _CALL.pack


def unpack_call(row: bytes) -> PooledCall:
    return PooledCall(*_CALL.unpack(row))


def between_calls(row: bytes, now: float) -> bytes:
    """The row of a thread whose call has just ended, in a request that must be finished."""
    return row[: -_CALLS_END.size] + _CALLS_END.pack(now, True)


class PoolTable:
    __slots__ = ("_bytes", "_floats", "_view")

    def __init__(self, buffer: bytearray | mmap.mmap | None = None) -> None:
        self._bytes = bytearray(SIZE) if buffer is None else buffer
        self._view = memoryview(self._bytes)
        self._floats = self._view.cast("d")

    def _write(self, start: int, packed: bytes) -> None:
        # `pack_into` would clear the bytes first, and another worker could read them then.
        self._bytes[start : start + len(packed)] = packed

    def write_call(self, index: int, row: bytes) -> None:
        start = _CALLS + index * _CALL_SIZE
        self._view[start : start + _CALL_SIZE] = row
        self._bytes[index] = 1

    def clear_call(self, index: int) -> None:
        self._bytes[index] = 0

    def taken(self, indexes: int = MOST_THREADS) -> int:
        """How many of the first so many indexes."""
        return self._bytes[:indexes].count(1)

    def calls(self) -> dict[int, PooledCall]:
        found, index = {}, -1
        while (index := self._bytes.find(b"\1", index + 1, MOST_THREADS)) >= 0:
            found[index] = PooledCall(*_CALL.unpack_from(self._bytes, _CALLS + index * _CALL.size))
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
