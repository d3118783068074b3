"""QEMU's microvm, under KVM or emulated (TCG)."""

import os
import platform
import re
import shutil
import socket
import struct
import subprocess
import sys
from array import array
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import trio
from attrs import frozen

from aenvd._util.files import MIB, opened, storage_errors
from aenvd._util.tasks import in_thread
from aenvd.config.schema import VmmName
from aenvd.errors import VmError, not_installed
from aenvd.vm.net.addresses import LINK_NIC, PUBLIC_NIC, mac_for
from aenvd.vm.vmm.dirty_pages import ChangedPages
from aenvd.vm.vmm.guest_memory import GuestMemory, Region
from aenvd.vm.vmm.interface import (
    IS_X86,
    BootSource,
    DiskLimits,
    LaunchedVmm,
    Machine,
    MemoryDiff,
    RestoreSource,
    VmShape,
    kernel_arguments,
    kvm_traits,
)
from aenvd.vm.vmm.jail import Jail, JailFile
from aenvd.vm.vmm.qmp import QmpClient

PROGRAM = f"qemu-system-{platform.machine()}"

_MEMORY, _PATCHES = "/memory", "/patches"  # paths in the jail; they must match native/qemu_shim.c
_PATCH = struct.Struct("=QQII")  # `struct patch` in native/patches.h: start, position, length, file
_MAX_PATCH_BYTES = 1 << 30
_ADDRESS_BYTES = 8
# The emulated x86 CPU is x86-64-v2, which current distributions and wheels assume; wider vector instructions
# emulate slowly. It also has ARAT, without which the guest cannot stop its timer tick, and an idle guest
# takes a tenth of a core.
_EMULATED_CPU = "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+arat,-svm" if IS_X86 else "cortex-a72"
_KVM_CPU = "host,-vmx,-svm" if IS_X86 else "host"  # the host's CPU, without nested virtualization
_BOARD = "microvm,pit=off,pic=off,rtc=on" if IS_X86 else "virt,gic-version=3"


_THROTTLE_GROUP = "disks"  # all of a VM's drives share this group's token buckets
# Rates that no guest reaches. Removing a drive's limits instead would wait for its reads in flight.
_LIFTED = DiskLimits(bytes_per_sec=1 << 45, ops_per_sec=1 << 40)


def _buckets(limits: DiskLimits) -> dict[str, tuple[int, int]]:
    """The rate and the size of each token bucket. QEMU's `max` is a bucket's size if its length is 1 s."""
    rates = {"bps": limits.bytes_per_sec, "iops": limits.ops_per_sec}
    return {name: (rate, rate * limits.burst_secs) for name, rate in rates.items()}


def _throttling_options(limits: DiskLimits) -> list[str]:
    """Options for `-drive`. The throttle filter of `-blockdev` would charge a discard as a write."""
    options = [
        f"throttling.{name}-total={rate},throttling.{name}-total-max={size}"
        for name, (rate, size) in _buckets(limits).items()
        if rate
    ]
    return [*options, f"throttling.group={_THROTTLE_GROUP}"] if options else []


class _QemuMachine(Machine):
    def __init__(self, monitor: QmpClient, memory: GuestMemory, shape: VmShape) -> None:
        self._shape = shape
        self.memory, self._monitor, self._pages = memory, monitor, ChangedPages(memory)
        self._memory_mib = memory.size // MIB

    async def pause(self) -> None:
        # A cancelled pause may have left its STOP event unread, which this pause would mistake for its own.
        # Run another command first, to read past that event.
        if self._monitor.has_unread_reply:
            await self._monitor.execute("query-status")
        # Return at the STOP event, since QEMU delays its reply until the disks' requests have finished.
        await self._monitor.execute("stop", until_event="STOP")

    async def resume(self) -> None:
        await self._monitor.execute("cont")

    async def save(self, state_file: str, sparse_file: str, packed_file: Path) -> MemoryDiff:
        # Only this command saves the devices without the memory. Despite its name, it needs no Xen.
        await self._monitor.execute("xen-save-devices-state", filename=state_file, live=False)
        with storage_errors("save the guest's memory"):
            return MemoryDiff(packed_file, await in_thread(self._pages.write, packed_file))

    def distrust_dirty_log(self) -> None:
        """Do nothing: under QEMU, every save finds the changed pages by hashing them."""

    def save_estimate(self) -> int:
        return 0

    async def throttle_disks(self, *, enabled: bool) -> None:
        if not _throttling_options(limits := self._shape.disk_limits):
            return
        settings: dict[str, Any] = {"group": _THROTTLE_GROUP}
        for name, (rate, size) in _buckets(limits if enabled else _LIFTED).items():
            settings |= {name: rate, f"{name}_max": size, f"{name}_rd": 0, f"{name}_wr": 0}
        # Any one call sets the whole group's limits, but wakes only its own drive's waiting requests.
        for number in range(len(self._shape.drives)):
            await self._monitor.execute("block_set_io_throttle", device=f"drive{number}", **settings)

    async def set_balloon(self, mib: int) -> None:
        await self._monitor.execute("balloon", value=(self._memory_mib - mib) * MIB)

    async def balloon(self) -> int:
        return self._memory_mib - int((await self._monitor.execute("query-balloon"))["actual"]) // MIB


@frozen
class _LaunchedQemu:
    _shape: VmShape
    _jail: Jail
    _boot: BootSource | None
    _monitor: QmpClient
    # The socket on which native/qemu_shim.c waits for the VM's files, and then reports the memory's address.
    _gate: trio.socket.SocketType
    # The socket from which QEMU reads the device state of a restore.
    _incoming: trio.socket.SocketType

    def _provision_jail(
        self, drives: Sequence[Path], restore: RestoreSource | None, undo: ExitStack
    ) -> list[int]:
        """Put the VM's files in the jail. Returns descriptors of the patches' files, which `undo` closes."""
        jail, files = self._jail, self._shape.drive_files(drives)
        if self._boot:
            files |= {"/kernel": JailFile(self._boot.kernel), "/initrd": JailFile(self._boot.initrd)}
        if restore:
            jail.add_files({**files, _MEMORY: JailFile(restore.memory)})
            jail.add_content(_PATCHES, restore.patches.table)
            return [undo.enter_context(opened(path)) for path in restore.patches.files]
        # A boot gets an empty memory image with patches of zeros over all of it. The mapping is private, so
        # the changed pages are found in the same way as after a restore.
        jail.add_files(files)
        jail.add_content(_MEMORY)
        os.truncate(jail.path(_MEMORY), size := self._shape.memory_mib * MIB)
        pieces = range(0, size, _MAX_PATCH_BYTES)
        jail.add_content(
            _PATCHES, b"".join(_PATCH.pack(at, 0, min(size - at, _MAX_PATCH_BYTES), 0) for at in pieces)
        )
        return []

    async def run(self, drives: Sequence[Path], restore: RestoreSource | None) -> Machine:
        with ExitStack() as undo, storage_errors("furnish a jail"):
            fds = await in_thread(self._provision_jail, drives, restore, undo)
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", fds))] if fds else []
            with _disconnect_errors("starting"):
                await self._gate.sendmsg([b"!"], rights)
        with self._gate, self._incoming, _disconnect_errors("loading its state"):
            if restore:
                await trio.SocketStream(self._incoming).send_all(restore.device_state)
            address = int.from_bytes(await _receive_from_gate(self._gate, _ADDRESS_BYTES), sys.byteorder)
        await self._monitor.execute("qmp_capabilities")
        region = Region(address, self._shape.memory_mib * MIB)
        return _QemuMachine(self._monitor, GuestMemory(self._jail.pid, [region]), self._shape)


@contextmanager
def _disconnect_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except (trio.BrokenResourceError, ConnectionError):
        raise VmError(f"QEMU stopped while {doing}") from None


async def _receive_from_gate(gate: trio.socket.SocketType, size: int) -> bytes:
    if len(data := await gate.recv(size)) != size:
        raise trio.BrokenResourceError
    return data


@cache
def _ask_version(program: Path, _inode: int, _modified: int) -> str:
    output = subprocess.check_output([program, "--version"], text=True)
    return str(re.findall(r"\d+\.\d+", output)[0])


def _installed_version(program: Path) -> str:
    """The major and minor version of the file that is at this path now. This call blocks."""
    try:
        status = program.stat()
        return _ask_version(program, status.st_ino, status.st_mtime_ns)
    except (OSError, subprocess.CalledProcessError) as error:
        raise VmError(f"cannot run {program}: {error}") from error


@frozen
class Qemu:
    """An installed QEMU, as a `Vmm`. It uses KVM if `accelerated`, and otherwise emulates the CPU."""

    program: Path
    version: str
    accelerated: bool
    shim: Path
    tsc_rate: Path
    takes_patches: bool = True
    writes_diffs: bool = False

    @property
    def name(self) -> VmmName:
        return "qemu-kvm" if self.accelerated else "qemu-tcg"

    @property
    def build(self) -> str:
        # QEMU's microvm has no versioned machine types, but the format of its device state stays the same
        # within a major.minor series.
        return f"{self.name} {self.version}"

    @property
    def traits(self) -> tuple[str, ...]:
        return kvm_traits() if self.accelerated else ()

    def for_build(self, build: str) -> "Qemu":
        return self

    @classmethod
    async def find(cls, *, accelerated: bool, shim: Path, tsc_rate: Path) -> "Qemu":
        program = shutil.which(PROGRAM, path="/usr/local/bin:/usr/bin")
        if program is None:
            raise not_installed(PROGRAM)
        version = await in_thread(_installed_version, Path(program))
        return cls(Path(program), version, accelerated, shim, tsc_rate)

    def _provision_jail(self, jail: Jail) -> None:
        for folder in ("/usr", "/lib", "/lib64"):
            jail.add_system_folder(Path(folder))
        devices = ["null", "urandom", "net/tun"]
        if self.accelerated:
            devices.append("kvm")
        for device in devices:
            jail.add_device(f"/dev/{device}", Path("/dev") / device)
        jail.preload(self.shim)

    def machine_options(self, shape: VmShape) -> list[tuple[str, str]]:
        options = [
            ("-M", f"{_BOARD},memory-backend=ram,suppress-vmdesc=on"),
            # Emulate all vCPUs in one thread. With a thread for each, QEMU can run stale code after the
            # guest's kernel has patched itself.
            ("-accel", "kvm" if self.accelerated else "tcg,thread=single,tb-size=64"),
            ("-cpu", _KVM_CPU if self.accelerated else _EMULATED_CPU),
            ("-smp", str(shape.vcpus)),
            ("-m", str(shape.memory_mib)),
            ("-object", f"memory-backend-file,id=ram,mem-path={_MEMORY},size={shape.memory_mib}M,share=off"),
            ("-global", "migration.send-configuration=off"),
            ("-global", "virtio-mmio.force-legacy=false"),
            ("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"),
            ("-display", "none"),
            ("-chardev", "stdio,id=console,signal=off"),
            ("-serial", "chardev:console"),
            ("-device", "virtio-balloon-device,free-page-reporting=on,deflate-on-oom=on"),
        ]
        for nic in (PUBLIC_NIC, LINK_NIC):
            options += [
                ("-netdev", f"tap,id={nic.tap},ifname={nic.tap},script=no,downscript=no"),
                ("-device", f"virtio-net-device,netdev={nic.tap},mac={mac_for(nic.guest)}"),
            ]
        for number, drive in enumerate(shape.drives):
            driver = "host_device" if drive.is_device else "file"
            access = "read-only=on" if drive.read_only else "discard=unmap"
            if drive.is_device:
                # Skip the host's page cache, which already has the layers behind this device.
                access += ",cache.direct=on"
            file = f"driver={driver},filename=/drive{number},locking=off,auto-read-only=off,{access}"
            throttling = _throttling_options(shape.disk_limits)
            options += [
                ("-drive", ",".join([f"if=none,id=drive{number}", file, *throttling])),
                ("-device", f"virtio-blk-device,drive=drive{number},werror=report,rerror=report"),
            ]
        return options

    async def _boot_options(self, boot: BootSource) -> list[tuple[str, str]]:
        arguments = ["console=ttyS0", "reboot=t"] if IS_X86 else ["console=ttyAMA0"]
        if IS_X86 and not self.accelerated:
            khz = int((await trio.run_process([self.tsc_rate], capture_stdout=True)).stdout)
            arguments += [f"tsc_early_khz={khz}", "tsc=reliable"]
            # Emulation is no security boundary, so mitigations gain nothing. With randomized addresses, QEMU
            # would translate a program again each time it ran.
            arguments += ["mitigations=off", "norandmaps"]
            # Under emulation, the kernel's crypto self-tests take a tenth of the boot.
            arguments.append("cryptomgr.notests")
            if int(self.version.partition(".")[0]) < 8:
                # Before QEMU 8, the emulated cmpxchg16b sometimes crashes the guest's slab allocator.
                arguments.append("clearcpuid=cx16")
        return [
            ("-kernel", "/kernel"),
            ("-initrd", "/initrd"),
            ("-append", kernel_arguments(boot, *arguments)),
        ]

    async def launch(self, shape: VmShape, jail: Jail, boot: BootSource | None) -> LaunchedVmm:
        # Memory that an upgraded QEMU saved would be recorded as the old version's, and would never resume.
        if (installed := await in_thread(_installed_version, self.program)) != self.version:
            raise VmError(
                f"QEMU has changed from {self.version} to {installed} since the daemon started; "
                "run `aenvd restart`"
            )
        with storage_errors("furnish a jail"):
            self._provision_jail(jail)
        with ExitStack() as theirs:
            pairs = [socket.socketpair() for _ in range(3)]
            control, gate, incoming = (
                jail.exit_stack.enter_context(trio.socket.from_stdlib_socket(ours)) for ours, _ in pairs
            )
            fds = [theirs.enter_context(end).fileno() for _, end in pairs]
            control_fd, gate_fd, incoming_fd = fds
            options = [
                *self.machine_options(shape),
                ("-chardev", f"socket,id=qmp,fd={control_fd}"),
                ("-mon", "chardev=qmp,mode=control"),
                *(await self._boot_options(boot) if boot else [("-incoming", f"fd:{incoming_fd}")]),
            ]
            command = [str(self.program), "-nodefaults", "-no-user-config", "-no-reboot"]
            command += [word for option in options for word in option]
            await jail.start(command, confine=True, fds=fds, AENV_GATE=str(gate_fd))
        async with jail.watched():
            with _disconnect_errors("starting"):
                await _receive_from_gate(gate, 1)
        return _LaunchedQemu(shape, jail, boot, QmpClient(control), gate, incoming)
