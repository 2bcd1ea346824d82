"""A server's one-thread workers, as one pool."""

import math
import mmap
import os
import struct
from collections.abc import Callable

from . import servers
from .pool import Pool
from .pool_table import MOST_THREADS, SIZE, PoolTable

_PID = struct.Struct("q")  # The file has one pid for each index, after the table.
_PIDS = struct.Struct(f"{MOST_THREADS}q")
RECOUNT_EVERY = 0.25  # The workers are counted this often, in seconds.


class WorkerPool(Pool):
    """A pool whose table is a file that every worker maps. Each claims a row by locking a byte.

    The size is the number of live workers, since a server can add and remove them.
    """

    def __init__(self, queued: Callable[[], int]) -> None:
        import fcntl  # Windows has no fcntl, but these servers do not run there.

        # Workers of two releases, as in a reload, must not read each other's layout.
        path = servers.file_of(servers.master_pid() or os.getppid(), f"pool{SIZE}")
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        size = SIZE + _PIDS.size
        # A write to a hole in a mapped file kills the process if the disk is full.
        fcntl.lockf(descriptor, fcntl.LOCK_EX, 1, MOST_THREADS)
        try:
            have = os.fstat(descriptor).st_size
            if have < size and os.pwrite(descriptor, bytes(size - have), have) < size - have:
                raise OSError(f"there is no room for {path}")
        finally:
            fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, MOST_THREADS)
        self._memory = mmap.mmap(descriptor, size)
        for index in range(MOST_THREADS):
            try:
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, index)
            except (BlockingIOError, PermissionError):
                continue
            _PID.pack_into(self._memory, SIZE + index * _PID.size, os.getpid())
            super().__init__(1, queued, PoolTable(self._memory), [index])
            self.table.buffer[index] = 0
            self._counted_at = -math.inf
            return
        raise OSError(f"{path} has no free index")

    def follow_size(self) -> None:
        if (now := self.clock()) - self._counted_at > RECOUNT_EVERY:
            self._counted_at = now
            self._count_workers()

    def _count_workers(self) -> None:
        """Count the live workers, and clear the rows of any that were killed during a call."""
        pids = {index: pid for index, pid in enumerate(self._pids()) if pid}
        alive = [index for index, pid in pids.items() if _is_alive(pid)]
        for index in pids.keys() - alive:
            # Read the pid again, because a new worker may have just taken this index.
            if self._pids()[index] == pids[index]:
                self.table.buffer[index] = 0
                _PID.pack_into(self._memory, SIZE + index * _PID.size, 0)
        self.resize(len(alive))
        # Workers that join before the next count take the lowest indexes that are free.
        self.indexes_used = min(max(alive, default=0) + 1 + 4 * len(alive), MOST_THREADS)

    def _pids(self) -> tuple[int, ...]:
        return _PIDS.unpack_from(self._memory, SIZE)


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True
