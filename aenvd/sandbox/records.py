"""What a node remembers of its sandboxes across a restart, in SQLite."""

import sqlite3
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime, timedelta
from pathlib import Path
from typing import Literal

from attrs import Factory, frozen

from aenvd import formats
from aenvd.errors import DiskFull, StorageError
from aenvd.files import flush, storage_errors
from aenvd.sandbox.lifecycle import Cause, State
from aenvd.snap.manifest import Snapshot, now

STOPS_KEPT = timedelta(days=1)

# "default" pauses too, but such a pause is not kept for ever.
OnExpiry = Literal["pause", "kill", "default"]

_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS sandboxes (id TEXT PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS stops (sandbox TEXT NOT NULL, at REAL NOT NULL, record BLOB NOT NULL);
CREATE INDEX IF NOT EXISTS stops_by_sandbox ON stops (sandbox, at);
CREATE INDEX IF NOT EXISTS stops_by_time ON stops (at);
"""


@frozen
class Stop:
    cause: Cause
    outcome: State
    detail: str = ""
    at: datetime = Factory(now)


@frozen
class Options:
    """What its creator chose, and its forks inherit."""

    template_id: str
    template_name: str | None
    metadata: Mapping[str, str] = Factory(dict)
    on_expiry: OnExpiry = "default"


@frozen
class Record:
    id: str
    access_token: str
    options: Options
    # Paused: what it resumes from. Running: the sealed layers under `writable`.
    snapshot: Snapshot
    state: State = State.GONE
    started_at: datetime = Factory(now)
    end_at: datetime = Factory(now)
    writable: tuple[str, ...] = ()
    # While some of its bytes are only in the host's page cache: the ID of the boot that holds them.
    unflushed_in: str | None = None
    memory_lost: bool = False
    delete_at: datetime | None = None
    last_stop: Stop | None = None


class Records:
    """Calls block. A write survives a crash at once, and a power loss after `flush`."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "sandboxes.db"
        self._lock = threading.Lock()
        with self._errors():
            self._database = sqlite3.connect(self._path, check_same_thread=False)
            self._database.executescript(_SCHEMA)
        with storage_errors("flush the sandbox records"):
            flush(folder)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            kind = DiskFull if error.sqlite_errorcode == sqlite3.SQLITE_FULL else StorageError
            raise kind(f"could not use the sandbox records in {self._path}: {error}") from error

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._errors(), self._database:
            yield self._database

    def load(self) -> list[Record]:
        with self._transaction() as database:
            rows = database.execute("SELECT id, record FROM sandboxes").fetchall()
        return [formats.decode(Record, stored, f"the record of sandbox {id}") for id, stored in rows]

    def save(self, record: Record, stop: Stop | None = None) -> None:
        with self._transaction() as database:
            if record.state is State.GONE:
                database.execute("DELETE FROM sandboxes WHERE id = ?", (record.id,))
            else:
                database.execute("REPLACE INTO sandboxes VALUES (?, ?)", (record.id, formats.encode(record)))
            if stop:
                row = (record.id, stop.at.timestamp(), formats.encode(stop))
                database.execute("INSERT INTO stops VALUES (?, ?, ?)", row)

    def flush(self) -> None:
        # Outside the lock, so that nobody else waits for the disk. SQLite flushes its own checkpoints.
        with storage_errors("flush the sandbox records"):
            flush(self._path.with_name(self._path.name + "-wal"))

    def stops(self, sandbox_id: str, limit: int = 1000) -> list[Stop]:
        """Newest first."""
        with self._transaction() as database:
            query = "SELECT record FROM stops WHERE sandbox = ? ORDER BY at DESC LIMIT ?"
            rows = database.execute(query, (sandbox_id, limit)).fetchall()
        return [formats.decode(Stop, stored, "a record of a stop") for (stored,) in rows]

    def forget_old_stops(self) -> None:
        with self._transaction() as database:
            database.execute("DELETE FROM stops WHERE at < ?", ((now() - STOPS_KEPT).timestamp(),))

    def close(self) -> None:
        with self._lock:
            self._database.close()
