"""Starts an instance from a snapshot. Every create, resume, fork and rollback goes through here.

Read `running_instance`, at the end, first. The functions above it are its steps, in order.
"""

import mmap
import signal
from collections.abc import AsyncIterator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager, suppress
from pathlib import Path

import trio
from attrs import frozen

from aenvd import metrics
from aenvd._util.files import MIB
from aenvd._util.tasks import background, in_thread
from aenvd.config.schema import LimitsConfig
from aenvd.errors import LoadFailed, VmError
from aenvd.host.hooks import ExtensionHooks
from aenvd.host.output_spool import SandboxSpools
from aenvd.host.resources import Host
from aenvd.host.vmm_pool import PreparedVmm, VmmPoolKey
from aenvd.sandbox.guest.commands import CommandTracker
from aenvd.sandbox.guest.provision import ensure_account, provision
from aenvd.sandbox.guest.running_guest import RunningGuest
from aenvd.sandbox.guest.saved_output import SavedOutput
from aenvd.sandbox.guest.services import GrantedServices
from aenvd.sandbox.guest.trust import set_trust
from aenvd.sandbox.guest.volume_mounts import MountedVolumes
from aenvd.sandbox.instance.deferred_reads import with_reads_finished
from aenvd.sandbox.instance.identity import PLACEHOLDER_ID, InstanceIdentity, PendingIdentity, identity_files
from aenvd.sandbox.instance.instance import Instance, modules_layer
from aenvd.sandbox.instance.start_deadline import StartDeadline
from aenvd.sandbox.model import Options
from aenvd.snap.block.devices import AttachedDisk, Export
from aenvd.snap.block.stalls import blaming_stalls
from aenvd.snap.format.manifest import Layers, Memory, Snapshot
from aenvd.snap.store.leases import BlobLease
from aenvd.vault.vault import TeamCredentials, Vault
from aenvd.vm.agent_client.agents import Agents
from aenvd.vm.agent_client.filesystem import Owner
from aenvd.vm.agent_client.link import GuestOsError, Link
from aenvd.vm.net.egress import Egress
from aenvd.vm.net.network import Slot
from aenvd.vm.vmm.interface import (
    BootSource,
    DiskLimits,
    DriveKind,
    Machine,
    Patches,
    RestoreSource,
    Vmm,
    VmShape,
)
from aenvd.vm.vmm.jail import Jail, VmmExited
from aenvd.vm.vmm.pit_thread import confine_pit_thread

# A *patch* is an extent of memory that is mapped over the memory file. Each costs the VMM one or two
# mappings, and Linux allows 65,530 per process.
_MAX_PATCHES = 16384
_LAYER_PAGE_SIZE = 4096


def shape_of(origin: Snapshot, uses_ublk: bool, limits: LimitsConfig) -> VmShape:
    """The virtual hardware for a snapshot. Its drives are the root, the kernel's modules, then any others."""
    assert origin.vcpus
    assert origin.memory_mib
    root, *others = (DriveKind(bool(disk.mount and disk.mount.read_only), uses_ublk) for disk in origin.disks)
    drives = (root, DriveKind(read_only=True, is_device=False), *others)
    disk_limits = DiskLimits(limits.disk_mib_per_sec * MIB, limits.disk_ops_per_sec, limits.burst_secs)
    return VmShape(origin.vcpus, origin.memory_mib, drives, disk_limits)


@frozen
class _GuestNetwork:
    """An instance's network slot, which passes no traffic until `open_for`."""

    egress: Egress
    _slot: Slot
    _vault: Vault
    _hooks: ExtensionHooks
    _stop_hook: AsyncExitStack  # calls the extension's stop hook as the instance ends

    async def open_for(self, identity: InstanceIdentity, *, boots: bool) -> str:
        """Apply the sandbox's policy and call the extension's start hook. Returns extra boot arguments."""
        with metrics.phase("policy"):
            if not identity.offline:
                options = identity.options or Options()
                await self.egress.open(
                    options.egress, TeamCredentials(self._vault, options.team), identity.note
                )
            if not identity.options:
                return ""
            hooks = self._hooks.around_instance(
                identity.id, identity.options.extension, self._slot, boots=boots
            )
            return await self._stop_hook.enter_async_context(hooks)


@frozen
class _MemoryFile:
    layers: Layers  # the layers that make up the file; any above them are patches in `restore`
    export: Export
    restore: RestoreSource


@frozen
class _VmFiles:
    """The devices and files that a VMM opens."""

    disks: list[AttachedDisk]
    drives: list[Export]  # the disks and the kernel's modules, in the order of `shape_of`
    memory: _MemoryFile | None  # None for a boot

    @property
    def drive_paths(self) -> list[Path]:
        return [drive.path for drive in self.drives]

    @property
    def exports(self) -> list[Export]:
        return [*self.drives, self.memory.export] if self.memory else self.drives

    def stalled_seconds(self) -> float:
        return sum(export.fault.stalls.seconds for export in self.exports)


@frozen
class _Resources:
    """All that an instance takes from the host before its guest runs."""

    prepared: PreparedVmm
    network: _GuestNetwork
    hook_kernel_args: str
    files: _VmFiles
    saved_output: SavedOutput
    spools: SandboxSpools
    tasks: trio.Nursery  # the instance's background tasks; an error in one ends the instance


async def _begin_layer_checks(host: Host, origin: Snapshot) -> list[Future[None]]:
    """Verify the snapshot's files on this host. Returns the checks that are too slow to wait for."""
    with metrics.phase("check"):
        files = host.store.reader.files_on_host(origin.blobs()) if host.config.snapshot.check_layers else []
        return await host.store.integrity.begin(files)


async def _export_memory(host: Host, vmm: Vmm, memory: Memory, cleanup: AsyncExitStack) -> _MemoryFile:
    """Present saved memory as one file for the VMM to map, and patches to map over that file.

    The top layers that are on this host become patches. The file then has only the lower layers, usually a
    template's, so its pages stay shared with other sandboxes.
    """
    places = [host.store.reader.locate(layer).path for layer in memory.layers]
    split = max(number for number, path in enumerate(places, 1) if number == 1 or not path)
    lower, upper, paths = memory.layers[:split], memory.layers[split:], tuple(filter(None, places[split:]))
    table = None  # stays None if the upper layers cannot be patches, and the file must have every layer
    if vmm.takes_patches and mmap.PAGESIZE == _LAYER_PAGE_SIZE:
        table = await host.block.devices.extents(upper, _MAX_PATCHES) if upper else b""
    viewed = memory.layers if table is None else lower
    view = host.block.views.view(viewed, popular=memory.of_template and len(viewed) == 1)
    export = await cleanup.enter_async_context(view)
    patches = Patches()
    if vmm.takes_patches:
        # Ranges that no layer covers are patched with zeros. Read from the file, they would fill the host's
        # page cache with zeros.
        patches = Patches(await host.block.views.gaps(viewed) + (table or b""), paths if table else ())
    restore = RestoreSource(export.path, await host.store.reader.read(memory.device_state), patches)
    return _MemoryFile(viewed, export, restore)


async def _export_files(
    host: Host, vmm: Vmm, origin: Snapshot, uid: int, lease: BlobLease, cleanup: AsyncExitStack
) -> _VmFiles:
    with metrics.phase("disks"):
        disks = [
            await cleanup.enter_async_context(host.block.devices.disk(disk, uid, lease))
            for disk in origin.disks
        ]
        modules = await cleanup.enter_async_context(
            host.block.views.view((modules_layer(host.kit, origin),), popular=True)
        )
    memory = None
    if origin.memory:
        with metrics.phase("memory"):
            memory = await _export_memory(host, vmm, origin.memory, cleanup)
    return _VmFiles(disks, [disks[0].export, modules, *(disk.export for disk in disks[1:])], memory)


async def _acquire_resources(
    host: Host,
    key: VmmPoolKey,
    origin: Snapshot,
    lease: BlobLease,
    identity: InstanceIdentity | PendingIdentity,
    cleanup: AsyncExitStack,
) -> _Resources:
    """Take a VMM, a network, disks, memory and spools. `cleanup` gives them back in the reverse order."""
    await host.block.devices.prefetch(origin)
    checks = await _begin_layer_checks(host, origin)

    with metrics.phase("berth"):  # the metrics' name for the wait for a prepared VMM
        prepare = host.vms.vmm_pool.for_restore if origin.memory else host.vms.vmm_pool.for_boot
        prepared = await cleanup.enter_async_context(prepare(key))
    slot, jail = prepared.slot, prepared.jail

    egress = await cleanup.enter_async_context(host.vms.network.egress(slot))
    network = _GuestNetwork(
        egress, slot, host.vault, host.hooks, await cleanup.enter_async_context(AsyncExitStack())
    )
    hook_kernel_args = ""
    if isinstance(identity, InstanceIdentity):
        hook_kernel_args = await network.open_for(identity, boots=not origin.memory)

    files = await _export_files(host, key.vmm, origin, slot.uid, lease, cleanup)
    saved_output = await SavedOutput.load(host.store, origin.memory.output if origin.memory else ())
    spools = cleanup.enter_context(host.spools.for_sandbox())

    # Pushed after the files, so that the VMM is killed before its disks and memory are taken away.
    cleanup.push_async_callback(jail.kill)
    tasks = await cleanup.enter_async_context(background())
    tasks.start_soon(host.store.integrity.watch, checks)
    if origin.memory and files.memory:
        tasks.start_soon(host.block.views.read_ahead, files.memory.layers, origin.memory.working_set)
    for export in files.exports:
        tasks.start_soon(export.fault.raise_when_set)
    for disk in files.disks:
        jail.after_kill.append(disk.export.abandon_reads)
    return _Resources(prepared, network, hook_kernel_args, files, saved_output, spools, tasks)


@contextmanager
def _blaming_saved_memory(*, restores: bool) -> Iterator[trio.Event]:
    """Turn a VMM's failure into LoadFailed, until the caller sets the event to say that the guest answered.

    LoadFailed tells callers that the saved memory may be at fault. A SIGKILL is never the memory's fault.
    """
    answered = trio.Event()
    try:
        yield answered
    except VmError as error:
        was_killed = isinstance(error, VmmExited) and error.status == -signal.SIGKILL
        if restores and not answered.is_set() and not was_killed:
            raise LoadFailed(str(error)) from error
        raise


@asynccontextmanager
async def _running_vm(
    host: Host, key: VmmPoolKey, origin: Snapshot, resources: _Resources
) -> AsyncIterator[tuple[Machine, Agents]]:
    """Set the vCPUs running, and yield the VM with a client for its agents. The VMM's exit ends the block."""
    prepared, files = resources.prepared, resources.files
    kernel_args = f"{host.config.machine.kernel_args} {resources.hook_kernel_args}"
    boot = BootSource(host.kit.folder / "kernel", host.kit.folder / "initrd", origin.runs_init, kernel_args)
    launched = prepared.launched or await key.vmm.launch(key.shape, prepared.jail, boot)
    async with prepared.jail.watched():
        with metrics.phase("load"):
            vm = await launched.run(files.drive_paths, files.memory.restore if files.memory else None)
        with closing(Link(prepared.slot.socket)) as link:
            has_successor = bool(origin.memory and origin.memory.has_successor)
            yield vm, Agents(link, host.kit.folder / "agent", has_successor=has_successor)


async def _warm_up_and_stop(vm: Machine, agents: Agents, origin: Snapshot) -> None:
    """Do all of a spare's start except the hello that gives it a sandbox's identity, and stop its vCPUs."""
    # Send two practice hellos, so that the real one, which a user waits for, runs warm code.
    for environment in ({"": ""}, origin.defaults.environment):
        await agents.hello(identity_files(PLACEHOLDER_ID, environment))
    await agents.upgrade()
    await agents.hold()
    await vm.pause()


async def _say_hello(guest: RunningGuest, identity: InstanceIdentity, *, booting: bool) -> list[int]:
    """Tell the agent which sandbox it is in. Returns the PIDs whose output the host has yet to take."""
    with metrics.phase("hello"):
        return await guest.agents.hello(
            identity_files(identity.id, guest.defaults.environment),
            booting=booting,
            stop_processes=identity.stops_processes,
        )


async def _skip_used_pids(guest: RunningGuest, last_pid: int) -> None:
    """Make new PIDs start after `last_pid`, so that a client's old PID cannot reach a new command."""
    with suppress(GuestOsError):  # the guest's root may have unmounted /proc
        async with guest.files.upload("/proc/sys/kernel/ns_last_pid", Owner(0, 0)) as file:
            await file.write(b"%d" % last_pid)


async def _set_up_guest(
    host: Host,
    guest: RunningGuest,
    origin: Snapshot,
    identity: InstanceIdentity,
    resources: _Resources,
    unacknowledged: Sequence[int],
) -> MountedVolumes:
    """After the hello: reattach to the snapshot's commands, provision a booted guest, and mount volumes."""
    if identity.last_pid:
        await _skip_used_pids(guest, identity.last_pid)
    if not identity.stops_processes:
        guest.agents.keep_upgraded(resources.tasks)
        guest.commands.restore(resources.saved_output, unacknowledged, identity.runs)
    if not origin.memory:
        await provision(guest, origin)
    if identity.options and identity.options.egress.rules and not identity.offline:
        await set_trust(guest, (await host.vault.keyring()).authority_certificate, identity.note)
    mounts = MountedVolumes(guest.link, host.volumes, host.store, (identity.options or Options()).volumes)
    await mounts.start(origin.memory, resources.tasks, identity.note)
    return mounts


async def _start_services(agents: Agents, identity: InstanceIdentity, tasks: trio.Nursery) -> GrantedServices:
    services = GrantedServices(agents, identity.connect_to_service, tasks, identity.note)
    if not identity.stops_processes:  # which stops a listening agent too
        await services.start(identity.services, strict=identity.needs_service_ports)
    return services


async def _confine_pit_thread_later(jail: Jail) -> None:
    # Moving a thread to a cgroup takes a kernel lock that every fork() on the host waits for. The delay
    # keeps that cost out of the sandbox's start.
    await trio.sleep(1)
    await in_thread(confine_pit_thread, jail.pid, jail.cgroup_join_files)


@asynccontextmanager
async def running_instance(
    host: Host,
    vmm: Vmm,
    origin: Snapshot,
    lease: BlobLease,
    identity: InstanceIdentity | PendingIdentity,
    *,
    start_timeout: float = 0,
) -> AsyncIterator[Instance]:
    """Restore `origin`, or boot it if it has no memory, and yield once the guest is ready for commands.

    `lease` must hold the origin's blobs, and gains the new layers. If the VMM or a block worker fails, the
    block raises VmmExited or StorageError. A GuestError that comes while its storage stalls becomes
    NodeStalled. On exit, all is released except the layers in `lease`.
    """
    timeout = start_timeout or host.config.envd.init_timeout_secs
    origin = await with_reads_finished(host, origin, lease)
    if origin.memory:
        vmm = vmm.for_build(origin.memory.compatibility.vmm)
    key = VmmPoolKey(vmm, shape_of(origin, host.block.devices.uses_ublk, host.config.limits))
    async with AsyncExitStack() as cleanup:
        resources = await _acquire_resources(host, key, origin, lease, identity, cleanup)
        jail, egress, files = resources.prepared.jail, resources.network.egress, resources.files
        deadline = StartDeadline(timeout, jail, files.stalled_seconds, resources.tasks)
        with (
            blaming_stalls(export.fault.stalls for export in files.exports),
            deadline.enforced(),
            _blaming_saved_memory(restores=bool(origin.memory)) as answered,
        ):
            async with _running_vm(host, key, origin, resources) as (vm, agents):
                if isinstance(identity, PendingIdentity):
                    await _warm_up_and_stop(vm, agents, origin)
                    deadline.stop()  # a spare may wait in the pool for any length of time
                    identity = await identity.wait_until_assigned()
                    deadline.start()
                    await resources.network.open_for(identity, boots=False)
                    await vm.resume()

                commands = CommandTracker(
                    agents, resources.spools, resources.tasks, identity.note, files.stalled_seconds
                )
                guest = RunningGuest(agents, commands, identity.defaults or origin.defaults, ensure_account)
                unacknowledged = await _say_hello(guest, identity, booting=not origin.memory)
                answered.set()
                mounts = await _set_up_guest(host, guest, origin, identity, resources, unacknowledged)
                services = await _start_services(agents, identity, resources.tasks)
                deadline.stop()

                if vmm.name == "firecracker":  # QEMU's machine has no PIT, and so no thread for one
                    resources.tasks.start_soon(_confine_pit_thread_later, jail)
                yield Instance(
                    vm,
                    guest,
                    egress,
                    files.exports,
                    jail,
                    host,
                    vmm,
                    origin,
                    lease,
                    files.disks,
                    mounts,
                    services,
                )
