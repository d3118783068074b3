"""The repository's garbage collector. Any node may run it at any time; blobs.py says why that is safe."""

import json
import time
from itertools import islice

from aenvd import formats
from aenvd.snap.blobs import BLOBS, CHUNKS, PINS, SWEEP_LIFETIME, SWEEPS, blob_key, blob_name, in_parallel
from aenvd.snap.catalog import DERIVED, TEMPLATES, Derived, Template
from aenvd.snap.objects import Listed, ObjectStore

_BATCH = 10_000
# Timestamps may be as coarse as a second, so an object this fresh could change without showing it.
_SETTLED_AFTER = 60


class Collector:
    """Calls block. A record that cannot be read stops a run before anything is deleted."""

    def __init__(self, objects: ObjectStore, node: str) -> None:
        self._objects = objects
        self._announcement = SWEEPS + node
        # What each record refers to, so that only the changed ones are read again.
        self._references: dict[Listed, tuple[str | None, frozenset[str]]] = {}

    def _read(self, listed: Listed) -> tuple[str | None, frozenset[str]]:
        """The blob that keeps a record alive (None if it needs none), and those that it keeps alive."""
        if known := self._references.get(listed):
            return known
        stored = self._objects.get(listed.key)
        if stored is None:
            return None, frozenset()
        if listed.key.startswith(TEMPLATES):
            builds = formats.decode(Template, stored.content, listed.key).builds.values()
            return None, frozenset(blob.name for build in builds for blob in build.blobs())
        derived = formats.decode(Derived, stored.content, listed.key)
        return derived.owner, frozenset(blob.name for blob in derived.snapshot.blobs())

    def _mark(self) -> tuple[set[str], list[str]]:
        """The live blobs, and the keys of the derived snapshots whose owner is not among them."""
        # Pins first: a commit drops its pins only after it has written its record.
        live = {blob_name(key) for key, _ in self._objects.list(PINS)}
        records = [*self._objects.list(TEMPLATES), *self._objects.list(DERIVED)]
        references = dict(zip(records, in_parallel(self._read, records), strict=True))
        settled = time.time() - _SETTLED_AFTER
        self._references = {
            listed: found for listed, found in references.items() if listed.modified < settled
        }
        orphaned = []
        for listed, (owner, names) in references.items():
            if owner is None or owner in live:
                live |= names
            else:
                orphaned.append(listed.key)
        return live, orphaned

    def run(self) -> int:
        """Delete what nothing refers to. Returns the number of blobs deleted."""
        self._objects.delete(self._announcement)  # left by a crash
        stored = {blob_name(key) for folder in (BLOBS, CHUNKS) for key, _ in self._objects.list(folder)}
        live, orphaned = self._mark()
        in_parallel(self._objects.delete, orphaned)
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
