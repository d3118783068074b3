"""Collects entries in memory, and writes them in batches. A failure to write fails no operation."""

import sqlite3
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import trio
from attrs import evolve

from aenvd import metrics
from aenvd._util.clock import now
from aenvd._util.files import MIB, storage_errors
from aenvd._util.tasks import background, despite_cancellation, in_thread, keep_running
from aenvd.config.schema import HistoryConfig
from aenvd.errors import StorageError
from aenvd.log import log
from aenvd.sandbox.database import Database
from aenvd.sandbox.history.changes import Change, deletion, load_changes
from aenvd.sandbox.history.entries import (
    FROM_GUESTS,
    KEPT,
    LIFECYCLE,
    UNDELIVERED_KEPT,
    Entry,
    Kind,
    Summary,
    in_order,
    microseconds,
)
from aenvd.sandbox.history.store import HistoryStore, Selection, history_path
from aenvd.sandbox.states import State

Result = TypeVar("Result")

# How long an entry may wait for its batch. Webhooks wait for lifecycle events, and no runner has a copy of
# an ended instance's output.
_PROMPT_KINDS, _PROMPT_SECONDS, _OTHER_SECONDS = (*LIFECYCLE, Kind.SERIAL), 1, 5
# The most that waits in memory, as it does while the disk is full. Guests' entries get only half of it.
_MAX_WAITING_BYTES, _ENTRY_OVERHEAD = 128 * MIB, 300
_CHANGES_DELETED_AT_ONCE = 100


def _weight(entry: Entry) -> int:
    return len(entry.content) + _ENTRY_OVERHEAD


class _Batch:
    def __init__(self) -> None:
        self.queues: dict[tuple[str, Kind], deque[Entry]] = {}
        self.summaries: dict[str, Summary] = {}
        self.change_ids: list[int] = []
        self._size = 0

    def entries(self) -> list[Entry]:
        return [entry for queue in self.queues.values() for entry in queue]

    def add(self, entry: Entry) -> bool:
        """Returns False if there is no room for the entry."""
        if self._size > _MAX_WAITING_BYTES // (2 if entry.kind in FROM_GUESTS else 1):
            metrics.HISTORY_DROPPED.inc()
            return False
        queue = self.queues.setdefault((entry.subject, entry.kind), deque())
        is_for_webhooks = entry.kind in LIFECYCLE
        if len(queue) == (UNDELIVERED_KEPT if is_for_webhooks else KEPT[entry.kind]):
            self._size -= _weight(queue.popleft())
            if is_for_webhooks:
                metrics.HISTORY_DROPPED.inc()
        queue.append(entry)
        self._size += _weight(entry)
        return True


class History:
    """Reads see an entry as soon as it is added. They raise StorageError if the database is unusable."""

    def __init__(self, folder: Path, config: HistoryConfig, database: Database) -> None:
        self.config, self._folder, self._database = config, folder, database
        self.events_written = trio.Event()  # whoever waits for this replaces it
        self.has_webhooks = False  # whether the last events' teams had any; the sender sets this
        self._store: HistoryStore | None = None
        self._batch, self._lock = _Batch(), trio.Lock()
        self._written_change_ids: list[int] = []
        self._waiting = trio.CancelScope()  # its deadline is when the next batch is due
        self._failure = ""

    def add(
        self, entries: Iterable[Entry], summary: Summary | None = None, *, may_wait: bool = False
    ) -> bool:
        """`summary` is that of the entries' sandbox. Returns whether there was room for them all."""
        has_room = True
        for entry in entries:
            if not self._batch.add(entry):
                has_room = False
                continue
            if summary:
                self._batch.summaries[summary.id] = summary
            delay = _PROMPT_SECONDS if entry.kind in _PROMPT_KINDS and not may_wait else _OTHER_SECONDS
            self._waiting.deadline = min(self._waiting.deadline, trio.current_time() + delay)
        return has_room

    def add_change(self, change: Change) -> None:
        """A change that finds no room stays in the sandboxes' database, for the next daemon."""
        # A start is stored already, so only a webhook would gain from an early batch.
        may_wait = change.summary.state is State.RUNNING and not self.has_webhooks
        if self.add(change.entries, change.summary, may_wait=may_wait):
            self._batch.change_ids.append(change.id)

    def _call_store(self, call: Callable[[HistoryStore], Result]) -> Result:
        try:
            self._store = self._store or HistoryStore(self._folder, self.config.max_size_mib * MIB)
            return call(self._store)
        except StorageError as error:
            code = getattr(error.__cause__, "sqlite_errorcode", 0) & 0xFF
            if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                self._set_aside(error)
            raise

    def _set_aside(self, error: StorageError) -> None:
        """Keep a corrupt database for its operator, so that the next use begins a new one."""
        path = history_path(self._folder)
        log.error(
            f"the history is corrupt, and begins again; the old one is {path}.corrupt", error=str(error)
        )
        self._close_store()
        with storage_errors("set the corrupt history aside"):
            for suffix in ("-wal", "-shm"):
                Path(f"{path}{suffix}").unlink(missing_ok=True)
            path.replace(f"{path}.corrupt")

    def _close_store(self) -> None:
        if store := self._store:
            self._store = None
            store.close()

    async def use_store(self, call: Callable[[HistoryStore], Result]) -> Result:
        """Run `call` in a thread. It does not see the entries that are still waiting for their batch."""
        async with self._lock:
            return await in_thread(self._call_store, call)

    async def flush(self) -> None:
        """Write what is waiting. If that fails, the entries wait on, and a warning is logged."""
        async with self._lock:
            batch, self._batch = self._batch, _Batch()
            entries, summaries = batch.entries(), batch.summaries.values()
            try:
                writing = in_thread(self._call_store, lambda store: store.write(entries, summaries))
                await despite_cancellation(writing)
            except StorageError as error:
                self._put_back(batch, error)
                return
            if self._failure:
                log.info("writing the history again")
            self._failure = ""
            self._written_change_ids += batch.change_ids
            if any(kind in LIFECYCLE for _, kind in batch.queues):
                self.events_written.set()

    def _put_back(self, batch: _Batch, error: StorageError) -> None:
        later, self._batch = self._batch, batch
        if all([batch.add(entry) for entry in later.entries()]):  # noqa: C419 (each must be tried)
            batch.change_ids += later.change_ids
        batch.summaries |= later.summaries
        self._waiting.deadline = min(self._waiting.deadline, trio.current_time() + _OTHER_SECONDS)
        if not self._failure:
            log.warning("cannot write the history, so its new entries wait in memory", error=str(error))
        self._failure = str(error)

    async def _delete_written_changes(self) -> None:
        if not (ids := [*self._written_change_ids]):
            return
        with suppress(StorageError):  # a row that stays is only added to the history once more
            await in_thread(self._database.save, None, None, {}, [deletion(*ids)])
            self._written_change_ids = list({*self._written_change_ids}.difference(ids))

    async def keep_writing(self) -> None:
        while True:
            with self._waiting:
                await trio.sleep_forever()
            self._waiting = trio.CancelScope()
            await self.flush()
            if len(self._written_change_ids) >= _CHANGES_DELETED_AT_ONCE:
                await self._delete_written_changes()

    def cutoff(self, *, of_acts: bool = False) -> int:
        """The time before which entries have expired. They are hidden at once, and are deleted later."""
        seconds = self.config.audit_retention_secs if of_acts else self.config.retention_secs
        return microseconds(now() - timedelta(seconds=seconds))

    async def delete_expired(self) -> None:
        await self._delete_written_changes()
        cutoffs = self.cutoff(), self.cutoff(of_acts=True)
        with suppress(StorageError):  # `flush` reports a database that cannot be written
            while await self.use_store(lambda store: store.delete_some_expired(*cutoffs)):
                pass

    async def summary(self, sandbox: str) -> Summary | None:
        """What is known of a sandbox, which may have ended or left."""
        return (await self.summaries({sandbox}))[sandbox]

    async def summaries(self, sandboxes: set[str]) -> dict[str, Summary | None]:
        """As `summary`, but it reads them all in one call to a thread."""
        async with self._lock:
            found = {id: self._batch.summaries.get(id) for id in sandboxes}
            if stored := [id for id, waiting in found.items() if not waiting]:
                found |= await in_thread(
                    self._call_store, lambda store: {id: store.summary(id) for id in stored}
                )
            return found

    async def entries(self, subject: str, kinds: Sequence[Kind]) -> list[Entry]:
        """A sandbox's or a webhook's entries, oldest first."""
        async with self._lock:
            found = await in_thread(self._call_store, lambda store: store.entries(subject, kinds))
            found += [entry for kind in kinds for entry in self._batch.queues.get((subject, kind), ())]
        cutoff, latest = self.cutoff(), {kind: deque[Entry](maxlen=KEPT[kind]) for kind in kinds}
        for entry in in_order(found):
            if entry.at >= cutoff:
                latest[entry.kind].append(entry)
        return in_order(entry for queue in latest.values() for entry in queue)

    async def select(self, wanted: Selection) -> list[Entry]:
        wanted = evolve(wanted, start=max(wanted.start, self.cutoff(of_acts=wanted.is_of_acts)))
        async with self._lock:
            found = await in_thread(self._call_store, lambda store: store.select(wanted))
            found += filter(wanted.matches, self._batch.entries())
        found = in_order(found)
        return (found if wanted.oldest_first else found[::-1])[: wanted.count]

    async def close(self) -> None:
        await self.flush()
        await self._delete_written_changes()
        await in_thread(self._close_store)


@asynccontextmanager
async def open_history(folder: Path, config: HistoryConfig, database: Database) -> AsyncIterator[History]:
    history = History(folder, config, database)
    try:
        for change in await in_thread(load_changes, database):
            history.add_change(change)
        await history.flush()
        async with background() as tasks:
            tasks.start_soon(keep_running, history.keep_writing)
            yield history
    finally:
        await despite_cancellation(history.close())
