"""Which dependency each thread of a pool is waiting for, and how each dependency is doing.

It is plain numbers in a buffer, which one-thread workers share as memory. Nothing locks it: a seat
has one writer, and the rest are estimates, which a lost update does not harm.
"""

import math
import mmap
import struct
import zlib

from .rules.crowding import Seat, Traffic, Trouble

MOST_SEATS = 1024
ROWS, ROWS_TRIED = 1024, 8

_SEAT = struct.Struct("4d")
_NUMBER = struct.Struct("d")
_TRAFFIC = struct.Struct("3d")
_TROUBLE = struct.Struct(f"{len(Trouble.__match_args__)}d")
_LAST = struct.Struct("2d")
# A byte for each seat that is taken, the dependency that was called last and since when, the
# seats, and a row for each dependency.
_LAST_AT = MOST_SEATS
_SEATS_AT = _LAST_AT + _LAST.size
_ROWS_AT = _SEATS_AT + MOST_SEATS * _SEAT.size
# A row: the dependency, the number of its last call, its traffic and its trouble.
_SENT_AT, _TRAFFIC_AT = _NUMBER.size, 2 * _NUMBER.size
_TROUBLE_AT = _TRAFFIC_AT + _TRAFFIC.size
_ROW_SIZE = _TROUBLE_AT + _TROUBLE.size
SIZE = _ROWS_AT + ROWS * _ROW_SIZE


def dependency_number(name: str, key: str | None) -> float:
    """The same in every worker, and never 0."""
    return float(1 + zlib.crc32(repr((name, key)).encode(errors="replace")))


class PoolTable:
    def __init__(self, buffer: bytearray | mmap.mmap | None = None) -> None:
        self._buffer = bytearray(SIZE) if buffer is None else buffer

    # Seats

    def sit(self, place: int, seat: Seat) -> None:
        _SEAT.pack_into(self._buffer, _SEATS_AT + place * _SEAT.size, *seat)
        self._buffer[place] = 1

    def vacate(self, place: int) -> None:
        self._buffer[place] = 0

    def taken(self) -> int:
        return self._buffer[:MOST_SEATS].count(1)

    def seats(self) -> dict[int, Seat]:
        found, place = {}, -1
        while (place := self._buffer.find(b"\1", place + 1, MOST_SEATS)) >= 0:
            found[place] = Seat(*_SEAT.unpack_from(self._buffer, _SEATS_AT + place * _SEAT.size))
        return found

    # Dependencies

    def called(self, dependency: float, now: float) -> None:
        if (last := _LAST.unpack_from(self._buffer, _LAST_AT)[0]) != dependency:
            _LAST.pack_into(self._buffer, _LAST_AT, dependency, now if last else -math.inf)

    def last_change(self) -> float:
        """When a call last went to another dependency than the call before it."""
        return float(_LAST.unpack_from(self._buffer, _LAST_AT)[1])

    def row_of(self, dependency: float, now: float) -> int:
        """Its row. A new one takes that of a dependency that has not been called for longest."""
        rows = []
        for step in range(ROWS_TRIED):
            row = _ROWS_AT + (int(dependency) + step) % ROWS * _ROW_SIZE
            (owner,) = _NUMBER.unpack_from(self._buffer, row)
            if owner == dependency:
                return row
            rows.append((owner > 0, self.traffic(row).latest, step, row))
        row = min(rows)[-1]
        self.put_traffic(row, Traffic(now, now))
        self.put_trouble(row, Trouble())
        _NUMBER.pack_into(self._buffer, row, dependency)
        return row

    def sent(self, row: int, more: int = 0) -> float:
        """The number of its last call, once `more` have been added."""
        number: float = _NUMBER.unpack_from(self._buffer, row + _SENT_AT)[0] + more
        if more:
            _NUMBER.pack_into(self._buffer, row + _SENT_AT, number)
        return number

    def traffic(self, row: int) -> Traffic:
        return Traffic(*_TRAFFIC.unpack_from(self._buffer, row + _TRAFFIC_AT))

    def put_traffic(self, row: int, it: Traffic) -> None:
        _TRAFFIC.pack_into(self._buffer, row + _TRAFFIC_AT, it.since, it.latest, it.calls)

    def is_troubled(self, row: int) -> bool:
        return bool(_NUMBER.unpack_from(self._buffer, row + _TROUBLE_AT)[0] < math.inf)

    def trouble(self, row: int) -> Trouble:
        return Trouble(*_TROUBLE.unpack_from(self._buffer, row + _TROUBLE_AT))

    def put_trouble(self, row: int, it: Trouble) -> None:
        fields = (getattr(it, name) for name in Trouble.__match_args__)
        _TROUBLE.pack_into(self._buffer, row + _TROUBLE_AT, *fields)
