"""`aenvd verify`: checks every record and layer in the repository and on this node, and changes nothing."""

import hashlib
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial

from attrs import Factory, define

from aenvd._util import serialization
from aenvd._util.files import MIB
from aenvd._util.tasks import in_parallel
from aenvd.config.schema import Config
from aenvd.errors import DataLost, SetupError, StorageError
from aenvd.sandbox.database import database_path
from aenvd.sandbox.model import Point, Record
from aenvd.snap.format.manifest import DIGEST_PREFIX, Blob, Snapshot
from aenvd.snap.remote.sources import open_objects
from aenvd.snap.repo.backends.objects import ObjectStore
from aenvd.snap.repo.blobs import CHUNK_SIZE, blob_key, digest_of
from aenvd.snap.repo.catalog import Derived, Template
from aenvd.snap.repo.gc import collector_version_in
from aenvd.snap.repo.layout import CHUNKS, COLLECTOR_VERSION, DERIVED, RECOVERY, TEMPLATES
from aenvd.snap.repo.recovery import RecoveryContents
from aenvd.snap.store.integrity import check_file, stored_checksum

_READ_SIZE = 32 * CHUNK_SIZE


@define
class Inventory:
    """What the stored records refer to: each blob, with the names of the records that use it."""

    records: int = 0
    faults: set[str] = Factory(set)
    users: defaultdict[Blob, set[str]] = Factory(lambda: defaultdict(set))

    def add(self, user: str, read: Callable[[], list[Snapshot]]) -> None:
        self.records += 1
        try:
            for snapshot in read():
                for blob in snapshot.blobs():
                    self.users[blob].add(user)
        except StorageError as error:
            self.faults.add(str(error))


def _read_repository_record(objects: ObjectStore, key: str) -> list[Snapshot]:
    if (stored := objects.get(key)) is None:
        return []
    if key == COLLECTOR_VERSION:
        collector_version_in(stored.content)
        return []
    if key.startswith(TEMPLATES):
        return list(serialization.decode(Template, stored.content, key).builds.values())
    if key.startswith(RECOVERY):
        return list(serialization.decode(RecoveryContents, stored.content, key).contents.values())
    return [serialization.decode(Derived, stored.content, key).snapshot]


def _read_node_record(table: str, id: str, stored: bytes) -> list[Snapshot]:
    if table == "sandboxes":
        record = serialization.decode(Record, stored, f"the record of sandbox {id}")
        return [record.snapshot, *([record.flushed.snapshot] if record.flushed else [])]
    return list(filter(None, [serialization.decode(Point, stored, f"the record of point {id}").content]))


def _take_inventory(config: Config, objects: ObjectStore) -> Inventory:
    inventory, path = Inventory(), database_path(config.sandbox_store)
    for folder in (TEMPLATES, DERIVED, RECOVERY):
        for key, _ in objects.list(folder):
            user = f"template {key.rpartition('/')[2]}" if folder == TEMPLATES else key
            inventory.add(user, partial(_read_repository_record, objects, key))
    if not path.exists():
        return inventory
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as database:
            problems = [text for (text,) in database.execute("PRAGMA integrity_check") if text != "ok"]
            inventory.faults.update(f"{path} is corrupt: {text}" for text in problems)
            for table, kind in (("sandboxes", "sandbox"), ("points", "point")):
                for id, stored in database.execute(f"SELECT id, record FROM {table}").fetchall():
                    inventory.add(f"{kind} {id}", partial(_read_node_record, table, id, stored))
    except (sqlite3.Error, UnicodeDecodeError) as error:
        inventory.faults.add(f"{path} is corrupt: {error}")
    return inventory


def _check_blob(objects: ObjectStore, blob: Blob) -> None:
    whole, hashes = hashlib.sha256(), bytearray()
    for start in range(0, blob.size, _READ_SIZE):
        whole.update(data := objects.read(blob_key(blob.name), start, min(_READ_SIZE, blob.size - start)))
        for at in range(0, len(data), CHUNK_SIZE):
            hashes += hashlib.sha256(data[at : at + CHUNK_SIZE]).digest()
    if DIGEST_PREFIX + whole.hexdigest() != blob.name:
        raise DataLost(f"layer {blob.name} is corrupt in the repository")
    stored = objects.get(blob_key(blob.name, CHUNKS))
    if not stored or stored.content != hashes or digest_of(stored.content) != blob.chunks:
        raise DataLost(f"the hashes of layer {blob.name} are corrupt or missing in the repository")


def verify(config: Config) -> Iterator[str]:
    """Yield a line for each fault, and then one line of summary."""
    objects, local_layers = open_objects(config), config.sandbox_store / "layers"

    def fault_of(blob: Blob) -> str | None:
        try:
            if blob.is_local:
                check_file(blob, local_layers / blob.name)
            elif not blob.registry:
                _check_blob(objects, blob)
        except StorageError as error:
            return str(error)
        return None

    inventory = _take_inventory(config, objects)
    if not inventory.records and not inventory.faults:
        raise SetupError(f"there is nothing to verify in {config.home} or its repository; set --config")
    bad = {
        blob: fault
        for blob, fault in zip(inventory.users, in_parallel(fault_of, inventory.users), strict=True)
        if fault
    }
    # A running daemon may have deleted a layer, and the records that used it, since the inventory was taken.
    # So take a second inventory, and report only the bad layers that are still in use.
    still_used = _take_inventory(config, objects).users if bad else {}
    faults = sorted(inventory.faults)
    faults += [
        f"{fault}; it is used by {', '.join(sorted(still_used[blob]))}"
        for blob, fault in bad.items()
        if blob in still_used
    ]
    yield from faults
    size = sum(blob.size for blob in inventory.users if not blob.registry) // MIB
    verdict = f"{len(faults)} faults" if faults else "ok"
    summary = f"{verdict}: {inventory.records} records, and {len(inventory.users)} layers of {size} MiB"
    local = [blob for blob in inventory.users if blob.is_local and blob not in bad]
    if unchecked := sum(not stored_checksum(local_layers / blob.name) for blob in local):
        summary += f"; {unchecked} of the layers have no checksum, so only their sizes were checked"
    yield summary
