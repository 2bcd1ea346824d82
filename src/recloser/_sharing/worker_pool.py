"""A server's one-thread workers, as one pool."""

import mmap
import os
import struct
from collections.abc import Callable

from .._core.pool import Pool
from .._core.pool_table import MOST_SEATS, SIZE, PoolTable
from .._core.rules.crowding import Seat
from . import servers

_PID = struct.Struct("q")  # one for each place, after the table


class WorkerPool(Pool):
    """Its table is a file that every worker maps. A worker's lock on a byte keeps its place."""

    def __init__(self, workers: int, queued: Callable[[], float]) -> None:
        import fcntl  # these servers do not run on Windows

        # Workers of two releases, as in a reload, must not read each other's layout.
        path = servers.file_of(servers.master_pid() or os.getppid(), f"pool{SIZE}")
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        size = SIZE + MOST_SEATS * _PID.size
        # A write to a hole in a mapped file kills the process if the disk is full.
        fcntl.lockf(descriptor, fcntl.LOCK_EX, 1, MOST_SEATS)
        try:
            have = os.fstat(descriptor).st_size
            if have < size and os.pwrite(descriptor, bytes(size - have), have) < size - have:
                raise OSError(f"there is no room for {path}")
        finally:
            fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, MOST_SEATS)
        self._memory = mmap.mmap(descriptor, size)
        for place in range(MOST_SEATS):
            try:
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, place)
            except (BlockingIOError, PermissionError):
                continue
            _PID.pack_into(self._memory, SIZE + place * _PID.size, os.getpid())
            super().__init__(workers, queued, PoolTable(self._memory), [place])
            self.table.vacate(place)
            return
        raise OSError(f"{path} has no free place")

    def seats(self) -> dict[int, Seat]:
        """Without those of workers that were killed in a call."""
        return {place: seat for place, seat in super().seats().items() if self._is_alive(place)}

    def _is_alive(self, place: int) -> bool:
        try:
            os.kill(_PID.unpack_from(self._memory, SIZE + place * _PID.size)[0], 0)
        except OSError:
            return False
        return True
