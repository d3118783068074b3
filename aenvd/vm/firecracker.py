"""Stock Firecracker, under its jailer."""

import json
import re
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import h11
import trio
from attrs import frozen

from aenvd.config import VmmName
from aenvd.errors import DiskFull, SetupError, VmError
from aenvd.files import MIB, storage_errors
from aenvd.tasks import deadline, in_thread
from aenvd.vm.addresses import LINK_NIC, PUBLIC_NIC, mac_for
from aenvd.vm.jail import File, Jail
from aenvd.vm.machine import IS_X86, Boot, Diff, Launched, Machine, Restore, Shape, kernel_arguments

_SOCKET = "/api.sock"
_REQUEST_SECONDS = 300
_FREE_PAGE_REPORTING_SINCE = (1, 14)
# Before this, a diff of a guest whose memory spans two regions was written at the wrong offsets.
_LARGE_DIFFS_SINCE = (1, 15)
_FIRST_REGION_MIB = 3072


class _Api:
    """Firecracker's HTTP API, over one connection made before the guest runs."""

    def __init__(self, stream: trio.SocketStream) -> None:
        self._stream, self._http, self._lock = stream, h11.Connection(h11.CLIENT), trio.Lock()

    async def request(self, method: str, path: str, **fields: object) -> Any:
        body = json.dumps(fields).encode() if fields else b""
        headers = [("Host", "firecracker"), *[("Content-Length", str(len(body)))] * bool(body)]
        events = (
            h11.Request(method=method, target=path, headers=headers),
            h11.Data(body),
            h11.EndOfMessage(),
        )
        async with self._lock:
            try:
                with deadline(_REQUEST_SECONDS, VmError(f"Firecracker did not answer {method} {path}")):
                    await self._stream.send_all(b"".join(self._http.send(event) or b"" for event in events))
                    status, content = await self._response()
            except (trio.BrokenResourceError, trio.ClosedResourceError, h11.ProtocolError):
                raise VmError(f"Firecracker stopped during {method} {path}") from None
        reply = json.loads(content or b"{}")
        if status >= 300:
            fault = str(reply.get("fault_message"))
            raise (DiskFull if "No space left" in fault else VmError)(
                f"Firecracker refused {method} {path}: {fault}"
            )
        return reply

    async def _response(self) -> tuple[int, bytes]:
        status, content = 0, b""
        while not isinstance(event := self._http.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                self._http.receive_data(await self._stream.receive_some())
            elif isinstance(event, h11.Response):
                status = event.status_code
            elif isinstance(event, h11.Data) and len(content) < MIB:
                content += event.data
            else:
                raise trio.BrokenResourceError
        self._http.start_next_cycle()
        return status, content


class _FirecrackerMachine(Machine):
    def __init__(self, api: _Api, jail: Jail, memory_mib: int) -> None:
        self._api, self._jail, self._memory_mib = api, jail, memory_mib
        self._dirty_pages_known = True

    async def pause(self) -> None:
        await self._api.request("PATCH", "/vm", state="Paused")

    async def resume(self) -> None:
        await self._api.request("PATCH", "/vm", state="Resumed")

    async def save(self, state_file: str, sparse_file: str, packed_file: Path) -> Diff:
        kind = "Diff" if self._dirty_pages_known else "Full"
        # A call that fails may already have cleared the dirty log.
        self._dirty_pages_known = False
        paths = {"snapshot_path": state_file, "mem_file_path": sparse_file}
        await self._api.request("PUT", "/snapshot/create", snapshot_type=kind, **paths)
        self._dirty_pages_known = True
        return Diff(self._jail.path(sparse_file))

    def save_estimate(self) -> int:
        return self._jail.private_memory() if self._dirty_pages_known else self._memory_mib * MIB

    async def set_balloon(self, mib: int) -> None:
        await self._api.request("PATCH", "/balloon", amount_mib=mib)

    async def balloon(self) -> int:
        return int((await self._api.request("GET", "/balloon/statistics"))["actual_mib"])


@frozen
class Firecracker:
    program: Path
    jailer: Path
    version: tuple[int, ...]
    name: VmmName = "firecracker"
    takes_patches: bool = False

    @property
    def build(self) -> str:
        # Its snapshot format changes between minor releases.
        return f"firecracker {self.version[0]}.{self.version[1]}"

    @classmethod
    async def find(cls, program: Path, jailer: Path) -> "Firecracker":
        try:
            for path in (jailer, program):
                output = (await trio.run_process([path, "--version"], capture_stdout=True)).stdout.decode()
            version = tuple(map(int, re.findall(r"v(\d+)\.(\d+)", output)[0]))
        except (OSError, subprocess.CalledProcessError, IndexError):
            raise SetupError(
                f"cannot run {path}; run `aenvd setup`, or set firecracker.binary_path"
            ) from None
        return cls(Path(await trio.Path(program).resolve()), jailer, version)

    async def launch(self, shape: Shape, jail: Jail, boot: Boot | None) -> Launched:
        if IS_X86 and shape.memory_mib > _FIRST_REGION_MIB and self.version < _LARGE_DIFFS_SINCE:
            raise VmError(
                f"{self.build} corrupts snapshots of guests over {_FIRST_REGION_MIB} MiB; use 1.15 or later"
            )
        command = [str(self.jailer), "--id", jail.folder.name, "--exec-file", str(self.program)]
        command += ["--uid", str(jail.uid), "--gid", str(jail.uid), "--chroot-base-dir", str(jail.folder)]
        command += ["--", "--api-sock", _SOCKET, "--level", "Warning"]
        await jail.start(command, confine=False)
        async with jail.watched():
            stream = await _connect(jail.path(_SOCKET))
            jail.closing.enter_context(stream.socket)
        return _LaunchedFirecracker(self.version, shape, jail, boot, _Api(stream))


@frozen
class _LaunchedFirecracker:
    version: tuple[int, ...]
    _shape: Shape
    _jail: Jail
    _booting: Boot | None
    _api: _Api

    async def run(self, drives: Sequence[Path], restore: Restore | None) -> Machine:
        files, boot = self._shape.drive_files(drives), self._booting
        with storage_errors("furnish a jail"):
            if boot:
                files |= {"/kernel": File(boot.kernel), "/initrd": File(boot.initrd)}
            if restore:
                files["/memory"] = File(restore.memory)
                self._jail.add_content("/state", restore.device_state)
            await in_thread(self._jail.add_files, files)
        await (self._boot(self._api, self._shape, boot) if boot else self._restore(self._api))
        return _FirecrackerMachine(self._api, self._jail, self._shape.memory_mib)

    async def _boot(self, api: _Api, shape: Shape, boot: Boot) -> None:
        size = {"vcpu_count": shape.vcpus, "mem_size_mib": shape.memory_mib}
        await api.request("PUT", "/machine-config", track_dirty_pages=True, **size)
        no_keyboard = "i8042.noaux i8042.nomux i8042.nopnp i8042.dumbkbd"
        arguments = kernel_arguments(boot, "console=ttyS0", "reboot=k", "pci=off", no_keyboard)
        await api.request(
            "PUT", "/boot-source", kernel_image_path="/kernel", initrd_path="/initrd", boot_args=arguments
        )
        for number, drive in enumerate(shape.drives):
            # The default cache mode never offers the guest a flush, and a snapshot freezes the choice.
            access = {"is_root_device": False, "is_read_only": drive.read_only, "cache_type": "Writeback"}
            name = f"drive{number}"
            await api.request("PUT", f"/drives/{name}", drive_id=name, path_on_host=f"/{name}", **access)
        for nic in (PUBLIC_NIC, LINK_NIC):
            wiring = {"iface_id": nic.tap, "host_dev_name": nic.tap, "guest_mac": mac_for(nic.guest)}
            await api.request("PUT", f"/network-interfaces/{nic.tap}", **wiring)
        reporting = {"free_page_reporting": True} if self.version >= _FREE_PAGE_REPORTING_SINCE else {}
        await api.request(
            "PUT", "/balloon", amount_mib=0, deflate_on_oom=True, stats_polling_interval_s=60, **reporting
        )
        await api.request("PUT", "/actions", action_type="InstanceStart")

    async def _restore(self, api: _Api) -> None:
        # Dirty tracking is not part of a snapshot, so every load turns it on again.
        tracking = {"track_dirty_pages" if self.version >= (1, 13) else "enable_diff_snapshots": True}
        memory = {"backend_type": "File", "backend_path": "/memory"}
        await api.request(
            "PUT", "/snapshot/load", snapshot_path="/state", mem_backend=memory, resume_vm=True, **tracking
        )


async def _connect(path: Path) -> trio.SocketStream:
    while True:
        with suppress(FileNotFoundError, ConnectionRefusedError):
            return await trio.open_unix_socket(path)
        await trio.sleep(0.002)
