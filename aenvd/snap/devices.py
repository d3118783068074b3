"""Leases on stacks as a VMM can open them: private disks, and shared read-only views."""

import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

import trio
from attrs import Factory, define, frozen

from aenvd.errors import StorageError
from aenvd.files import storage_errors
from aenvd.snap import ublk
from aenvd.snap.manifest import Blob, Layers
from aenvd.snap.store import Holder, Store
from aenvd.snap.workers import WorkerProcess, Workers
from aenvd.snap.writable import recover
from aenvd.tasks import despite_cancellation, in_thread

_IDLE_FLAT_LIMIT = 2 << 30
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

    async def wait_broken(self) -> None:
        await (self.worker.stopped if self.worker else trio.Event()).wait()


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
        await self._call("replace", start=start, end=end, merged=self._store.path(merged))

    async def keep_trimming(self) -> None:
        while self.export.ublk_device is not None:
            await trio.sleep(_TRIM_INTERVAL)
            with suppress(OSError):  # a broken device is reported by `wait_broken`
                await in_thread(ublk.write_back, self.export.ublk_device, wait=False)


@define
class _View:
    size: int
    flat: bool
    users: int = 0
    export: Export | None = None
    opening: trio.Lock = Factory(trio.Lock)
    undo: AsyncExitStack = Factory(AsyncExitStack)

    @property
    def broken(self) -> bool:
        return bool(self.export and self.export.worker and self.export.worker.stopped.is_set())


class Devices:
    def __init__(self, store: Store, workers: Workers, flat_folder: Path, ublk_mark: int | None) -> None:
        """Disks go through ublk if `ublk_mark` is given, and through FUSE otherwise."""
        self._store, self._workers, self._flat_folder, self._ublk_mark = (
            store,
            workers,
            flat_folder,
            ublk_mark,
        )
        self._views: dict[Layers, _View] = {}  # least recently used first

    def _locations(self, layers: Sequence[Blob]) -> list[Path]:
        return [self._store.path(layer) for layer in layers]

    @asynccontextmanager
    async def _exported(
        self, layers: Layers, writable: Path | None = None, owner: int = 0, device: int | None = None
    ) -> AsyncIterator[Export]:
        key = secrets.token_hex(8)
        async with self._workers.lease() as worker:
            arguments = {
                "layers": self._locations(layers),
                "writable": writable,
                "owner": owner,
                "device": device,
            }
            node = await despite_cancellation(worker.call("open", key=key, **arguments))
            try:
                path = worker.folder / str(node) if device is None else ublk.block_path(device)
                yield Export(path, worker, key, device)
            finally:
                with suppress(StorageError):  # a dead worker has nothing open
                    await despite_cancellation(worker.call("close", key=key))

    @asynccontextmanager
    async def _ublk_device(self) -> AsyncIterator[int | None]:
        if self._ublk_mark is None:
            yield None
            return
        with storage_errors("add a ublk device"):
            device = await in_thread(ublk.add_device, self._ublk_mark)
        try:
            yield device
        finally:
            with storage_errors("delete a ublk device"):
                await despite_cancellation(in_thread(ublk.delete_device, device))

    @asynccontextmanager
    async def disk(self, layers: Layers, owner: int, holder: Holder) -> AsyncIterator[AttachedDisk]:
        """A private, writable disk for user `owner`. Its new layers outlive the block, in `holder`."""
        writable = f"{secrets.token_hex(12)}-0"
        holder.add_name(writable)
        async with (
            self._ublk_device() as device,
            self._exported(layers, self._store.local_path(writable), owner, device) as export,
        ):
            yield AttachedDisk(export, writable, self._store, holder)

    @asynccontextmanager
    async def view(self, layers: Layers, *, flat: bool) -> AsyncIterator[Export]:
        """One read-only file for all who ask for these layers, so that they share its pages.

        A `flat` one is unpacked into a plain file, and is kept for a while after its last use.
        """
        view = self._views.pop(layers, None)
        if view is None or view.broken:
            view = _View(sum(layer.size for layer in layers), flat)
        self._views[layers] = view
        view.users += 1
        try:
            async with view.opening:
                if view.export is None:
                    opening = self._unpacked(layers) if view.flat else self._served(layers)
                    view.export = await view.undo.enter_async_context(opening)
            yield view.export
        finally:
            view.users -= 1
            if not view.users and not (view.flat and view.export):
                await self._close_view(layers, view)
            await self._evict_flat_views()

    @asynccontextmanager
    async def _served(self, layers: Layers) -> AsyncIterator[Export]:
        with self._store.holder() as holder:
            holder.add(layers)
            async with self._exported(layers) as export:
                yield export

    @asynccontextmanager
    async def _unpacked(self, layers: Layers) -> AsyncIterator[Export]:
        path = self._flat_folder / secrets.token_hex(12)
        try:
            await self._workers.call("unpack", layers=self._locations(layers), target=path)
            path.chmod(0o444)
            yield Export(path)
        finally:
            await despite_cancellation(in_thread(path.unlink, missing_ok=True))

    async def _close_view(self, layers: Layers, view: _View) -> None:
        if self._views.get(layers) is view:
            del self._views[layers]
        await view.undo.aclose()

    async def _evict_flat_views(self) -> None:
        while True:
            idle = [(layers, view) for layers, view in self._views.items() if not view.users]
            if len(idle) < 2 or sum(view.size for _, view in idle) <= _IDLE_FLAT_LIMIT:
                return
            await self._close_view(*idle[0])

    async def merge(self, layers: Layers, holder: Holder) -> Blob:
        """One durable layer with the same content as `layers`."""
        name = holder.new_name()
        await self._workers.call("merge", layers=self._locations(layers), target=self._store.local_path(name))
        merged = await self._store.local_blob(name)
        await self._store.flush([merged])
        return merged
