"""Which dependency each thread of a pool is waiting for, and how each dependency is doing.

It is plain numbers in a buffer, which one-thread workers share as memory. Nothing locks it: a seat
has one writer, and the rest are estimates, which a lost update does not harm.
"""

import math
import mmap
import struct
import zlib

from .rules.backlog import Backlog
from .rules.crowding import Seat, Trouble
from .rules.traffic import Traffic

MOST_SEATS = 1024
ROWS, ROWS_TRIED = 1024, 8
TICK = 0.05  # seconds within which calls are counted as if they came together

# A byte for each seat that is taken, and after those only floats. These are their indices.
_LAST_CALLED = MOST_SEATS // 8
_CHANGED_AT = _LAST_CALLED + 1
_PAID_UNTIL = _CHANGED_AT + 1
_SEATS, _SEAT_LENGTH = _PAID_UNTIL + 1, len(Seat._fields)
_ROWS = _SEATS + MOST_SEATS * _SEAT_LENGTH
# Within a dependency's row: the number of its last call, its `Traffic`, `Trouble` and `Backlog`.
_SENT, _TRAFFIC, _LATEST, _CALLS, _TROUBLE = 1, 2, 3, 4, 5
_BACKLOG = _TROUBLE + len(Trouble.__match_args__)
_ROW_LENGTH = _BACKLOG + len(Backlog.__match_args__)
_STARTS = {Traffic: _TRAFFIC, Trouble: _TROUBLE, Backlog: _BACKLOG}
SIZE = 8 * (_ROWS + ROWS * _ROW_LENGTH)

_pack_seat = struct.Struct(f"{_SEAT_LENGTH}d").pack


def dependency_number(name: str, key: str | None) -> int:
    """The same in every worker, and never 0."""
    return 1 + zlib.crc32(repr((name, key)).encode(errors="replace"))


class PoolTable:
    """Every call on a request's thread uses the first five methods, so they make no objects."""

    __slots__ = ("_bytes", "_floats")

    def __init__(self, buffer: bytearray | mmap.mmap | None = None) -> None:
        self._bytes = bytearray(SIZE) if buffer is None else buffer
        self._floats = memoryview(self._bytes).cast("d")

    def arrive(self, dependency: int, now: float) -> int:
        """Give its row, or 0 if this call has to be put in its `traffic` by hand."""
        floats, row = self._floats, _ROWS + dependency % ROWS * _ROW_LENGTH
        if (last := floats[_LAST_CALLED]) != dependency:
            floats[_LAST_CALLED], floats[_CHANGED_AT] = dependency, now if last else -math.inf
        if floats[row] != dependency or now - floats[row + _LATEST] > TICK:
            return 0
        floats[row + _CALLS] += 1
        return row

    def sent(self, row: int, more: int) -> float:
        """The number of its last call, once `more` have been added."""
        number = self._floats[row + _SENT] = self._floats[row + _SENT] + more
        return number

    def sit(self, place: int, seat: tuple[float, ...]) -> None:
        start = 8 * (_SEATS + place * _SEAT_LENGTH)
        self._bytes[start : start + 8 * _SEAT_LENGTH] = _pack_seat(
            *seat
        )  # `pack_into` clears first
        self._bytes[place] = 1

    def vacate(self, place: int) -> None:
        self._bytes[place] = 0

    def is_troubled(self, row: int) -> bool:
        return self._floats[row + _TROUBLE] < math.inf

    def taken(self, places: int = MOST_SEATS) -> int:
        """How many of the first so many seats."""
        return self._bytes[:places].count(1)

    def seats(self) -> dict[int, Seat]:
        found, place = {}, -1
        while (place := self._bytes.find(b"\1", place + 1, MOST_SEATS)) >= 0:
            start = _SEATS + place * _SEAT_LENGTH
            found[place] = Seat(*self._floats[start : start + _SEAT_LENGTH])
        return found

    def last_change(self) -> float:
        """When a call last went to another dependency than the call before it."""
        return self._floats[_CHANGED_AT]

    @property
    def paid_until(self) -> float:
        """When the pauses that calls have made at the pool's brim will have been made up for."""
        return self._floats[_PAID_UNTIL]

    @paid_until.setter
    def paid_until(self, time: float) -> None:
        self._floats[_PAID_UNTIL] = time

    def row_of(self, dependency: float, now: float) -> int:
        """Its row. A new one takes that of a dependency that has not been called for longest."""
        floats, rows = self._floats, []
        for step in range(ROWS_TRIED):
            row = _ROWS + (int(dependency) + step) % ROWS * _ROW_LENGTH
            if floats[row] == dependency:
                return row
            rows.append((floats[row] > 0, floats[row + _LATEST], step, row))
        row = min(rows)[-1]
        self.put(row, Traffic(now, now))
        self.put(row, Trouble())
        self.put(row, Backlog())
        floats[row] = dependency
        return row

    def traffic(self, row: int) -> Traffic:
        return Traffic(*self._floats[row + _TRAFFIC : row + _TROUBLE])

    def trouble(self, row: int) -> Trouble:
        return Trouble(*self._floats[row + _TROUBLE : row + _BACKLOG])

    def backlog(self, row: int) -> Backlog:
        return Backlog(*self._floats[row + _BACKLOG : row + _ROW_LENGTH])

    def put(self, row: int, part: Traffic | Trouble | Backlog) -> None:
        for index, name in enumerate(part.__match_args__, row + _STARTS[type(part)]):
            self._floats[index] = getattr(part, name)
