"""What the threads of a pool are waiting for.

It is plain numbers in a buffer, which one-thread workers share as memory. Nothing locks it. A
row is written by its own thread, or by a timer that ends that thread's call. The rest are
estimates, which a lost update does not harm.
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
# Rows in these sections are indexed by a number's remainder. In a collision, the last write wins.
REFUSAL_ROWS, TIMING_ROWS = 256, 4096

# A row holds the fields of a `PooledCall`. Its description is all of them but the last, `sent`.
_CALL, _DESCRIPTION = struct.Struct("3I?2d?7xd"), struct.Struct("3I?2d?7x")
_REFUSAL = struct.Struct("2d")  # It holds a dependency's number and a time.
# The operation's number comes before the fields of its `Timing`.
_TIMING = struct.Struct(f"{1 + len(Timing.__match_args__)}d")
_figures_of = attrgetter(*Timing.__match_args__)

# The buffer begins with a byte for each index, which is 1 while it is taken. Two floats follow.
_SERVED, _WAITS_MADE_UP_AT = MOST_THREADS // 8, MOST_THREADS // 8 + 1
_CALLS = MOST_THREADS + 16
_REFUSALS = _CALLS + MOST_THREADS * _CALL.size
_TIMINGS = _REFUSALS + REFUSAL_ROWS * _REFUSAL.size
SIZE = _TIMINGS + TIMING_ROWS * _TIMING.size


@lru_cache(maxsize=1024)
def number_of(name: str, within: int = 0) -> int:
    """A number for a name, which is the same in every worker, and never 0."""
    return zlib.crc32(name.encode(errors="replace"), within) or 1


def describe_call(
    dependency: int, operation: int, page: int, must_go: bool, slow_after: float, ends_within: float
) -> bytes:
    return _DESCRIPTION.pack(dependency, operation, page, must_go, slow_after, ends_within, False)


def between_calls(description: bytes) -> bytes:
    """The same call's description once it has ended, in a request that must be finished."""
    *fields, _is_between_calls = _DESCRIPTION.unpack(description)
    return _DESCRIPTION.pack(*fields, True)


def as_call(description: bytes, sent: float) -> PooledCall:
    return PooledCall._make((*_DESCRIPTION.unpack(description), sent))


class PoolTable:
    __slots__ = ("_floats", "buffer")

    def __init__(self, buffer: bytearray | mmap.mmap | None = None) -> None:
        self.buffer = bytearray(SIZE) if buffer is None else buffer
        self._floats = memoryview(self.buffer).cast("d")

    def _write(self, start: int, packed: bytes) -> None:
        # `pack_into` would clear the bytes first, and another worker could read them then.
        self.buffer[start : start + len(packed)] = packed

    def row(self, index: int) -> "tuple[memoryview, memoryview[float]]":
        """Views of a thread's description of its call, and of when that was sent."""
        start = _CALLS + index * _CALL.size
        row = memoryview(self.buffer)[start : start + _CALL.size]
        return row[: _DESCRIPTION.size], row[_DESCRIPTION.size :].cast("d")

    def taken(self, indexes: int = MOST_THREADS) -> int:
        """How many of the rows below `indexes` are taken."""
        return self.buffer[:indexes].count(1)

    def calls(self) -> dict[int, PooledCall]:
        found, index = {}, -1
        while (index := self.buffer.find(b"\1", index + 1, MOST_THREADS)) >= 0:
            found[index] = PooledCall(*_CALL.unpack_from(self.buffer, _CALLS + index * _CALL.size))
        return found

    @property
    def served(self) -> float:
        """How many requests have left the server's queue."""
        return self._floats[_SERVED]

    def count_request(self) -> None:
        self._floats[_SERVED] += 1

    @property
    def waits_made_up_at(self) -> float:
        return self._floats[_WAITS_MADE_UP_AT]

    @waits_made_up_at.setter
    def waits_made_up_at(self, at: float) -> None:
        self._floats[_WAITS_MADE_UP_AT] = at

    def refused_at(self, dependency: int) -> float:
        start = _REFUSALS + dependency % REFUSAL_ROWS * _REFUSAL.size
        owner, at = _REFUSAL.unpack_from(self.buffer, start)
        return float(at) if owner == dependency else -math.inf

    def note_refusal(self, dependency: int, now: float) -> None:
        start = _REFUSALS + dependency % REFUSAL_ROWS * _REFUSAL.size
        self._write(start, _REFUSAL.pack(dependency, now))

    def read_timing(self, operation: int, into: Timing) -> None:
        """Bring a timing up to date with the other workers', if the table has it."""
        start = _TIMINGS + operation % TIMING_ROWS * _TIMING.size
        owner, *figures = _TIMING.unpack_from(self.buffer, start)
        if owner == operation:
            Timing.__init__(into, *figures)

    def write_timing(self, operation: int, timing: Timing) -> None:
        start = _TIMINGS + operation % TIMING_ROWS * _TIMING.size
        self._write(start, _TIMING.pack(operation, *_figures_of(timing)))
