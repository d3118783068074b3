"""One run of a VM. Here are the one restore and the one capture, of which every operation is made."""

import hashlib
import os
import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from pathlib import Path

from attrs import define, evolve, field

from aenvd.errors import GuestError, TooLarge, VmError
from aenvd.files import MIB, opened, opened_untrusted, storage_errors, write_at
from aenvd.sandbox.furnishing import furnish
from aenvd.sandbox.guest import Guest
from aenvd.sandbox.host import Host, compatibility
from aenvd.sandbox.mounts import Mounts
from aenvd.sandbox.records import Options
from aenvd.sandbox.staging import IN_MEMORY, ON_DISK
from aenvd.snap.devices import AttachedDisk, Export
from aenvd.snap.layer import layer_from_sparse_file
from aenvd.snap.manifest import Blob, Layers, Memory, Snapshot, new_id, now
from aenvd.snap.store import Holder
from aenvd.tasks import background, deadline, despite_cancellation, in_thread
from aenvd.vm.egress import Egress
from aenvd.vm.filesystem import Sync
from aenvd.vm.jail import Jail, open_jail
from aenvd.vm.link import Link
from aenvd.vm.machine import Boot, Drive, Machine, Restore, Vmm, VmSpec

_DEVICE_STATE_LIMIT = 64 * MIB


def _store_diff(diff: Path, target: Path) -> None:
    with opened_untrusted(diff) as fd:
        layer_from_sparse_file(fd, target)
    diff.unlink()


def _store_state(state: Path, target: Path) -> None:
    with opened_untrusted(state) as source, opened(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as fd:
        content = os.read(source, _DEVICE_STATE_LIMIT + 1)
        if len(content) > _DEVICE_STATE_LIMIT:
            raise TooLarge("the VMM's device state is implausibly large")
        write_at(fd, content, 0)


@define(eq=False)
class Instance:
    """Its owner must run one capture or `replace` at a time."""

    vm: Machine
    guest: Guest
    egress: Egress
    exports: list[Export]
    _host: Host
    _vmm: Vmm
    _last: Snapshot
    _holder: Holder
    _disks: list[AttachedDisk]
    _jail: Jail
    _mounts: Mounts
    # The sealed layers so far: each disk's, then the memory's.
    stacks: list[Layers] = field(init=False)
    _modules: Blob = field(init=False)
    # Diffs that are not layers yet. A VMM writes a change once, so these outlast a failed capture.
    _staged: list[Path] = field(init=False, factory=list)

    def __attrs_post_init__(self) -> None:
        origin = self._last
        self.stacks = [*(disk.layers for disk in origin.disks), origin.memory.layers if origin.memory else ()]
        self._modules = _modules_for(self._host, origin)

    @property
    def writable(self) -> tuple[str, ...]:
        return tuple(disk.writable for disk in self._disks)

    def sealed_disks(self) -> Snapshot:
        """With `writable`, all that is needed to recover the disks after a crash."""
        disks = tuple(
            evolve(disk, layers=layers) for disk, layers in zip(self._last.disks, self.stacks, strict=False)
        )
        return evolve(self._last, disks=disks, memory=None, clean=False, raw=False, startup=None)

    def _next_snapshot(self, memory: Memory | None) -> Snapshot:
        content = evolve(
            self.sealed_disks(), memory=memory, clean=memory is None, defaults=self.guest.defaults
        )
        self._last = evolve(content, id=new_id(), parent=self._last.id, created_at=now())
        return self._last

    async def _seal_disks(self) -> None:
        for index, disk in enumerate(self._disks):
            if layer := await disk.seal():
                self.stacks[index] += (layer,)

    async def capture(self, holder: Holder, *, carry_on: bool = True) -> Snapshot:
        """The guest's memory and disks as they are now, in `holder`. On failure the guest runs on, whole."""
        name = secrets.token_hex(4)
        state = f"/{IN_MEMORY}/{name}.state"
        with (
            storage_errors("capture the sandbox"),
            self._host.staging.reserve(self.vm.save_estimate()) as folder,
        ):
            stopped = True
            try:
                await self._mounts.hold()
                await self.vm.pause()
                await self._save(f"/{folder}/{name}.memory", state)
                await self._seal_disks()
                if carry_on:
                    await self.vm.resume()
                    self._mounts.release()
                    stopped = False
                snapshot = self._next_snapshot(await self._store_memory(state, holder))
            except BaseException:
                if stopped:
                    await self.carry_on()
                raise
            finally:
                self._jail.path(state).unlink(missing_ok=True)
        holder.add(snapshot.blobs())
        return snapshot

    async def carry_on(self) -> None:
        """Undo the stop that a capture left."""
        self._mounts.release()
        with suppress(VmError):  # a VMM that has died is reported by its own block
            await despite_cancellation(self.vm.resume())

    async def _save(self, diff: str, state: str) -> None:
        try:
            await despite_cancellation(self.vm.save(diff, state))
        except BaseException:
            self._jail.path(diff).unlink(missing_ok=True)
            raise
        self._staged.append(self._jail.path(diff))

    async def _store_memory(self, state: str, holder: Holder) -> Memory:
        store = self._host.store
        while self._staged:
            name = self._holder.new_name()
            await in_thread(_store_diff, self._staged[0], store.local_path(name))
            del self._staged[0]
            self.stacks[-1] += (await despite_cancellation(store.local_blob(name)),)
        name = holder.new_name()
        await in_thread(_store_state, self._jail.path(state), store.local_path(name))
        saved = (self.stacks[-1], await store.local_blob(name), self._modules, compatibility(self._vmm))
        return Memory(*saved, volumes=self._mounts.ids_by_path)

    async def capture_disks(self, holder: Holder) -> Snapshot:
        """The disks alone, whole: the guest first writes out what it has cached. It runs on afterwards."""
        await self.guest.files.sync(Sync.FLUSH)
        await self.guest.files.sync(Sync.FREEZE)
        try:
            await self._seal_disks()
        finally:
            await despite_cancellation(self.guest.files.sync(Sync.THAW))
        snapshot = self._next_snapshot(None)
        holder.add(snapshot.blobs())
        return snapshot

    async def replace(self, index: int, start: int, end: int, merged: Blob) -> None:
        """Swap layers of `stacks[index]` for one with the same content."""
        self._holder.add([merged])
        if index < len(self._disks):
            await self._disks[index].replace(start, end, merged)
        self.stacks[index] = (*self.stacks[index][:start], merged, *self.stacks[index][end:])


def _modules_for(host: Host, origin: Snapshot) -> Blob:
    return origin.memory.modules if origin.memory else host.kit.contents.modules


def identity_files(sandbox_id: str, environment: Mapping[str, str]) -> dict[str, bytes]:
    """A program that was forked finds out here which sandbox it is now in."""
    return {
        "sandbox-id": f"{sandbox_id}\n".encode(),
        "machine-id": f"{hashlib.sha256(sandbox_id.encode()).hexdigest()[:32]}\n".encode(),
        "environment": "".join(f"{name}={value}\0" for name, value in environment.items()).encode(),
    }


@asynccontextmanager
async def running_instance(
    host: Host,
    vmm: Vmm,
    origin: Snapshot,
    holder: Holder,
    sandbox_id: str,
    *,
    options: Options | None = None,
    offline: bool = False,
    patience: float = 0,
) -> AsyncIterator[Instance]:
    """Restore `origin`, or boot it if it has no memory, and yield once its agent has answered.

    `holder` must hold the origin's blobs, and gains the new layers. If the VMM or a block worker fails,
    the block raises VmmExited or StorageError. However it ends, nothing else is left. Only a user's
    sandbox has `options`, and the extension hears of no other.
    """
    assert origin.vcpus
    assert origin.memory_mib
    patience = patience or host.config.envd.init_timeout_secs
    async with AsyncExitStack() as leases:
        await host.devices.prefetch(origin)
        slot = await leases.enter_async_context(host.network.slot(offline=offline))
        chosen, extra_arguments = options or Options(), ""
        egress = await leases.enter_async_context(host.network.egress(slot, chosen.egress))
        if options:
            hooks = host.hooks.around_instance(sandbox_id, options.extension, slot, boots=not origin.memory)
            extra_arguments = await leases.enter_async_context(hooks)

        async def view(layers: Layers, *, popular: bool) -> Export:
            return await leases.enter_async_context(host.views.view(layers, popular=popular))

        disks = [
            await leases.enter_async_context(host.devices.disk(disk, slot.uid, holder))
            for disk in origin.disks
        ]
        modules = await view((_modules_for(host, origin),), popular=True)
        exports = [modules, *(disk.export for disk in disks)]
        start: Boot | Restore = Boot(
            host.kit.folder / "kernel", host.kit.folder / "initrd", origin.runs_init, extra_arguments
        )
        if origin.memory:
            exports.append(await view(origin.memory.layers, popular=origin.memory.of_template))
            start = Restore(exports[-1].path, await host.store.read(origin.memory.device_state))
        root, *others = (
            Drive(attached.export.path, read_only=bool(disk.mount and disk.mount.read_only))
            for attached, disk in zip(disks, origin.disks, strict=True)
        )
        spec = VmSpec(
            origin.vcpus, origin.memory_mib, (root, Drive(modules.path, read_only=True), *others), start
        )

        name = secrets.token_hex(6)
        jail = await leases.enter_async_context(
            open_jail(host.claim.runtime / name, vmm.program, host.kit.folder / "launcher", slot.uid, slot.fd)
        )
        with storage_errors("furnish a jail"):
            jail.add_output_folder(IN_MEMORY)
            jail.add_output_folder(ON_DISK, host.staging.folder / name)

        watchers = await leases.enter_async_context(background())
        for export in exports:
            watchers.start_soon(export.fault.raise_when_set)
        for disk in disks:
            watchers.start_soon(disk.keep_trimming)
            jail.after_kill.append(disk.export.abandon_reads)

        with deadline(patience, GuestError(f"the guest did not start within {patience:g} s")) as starting:
            async with vmm.run(spec, jail) as vm:
                with closing(Link(slot.socket)) as link:
                    await link.hello(identity_files(sandbox_id, origin.defaults.environment))
                    guest = Guest(link, origin.defaults)
                    if not origin.memory:
                        await furnish(guest, origin)
                    mounts = Mounts(link, host.volumes, chosen.volumes)
                    await mounts.start(origin.memory.volumes if origin.memory else {}, watchers)
                    starting.deadline = float("inf")
                    yield Instance(vm, guest, egress, exports, host, vmm, origin, holder, disks, jail, mounts)
