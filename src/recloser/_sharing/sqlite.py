"""A store in a SQLite file, for the processes of one host."""

import os
import random
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from .store import HEARTBEAT, PRESENCE, Poll, Swap

T = TypeVar("T")

LOCK_PATIENCE = 1.0
UNUSED_AFTER = 60.0

# The rollback journal, not WAL: WAL's side files outlive a deleted database and corrupt the next.
_SCHEMA = """
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS records (
    namespace TEXT, key TEXT, record BLOB NOT NULL, expires REAL, news INTEGER NOT NULL,
    PRIMARY KEY (namespace, key));
CREATE INDEX IF NOT EXISTS records_by_news ON records (namespace, news);
CREATE INDEX IF NOT EXISTS records_by_expiry ON records (expires);
CREATE TABLE IF NOT EXISTS workers (
    namespace TEXT, worker TEXT, seen REAL NOT NULL, PRIMARY KEY (namespace, worker));
CREATE TABLE IF NOT EXISTS clock (id INTEGER PRIMARY KEY, lead REAL NOT NULL, used REAL NOT NULL);
"""

# A child forked in mid-transaction would believe for ever that its process holds the file's lock.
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

    def poll(self, worker: str, cursor: int) -> Poll:
        def look(db: sqlite3.Connection, now: float) -> tuple[Poll, bool]:
            present = dict(
                db.execute(
                    "SELECT worker, seen FROM workers WHERE namespace = ? AND seen > ?",
                    (self._namespace, now - PRESENCE),
                )
            )
            news = dict(
                db.execute(
                    "SELECT key, news FROM records WHERE namespace = ? AND news > ?",
                    (self._namespace, cursor),
                )
            )
            latest, workers = max(news.values(), default=cursor), len({*present, worker})
            is_due = abs(now - present.get(worker, 0.0)) >= HEARTBEAT
            return Poll(now, latest, list(news), workers, worker in present), is_due

        def beat(db: sqlite3.Connection, now: float) -> None:
            used = time.monotonic()
            db.execute("REPLACE INTO clock VALUES (1, ?, ?)", (_lead(db), used))
            db.execute("REPLACE INTO workers VALUES (?, ?, ?)", (self._namespace, worker, now))
            db.execute("DELETE FROM workers WHERE abs(seen - ?) > ?", (now, PRESENCE))
            db.execute("DELETE FROM records WHERE expires < ?", (now,))

        poll, is_due = self._transact("BEGIN", look)
        if is_due:
            self._transact("BEGIN IMMEDIATE", beat)
        return poll

    def read(self, keys: Sequence[str]) -> list[bytes | None]:
        return self._transact("BEGIN", lambda db, now: [self._get(db, key, now) for key in keys])

    def swap(self, swaps: Sequence[Swap]) -> list[bool]:
        def swap_one(db: sqlite3.Connection, now: float, swap: Swap) -> bool:
            if self._get(db, swap.key, now) != swap.old:
                return False
            news = 0
            if swap.announce:
                query = "SELECT coalesce(max(news), 0) FROM records WHERE namespace = ?"
                news = max(db.execute(query, (self._namespace,)).fetchone()[0] + 1, int(now * 1e6))
            db.execute(
                "INSERT INTO records VALUES (?, ?, ?, ?, ?) ON CONFLICT (namespace, key) DO UPDATE"
                " SET record = excluded.record, expires = excluded.expires,"
                " news = max(news, excluded.news)",
                (self._namespace, swap.key, swap.new, swap.life and now + swap.life, news),
            )
            return True

        return self._transact(
            "BEGIN IMMEDIATE", lambda db, now: [swap_one(db, now, swap) for swap in swaps]
        )

    def leave(self, worker: str) -> None:
        query = "DELETE FROM workers WHERE namespace = ? AND worker = ?"
        self._transact(
            "BEGIN IMMEDIATE", lambda db, _: db.execute(query, (self._namespace, worker))
        )

    def close(self) -> None:
        with _not_forking:
            if self._open is not None:
                self._open[0].close()
                self._open = None

    def _get(self, db: sqlite3.Connection, key: str, now: float) -> bytes | None:
        row = db.execute(
            "SELECT CAST(record AS BLOB) FROM records"
            " WHERE namespace = ? AND key = ? AND (expires IS NULL OR expires >= ?)",
            (self._namespace, key, now),
        ).fetchone()
        return row[0] if row else None

    def _transact(self, begin: str, work: Callable[[sqlite3.Connection, float], T]) -> T:
        # SQLite's own wait for a lock would block every greenlet of a gevent worker.
        give_up = time.monotonic() + LOCK_PATIENCE
        while True:
            try:
                with _not_forking, self._connect() as db:
                    db.execute(begin)
                    return work(db, _lead(db) + time.monotonic())
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > give_up:
                    raise
            time.sleep(random.uniform(0.0005, 0.003))

    def _connect(self) -> sqlite3.Connection:
        if self._open is not None:
            db, path, opened = self._open
            if path.exists() and os.path.samestat(opened, path.stat()):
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


def _lead(db: sqlite3.Connection) -> float:
    """The file's clock, less the host's monotonic one.

    It is set from the wall clock only while nobody uses the file, as after a reboot, so a step of
    the wall clock moves no deadline.
    """
    row = db.execute("SELECT lead, used FROM clock").fetchone()
    if row and 0 <= time.monotonic() - row[1] < UNUSED_AFTER:
        return float(row[0])
    return time.time() - time.monotonic()
