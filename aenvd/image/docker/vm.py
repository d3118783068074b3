"""Boots the guest kit's Docker system, in which Dockerfiles are built and Compose files are read."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from importlib.resources import files
from pathlib import Path

from attrs import evolve, frozen

from aenvd._util.files import MIB, storage_errors
from aenvd._util.tasks import in_thread
from aenvd.errors import GuestError
from aenvd.host.guest_kit import BASE_DISK_SIZE
from aenvd.host.resources import Host
from aenvd.image.convert.pipeline import empty_filesystem
from aenvd.image.pull import keep_converted
from aenvd.sandbox.guest.startup import ReportLine, discard_line, run_command
from aenvd.sandbox.instance.identity import InstanceIdentity
from aenvd.sandbox.instance.instance import Instance
from aenvd.sandbox.instance.restore import running_instance
from aenvd.snap.format.manifest import Defaults, Disk, Snapshot
from aenvd.snap.store.leases import BlobLease
from aenvd.vm.agent_client.filesystem import Owner
from aenvd.vm.vmm.interface import Vmm

SCRIPTS = "/usr/local/lib/aenv"
PYTHON = ("/usr/bin/python3", "-B", "-S")

_ROOT = Owner(0, 0)


def device(number: int) -> str:
    """The guest's name for an attached drive. vda is the root, and vdb holds the kernel's modules."""
    return f"/dev/vd{'cdefghij'[number]}"


@frozen
class DockerVm:
    """A running VM of the Docker system. Its commands run as root, and raise StepFailed."""

    instance: Instance

    async def run(
        self, *argv: str, report: ReportLine = discard_line, environment: Mapping[str, str] | None = None
    ) -> None:
        session = await self.instance.guest.session()
        await run_command(session, session.command(argv, "/", environment), report)

    async def mount(self, drive: int, path: str) -> None:
        await self.instance.guest.files.mount(device(drive), path, "ext4")

    async def write(self, path: str, content: bytes) -> None:
        async with self.instance.guest.files.upload(path, _ROOT) as file:
            await file.write(content)

    async def read(self, path: str) -> bytes | None:
        """Return None if the file is missing, or has over 2 MiB."""
        return (await self.instance.guest.files.read_small([path]))[0]

    async def read_text(self, path: str) -> str:
        if (content := await self.read(path)) is None:
            raise GuestError(f"the builder's {path} is missing, or too large")
        return content.decode(errors="replace")

    async def unpack(self, archive: Path, folder: str) -> None:
        """Make `folder`, with the contents of a tar that is on the host."""
        async with self.instance.guest.files.upload(f"{folder}.tar", _ROOT) as target:
            with storage_errors("read an upload"), await in_thread(archive.open, "rb") as source:
                while piece := await in_thread(source.read, MIB):
                    await target.write(piece)
        await self.instance.guest.files.make_directories(folder, _ROOT)
        await self.run(
            "tar", "--extract", "--warning=no-timestamp", f"--file={folder}.tar", f"--directory={folder}"
        )
        await self.instance.guest.files.remove(f"{folder}.tar")

    async def sealed(self, drive: int, disk: Disk) -> Disk:
        """Return the drive that started as `disk`, with its writes so far. It must not be mounted."""
        await self.instance.seal_disks()
        return evolve(disk, layers=self.instance.stacks[drive + 1])


@frozen
class BuildSite:
    """What all the parts of one template's build share."""

    host: Host
    vmm: Vmm
    lease: BlobLease
    report: ReportLine
    vcpus: int | None
    memory_mib: int | None
    force: bool  # ignore the caches

    @asynccontextmanager
    async def upload(self, name: str) -> AsyncIterator[Path]:
        """Yield a copy on this host of an uploaded archive."""
        async with self.host.vms.staging.scratch() as scratch:
            await in_thread(self.host.store.uploads.fetch, name, scratch / "archive")
            yield scratch / "archive"

    async def empty_drive(self, size: int) -> Disk:
        return Disk(await empty_filesystem(self.host, size, self.lease), size)

    async def _system(self) -> Snapshot:
        path, hashed = self.host.kit.layer("docker")
        layer = await self.host.store.publisher.publish_file(path, self.lease, hashed)
        system = Snapshot(
            (Disk((layer,), BASE_DISK_SIZE),), clean=True, defaults=Defaults(environment={"LANG": "C.UTF-8"})
        )
        await keep_converted(self.host, system)
        return system

    @asynccontextmanager
    async def boot(
        self, drives: Sequence[Disk], *, room: int = 0, offline: bool = False
    ) -> AsyncIterator[DockerVm]:
        """`room` is the bytes that will be written to the root disk, which grows if it has to."""
        system, settings = await self._system(), self.host.config.template
        root = evolve(system.disks[0], size=max(BASE_DISK_SIZE, ((room >> 30) + 4) << 30))
        origin = evolve(
            system,
            disks=(root, *(evolve(drive, mount=None) for drive in drives)),
            vcpus=max(self.vcpus or 0, settings.builder_vcpus),
            memory_mib=max(self.memory_mib or 0, settings.builder_memory_mib),
        )
        identity = InstanceIdentity("build", offline=offline)
        async with running_instance(self.host, self.vmm, origin, self.lease, identity) as instance:
            vm = DockerVm(instance)
            for script in ("engine.py", "apply_layer.py", "free_space.py"):
                await vm.write(
                    f"{SCRIPTS}/{script}", files("aenvd.image.docker.guest").joinpath(script).read_bytes()
                )
            yield vm
