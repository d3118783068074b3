"""Exports stacks of layers as devices or files that a VMM can open, by calling the block workers."""

import base64
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

from attrs import Factory, define, frozen

from aenvd._util.files import storage_errors
from aenvd._util.pools import Pool, PoolBounds, Pools
from aenvd._util.tasks import despite_cancellation, in_thread, in_thread_despite_shortages
from aenvd.errors import StorageError
from aenvd.snap.block import ublk
from aenvd.snap.block.worker_pool import BlockWorker, ExportFault, WorkerPool
from aenvd.snap.block.worker_process import CallInterrupted
from aenvd.snap.format.manifest import Blob, Disk, Layers, Snapshot
from aenvd.snap.format.writable import recover
from aenvd.snap.remote.sources import Location
from aenvd.snap.store.leases import BlobLease
from aenvd.snap.store.store import Store


def _next_layer_name(writable: str) -> str:
    """The name of a disk's next writable layer.

    The names are numbered, so that after a crash all of a disk's layers can be found from the first name.
    """
    stem, _, number = writable.rpartition("-")
    return f"{stem}-{int(number) + 1}"


async def recover_layers(store: Store, writable: str, lease: BlobLease) -> Layers:
    """Seal and return the layers written to a disk that is no longer attached, starting at `writable`."""
    names = []
    with storage_errors("recover a disk"):
        # Lease every layer before opening any, so that the sweeper deletes none if one fails to open.
        while await in_thread(store.local.path(writable).exists):
            lease.add_name(writable)
            names.append(writable)
            writable = _next_layer_name(writable)
        return tuple(
            [
                await store.local.blob(name)
                for name in names
                if await in_thread(recover, store.local.path(name))
            ]
        )


class UblkDevice(NamedTuple):
    """A ublk device that a worker is serving, but that has no stack yet."""

    number: int
    worker: BlockWorker


@frozen
class Export:
    """A stack at a path that a VMM can open. `key` identifies the stack in calls to its worker."""

    path: Path  # a ublk device, a FUSE file, or a plain file
    worker: BlockWorker | None = None
    key: str = ""
    fault: ExportFault = Factory(ExportFault)

    async def touched(self) -> dict[str, list[int]]:
        """For each remote blob's name, the numbers of the chunks that have been read."""
        return dict(await self.worker.call("touched", key=self.key)) if self.worker else {}

    async def abandon_reads(self) -> None:
        """Fail the reads that wait for a remote store, since a killed VMM cannot exit until they end."""
        if self.worker:
            with suppress(StorageError):
                await despite_cancellation(self.worker.call("abandon_reads", key=self.key))


@define
class AttachedDisk:
    """A disk that an instance is using. `writable` is the name of the layer that takes its writes."""

    export: Export
    writable: str
    is_remote: bool  # some of the layers are not on this host, so a read may wait for the network
    _store: Store
    _lease: BlobLease

    async def _call(self, name: str, **arguments: object) -> object:
        assert self.export.worker
        return await despite_cancellation(self.export.worker.call(name, key=self.export.key, **arguments))

    async def seal(self) -> Blob | None:
        """Seal the writable layer and start the next. Returns the sealed layer, or None if it is empty.

        The guest must not be running.
        """
        next_layer = _next_layer_name(self.writable)
        self._lease.add_name(next_layer)
        if not await self._call("seal", next_writable=self._store.local.path(next_layer)):
            return None
        sealed, self.writable = self.writable, next_layer
        return await despite_cancellation(self._store.local.blob(sealed))

    async def replace(self, start: int, end: int, merged: Blob) -> None:
        await self._call("replace", start=start, end=end, merged=self._store.reader.locate(merged))

    async def defer_reads(self, mark: bytes) -> None:
        """Fill reads with placeholders instead of waiting for a remote store. Each starts with `mark`.

        The guest must not be running.
        """
        await self._call("defer_reads", mark=mark.hex())

    async def stop_deferring(self) -> bool:
        """Undo `defer_reads`. Returns whether any read got placeholders."""
        return bool(await self._call("stop_deferring"))


class Devices:
    """Exports stacks, and runs other work on layers in the block workers."""

    def __init__(
        self,
        store: Store,
        workers: WorkerPool,
        driver: ublk.Driver | None,
        mark: int,
        pools: Pools,
        bounds: PoolBounds,
    ) -> None:
        """Disks use ublk if there is a `driver`, and FUSE otherwise. `mark` labels this node's devices."""
        self._store, self._workers, self._driver, self._mark = store, workers, driver, mark
        self.uses_ublk = driver is not None
        self.stalls = workers.stalls
        # Spare ublk devices, pooled by size. Starting a device is the slowest part of opening a disk.
        self._spare_devices: Pool[int, UblkDevice] = Pool(
            pools,
            "devices",
            bounds if self.uses_ublk else PoolBounds(),
            self._ublk_device,
            lambda device: device.worker.serves_device(device.number),
            lambda device: in_thread(ublk.bypass_scheduler, device.number),
        )

    async def wait_until_ready(self) -> None:
        await self._workers.call("ping")

    def check_health(self) -> None:
        self._workers.check_health()

    def _locations(self, layers: Sequence[Blob]) -> list[Location]:
        return [self._store.reader.locate(layer) for layer in layers]

    @asynccontextmanager
    async def exported(
        self,
        layers: Layers,
        size: int = 0,
        writable: Path | None = None,
        owner: int = 0,
        device: UblkDevice | None = None,
    ) -> AsyncIterator[Export]:
        """Export a stack until the block ends. The caller must hold a lease on the layers.

        The export is read-only unless `writable` is given, and is a FUSE file unless `device` is given.
        """
        key = secrets.token_hex(8)
        async with nullcontext(device.worker) if device else self._workers.claim() as worker:
            access = {"writable": writable, "owner": owner, "device": device and device.number}
            opening = worker.call("open", key=key, layers=self._locations(layers), size=size, **access)
            fault = worker.faults[key] = ExportFault()
            try:
                node = await despite_cancellation(opening)
                try:
                    path = ublk.block_path(device.number) if device else worker.folder / str(node)
                    yield Export(path, worker, key, fault)
                finally:
                    with suppress(StorageError):  # if the worker has stopped, there is nothing to close
                        await despite_cancellation(worker.call("close", key=key))
            finally:
                worker.forget_export(key)

    @asynccontextmanager
    async def _added_device(self, worker: BlockWorker) -> AsyncIterator[int]:
        assert self._driver
        with storage_errors("add a ublk device"):
            number = await in_thread(self._driver.add, self._mark)
        try:
            yield number
        finally:
            await despite_cancellation(worker.forget_device(number))
            with storage_errors("delete a ublk device"):
                await despite_cancellation(in_thread_despite_shortages(self._driver.delete, number))

    @asynccontextmanager
    async def _ublk_device(self, size: int) -> AsyncIterator[UblkDevice]:
        async with self._workers.claim() as worker:
            while True:
                async with self._added_device(worker) as number:
                    try:
                        await despite_cancellation(worker.call("start_device", device=number, size=size))
                    except CallInterrupted:
                        if worker.stopped.is_set():
                            raise
                        continue  # the device may be half started, so give the successor a new one
                    yield UblkDevice(number, worker)
                    return

    @asynccontextmanager
    async def disk(self, disk: Disk, owner: int, lease: BlobLease) -> AsyncIterator[AttachedDisk]:
        """Attach a private, writable disk that the user ID `owner` may open.

        The new layers that take the disk's writes are added to `lease`, and outlive the block.
        """
        writable = f"{secrets.token_hex(12)}-0"
        lease.add_name(writable)
        async with (
            self._spare_devices.acquire(disk.size) if self.uses_ublk else nullcontext() as device,
            self.exported(disk.layers, disk.size, self._store.local.path(writable), owner, device) as export,
        ):
            is_remote = not all(location.path for location in self._locations(disk.layers))
            yield AttachedDisk(export, writable, is_remote, self._store, lease)

    async def prefetch(self, snapshot: Snapshot) -> None:
        """Start to fetch the remote chunks that a start of this snapshot is known to read."""
        remote = [blob for blob in snapshot.blobs() if not self._store.reader.locate(blob).path]
        if wanted := [
            (blob, snapshot.prefetch[blob.name]) for blob in remote if blob.name in snapshot.prefetch
        ]:
            await self._workers.call("prefetch", wanted=wanted)

    async def peek(self, layers: Layers, offset: int, length: int) -> tuple[int, bytes]:
        """Return the size of the device that the layers describe, and a short range of its bytes."""
        size, found = await self._workers.call(
            "peek", layers=self._locations(layers), offset=offset, length=length
        )
        return size, bytes.fromhex(found)

    async def extents(self, layers: Layers, max_count: int) -> bytes | None:
        """The layers' merged index (see `stack.list_extents`), or None if it has over `max_count` extents."""
        table = await self._workers.call("extents", layers=self._locations(layers), most=max_count)
        return None if table is None else base64.b64decode(table)

    async def gaps(self, layers: Layers) -> bytes:
        """The long ranges in which the layers have no data, as `stack.list_gaps` packs them."""
        return base64.b64decode(await self._workers.call("gaps", layers=self._locations(layers)))

    async def evict_covered(self, layers: Layers, names: Sequence[str]) -> None:
        """Drop from the page cache the parts of the layers in `names` that a higher layer covers."""
        await self._workers.call("evict_covered", layers=self._locations(layers), names=names)

    async def unpack(self, layers: Layers, target: Path) -> None:
        await self._workers.call("unpack", layers=self._locations(layers), target=target)

    async def merge(self, layers: Layers, lease: BlobLease) -> Blob:
        """Write one layer with the same content as `layers`, and flush it to disk."""
        name = lease.new_name()
        await self._workers.call("merge", layers=self._locations(layers), target=self._store.local.path(name))
        merged = await self._store.local.blob(name)
        await self._store.local.flush([merged])
        return merged
