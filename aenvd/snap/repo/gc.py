"""The repository's garbage collector. Any node may run it at any time; blobs.py says why that is safe."""

import json
import math
import time
from itertools import islice
from typing import NamedTuple

from aenvd._util import serialization
from aenvd._util.tasks import in_parallel
from aenvd.errors import DataLost, StorageError
from aenvd.snap.repo.backends.objects import ListedObject, ObjectStore, SwapAttempts
from aenvd.snap.repo.blobs import SWEEP_LIFETIME, blob_key, blob_name
from aenvd.snap.repo.catalog import Derived, Template
from aenvd.snap.repo.layout import (
    BLOBS,
    BUILDS,
    CHUNKS,
    COLLECTOR_VERSION,
    DERIVED,
    PINS,
    RECOVERY,
    REQUESTS,
    REQUESTS_RETENTION_SECONDS,
    RETENTION_SECONDS,
    REVOKED_SESSIONS,
    SWEEPS,
    TEMPLATES,
    UPLOADS,
)
from aenvd.snap.repo.recovery import RecoveryContents, RecoveryRecords

# Raise this whenever a record gains a way to refer to a blob. A collector that did not know the new way would
# delete that blob during a rolling upgrade.
VERSION = 2

_BATCH = 10_000
# A record is cached only once it is this many seconds old. Timestamps may be as coarse as a second, so a
# newer record could change while its timestamp stays the same.
_SETTLED_AFTER = 60


class _References(NamedTuple):
    names: frozenset[str]  # the blobs and builds that a record keeps alive
    owner: str | None = None  # the blob or build that keeps the record alive after `kept_until`
    kept_until: float = math.inf


def collector_version_in(content: bytes) -> int:
    try:
        return int(json.loads(content)["format"])
    except (ValueError, KeyError, TypeError) as error:
        raise DataLost(f"{COLLECTOR_VERSION} is corrupt: {error}") from error


def stop_older_collectors(objects: ObjectStore) -> None:
    """A node calls this before it stores anything. It blocks."""
    attempts, content = SwapAttempts(objects, COLLECTOR_VERSION), json.dumps({"format": VERSION}).encode()
    while not (stored := attempts.read()) or collector_version_in(stored.content) < VERSION:
        if objects.swap(COLLECTOR_VERSION, stored.version if stored else None, content):
            return


class Collector:
    """A mark-and-sweep collector. Its methods block.

    If any record cannot be read, the run stops before it deletes a blob.
    """

    def __init__(self, objects: ObjectStore, node: str) -> None:
        self._objects = objects
        self._announcement = SWEEPS + node
        # What each record refers to, so that the next run reads only the records that have changed.
        self._references: dict[ListedObject, _References] = {}

    def _read(self, listed: ListedObject) -> _References:
        if known := self._references.get(listed):
            return known
        stored = self._objects.get(listed.key)
        if stored is None:
            return _References(frozenset())
        if listed.key == COLLECTOR_VERSION:
            if collector_version_in(stored.content) > VERSION:
                raise StorageError("a newer release uses this repository, so only its nodes collect garbage")
            return _References(frozenset())
        if listed.key.startswith(TEMPLATES):
            builds = serialization.decode(Template, stored.content, listed.key).builds
            if not builds and listed.modified < time.time() - RETENTION_SECONDS:
                # A record with no builds is what deleting a template's last tag leaves.
                self._objects.delete(listed.key)
            blobs = (blob.name for build in builds.values() for blob in build.blobs())
            return _References(frozenset([*builds, *blobs]))
        if listed.key.startswith(RECOVERY):
            record = serialization.decode(RecoveryContents, stored.content, listed.key)
            names = frozenset(blob.name for content in record.contents.values() for blob in content.blobs())
            return _References(names, kept_until=record.kept_until.timestamp())
        derived = serialization.decode(Derived, stored.content, listed.key)
        names = frozenset([derived.snapshot.id, *(blob.name for blob in derived.snapshot.blobs())])
        return _References(names, derived.owner, derived.kept_until.timestamp() if derived.kept_until else 0)

    def _mark(self) -> tuple[set[str], list[str]]:
        """Return the names of the live blobs and builds, and the keys of the records to delete."""
        # List pins before records. A commit writes its record before it drops its pins, so this order always
        # sees either the pins or the record.
        live = {blob_name(key) for key, _ in self._objects.list(PINS)}
        records = [each for folder in (TEMPLATES, DERIVED, RECOVERY) for each in self._objects.list(folder)]
        references = dict(zip(records, in_parallel(self._read, records), strict=True))
        now = time.time()
        self._references = {
            listed: found
            for listed, found in references.items()
            if found.names and listed.modified < now - _SETTLED_AFTER
        }
        while kept := [
            listed for listed, found in references.items() if found.kept_until > now or found.owner in live
        ]:
            for listed in kept:
                live |= references.pop(listed).names
        return live, [listed.key for listed in references]

    def _expired(self) -> list[str]:
        lifetimes = dict.fromkeys([UPLOADS, BUILDS, REVOKED_SESSIONS], RETENTION_SECONDS)
        lifetimes[REQUESTS] = REQUESTS_RETENTION_SECONDS
        return [
            key
            for kind, seconds in lifetimes.items()
            for key, modified in self._objects.list(kind)
            if modified < time.time() - seconds
        ]

    def _delete_record(self, key: str) -> None:
        if key.startswith(RECOVERY):  # its node may have come back, and renewed it, since it was read
            RecoveryRecords(self._objects).delete_if_expired(key)
        else:
            self._objects.delete(key)

    def run(self) -> int:
        """Delete what nothing refers to. Returns the number of blobs deleted."""
        self._objects.delete(self._announcement)  # in case a crash left this node's announcement behind
        stored = {blob_name(key) for folder in (BLOBS, CHUNKS) for key, _ in self._objects.list(folder)}
        live, orphaned = self._mark()
        in_parallel(self._delete_record, [*orphaned, *self._expired()])
        candidates, deleted = iter(stored - live), 0
        while batch := set(islice(candidates, _BATCH)):
            deleted += self._sweep(batch)
        return deleted

    def _sweep(self, candidates: set[str]) -> int:
        stop_at = time.monotonic() + SWEEP_LIFETIME / 2

        def delete(name: str) -> bool:
            if time.monotonic() > stop_at:
                return False
            self._objects.delete(blob_key(name))
            self._objects.delete(blob_key(name, CHUNKS))
            return True

        self._objects.put(self._announcement, json.dumps(sorted(candidates)).encode())
        try:
            return sum(in_parallel(delete, candidates - self._mark()[0]))
        finally:
            self._objects.delete(self._announcement)
