"""QEMU's microvm, under KVM or emulated (TCG)."""

import json
import os
import platform
import re
import shutil
import socket
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

import trio
from attrs import frozen

from aenvd.config import VmmName
from aenvd.errors import SetupError, VmError
from aenvd.files import MIB, storage_errors
from aenvd.tasks import Lines, deadline, in_thread
from aenvd.vm.addresses import LINK_NIC, PUBLIC_NIC, mac_for
from aenvd.vm.jail import Jail
from aenvd.vm.machine import IS_X86, Boot, Machine, VmSpec, kernel_arguments
from aenvd.vm.pages import ChangedPages

PROGRAM = f"qemu-system-{platform.machine()}"

_MEMORY = "/memory"  # native/shared_memory.c knows this path
_COMMAND_SECONDS = 120
# x86-64-v2, which current distributions and wheels assume. Wider vectors emulate slowly.
_EMULATED_CPU = "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,-svm" if IS_X86 else "cortex-a72"
_BOARD = "microvm,pit=off,pic=off,rtc=on" if IS_X86 else "virt,gic-version=3"


class _Monitor:
    """QMP, one command at a time."""

    def __init__(self, connection: socket.socket) -> None:
        self._stream = trio.SocketStream(trio.socket.from_stdlib_socket(connection))
        self._lines = Lines(self._stream)
        self._lock = trio.Lock()
        self._last_id = 0

    async def execute(self, command: str, **arguments: object) -> Any:
        async with self._lock:
            self._last_id += 1
            request = json.dumps({"execute": command, "arguments": arguments, "id": self._last_id})
            try:
                with deadline(_COMMAND_SECONDS, VmError(f"QEMU did not answer {command}")):
                    await self._stream.send_all(request.encode())
                    async for line in self._lines:
                        reply = json.loads(line)
                        if reply.get("id") != self._last_id:
                            continue
                        if "error" in reply:
                            raise VmError(f"QEMU refused {command}: {reply['error']['desc']}")
                        return reply["return"]
            except (trio.BrokenResourceError, trio.ClosedResourceError):
                pass
            raise VmError(f"QEMU stopped during {command}")

    def close(self) -> None:
        self._stream.socket.close()


class _QemuMachine(Machine):
    def __init__(self, monitor: _Monitor, jail: Jail, memory_mib: int) -> None:
        self._monitor, self._jail, self._memory_mib = monitor, jail, memory_mib
        self._pages = ChangedPages(jail.pid, _MEMORY, memory_mib * MIB)

    async def pause(self) -> None:
        await self._monitor.execute("stop")

    async def resume(self) -> None:
        await self._monitor.execute("cont")

    async def save(self, memory_file: str, state_file: str) -> None:
        # Despite its name this needs no Xen. It is the one command that saves devices without memory.
        await self._monitor.execute("xen-save-devices-state", filename=state_file, live=False)
        with storage_errors("save the guest's memory"):
            await in_thread(self._pages.write, self._jail.path(memory_file))

    def save_estimate(self) -> int:
        return self._jail.private_memory()

    async def set_balloon(self, mib: int) -> None:
        await self._monitor.execute("balloon", value=(self._memory_mib - mib) * MIB)

    async def balloon(self) -> int:
        return self._memory_mib - int((await self._monitor.execute("query-balloon"))["actual"]) // MIB


@frozen
class Qemu:
    program: Path
    version: str
    accelerated: bool
    shim: Path
    tsc_rate: Path

    @property
    def name(self) -> VmmName:
        return "qemu-kvm" if self.accelerated else "qemu-tcg"

    @property
    def build(self) -> str:
        # microvm has no versioned machine types, but a stable series keeps its device state.
        return f"{self.name} {self.version}"

    @classmethod
    async def find(cls, *, accelerated: bool, shim: Path, tsc_rate: Path) -> "Qemu":
        program = shutil.which(PROGRAM, path="/usr/local/bin:/usr/bin")
        if program is None:
            raise SetupError(f"{PROGRAM} is not installed; run scripts/setup")
        output = (await trio.run_process([program, "--version"], capture_stdout=True)).stdout.decode()
        version = re.findall(r"\d+\.\d+", output)[0]
        return cls(Path(program), version, accelerated, shim, tsc_rate)

    def _furnish(self, spec: VmSpec, jail: Jail) -> None:
        for folder in ("/usr", "/lib", "/lib64"):
            jail.add_system_folder(Path(folder))
        for device in ("null", "urandom", "net/tun", *["kvm"] * self.accelerated):
            jail.add_device(f"/dev/{device}", Path("/dev") / device)
        jail.preload(self.shim)
        for number, drive in enumerate(spec.drives):
            jail.add_file(f"/drive{number}", drive.path, read_only=drive.read_only)
        if isinstance(spec.start, Boot):
            jail.add_file("/kernel", spec.start.kernel)
            jail.add_file("/initrd", spec.start.initrd)
            # A private mapping of zeros, so that a boot's changed pages are found like a restore's.
            jail.add_file(_MEMORY, self._zeros(spec, jail))
        else:
            jail.add_file(_MEMORY, spec.start.memory)

    def _zeros(self, spec: VmSpec, jail: Jail) -> Path:
        path = jail.folder / "zeros"
        path.touch()
        path.chmod(0o444)
        os.truncate(path, spec.memory_mib * MIB)
        return path

    def _options(self, spec: VmSpec) -> list[tuple[str, str]]:
        options = [
            ("-M", f"{_BOARD},memory-backend=ram,suppress-vmdesc=on"),
            # With a thread for each vCPU, QEMU can run stale code after the kernel has patched itself.
            ("-accel", "kvm" if self.accelerated else "tcg,thread=single,tb-size=64"),
            ("-cpu", "host" + ",-vmx,-svm" * IS_X86 if self.accelerated else _EMULATED_CPU),
            ("-smp", str(spec.vcpus)),
            ("-m", str(spec.memory_mib)),
            ("-object", f"memory-backend-file,id=ram,mem-path={_MEMORY},size={spec.memory_mib}M,share=off"),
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
        for number, drive in enumerate(spec.drives):
            driver = "host_device" if drive.path.parent == Path("/dev") else "file"
            access = "read-only=on" if drive.read_only else "discard=unmap"
            options += [
                (
                    "-blockdev",
                    f"{driver},node-name=drive{number},filename=/drive{number},locking=off,{access}",
                ),
                ("-device", f"virtio-blk-device,drive=drive{number},werror=report,rerror=report"),
            ]
        return options

    async def _boot_options(self, boot: Boot) -> list[tuple[str, str]]:
        arguments = ["console=ttyS0", "reboot=t"] if IS_X86 else ["console=ttyAMA0"]
        if IS_X86 and not self.accelerated:
            khz = int((await trio.run_process([self.tsc_rate], capture_stdout=True)).stdout)
            arguments += [f"tsc_early_khz={khz}", "tsc=reliable"]
            arguments.append("cryptomgr.notests")  # emulated, they take a tenth of the boot
            if int(self.version.partition(".")[0]) < 8:
                # With that QEMU's cmpxchg16b the kernel's slab allocator crashes now and then.
                arguments.append("clearcpuid=cx16")
        return [
            ("-kernel", "/kernel"),
            ("-initrd", "/initrd"),
            ("-append", kernel_arguments(boot, *arguments)),
        ]

    @asynccontextmanager
    async def run(self, spec: VmSpec, jail: Jail) -> AsyncIterator[Machine]:
        with storage_errors("furnish a jail"):
            self._furnish(spec, jail)
        with ExitStack() as undo:
            control, their_control, state, their_state = (
                undo.enter_context(end) for _ in range(2) for end in socket.socketpair()
            )
            options = [
                *self._options(spec),
                ("-chardev", f"socket,id=qmp,fd={their_control.fileno()}"),
                ("-mon", "chardev=qmp,mode=control"),
            ]
            if isinstance(spec.start, Boot):
                options += await self._boot_options(spec.start)
            else:
                options.append(("-incoming", f"fd:{their_state.fileno()}"))
            command = [str(self.program), "-nodefaults", "-no-user-config", "-no-reboot"]
            command += [word for option in options for word in option]
            monitor = _Monitor(control)
            undo.callback(monitor.close)
            fds = [their_control.fileno(), their_state.fileno()]
            async with jail.running(command, confine=True, fds=fds):
                their_control.close()
                their_state.close()
                if not isinstance(spec.start, Boot):
                    await _send_state(state, spec.start.device_state)
                await monitor.execute("qmp_capabilities")
                while not (await monitor.execute("query-status"))["running"]:  # noqa: ASYNC110
                    await trio.sleep(0.001)
                yield _QemuMachine(monitor, jail, spec.memory_mib)


async def _send_state(connection: socket.socket, state: bytes) -> None:
    try:
        async with trio.SocketStream(trio.socket.from_stdlib_socket(connection)) as stream:
            await stream.send_all(state)
    except trio.BrokenResourceError:
        raise VmError("QEMU stopped while loading its state") from None
