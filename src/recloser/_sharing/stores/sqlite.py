"""A store in a SQLite file, for the processes of one host.

Each operation is one statement with one row. sqlite3 lets go of the GIL at every step, and a busy
worker keeps it for 5 ms each time: a longer transaction would hold the file's lock all that while.
"""

import os
import random
import sqlite3
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from .protocol import HEARTBEAT, PRESENCE, Poll, Swap

LOCK_TIMEOUT = 1.0
FORGOTTEN_AFTER = 60.0

# The rollback journal, not WAL: WAL's side files outlive a deleted database and corrupt the next.
_SCHEMA = """
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS records (
    namespace TEXT, key TEXT, record BLOB NOT NULL, expires REAL, news INTEGER NOT NULL,
    PRIMARY KEY (namespace, key));
CREATE INDEX IF NOT EXISTS records_by_news ON records (namespace, news);
CREATE TABLE IF NOT EXISTS workers (
    namespace TEXT, worker TEXT, seen REAL NOT NULL, lead REAL NOT NULL,
    PRIMARY KEY (namespace, worker));
CREATE TABLE IF NOT EXISTS notes (worker TEXT PRIMARY KEY, note TEXT NOT NULL);
"""

# The file's clock is the host's monotonic clock plus an offset (the column `lead`), which workers
# copy from each other. Only the first worker takes it from the wall clock, so a jump in the wall
# clock moves no deadline.
_POLL = f"""
SELECT
    (SELECT min(lead) FROM workers WHERE abs(:tick - seen) < {FORGOTTEN_AFTER}),
    (SELECT abs(:tick - seen) FROM workers WHERE namespace = :namespace AND worker = :worker),
    (SELECT count(*) FROM workers
        WHERE namespace = :namespace AND worker != :worker AND abs(:tick - seen) < {PRESENCE}),
    max(news), group_concat(key, ' ')
FROM records WHERE namespace = :namespace AND news > :cursor
"""

_NOTES = f"""
SELECT group_concat(note, char(10)) FROM notes JOIN workers USING (worker)
WHERE namespace = :namespace AND abs(:tick - seen) < {PRESENCE}
"""

_RECORD = """(SELECT CAST(record AS BLOB) FROM records
    WHERE namespace = :namespace AND key = {key} AND coalesce(expires >= :now, 1))"""

_SWAP = f"""
INSERT INTO records
WITH swaps (wanted, old, new, life, announce) AS (VALUES {{rows}})
SELECT :namespace, wanted, new, :now + life, announce * max(
    CAST(:now * 1e6 AS INTEGER),
    (SELECT coalesce(max(news), 0) + 1 FROM records WHERE namespace = :namespace))
FROM swaps WHERE old IS {_RECORD.format(key="wanted")}
ON CONFLICT (namespace, key) DO UPDATE
SET record = excluded.record, expires = excluded.expires, news = max(news, excluded.news)
"""

# A child forked in mid-statement would believe for ever that its process holds the file's lock.
_not_forking = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_not_forking.acquire,
        after_in_parent=_not_forking.release,
        after_in_child=_not_forking.release,
    )


class SQLiteStore:
    """One namespace in a file.

    Args:
        locate: Gives the file's path, having made its directory if that is Recloser's own.
    """

    def __init__(self, locate: Callable[[], Path], namespace: str) -> None:
        self._locate, self._namespace = locate, namespace
        self._open: tuple[sqlite3.Connection, Path, os.stat_result] | None = None
        self._clock_offset = time.time() - time.monotonic()
        self._sweep_at = 0.0

    def poll(self, worker: str, cursor: int, note: bytes | None = None) -> Poll:
        tick = time.monotonic()
        me = {"worker": worker, "tick": tick}
        (offset, silence, others, latest, news), _ = self._run(_POLL, me | {"cursor": cursor})
        self._clock_offset = self._clock_offset if offset is None else float(offset)
        if silence is None or silence >= HEARTBEAT:
            beat = "REPLACE INTO workers VALUES (:namespace, :worker, :tick, :lead)"
            self._run(beat, me | {"lead": self._clock_offset})
        if note is not None:
            self._run("REPLACE INTO notes VALUES (:worker, :note)", me | {"note": note.decode()})
        if tick >= self._sweep_at:
            self._run(f"DELETE FROM workers WHERE abs(:tick - seen) > {FORGOTTEN_AFTER}", me)
            self._run("DELETE FROM notes WHERE worker NOT IN (SELECT worker FROM workers)", {})
            self._run("DELETE FROM records WHERE expires < :now", {})
            self._sweep_at = tick + FORGOTTEN_AFTER
        keys = news.split() if news else []
        now = tick + self._clock_offset
        return Poll(now, latest or cursor, keys, others + 1, silence is not None)

    def notes(self) -> list[bytes]:
        (lines,), _ = self._run(_NOTES, {"tick": time.monotonic()})
        return list(str(lines or "").encode().splitlines())

    def read(self, keys: Sequence[str]) -> list[bytes | None]:
        named = {f"key{number}": key for number, key in enumerate(keys)}
        columns = ", ".join(_RECORD.format(key=f":{name}") for name in named)
        return list(self._run(f"SELECT {columns}", named)[0])

    def swap(self, swaps: Sequence[Swap]) -> list[bool]:
        rows = [
            {f"{field}{number}": value for field, value in swap._asdict().items()}
            for number, swap in enumerate(swaps)
        ]
        marks = ", ".join(f"(:{', :'.join(row)})" for row in rows)
        values = {name: value for row in rows for name, value in row.items()}
        if self._run(_SWAP.format(rows=marks), values)[1] == len(swaps):
            return [True] * len(swaps)
        stored = self.read([swap.key for swap in swaps])
        return [now == swap.new for now, swap in zip(stored, swaps, strict=True)]

    def leave(self, worker: str) -> None:
        leave = "DELETE FROM workers WHERE namespace = :namespace AND worker = :worker"
        self._run(leave, {"worker": worker})

    def close(self) -> None:
        with _not_forking:
            if self._open is not None:
                self._open[0].close()
                self._open = None

    def _run(self, statement: str, values: Mapping[str, object]) -> tuple[Any, int]:
        """Run a statement, and return its first row and the number of rows that it changed."""
        # SQLite's own wait for a lock would block every greenlet of a gevent worker.
        give_up = time.monotonic() + LOCK_TIMEOUT
        while True:
            always = {"namespace": self._namespace, "now": time.monotonic() + self._clock_offset}
            try:
                with _not_forking:
                    cursor = self._connect().execute(statement, {**always, **values})
                    return cursor.fetchone(), cursor.rowcount
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > give_up:
                    raise
            time.sleep(random.uniform(0.0005, 0.003))

    def _connect(self) -> sqlite3.Connection:
        if self._open is not None:
            db, path, opened = self._open
            with suppress(FileNotFoundError):
                if os.path.samestat(opened, path.stat()):
                    return db
            self.close()
        path = self._locate()
        # Closing any descriptor of the file drops this process's locks on it, so never reopen it.
        if not path.exists():
            path.touch(0o600)
        opened = path.stat()
        db = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
        try:
            db.executescript(_SCHEMA)
        except sqlite3.Error:
            db.close()
            raise
        self._open = db, path, opened
        return db
