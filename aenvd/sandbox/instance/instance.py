"""A running VM with its disks, and the capture that every pause, snapshot, checkpoint and fork uses."""

import math
import os
import secrets
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from pathlib import Path

import trio
from attrs import define, evolve, field

from aenvd import metrics
from aenvd._util.clock import now
from aenvd._util.files import MIB, opened, opened_untrusted, storage_errors, write_at
from aenvd._util.tasks import despite_cancellation, in_thread
from aenvd.errors import AenvError, GuestError, StorageError, TooLarge, VmError
from aenvd.host.compatibility import compatibility
from aenvd.host.guest_kit import GuestKit
from aenvd.host.resources import Host
from aenvd.host.staging import IN_MEMORY
from aenvd.log import log
from aenvd.sandbox.guest.commands import LogEvent
from aenvd.sandbox.guest.running_guest import RunningGuest
from aenvd.sandbox.guest.saved_output import SavedOutput
from aenvd.sandbox.guest.services import GrantedServices
from aenvd.sandbox.guest.trust import TRUST_FAILED, set_trust
from aenvd.sandbox.guest.volume_mounts import MountedVolumes
from aenvd.sandbox.instance.deferred_reads import DeferredReads
from aenvd.snap.block.devices import AttachedDisk, Export
from aenvd.snap.format.layer import layer_from_sparse_file, seal_in_place
from aenvd.snap.format.manifest import Blob, Compatibility, Layers, Memory, Snapshot, new_id
from aenvd.snap.store.leases import BlobLease
from aenvd.vm.agent_client.filesystem import Sync
from aenvd.vm.agent_client.link import agent_timeout
from aenvd.vm.net.egress import Egress
from aenvd.vm.vmm.interface import Machine, MemoryDiff, Vmm
from aenvd.vm.vmm.jail import Jail

_MAX_DEVICE_STATE_SIZE = 64 * MIB
_SHORT_SYNC_TIMEOUT = 5
_RUN_START_SECONDS = 5


def _store_diff(diff: MemoryDiff, size: int, target: Path) -> None:
    """Turn the pages that a VMM saved into a memory layer at `target`."""
    if diff.runs is not None:
        seal_in_place(target, size, diff.runs)
        return
    with opened_untrusted(diff.path) as fd:
        layer_from_sparse_file(fd, target)
    diff.path.unlink()


def _store_state(state: Path, target: Path) -> None:
    """Copy the VMM's device state out of its jail. The VMM is not trusted, so the size is bounded."""
    with opened_untrusted(state) as source, opened(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as fd:
        content = os.read(source, _MAX_DEVICE_STATE_SIZE + 1)
        if len(content) > _MAX_DEVICE_STATE_SIZE:
            raise TooLarge("the VMM's device state is implausibly large")
        write_at(fd, content, 0)


def with_sealed_disks(snapshot: Snapshot, stacks: Sequence[Layers]) -> Snapshot:
    """An instance's sealed disks alone. Those and its writable layers are enough to recover from a crash."""
    disks = tuple(evolve(disk, layers=layers) for disk, layers in zip(snapshot.disks, stacks, strict=False))
    return evolve(snapshot, disks=disks, memory=None, clean=False, raw=False, startup=None, image_config={})


@define(eq=False)
class Instance:
    """One run of a sandbox's VM, as `running_instance` yields it.

    It has no lock: the caller must not overlap captures or calls of `replace`.
    """

    vm: Machine
    guest: RunningGuest
    egress: Egress
    exports: list[Export]
    jail: Jail
    _host: Host
    _vmm: Vmm
    _last: Snapshot
    _lease: BlobLease
    _disks: list[AttachedDisk]
    _mounts: MountedVolumes
    services: GrantedServices
    # The sealed layers so far: one stack for each disk, followed by the memory's stack.
    stacks: list[Layers] = field(init=False)
    _modules: Blob = field(init=False)
    # Memory diffs that are saved but not yet layers, each with its layer's name. A VMM reports a changed page
    # only once, so these must survive a failed capture, for the next capture to store.
    _staged: list[tuple[str, MemoryDiff]] = field(init=False, factory=list)
    _deferred: DeferredReads = field(init=False)
    _on_template: bool = field(init=False)
    ballooned_mib: int = field(init=False)  # the balloon's size as the node set it; 0 if a user set it
    _syncing: trio.CancelScope = field(init=False, factory=trio.CancelScope)
    _sync_deadline: float = field(init=False, default=math.inf)

    def __attrs_post_init__(self) -> None:
        origin = self._last
        self.stacks = [*(disk.layers for disk in origin.disks), origin.memory.layers if origin.memory else ()]
        self._modules = modules_layer(self._host.kit, origin)
        self._deferred = DeferredReads(self._host.block.devices, self._disks, self.vm.memory)
        self._on_template = bool(origin.memory and origin.memory.of_template)
        self.ballooned_mib = origin.memory.ballooned_mib if origin.memory else 0

    @property
    def compatibility(self) -> Compatibility:
        return compatibility(self._vmm)

    @property
    def writable(self) -> tuple[str, ...]:
        """The name of each disk's writable layer."""
        return tuple(disk.writable for disk in self._disks)

    def written_bytes(self) -> int:
        """The bytes that the writable layers take on the host's disk. This call blocks."""
        with suppress(FileNotFoundError):
            return sum(self._host.store.local.path(name).stat().st_blocks * 512 for name in self.writable)
        return 0

    def sealed_disks(self) -> Snapshot:
        return with_sealed_disks(self._last, self.stacks)

    def _next_snapshot(self, memory: Memory | None) -> Snapshot:
        content = evolve(
            self.sealed_disks(), memory=memory, clean=memory is None, defaults=self.guest.defaults
        )
        self._last = evolve(content, id=new_id(), parent=self._last.id, created_at=now())
        return self._last

    async def seal_disks(self) -> None:
        """Make each disk's writes so far a read-only layer on its stack."""
        for index, disk in enumerate(self._disks):
            if layer := await disk.seal():
                self.stacks[index] += (layer,)

    async def capture(
        self, lease: BlobLease, *, leave_running: bool = True, defer_reads: bool = False
    ) -> Snapshot:
        """Snapshot the guest's memory and disks into `lease`. If this fails, the guest keeps running.

        Without `leave_running`, the vCPUs stay stopped. Only then may `defer_reads` be set, which lets the
        capture go ahead while disk reads still wait for remote storage (see deferred_reads.py).
        """
        assert not (defer_reads and leave_running)
        self._check_room()
        with trio.move_on_after(_RUN_START_SECONDS):  # a snapshot can save only a run whose PID is known
            await self.guest.commands.starting_runs.wait_for_none()
        may_defer = defer_reads and any(disk.is_remote for disk in self._disks)
        name = secrets.token_hex(4)
        state = f"/{IN_MEMORY}/{name}.state"
        with (
            storage_errors("capture the sandbox"),
            self._host.vms.staging.reserve(self.vm.save_estimate()) as place,
        ):
            if not place.is_usable:
                self.vm.distrust_dirty_log()
            stopped = True
            try:
                await self._mounts.pause()
                deleted_files = await self._mounts.save_deleted_files(lease)
                with metrics.phase("stall"):
                    await self.guest.agents.hold()
                    await self.vm.pause()
                    commands = await self.guest.commands.save(lease, suspend=not leave_running)
                    with metrics.phase("save"):
                        async with self._deferred.allowed() if may_defer else nullcontext():
                            await self._save(state, f"/{place.folder}/{name}.memory")
                    with metrics.phase("seal"):
                        await self.seal_disks()
                    if leave_running:
                        await self.vm.resume()
                        self._mounts.resume()
                        stopped = False
                        await self.guest.agents.release()
                with metrics.phase("store"):
                    memory = await self._store_memory(state, commands, lease)
                    snapshot = self._next_snapshot(evolve(memory, deleted_files=deleted_files))
            except BaseException:
                if stopped:
                    await self.resume_vcpus()
                raise
            finally:
                self.jail.path(state).unlink(missing_ok=True)
        lease.add(snapshot.blobs())
        return snapshot

    def _check_room(self) -> None:
        """Raise DiskFull if a write is blocked on the host's full disk, since the VMM cannot stop then."""
        for export in self.exports:
            export.fault.check_disk_space()

    async def stop_vcpus(self) -> None:
        """Stop the guest, without a capture, once its volumes have no request in progress."""
        self._check_room()
        await self._mounts.pause()
        await self.vm.pause()

    async def resume_vcpus(self) -> None:
        """Let the guest run again after `stop_vcpus` or a capture. If it cannot, the instance is ended."""
        self._mounts.resume()
        self.guest.commands.resume_readers()
        try:
            await despite_cancellation(self._finish_reads())
            await despite_cancellation(self.vm.resume())
            await self.guest.agents.release()
        except (VmError, StorageError) as error:
            self.jail.abort(f"the guest could not carry on: {error}")

    async def _finish_reads(self) -> None:
        """Replace deferred reads' placeholders with the disks' data. Retries for up to `stall_limit_secs`."""
        retry_until = trio.current_time() + self._host.config.image.cache.remote_blocks.stall_limit_secs
        while not self._deferred.are_finished:
            self.vm.distrust_dirty_log()
            try:
                await self._deferred.finish_in_place(self.stacks)
            except StorageError:
                if trio.current_time() > retry_until or not self.jail.is_alive:
                    raise
                await trio.sleep(1)

    async def _save(self, state: str, sparse: str) -> None:
        """Have the VMM write its device state and its changed pages. Both paths are inside its jail."""
        name = self._lease.new_name()
        try:
            diff = await despite_cancellation(self.vm.save(state, sparse, self._host.store.local.path(name)))
        except BaseException:
            self.jail.path(sparse).unlink(missing_ok=True)
            self._lease.drop([name])
            raise
        self._staged.append((name, diff))

    async def _store_memory(self, state: str, commands: SavedOutput, lease: BlobLease) -> Memory:
        """Move what `_save` wrote into the store, and describe the result for the manifest."""
        store = self._host.store
        while self._staged:
            name, diff = self._staged[0]
            await in_thread(_store_diff, diff, (self._last.memory_mib or 0) * MIB, store.local.path(name))
            del self._staged[0]
            self.stacks[-1] += (await despite_cancellation(store.local.blob(name)),)
        name = lease.new_name()
        await in_thread(_store_state, self.jail.path(state), store.local.path(name))
        saved = (self.stacks[-1], await store.local.blob(name), self._modules, self.compatibility)
        deferred = await self._deferred.locate()
        return Memory(
            *saved,
            self._on_template,
            self.ballooned_mib,
            self._mounts.ids_by_path,
            deferred,
            output=await commands.store(store, lease),
            has_successor=self.guest.agents.has_successor,
        )

    def shorten_sync_timeout(self) -> None:
        """Give the guest only a few more seconds to sync its files, or to take new trust or grants.

        A kill or a shutdown calls this before it waits for one of those, since a guest may stall on purpose.
        """
        self._sync_deadline = self._syncing.deadline = min(
            self._sync_deadline, trio.current_time() + _SHORT_SYNC_TIMEOUT
        )

    @asynccontextmanager
    async def _unthrottled(self) -> AsyncIterator[None]:
        """Lift the disk limits, so that they do not slow a sync that a capture waits for."""
        try:
            await self.vm.throttle_disks(enabled=False)
            yield
        finally:
            await despite_cancellation(self.vm.throttle_disks(enabled=True))

    def _sync_scope(self) -> trio.CancelScope:
        """A scope for a request to the guest, whose deadline `shorten_sync_timeout` can bring forward."""
        self._syncing = trio.CancelScope(deadline=self._sync_deadline)
        return self._syncing

    async def _sync(self, action: Sync) -> None:
        with self._sync_scope():
            return await self.guest.files.sync(action)
        self._sync_deadline = trio.current_time() + 1  # leaves time to thaw the filesystem
        raise GuestError("the guest did not write out its files before it had to be stopped")

    async def change_trust(self, authority: bytes | None, note: LogEvent) -> None:
        """Like `set_trust`, but `shorten_sync_timeout` cuts it short. It must not overlap a capture."""
        with self._sync_scope():
            return await set_trust(self.guest, authority, note)
        note(TRUST_FAILED, error="the guest did not answer before it had to be stopped")

    async def grant(self, ports: Mapping[str, int], *, strict: bool) -> None:
        """Like `GrantedServices.grant`, but `shorten_sync_timeout` cuts it short."""
        with self._sync_scope():
            return await self.services.grant(ports, strict=strict)
        raise GuestError("the guest did not open its services' ports before it had to be stopped")

    async def flush_files(self) -> None:
        """Have the guest write its cached files to disk. If it fails or stalls, only a warning is logged."""
        try:
            async with self._unthrottled():
                with agent_timeout(_SHORT_SYNC_TIMEOUT):
                    await self.guest.files.sync(Sync.FLUSH)
        except AenvError as error:
            log.warning("a guest did not write out its files before its pause", error=str(error))

    async def capture_disks(self, lease: BlobLease, *, freeze_first: bool = False) -> Snapshot:
        """Snapshot the disks without the memory. The guest syncs its files first, and runs on afterwards.

        Usually the guest flushes before its root filesystem is frozen, which keeps the freeze short. With
        `freeze_first` its programs get no more time to write, but they are blocked for longer.
        """
        self._check_room()
        async with self._unthrottled():
            await self._sync_and_seal(freeze_first=freeze_first)
        snapshot = self._next_snapshot(None)
        lease.add(snapshot.blobs())
        return snapshot

    async def _sync_and_seal(self, *, freeze_first: bool) -> None:
        if not freeze_first:
            await self._sync(Sync.FLUSH)
        try:
            await self._sync(Sync.FREEZE)
            if freeze_first:
                await self._sync(Sync.FLUSH)  # the freeze wrote out only the root filesystem
            await self.seal_disks()
        except BaseException:
            with suppress(AenvError):  # a freeze that timed out or failed may still have taken effect
                await despite_cancellation(self._sync(Sync.THAW))
            raise
        await despite_cancellation(self._sync(Sync.THAW))

    async def replace(self, index: int, start: int, end: int, merged: Blob) -> None:
        """Replace `stacks[index][start:end]` with `merged`, a single layer that has the same content."""
        self._lease.add([merged])
        if index < len(self._disks):
            await self._disks[index].replace(start, end, merged)
        self.stacks[index] = (*self.stacks[index][:start], merged, *self.stacks[index][end:])


def modules_layer(kit: GuestKit, origin: Snapshot) -> Blob:
    """The drive of kernel modules. Saved memory keeps the modules that match the kernel running in it."""
    return origin.memory.modules if origin.memory else kit.contents.modules
