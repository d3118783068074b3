"""Stock Firecracker, under its jailer."""

import re
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import trio
from attrs import field, frozen, resolve_types

from aenvd._util import linux
from aenvd._util.files import MIB, storage_errors
from aenvd._util.tasks import in_thread
from aenvd.config.schema import VmmName
from aenvd.errors import SetupError, VmError
from aenvd.log import log
from aenvd.vm.net.addresses import LINK_NIC, PUBLIC_NIC, mac_for
from aenvd.vm.vmm.blocked_vcpus import wait_for_blocked_vcpus
from aenvd.vm.vmm.dirty_pages import ChangedPages
from aenvd.vm.vmm.firecracker_api import REQUEST_SECONDS, FirecrackerApi
from aenvd.vm.vmm.guest_memory import PAGE, GuestMemory
from aenvd.vm.vmm.interface import (
    IS_X86,
    REPORTING_BLOCK_SIZE,
    BootSource,
    DiskLimits,
    LaunchedVmm,
    Machine,
    MemoryDiff,
    Patches,
    RestoreSource,
    VmShape,
    kernel_arguments,
    kvm_traits,
)
from aenvd.vm.vmm.jail import Jail, JailFile
from aenvd.vm.vmm.memory_mapper import MemoryMapper

Version = tuple[int, ...]

_SOCKET = "/api.sock"
# In earlier versions, every diff after a process's first could miss packets that the guest had received.
_REPEATED_DIFFS_SINCE = (1, 13)
_TRACK_DIRTY_PAGES_SINCE = (1, 13)  # in earlier versions, a load's option is enable_diff_snapshots
_FREE_PAGE_REPORTING_SINCE = (1, 14)
# In earlier versions, the diff of a guest whose memory spans two regions was written at the wrong offsets.
_LARGE_DIFFS_SINCE = (1, 14, 2)
# In earlier versions, a snapshot lost the interrupt of a request that the Async engine had in flight.
_ASYNC_DRIVES_SINCE = (1, 15)
# On x86, Firecracker puts the memory beyond this size in a second region.
_FIRST_REGION_MIB = 3072
# The slowest write of a diff that is waited for. A node that shuts down writes dozens of them to one disk.
_SLOWEST_SAVE_BYTES_PER_SEC = 2 * MIB
_MAPPING_LIMIT = Path("/proc/sys/vm/max_map_count")
_DEFAULT_MAPPING_LIMIT = 65530


def _allow_mappings(memory_size: int) -> bool:
    """Raise the host's limit on mappings for a guest. Returns whether the limit allows free page reporting.

    After a restore, Firecracker maps zeros over each range that the guest frees, down to a single page. So
    the VMM may need a mapping for every page of the guest.
    """
    limit, wanted = int(_MAPPING_LIMIT.read_text()), memory_size // PAGE + _DEFAULT_MAPPING_LIMIT
    if limit < wanted:
        with suppress(OSError):  # the file may be read-only, as in a container
            _MAPPING_LIMIT.write_text(str(wanted))
            limit = wanted
    return memory_size // REPORTING_BLOCK_SIZE < limit * 2 // 3  # keep a third of the mappings for patches


def _rate_limiter(limits: DiskLimits) -> dict[str, object]:
    """One drive's token buckets. A size of 0 removes a bucket, whereas leaving the bucket out keeps it."""
    rates = {"bandwidth": limits.bytes_per_sec, "ops": limits.ops_per_sec}
    return {
        name: {"size": rate * limits.burst_secs, "refill_time": 1000 * limits.burst_secs}
        for name, rate in rates.items()
    }


class _FirecrackerMachine(Machine):
    def __init__(
        self, api: FirecrackerApi, jail: Jail, memory: GuestMemory, version: Version, shape: VmShape
    ) -> None:
        self.memory, self._api, self._jail, self._version, self._shape = memory, api, jail, version, shape
        # Set while Firecracker's dirty log cannot be trusted. It then finds the changed pages instead.
        self._changed: ChangedPages | None = None
        self._private_at_save = self._faults_at_save = 0

    async def pause(self) -> None:
        await wait_for_blocked_vcpus(self._jail.pid)
        await self._api.request("PATCH", "/vm", state="Paused")

    async def resume(self) -> None:
        await self._api.request("PATCH", "/vm", state="Resumed")

    async def save(self, state_file: str, sparse_file: str, packed_file: Path) -> MemoryDiff:
        changed = self._changed
        self.distrust_dirty_log()  # a snapshot request that fails may already have cleared the dirty log
        paths = {"snapshot_path": state_file, "mem_file_path": sparse_file}
        seconds = REQUEST_SECONDS + self.memory.size / _SLOWEST_SAVE_BYTES_PER_SEC
        await self._api.request_within(seconds, "PUT", "/snapshot/create", snapshot_type="Diff", **paths)
        with storage_errors("save the guest's memory"):
            self._private_at_save, self._faults_at_save = self._jail.private_memory(), self._jail.faults()
            if changed:
                self._jail.path(sparse_file).unlink()
                return MemoryDiff(packed_file, await in_thread(changed.write, packed_file))
        if self._version >= _REPEATED_DIFFS_SINCE:
            self._changed = None
        return MemoryDiff(self._jail.path(sparse_file))

    def distrust_dirty_log(self) -> None:
        self._changed = self._changed or ChangedPages(self.memory)

    def save_estimate(self) -> int:
        # A page that the guest used and then freed is still in the diff, though it is no longer resident.
        # Each such page cost a page fault, so count the faults since the last save.
        faulted = (self._jail.faults() - self._faults_at_save) * PAGE
        return min(max(self._private_at_save + faulted, self._jail.private_memory()), self.memory.size)

    async def throttle_disks(self, *, enabled: bool) -> None:
        limiter = _rate_limiter(self._shape.disk_limits if enabled else DiskLimits())
        for number in range(len(self._shape.drives)):
            name = f"drive{number}"
            await self._api.request("PATCH", f"/drives/{name}", drive_id=name, rate_limiter=limiter)

    async def set_balloon(self, mib: int) -> None:
        await self._api.request("PATCH", "/balloon", amount_mib=mib)

    async def balloon(self) -> int:
        return int((await self._api.request("GET", "/balloon/statistics"))["actual_mib"])


async def installed_version(program: Path, jailer: Path) -> Version:
    """Firecracker's version. Raises SetupError unless both it and its jailer run."""
    try:
        for path in (jailer, program):
            output = (await trio.run_process([path, "--version"], capture_stdout=True)).stdout.decode()
            version = tuple(map(int, re.findall(r"v(\d+)\.(\d+)\.(\d+)", output)[0]))
    except (OSError, subprocess.CalledProcessError, IndexError):
        raise SetupError(f"cannot run {path}; run `aenvd setup`, or set firecracker.binary_path") from None
    return version


@frozen
class Firecracker:
    """An installed Firecracker and its jailer, as a `Vmm`."""

    program: Path
    jailer: Path
    version: Version
    mapper: Path  # the program built from native/map_memory.c
    # The Firecracker versions that this node ran before, newest first. Each restores the memory it saved.
    earlier: tuple["Firecracker", ...] = field(default=(), eq=False)
    name: VmmName = "firecracker"
    takes_patches: bool = IS_X86
    writes_diffs: bool = True

    @property
    def build(self) -> str:
        # Include the minor version, since Firecracker's snapshot format changes between minor releases.
        return f"firecracker {self.version[0]}.{self.version[1]}"

    @property
    def io_engine(self) -> str:
        """The drives' I/O engine, which is Async wherever that is safe.

        With Sync, one slow disk read blocks the thread that also serves the guest's network and the API.
        """
        return "Async" if self.version >= _ASYNC_DRIVES_SINCE and linux.anyone_has_io_uring() else "Sync"

    @property
    def traits(self) -> tuple[str, ...]:
        return (*kvm_traits(), self.io_engine)

    def for_build(self, build: str) -> "Firecracker":
        return next((vmm for vmm in (self, *self.earlier) if vmm.build == build), self)

    @classmethod
    async def find(cls, program: Path, jailer: Path, mapper: Path) -> "Firecracker":
        version = await installed_version(program, jailer)
        return cls(Path(await trio.Path(program).resolve()), jailer, version, mapper)

    async def launch(self, shape: VmShape, jail: Jail, boot: BootSource | None) -> LaunchedVmm:
        if IS_X86 and shape.memory_mib > _FIRST_REGION_MIB and self.version < _LARGE_DIFFS_SINCE:
            raise VmError(
                f"{self.build} corrupts snapshots of guests over {_FIRST_REGION_MIB} MiB; use 1.14.2 or later"
            )
        with storage_errors("read the limit on mappings"):
            can_report_free_pages = _allow_mappings(shape.memory_mib * MIB)
        command = [str(self.jailer), "--id", jail.folder.name, "--exec-file", str(self.program)]
        command += ["--uid", str(jail.uid), "--gid", str(jail.uid), "--chroot-base-dir", str(jail.folder)]
        command += ["--", "--api-sock", _SOCKET, "--level", "Warning"]
        await jail.start(command, confine=False)
        mapper = await MemoryMapper.start(self.mapper, jail, shape.memory_mib * MIB)
        async with jail.watched():
            api = await FirecrackerApi.connect(jail.path(_SOCKET))
            jail.exit_stack.enter_context(api.stream.socket)
        return _LaunchedFirecracker(self, shape, jail, boot, api, mapper, can_report_free_pages)


resolve_types(Firecracker)  # so that one can be sent to a runner, with its `earlier` ones


@frozen
class _LaunchedFirecracker:
    _vmm: Firecracker
    _shape: VmShape
    _jail: Jail
    _boot_source: BootSource | None
    _api: FirecrackerApi
    _mapper: MemoryMapper
    _can_report_free_pages: bool

    async def run(self, drives: Sequence[Path], restore: RestoreSource | None) -> Machine:
        files, boot = self._shape.drive_files(drives), self._boot_source
        devices = [name for name, kind in zip(files, self._shape.drives, strict=True) if kind.is_device]
        with storage_errors("furnish a jail"):
            if boot:
                files |= {"/kernel": JailFile(boot.kernel), "/initrd": JailFile(boot.initrd)}
            if restore:
                files["/memory"] = JailFile(restore.memory)
                self._jail.add_content("/state", restore.device_state)
            await in_thread(self._jail.add_files, files)
        memory = await (self._load(restore, devices) if restore else self._boot(devices))
        return _FirecrackerMachine(self._api, self._jail, memory, self._vmm.version, self._shape)

    async def _boot(self, devices: Sequence[str]) -> GuestMemory:
        api, shape, boot = self._api, self._shape, self._boot_source
        assert boot
        size = {"vcpu_count": shape.vcpus, "mem_size_mib": shape.memory_mib}
        await api.request("PUT", "/machine-config", track_dirty_pages=True, **size)
        no_keyboard = "i8042.noaux i8042.nomux i8042.nopnp i8042.dumbkbd"
        arguments = kernel_arguments(boot, "console=ttyS0", "reboot=k", "pci=off", no_keyboard)
        await api.request(
            "PUT", "/boot-source", kernel_image_path="/kernel", initrd_path="/initrd", boot_args=arguments
        )
        # Use Writeback, since the default cache mode never offers the guest a flush. The cache mode and the
        # I/O engine are saved in snapshots, so a restore cannot change them.
        modes = {"is_root_device": False, "cache_type": "Writeback", "io_engine": self._vmm.io_engine}
        for number, drive in enumerate(shape.drives):
            name = f"drive{number}"
            file = {"drive_id": name, "path_on_host": f"/{name}", "is_read_only": drive.read_only}
            await api.request(
                "PUT", f"/drives/{name}", **file, **modes, rate_limiter=_rate_limiter(shape.disk_limits)
            )
        self._jail.bypass_page_cache(devices)
        for nic in (PUBLIC_NIC, LINK_NIC):
            wiring = {"iface_id": nic.tap, "host_dev_name": nic.tap, "guest_mac": mac_for(nic.guest)}
            await api.request("PUT", f"/network-interfaces/{nic.tap}", **wiring)
        balloon = {"amount_mib": 0, "deflate_on_oom": True, "stats_polling_interval_s": 60}
        if self._vmm.version >= _FREE_PAGE_REPORTING_SINCE:
            balloon["free_page_reporting"] = self._can_report_free_pages
            if not self._can_report_free_pages:
                log.warning(f"this guest will keep the memory that it frees; raise {_MAPPING_LIMIT}")
        await api.request("PUT", "/balloon", **balloon)
        await self._mapper.attach(Patches())
        await api.request("PUT", "/actions", action_type="InstanceStart")
        return await self._mapper.finish()

    async def _update_drives(self) -> None:
        """After a load: replace the snapshot's rate limiters, and raise any interrupt that it missed.

        A save completes the Async engine's requests and raises their interrupt. KVM delivers the interrupt
        from a work queue, which may run after the interrupt controller has been saved. The guest would then
        wait for ever. Setting a drive's path again makes Firecracker raise the drive's interrupt.
        """
        for number in range(len(self._shape.drives)):
            name = f"drive{number}"
            changes: dict[str, object] = {"rate_limiter": _rate_limiter(self._shape.disk_limits)}
            if self._vmm.version >= _ASYNC_DRIVES_SINCE:
                changes["path_on_host"] = f"/{name}"
            await self._api.request("PATCH", f"/drives/{name}", drive_id=name, **changes)

    async def _load(self, restore: RestoreSource, devices: Sequence[str]) -> GuestMemory:
        # Dirty tracking is not part of a snapshot, so every load turns it on again.
        if self._vmm.version >= _TRACK_DIRTY_PAGES_SINCE:
            tracking = {"track_dirty_pages": True}
        else:
            tracking = {"enable_diff_snapshots": True}
        backend = {"backend_type": "File", "backend_path": "/memory"}
        await self._mapper.attach(restore.patches)
        await self._api.request(
            "PUT", "/snapshot/load", snapshot_path="/state", mem_backend=backend, **tracking
        )
        memory = await self._mapper.finish()
        await self._update_drives()
        self._jail.bypass_page_cache(devices)
        await self._api.request("PATCH", "/vm", state="Resumed")
        return memory
