"""Leases on stacks as a VMM can open them."""

import base64
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import trio
from attrs import Factory, define, frozen

from aenvd.errors import StorageError
from aenvd.files import storage_errors
from aenvd.pools import Bounds, Pool, Pools
from aenvd.snap import ublk
from aenvd.snap.manifest import Blob, Disk, Layers, Snapshot
from aenvd.snap.sources import Location
from aenvd.snap.store import Holder, Store
from aenvd.snap.workers import Fault, WorkerProcess, Workers
from aenvd.snap.writable import recover
from aenvd.tasks import despite_cancellation, in_thread

_TRIM_INTERVAL = 10


def _successor(writable: str) -> str:
    """A disk's writable layers are numbered, so after a crash the first leads to all the rest."""
    stem, _, number = writable.rpartition("-")
    return f"{stem}-{int(number) + 1}"


async def recover_layers(store: Store, writable: str, holder: Holder) -> Layers:
    """All that was written to a disk that is no longer attached, from its layer `writable` on."""
    names = []
    with storage_errors("recover a disk"):
        # All are held before any is opened, so that none is swept away if one cannot be.
        while await in_thread(store.local_path(writable).exists):
            holder.add_name(writable)
            names.append(writable)
            writable = _successor(writable)
        return tuple(
            [
                await store.local_blob(name)
                for name in names
                if await in_thread(recover, store.local_path(name))
            ]
        )


@frozen
class Export:
    path: Path  # a ublk device, a FUSE file, or a plain file
    worker: WorkerProcess | None = None
    key: str = ""
    ublk_device: int | None = None
    fault: Fault = Factory(Fault)

    async def touched(self) -> dict[str, list[int]]:
        """By blob, the remote chunks that have been read."""
        return dict(await self.worker.call("touched", key=self.key)) if self.worker else {}

    async def abandon_reads(self) -> None:
        """A killed process cannot exit while one of its reads waits for a store."""
        if self.worker:
            with suppress(StorageError):
                await self.worker.call("abandon_reads", key=self.key)


@define
class AttachedDisk:
    export: Export
    writable: str
    _store: Store
    _holder: Holder

    async def _call(self, name: str, **arguments: object) -> object:
        assert self.export.worker
        return await despite_cancellation(self.export.worker.call(name, key=self.export.key, **arguments))

    async def seal(self) -> Blob | None:
        """What was written since the last seal, as a layer. The guest must not be running."""
        if self.export.ublk_device is not None:
            with storage_errors("flush a disk"):
                await in_thread(ublk.write_back, self.export.ublk_device, wait=True)
        following = _successor(self.writable)
        self._holder.add_name(following)
        if not await self._call("seal", next_writable=self._store.local_path(following)):
            return None
        sealed, self.writable = self.writable, following
        return await despite_cancellation(self._store.local_blob(sealed))

    async def replace(self, start: int, end: int, merged: Blob) -> None:
        await self._call("replace", start=start, end=end, merged=self._store.locate(merged))

    async def keep_trimming(self) -> None:
        while self.export.ublk_device is not None:
            await trio.sleep(_TRIM_INTERVAL)
            with suppress(OSError):  # a broken device is reported as its fault
                await in_thread(ublk.write_back, self.export.ublk_device, wait=False)


class Devices:
    def __init__(
        self, store: Store, workers: Workers, ublk_mark: int | None, pools: Pools, bounds: Bounds
    ) -> None:
        """Disks go through ublk if `ublk_mark` is given, and through FUSE otherwise."""
        self._store, self._workers, self._ublk_mark = store, workers, ublk_mark
        self.uses_ublk = ublk_mark is not None
        self._reserved = Pool(pools, "devices", bounds if self.uses_ublk else Bounds(), self._ublk_device)

    async def wait_until_ready(self) -> None:
        await self._workers.call("ping")

    def _locations(self, layers: Sequence[Blob]) -> list[Location]:
        return [self._store.locate(layer) for layer in layers]

    @asynccontextmanager
    async def exported(
        self,
        layers: Layers,
        size: int = 0,
        writable: Path | None = None,
        owner: int = 0,
        device: int | None = None,
    ) -> AsyncIterator[Export]:
        """Read-only and through FUSE, unless told otherwise. The caller must hold the layers."""
        key = secrets.token_hex(8)
        async with self._workers.lease() as worker:
            access = {"writable": writable, "owner": owner, "device": device}
            opening = worker.call("open", key=key, layers=self._locations(layers), size=size, **access)
            fault = worker.faults[key] = Fault()
            try:
                node = await despite_cancellation(opening)
                try:
                    path = worker.folder / str(node) if device is None else ublk.block_path(device)
                    yield Export(path, worker, key, device, fault)
                finally:
                    with suppress(StorageError):  # a dead worker has nothing open
                        await despite_cancellation(worker.call("close", key=key))
            finally:
                del worker.faults[key]

    @asynccontextmanager
    async def _ublk_device(self, mark: int | None) -> AsyncIterator[int | None]:
        if mark is None:
            yield None
            return
        with storage_errors("add a ublk device"):
            device = await in_thread(ublk.add_device, mark)
        try:
            yield device
        finally:
            with storage_errors("delete a ublk device"):
                await despite_cancellation(in_thread(ublk.delete_device, device))

    @asynccontextmanager
    async def disk(self, disk: Disk, owner: int, holder: Holder) -> AsyncIterator[AttachedDisk]:
        """A private, writable disk for user `owner`. Its new layers outlive the block, in `holder`."""
        writable = f"{secrets.token_hex(12)}-0"
        holder.add_name(writable)
        async with (
            self._reserved.lease(self._ublk_mark) as device,
            self.exported(disk.layers, disk.size, self._store.local_path(writable), owner, device) as export,
        ):
            yield AttachedDisk(export, writable, self._store, holder)

    async def prefetch(self, snapshot: Snapshot) -> None:
        """Begin to fetch the chunks that its start is known to touch."""
        remote = [blob for blob in snapshot.blobs() if not self._store.locate(blob).path]
        if wanted := [
            (blob, snapshot.prefetch[blob.name]) for blob in remote if blob.name in snapshot.prefetch
        ]:
            await self._workers.call("prefetch", wanted=wanted)

    async def peek(self, layers: Layers, offset: int, length: int) -> tuple[int, bytes]:
        """The size of the device that the layers describe, and a few of its bytes."""
        size, found = await self._workers.call(
            "peek", layers=self._locations(layers), offset=offset, length=length
        )
        return size, bytes.fromhex(found)

    async def extents(self, layers: Layers, most: int) -> bytes | None:
        """See `stack.list_extents`."""
        table = await self._workers.call("extents", layers=self._locations(layers), most=most)
        return None if table is None else base64.b64decode(table)

    async def gaps(self, layers: Layers) -> bytes:
        """See `stack.list_gaps`."""
        return base64.b64decode(await self._workers.call("gaps", layers=self._locations(layers)))

    async def unpack(self, layers: Layers, target: Path) -> None:
        await self._workers.call("unpack", layers=self._locations(layers), target=target)

    async def merge(self, layers: Layers, holder: Holder) -> Blob:
        """One durable layer with the same content as `layers`."""
        name = holder.new_name()
        await self._workers.call("merge", layers=self._locations(layers), target=self._store.local_path(name))
        merged = await self._store.local_blob(name)
        await self._store.flush([merged])
        return merged
